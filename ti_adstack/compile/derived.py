"""A kernel that is compiled for other memory than its own, and perhaps with its tangents."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple, NoReturn

from ti_adstack.capture.lowering import lower
from ti_adstack.capture.trace import CellCall, Trace, walk
from ti_adstack.compile.instance import Instance
from ti_adstack.compile.model import Model
from ti_adstack.compile.runnable import Context
from ti_adstack.compile.scalars import NO_SCALARS, ScalarGradients, with_scalar_gradients
from ti_adstack.errors import UnsupportedError
from ti_adstack.host.arguments import Arrays
from ti_adstack.host.hidden_fields import stored_factors
from ti_adstack.host.twins import Twins
from ti_adstack.ir.nodes import Buffer, Program, Space
from ti_adstack.ir.operators import Word
from ti_adstack.ir.ops import Cell
from ti_adstack.passes import pipeline
from ti_adstack.passes.ad.forward.sweep import with_tangents


class Layer(Word):
    TANGENT = enum.auto()
    SCRATCH = enum.auto()  # of a gradient: takes its place, so that the user's stays as it is
    INNER = enum.auto()  # of a gradient: what it holds for a derivative inside a Tape
    OUTER = enum.auto()  # of a gradient: the Tape's adjoint of that


class Home(NamedTuple):
    """The memory of one of the user's buffers, or one of its twins."""

    buffer: Buffer
    layer: Hashable = None


class Role(NamedTuple):
    """Where a derived kernel finds what belongs to one buffer."""

    value: Home
    gradient: Home | None = None
    tangent: Home | None = None
    tangent_gradient: Home | None = None


class _Cast(NamedTuple):
    """The buffers that play a role."""

    value: Buffer
    tangent: Buffer | None
    # The passes keep up the derivative of whatever has a gradient, so this has one wherever there is a tangent.
    active: Buffer


class Views:
    """The buffers of derived kernels. Kernels that give a buffer the same role share them."""

    def __init__(self, twins: Twins) -> None:
        self.twins = twins
        self.homes: dict[Buffer, Home] = {}
        self._casts: dict[Role, _Cast] = {}

    def memory(self, home: Home) -> Buffer:
        """The buffer of a field, or of its twin, which is made if need be."""
        if home.layer is None:
            return home.buffer
        self.twins.make_fields([home])
        twin = self.twins.fields[home]
        twin.is_gradient = home.layer in (Layer.TANGENT, Layer.SCRATCH) and home.buffer.is_gradient
        return twin

    def cast(self, roles: Mapping[Buffer, Role]) -> dict[Buffer, _Cast]:
        homes = [home for role in roles.values() for home in role if home and home.layer]
        self.twins.make_fields(home for home in homes if home.buffer.space is Space.FIELD)
        for role in roles.values():
            if role not in self._casts:
                value = self._view(role.value, role.gradient)
                tangent = role.tangent and self._view(role.tangent, role.tangent_gradient)
                active = dataclasses.replace(value, grad=tangent) if tangent and not value.grad else value
                self._casts[role] = _Cast(value, tangent, active)
        return {buffer: self._casts[role] for buffer, role in roles.items()}

    def _view(self, home: Home, gradient: Home | None) -> Buffer:
        if home.layer is None and gradient == (home.buffer.grad and Home(home.buffer.grad)):
            return home.buffer
        view = self._buffer(home, is_gradient=False)
        view.grad = gradient and (self._buffer(gradient, is_gradient=True) if gradient.layer else gradient.buffer)
        return view

    def _buffer(self, home: Home, is_gradient: bool) -> Buffer:
        if home.buffer.space is Space.FIELD:
            memory = self.memory(home)
            view = dataclasses.replace(memory, grad=None, original=memory)
        else:
            view = twin_of_array(home) if home.layer else dataclasses.replace(home.buffer, grad=None)
        view.is_gradient |= is_gradient
        self.homes[view] = home
        return view


def twin_of_array(home: Home) -> Buffer:
    buffer, layer = home
    is_gradient = buffer.is_gradient and layer is Layer.TANGENT
    return Buffer(
        f"{buffer.name}.{layer}", buffer.type, buffer.shape, Space.ARRAY, is_gradient=is_gradient, is_hidden=True
    )


