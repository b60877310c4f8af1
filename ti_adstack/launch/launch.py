"""A call of a kernel as plain data."""

import copy
from collections.abc import Hashable
from typing import Any

from ti_adstack.compile.instance import Instance
from ti_adstack.compile.scalars import NO_SCALARS, ScalarGradients
from ti_adstack.errors import OptionError
from ti_adstack.host import arrays
from ti_adstack.host.stores import Stores
from ti_adstack.ir.nodes import Buffer, Space
from ti_adstack.launch.scalars import ScalarMemory
from ti_adstack.memory.parts import Touches
from ti_adstack.memory.stores import Store
from ti_adstack.passes.analysis.combs import Comb


class Launch:
    """A kernel with one set of arguments, held as numbers and addresses.

    A lasting launch is kept for later calls. It only borrows the memory of its numpy arrays, so whoever runs it must
    hold them. Any other keeps its numpy arrays and tensors alive, and serves one call only.
    """

    __slots__ = (
        "__weakref__",
        "arrays",
        "bindings",
        "case",
        "changes_gradients",
        "derived",
        "effects",
        "has_external",
        "instance",
        "is_fill",
        "is_lasting",
        "is_replayed",
        "meets_python",
        "scalars",
        "stock_args",
        "takes_floats",
        "untaped",
    )

    def __init__(self, instance: Instance, args: tuple, is_lasting: bool = False) -> None:
        """`is_lasting` promises that no argument can change unseen."""
        instance.capture(args)
        self.instance, self.is_lasting, self.is_replayed = instance, is_lasting, False
        self.bindings, self.arrays = instance.binder.bind(args, borrow=is_lasting)
        self.stock_args = instance.binder.held_weakly(args) if is_lasting else args
        self.case = instance.model(self.arrays, repeatable=False).case(self.bindings)
        model = self.case.model
        self.changes_gradients = model.changes_gradients  # here, since every call asks
        self.has_external = any(array.is_external for array in self.arrays.values())
        self.is_fill = instance.is_taichis_own and model.writes_gradients and not model.activity.values
        self.meets_python = self.has_external or self.is_fill or instance.kernel.return_type is not None
        self.takes_floats = instance.binder.takes_floats(args)
        self.scalars: ScalarMemory | None = None  # see `with_scalar_gradients`
        self.derived: dict[Hashable, Any] = {}  # what has been worked out from it, such as its commands
        self.effects: Any = None  # what the session notes down each time that it runs
        self.untaped: Any = None  # the command that runs it outside a Tape

    def replayed(self) -> "Launch":
        """The same launch, for a Tape that may run it again and needs the same bits."""
        if "replayed" not in self.derived:
            other = copy.copy(self)
            other.is_replayed, other.derived = True, {}
            scalars = self.scalars.scalars if self.scalars else NO_SCALARS
            other.case = self.instance.model(self.arrays, True, scalars).case(self.bindings)
            self.derived["replayed"] = other
        return self.derived["replayed"]

    def with_scalar_gradients(self, scalars: ScalarGradients) -> "Launch":
        """The form of this launch in which these float arguments and results have gradients."""
        if scalars not in self.derived:
            self.derived[scalars] = self.with_own_scalars(scalars)
        return self.derived[scalars]

    def with_own_scalars(self, scalars: ScalarGradients) -> "Launch":
        """The same, made anew, so that the caller may change the arguments in its `scalars`."""
        other, model = copy.copy(self), self.instance.model(self.arrays, self.is_replayed, scalars)
        other.case, other.derived, other.untaped = model.case(self.bindings), {}, None
        other.scalars = ScalarMemory(model, scalars, self.bindings)
        other.bindings = self.bindings | other.scalars.bindings
        return other

    def touches(self, stores: Stores, with_needs: bool) -> Touches:
        """The parts that it reads and writes, and `with_needs` also those that its adjoint reads."""
        if not self.arrays:
            return self.case.remember(("touches", with_needs), self._locate, stores, with_needs)
        if ("touches", with_needs) not in self.derived:
            self.derived["touches", with_needs] = self._locate(stores, with_needs)
        return self.derived["touches", with_needs]

    def combs(self, stores: Stores) -> list[dict[Store, Comb]]:
        return [{stores.of(buffer): comb for buffer, comb in combs.items()} for combs in self.case.combs]

    def scalars_among(self, args: tuple) -> list[Any]:
        """The objects that a call passes for the kernel's scalars, of which tracked floats carry a gradient."""
        return [get(args) for get in self.instance.trace.scalars.values()]

    def array_of(self, buffer: Buffer) -> arrays.Array | None:
        """The array behind an array argument or its gradient. None for any other buffer."""
        if buffer.space is not Space.ARRAY:
            return None
        if buffer in self.arrays:
            return self.arrays[buffer]
        owner = next(array.owner for primal, array in self.arrays.items() if primal.grad is buffer)
        gradient = arrays.gradient_of(owner)
        if gradient is None or gradient.shape != owner.shape or gradient.dtype != owner.dtype:
            reason = (
                f"`{self.instance.name}` needs `{buffer.name}`, and the array has no gradient of its shape and type."
            )
            raise OptionError(reason, self.instance.where, "Create it with needs_grad=True, or requires_grad=True.")
        return arrays.describe(gradient, self.instance.device.is_cpu)

    def with_gradients(self, wanted: Any = None) -> dict[Any, Any]:
        """Its bindings, with the gradients that its arrays have now, or with those among `wanted`."""
        gradients = [buffer.grad for buffer in self.arrays if buffer.grad and (wanted is None or buffer.grad in wanted)]
        found = {buffer: array.span for buffer in gradients if (array := self.array_of(buffer))}
        return self.bindings | found if found else self.bindings

    def _locate(self, stores: Stores, with_needs: bool) -> Touches:
        of, array_of, footprint = stores.of, self.array_of, self.case.footprint
        kinds = footprint if with_needs else footprint[:2]
        if self.has_external:
            return Touches(*[[stores.part(b, array_of(b), box, op) for b, box, op in parts] for parts in kinds])
        located = {buffer: of(buffer, array_of(buffer)) for buffer in {part[0] for parts in kinds for part in parts}}
        return Touches(*[[(located[buffer], box, op) for buffer, box, op in parts] for parts in kinds])
