"""One launch of a kernel as an operation.

The kernel sees aliases of the framework's arrays, whose gradients are ours alone, and writes only to the results.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ti_adstack.compile.instance import Instance
from ti_adstack.compile.model import Case
from ti_adstack.compile.scalars import NO_SCALARS, Scalars
from ti_adstack.errors import AdstackError, UnsupportedError, calling_line
from ti_adstack.host import kernels, state
from ti_adstack.interop.constants import Constants, Values
from ti_adstack.interop.operations import Array, Memory, Needs, Result, Seed
from ti_adstack.ir.nodes import Buffer, Space
from ti_adstack.launch.backward import Backward
from ti_adstack.launch.forward import Forward
from ti_adstack.launch.launch import Launch
from ti_adstack.launch.records import NOTHING, Recorded, Seeds
from ti_adstack.launch.templates import Template
from ti_adstack.memory.spans import Span
from ti_adstack.session.dispatch import dispatcher
from ti_adstack.session.scripts import key_of

_MOST_PLANS = 256


@dataclasses.dataclass(eq=False)
class _Plan:
    """What the launches with the same shapes and integers have in common."""

    needs: Needs
    on_entry: set[int]  # the inputs that the adjoint must find as they were before
    constants: Constants | None
    # Once a launch has shown that the next differs only in its addresses and its floats.
    forward: Template | None = None
    backward: Template | None = None


@dataclasses.dataclass(eq=False)
class Signature:
    """What the calls with the same types and templates have in common. Inputs go by their position among the inputs."""

    instance: Instance
    is_compiled: Callable[[], bool]
    places: Sequence[int]  # of the inputs among the kernel's parameters
    buffers: dict[Buffer, int]
    written: list[int]
    results: list[Result]  # of those, without their shapes
    returned: list[Result]
    with_gradient: set[int]
    numbers: list[int]  # the inputs that are passed by value
    scalars: Scalars
    sources: list[tuple[int, int]]  # of each of `scalars.arguments`: its input, and its place in the flattened input
    may_need: Needs

    def __post_init__(self) -> None:
        self.plans: dict[tuple, _Plan] = {}
        self.runtime, self._launches = state.runtime(), dispatcher.registry.launches
        self.integers = [param for param in self.instance.trace.scalars if not param.type.is_float]
        self.arrays = [n for n in range(len(self.places)) if n not in self.numbers]
        self.only_read = [n for n in self.arrays if n not in self.written]
        self.without_gradient = [m for m, result in enumerate(self.results + self.returned) if not result.has_gradient]

    @property
    def is_current(self) -> bool:
        return dispatcher.registry.launches is self._launches and self.is_compiled()


class _Kept(NamedTuple):
    constants: Values | None
    recorded: Recorded
    recorder: tuple[Case, Forward] | None

    @property
    def nbytes(self) -> int:
        return self.recorded.nbytes + (self.constants.nbytes if self.constants else 0)


class KernelOperation:
    __slots__ = ("_args", "_signature", "name", "wanted", "without_gradient")

    def __init__(self, signature: Signature, args: tuple, wanted: Sequence[bool]) -> None:
        self._signature, self._args, self.name, self.wanted = signature, args, signature.instance.name, wanted
        self.without_gradient: Sequence[int] = signature.without_gradient

    @property
    def key(self) -> Hashable:
        return self._signature, key_of(self._args)

    @property
    def outline(self) -> str:
        signature = self._signature
        return repr((signature.written, [tuple(result) for result in signature.returned], self.wanted))

    @property
    def may_draw(self) -> bool:
        return self._signature.instance.model({}, repeatable=False).draws

    @property
    def may_keep(self) -> bool:
        signature = self._signature
        model = signature.instance.model({}, False, signature.scalars)
        may_record = model.leaves_records or not model.read.isdisjoint(model.written)
        return any(self.wanted) and (may_record or model.draws or bool(signature.instance.trace.fields))

    @property
    def may_need(self) -> Needs:
        return self._signature.may_need

    def is_by_value(self, position: int) -> bool:
        return position in self._signature.numbers

    def results(self, inputs: Sequence[Array]) -> list[Result]:
        signature = self._signature
        written = zip(signature.written, signature.results, strict=True)
        return [Result(inputs[n].shape, kind[1], kind[2]) for n, kind in written] + signature.returned

    def require_gradient(self, position: int) -> None:
        signature = self._signature
        if any(n == position and not buffer.grad for buffer, n in signature.buffers.items()):
            name = signature.instance.kernel.arguments[signature.places[position]].name
            reason = f"argument `{name}` of `{self.name}` needs a gradient, and is declared with needs_grad=False."
            raise UnsupportedError(reason, calling_line(), "Change the declaration, or cut the gradient of the array.")

    def run(self, memory: Memory, inputs: Sequence[Array], outputs: Sequence[Array], seed: Seed) -> tuple[Any, Needs]:
        signature, arrays = self._signature, list(inputs)
        self._require_fields()
        for n in signature.only_read:
            arrays[n] = memory.packed(arrays[n])
        for n, output in zip(signature.written, outputs, strict=False):
            memory.assign(output, inputs[n])
            arrays[n] = output
        args, numbers, key = self._numbers(inputs, [array.shape for array in inputs])
        plan, recorded, recorder = signature.plans.get(key), NOTHING, None
        if plan and plan.forward:
            for buffer, n in signature.buffers.items():
                numbers[buffer] = Span(arrays[n], memory.address(arrays[n]))
            plan.forward.run(numbers)
        else:
            launch = self._launch(memory, args, arrays, [None] * len(arrays))
            forward = Forward(launch, any(self.wanted), keeps_records=any(self.wanted))
            plan = plan or self._plan(key, launch)
            with kernels.unobserved():
                if forward.is_recording:
                    seeds = Seeds(seed()).next() if launch.case.model.draws else {}
                    recorded = forward.recorder(launch, (), None)[0](seeds, True, None)
                    recorder = launch.case, forward
                else:
                    forward.once(launch)()
            if self._is_template(launch, forward) and not signature.returned:
                plan.forward = Template.of_forward(launch, forward)
            returned = [forward.result] if len(signature.returned) == 1 else forward.result or ()
            for output, value in zip(outputs[len(signature.written) :], returned, strict=True):
                memory.assign(output, value.to_numpy() if hasattr(value, "to_numpy") else value)
        if not (plan.constants or recorder) or not any(self.wanted):
            return None, plan.needs
        return _Kept(plan.constants.now() if plan.constants else None, recorded, recorder), plan.needs

    def pull(
        self,
        memory: Memory,
        kept: _Kept | None,
        inputs: Sequence[Array | None],
        outputs: Sequence[Array | None],
        cotangents: Sequence[Array | None],
        gradients: Sequence[Array | None],
        layouts: Sequence[tuple[Sequence[int], Any]],
    ) -> None:
        signature, arrays, adjoints = self._signature, list(inputs), list(gradients)
        self._require_fields()
        args, numbers, key = self._numbers(inputs, [shape for shape, _ in layouts])
        plan = signature.plans.get(key)
        for n in signature.arrays:
            is_given = arrays[n] is not None and n not in signature.written
            arrays[n] = memory.packed(arrays[n]) if is_given else memory.empty(*layouts[n])
            if n in signature.with_gradient and adjoints[n] is None:
                adjoints[n] = memory.empty(*layouts[n])
        given = dict(zip(signature.written, cotangents, strict=False))
        for n, adjoint in enumerate(adjoints):
            if adjoint is not None:  # the adjoint of a store clears its gradient, so a cotangent is copied
                memory.assign(adjoint, 0 if given.get(n) is None else given[n])
        plan = plan or self._plan(key, self._launch(memory, args, arrays, adjoints))
        for m, n in enumerate(signature.written):
            if n in plan.on_entry:
                memory.assign(arrays[n], inputs[n])
            elif m in plan.needs.outputs:
                arrays[n] = memory.packed(outputs[m])
        if plan.backward:
            for buffer, n in signature.buffers.items():
                numbers[buffer] = Span(arrays[n], memory.address(arrays[n]))
                if buffer.grad:
                    numbers[buffer.grad] = Span(adjoints[n], memory.address(adjoints[n]))
            adjoint = functools.partial(plan.backward.run, numbers)
        else:
            launch = self._launch(memory, args, arrays, adjoints)
            returned = cotangents[len(signature.written) :]
            adjoint = functools.partial(self._run_adjoint, memory, launch, plan, kept, returned, gradients)
        kept.constants.around(adjoint) if kept and kept.constants else adjoint()
        dispatcher.log.launches[signature.instance] += 1

    def _run_adjoint(
        self,
        memory: Memory,
        launch: Launch,
        plan: _Plan,
        kept: _Kept | None,
        returned: Sequence[Array | None],
        gradients: Sequence[Array | None],
    ) -> None:
        signature = self._signature
        if kept and kept.recorder:
            launch.case, forward = kept.recorder  # for which two arrays may have been one and the same
        else:
            forward = Forward(launch, is_taped=True)
        if launch.case.model.is_native and not memory.serves_taichis_adjoint:
            reason = f"`{self.name}` uses Taichi's own adjoint, which cannot reach the gradients of these arrays."
            raise UnsupportedError(reason, launch.instance.where, "Use fields, with `inputs=` and `outputs=`.")
        backward = Backward(launch, forward, launch.instance.options.budget)
        backward.compile()
        if launch.scalars and signature.scalars.returned:
            pairs = (pair for pair in zip(signature.returned, returned, strict=True) if pair[0].has_gradient)
            seeds = [np.zeros(result.shape) if value is None else value.tolist() for result, value in pairs]
            launch.scalars.seed(np.concatenate([np.ravel(seed) for seed in seeds]).tolist())
        with kernels.unobserved():
            backward.command(kept.recorded if kept else NOTHING, False, dispatcher.log.note)()
        if self._is_template(launch, forward):
            plan.backward = Template.of_backward(backward)
        found: dict[int, np.ndarray] = {}
        for (n, element), value in zip(signature.sources, launch.scalars.take() if launch.scalars else (), strict=True):
            found.setdefault(n, np.zeros(gradients[n].shape)).flat[element] = value  # type: ignore[union-attr]
        for n, values in found.items():
            memory.assign(gradients[n], values)

    def _numbers(self, inputs: Sequence[Any], shapes: Sequence[Any]) -> tuple[tuple, dict[Any, Any], tuple]:
        """The arguments with those that are passed by value in place, the scalars among them, and the plan's key."""
        signature, args = self._signature, self._args
        if signature.numbers:
            filled = list(args)
            for n in signature.numbers:
                filled[signature.places[n]] = np.array(inputs[n].tolist()) if inputs[n].ndim else inputs[n].tolist()
            args = tuple(filled)
        numbers = signature.instance.binder.numbers(args)
        return args, numbers, (*shapes, *[numbers[param] for param in signature.integers])

    def _launch(self, memory: Memory, args: tuple, arrays: Sequence[Array], adjoints: Sequence[Any]) -> Launch:
        signature, filled = self._signature, list(args)
        for n in signature.arrays:
            filled[signature.places[n]] = memory.alias(arrays[n], n in signature.with_gradient, adjoints[n])
        kernels.check_arguments(signature.instance.kernel, tuple(filled))
        launch = Launch(signature.instance, tuple(filled))
        return launch if signature.scalars == NO_SCALARS else launch.with_scalar_gradients(signature.scalars)

    def _plan(self, key: tuple, launch: Launch) -> _Plan:
        signature, footprint = self._signature, launch.case.footprint
        needs = [*footprint.needs_on_entry, *footprint.needs_on_exit] if any(self.wanted) else []
        # Arrays that were one and the same in this launch may differ in the next.
        merged = {n for buffer, n in signature.buffers.items() if self._is_merged(launch, buffer)}
        needed = merged | {signature.buffers[part.buffer] for part in needs if part.buffer in signature.buffers}
        on_entry = {signature.buffers[part.buffer] for part in footprint.needs_on_entry}
        outputs = [m for m, n in enumerate(signature.written) if n in needed - on_entry]
        inputs = {*signature.numbers, *on_entry, *needed.difference(signature.written)}
        fields = [part for part in needs if part.buffer.space in (Space.FIELD, Space.STRUCTURE)]
        if len(signature.plans) >= _MOST_PLANS:
            del signature.plans[next(iter(signature.plans))]
        plan = signature.plans[key] = _Plan(Needs(sorted(inputs), outputs), on_entry, Constants.of(fields))
        return plan

    def _is_template(self, launch: Launch, forward: Forward) -> bool:
        is_plain = forward.choice.is_ours and not forward.is_recording and not launch.scalars
        return is_plain and not any(self._is_merged(launch, buffer) for buffer in launch.arrays)

    @staticmethod
    def _is_merged(launch: Launch, buffer: Buffer) -> bool:
        key = launch.arrays[buffer].key
        return not buffer.grad and sum(not b.grad and array.key == key for b, array in launch.arrays.items()) > 1

    def _require_fields(self) -> None:
        signature = self._signature
        if signature.runtime is not state.runtime():
            reason = f"ti.init or ti.reset was called after `{self.name}` was called, or traced, and before this pass."
            raise AdstackError(reason, calling_line(), "Call backward() first, and compile again after ti.init.")
        if any(field.handle.tree.destroyed for field in signature.instance.trace.fields):
            raise AdstackError(f"`{self.name}` uses a field whose SNode tree was destroyed.", signature.instance.where)