class Recipe(NamedTuple):
    """How to derive a kernel: the role of each buffer, and which tangents to compute."""

    title: str  # follows the kernel's name in the report
    role: Callable[[Buffer], Role | None]  # None leaves a buffer as it is
    again: bool = True  # its tangents will be differentiated
    only_tangents: bool = False


class DerivedInstance(Instance):
    """An instance made from another by a `Recipe`. Taichi has no code for it."""

    is_derived = True

    def __init__(self, base: Instance, views: Views, recipe: Recipe) -> None:
        options = base.options
        options = dataclasses.replace(options, strategy="auto") if options.strategy == "native" else options
        super().__init__(base.kernel, None, options, base.scratch, base.seen)
        self.base, self.views, self.recipe = base, views, recipe
        self._trace, self.is_validated, self.warn = base.trace, False, base.warn
        self.name, self.launch_stock = f"{base.name} ({recipe.title})", self._refuse_stock  # type: ignore[assignment]

    def model(self, arrays: Arrays, repeatable: bool, scalars: ScalarGradients = NO_SCALARS) -> Model:
        return super().model({buffer: arrays[buffer] for buffer in self.trace.arrays}, repeatable, scalars)

    def may_write(self, field: Buffer) -> bool:
        return self.base.may_write(self.views.homes.get(field, Home(field)).buffer)

    def _model(
        self, aliases: dict[Buffer, Buffer], scalars: ScalarGradients, repeatable: bool, context: Context
    ) -> Model:
        trace, recipe = self.trace, self.recipe
        arrays = [aliases.get(part, part) for array in trace.arrays for part in (array, array.grad) if part]
        casts = self._cast([*trace.fields, *arrays, *_cleared(trace)])
        active = {buffer: cast.active for buffer, cast in casts.items()}
        lowered = lower(trace, active | {name: active.get(first, first) for name, first in aliases.items()})
        _rebind(lowered.program, active)
        has_tangents = any(cast.tangent for cast in casts.values())
        if has_tangents and scalars != NO_SCALARS:
            raise UnsupportedError("its float arguments and results have no tangents.", self.where)
        lowered = with_scalar_gradients(lowered, scalars)
        # Factors that pass between kernels are followed only to first order.
        stored = stored_factors() if has_tangents and not recipe.again else None
        again = has_tangents and recipe.again
        program, fixes_order = pipeline.prepare(
            lowered.program, repeatable, context.check_bounds, context.options, stored, again
        )
        if has_tangents or recipe.only_tangents:  # which, with none, leaves nothing to do
            by_active = {cast.active: cast for cast in casts.values()}
            # The passes may have added fields of their own, for the splits of stored factors.
            by_active |= self._cast(b for b in program.buffers() if b.is_hidden and b not in by_active)
            tangents = {buffer: cast.tangent for buffer, cast in by_active.items() if cast.tangent}
            program = with_tangents(program, tangents, again, recipe.only_tangents)
            duals = {tangent.original: tangent for tangent in tangents.values() if tangent.original}
            _rebind(program, {buffer: cast.value for buffer, cast in by_active.items()} | duals)
            program = pipeline.prepare_tangents(program, again)
        return Model(lowered, repeatable, context, (program, fixes_order))

    def _cast(self, buffers: Iterable[Buffer]) -> dict[Buffer, _Cast]:
        roles = {buffer: self.recipe.role(buffer) for buffer in buffers if buffer.type.is_float}
        return self.views.cast({buffer: role for buffer, role in roles.items() if role})

    def _refuse_stock(self, args: tuple) -> NoReturn:
        raise UnsupportedError(f"Taichi cannot run `{self.name}`.", self.where)


def _cleared(trace: Trace) -> list[Buffer]:
    return [field for node in walk([trace.body]) if isinstance(node, CellCall) for field in node.fields]


def _rebind(program: Program, buffers: Mapping[Buffer, Buffer]) -> None:
    """Replaces buffers throughout a program, in place."""
    for op in program.body.walk():
        if isinstance(op, Cell):
            op.cleared = tuple(buffers.get(field, field) for field in op.cleared)
        elif op.buffer in buffers:
            op.buffer = buffers[op.buffer]
