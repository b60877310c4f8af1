"""Clears, saves and restores whole fields and arrays, with commands and room that serve again and again."""

import math
from collections.abc import Hashable

from ti_adstack.executor.commands import Command, chained
from ti_adstack.host import fields, state, twins
from ti_adstack.host.stores import HostStore
from ti_adstack.ir.nodes import Buffer
from ti_adstack.ir.types import BY_NAME
from ti_adstack.memory.dense import DenseMemory, Direction, row_major
from ti_adstack.memory.snapshots import Snapshot
from ti_adstack.memory.spans import Span, allocate_on_host


class Movers:
    """Fields that share their cells are moved together, which for a matrix field is several times as fast."""

    def __init__(self) -> None:
        self._units: dict[HostStore, Hashable] = {}
        self._clearings: dict[Hashable, Command] = {}
        self._copies: dict[Hashable, tuple[Command, Command]] = {}

    def unit(self, store: HostStore) -> Hashable:
        """A key that is equal for all the stores that `save` and `clear_unit` move together."""
        if store.array:
            return store
        if store not in self._units:
            self._units[store] = _packed_node(store.buffer) or store
        return self._units[store]

    def clear(self, store: HostStore) -> None:
        if store.array:
            return twins.clearing(store)()
        if store not in self._clearings:
            self._clearings[store] = twins.clearing(store)
        self._clearings[store]()

    def clear_unit(self, twin: HostStore) -> None:
        unit = self.unit(twin)
        if not isinstance(unit, tuple):
            return self.clear(twin)
        if unit not in self._clearings:
            self._clearings[unit] = _moving(Direction.CLEAR, unit, None)
        self._clearings[unit]()

    def save(self, store: HostStore) -> Command:
        """Saves a store's unit. Returns the command that puts it back, which is good until the unit is next saved."""
        if store.array or not store.restores_from_spans:
            snapshot = Snapshot()
            snapshot.save(store, store.whole)
            return chained(snapshot.restoring())
        unit = self.unit(store)
        if unit not in self._copies and isinstance(unit, tuple):
            room = allocate_on_host(BY_NAME["u8"], unit[1])
            self._copies[unit] = _moving(Direction.SAVE, unit, room), _moving(Direction.RESTORE, unit, room)
        elif unit not in self._copies:
            copy = store.copy(store.whole)
            self._copies[unit] = copy.save, copy.restore
        save, restore = self._copies[unit]
        save()
        return restore


def _packed_node(buffer: Buffer) -> tuple[int, int] | None:
    """The address and the bytes of a field and its neighbours, if they lie end to end in the host's memory."""
    if buffer.layout is None or not state.device().is_cpu:
        return None
    snode = buffer.handle.snode
    node = snode.parent
    if node.type.name != "dense" or node.parent.type.name != "root":
        return None
    if not all(node.get_ch(k).is_place() for k in range(node.get_num_ch())):
        return None
    start = buffer.handle.address - snode.offset_bytes_in_parent_cell
    return start, math.prod(fields.shape_of(node)) * node.cell_size_bytes


def _moving(direction: Direction, unit: tuple[int, int], room: Span | None) -> Command:
    start, size = unit
    return DenseMemory(start, 1, [size], row_major([size]), state.device().threads).copy(direction, ((0, size),), room)
