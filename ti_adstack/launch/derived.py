"""The launch of a derived kernel with the arguments of another launch."""

import copy
from collections.abc import Callable

from ti_adstack.compile.derived import DerivedInstance, Home, Views, twin_of_array
from ti_adstack.compile.model import Model
from ti_adstack.host.arrays import Array
from ti_adstack.host.stores import HostStore, Stores
from ti_adstack.ir.nodes import Buffer, Op, Space
from ti_adstack.ir.ops import Load, Write
from ti_adstack.launch.launch import Launch
from ti_adstack.passes.analysis import flow
from ti_adstack.passes.analysis.activity import differentiable_sources


def derive(launch: Launch, instance: DerivedInstance) -> Launch:
    if instance in launch.derived:
        return launch.derived[instance]
    model = instance.model(launch.arrays, False)
    other = copy.copy(launch)
    other.instance, other.is_replayed, other.derived, other.untaped = instance, False, {}, None
    other.case, other.changes_gradients = model.case(launch.bindings), model.changes_gradients
    if launch.arrays:
        homes = instance.views.homes
        used = [part for buffer in model.touched if buffer.space is Space.ARRAY for part in (buffer, buffer.grad)]
        wanted = [buffer for buffer in used if buffer and buffer not in launch.arrays]
        found = {b: array_at(launch, homes.get(b, Home(b)), instance.views) for b in wanted}
        other.arrays = launch.arrays | {buffer: array for buffer, array in found.items() if array}
        other.bindings = launch.bindings | {buffer: array.span for buffer, array in other.arrays.items()}
    launch.derived[instance] = other
    return other


def array_at(launch: Launch, home: Home, views: Views) -> Array | None:
    """The array argument, or its twin, that `home` names. None for a field."""
    array = launch.array_of(home.buffer)
    return views.twins.array(array, home.layer) if array and home.layer else array


def store_at(launch: Launch, home: Home, views: Views, stores: Stores) -> HostStore:
    array = array_at(launch, home, views)
    if array is None:
        return stores.of(views.memory(home))
    return stores.of(twin_of_array(home) if home.layer else home.buffer, array)


def flows(model: Model) -> list[tuple[Op, set[Buffer]]]:
    """Each write of a float, with the buffers from which a derivative would reach it."""
    return model.remember(flows, _flows, model)


def returns_from(model: Model, moves: Callable[[Buffer], bool]) -> bool:
    """Whether it returns a float that depends on such a buffer."""
    return any(op.buffer in model.lowered.returned and any(map(moves, sources)) for op, sources in flows(model))


def _flows(model: Model) -> list[tuple[Op, set[Buffer]]]:
    found: list[tuple[Op, set[Buffer]]] = []
    for op in model.lowered.program.body.walk():
        if isinstance(op, Write) and op.buffer.type.is_float:
            sources = (value.op for value in flow.closure(op.args[-1:], differentiable_sources))
            found.append((op, {load.buffer for load in sources if isinstance(load, Load) and not load.detached}))
    return found
