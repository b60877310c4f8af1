"""Saves and restores the values and the structure of sparse trees.

What Taichi does to a cell that it deactivates:

    pointer     Its memory is zeroed and recycled. Blocks that it pointed to in turn are never freed.
    bitmasked   Only its bit is cleared. Reads still see the old data, and a later `+=` starts from it.
    dynamic     A list can only be emptied whole. Its chunks are then zeroed and recycled.

So an element's value is what a read gives: zero if it has no memory, and the old data if only its bit is clear.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from typing import Any

import taichi as ti

from ti_adstack.host import direct_copies, fields, state
from ti_adstack.host.sparse_cells import (
    Level,
    candidate,
    cell_above,
    element,
    has_all_bits,
    has_memory,
    level_of,
    list_length,
    note,
    on_axes,
    search,
    store,
)
from ti_adstack.host.storage import (
    Array,
    Axes,
    Int,
    Static,
    Storage,
    holding_type,
    in_kernels,
    launcher,
    unflatten,
)
from ti_adstack.ir import types
from ti_adstack.ir.nodes import Buffer
from ti_adstack.ir.types import I32
from ti_adstack.passes.analysis.boxes import Box


class SavedValues:
    """The elements of a box that are not zero. A row of `cells` ends with whether the element was active."""

    def __init__(self, node: Any, box: Box) -> None:
        self._level = level = level_of(node)
        spans = dict(zip(level.axes, box, strict=True))
        self._box = tuple(spans.get(axis, (0, 1)) for axis in range(level.rank))
        type, (elements, _) = holding_type(node.data_type()), search(level, self._box)
        count = _gather(*elements, Storage(I32, 0, level.rank + 1).array, Storage(type, 0).array, 0)
        self._cells, self._values = Storage(I32, count, level.rank + 1), Storage(type, count)
        _gather(*elements, self._cells.array, self._values.array, count)
        self.nbytes = self._cells.nbytes + self._values.nbytes

    def restore(self) -> None:
        _clear(*search(self._level, self._box)[0])
        self.write()

    def restore_where_there_is_memory(self) -> bool:
        """Activates nothing. Returns whether any value is left over."""
        _clear(*search(self._level, self._box)[0])
        return _scatter_to_memory(self._level, self._cells.array, self._values.array, self._cells.count) > 0

    def add_rest_to(self, annex: Buffer) -> None:
        _add_rest(self._level, annex.handle.field, self._cells.array, self._values.array, self._cells.count)

    def write(self, within: Level | None = None) -> None:
        """`within` is a dynamic node whose lists must not grow."""
        _scatter(self._level, within, self._cells.array, self._values.array, self._cells.count)


class SavedStructure:
    def __init__(self, structure: Buffer) -> None:
        levels = [level_of(container.handle.ptr) for container in fields.catalogue().containers(structure)]
        self._parts = [_SavedLengths(level) if level.kind == "dynamic" else _SavedBits(level) for level in levels]
        self.nbytes = sum(part.nbytes for part in self._parts)

    def restore(self) -> None:
        # From the top down, since `ti.activate` does not activate the cells above.
        for part in self._parts:
            part.restore()


class _SavedBits:
    """One bit for each cell of a pointer or bitmasked node that has memory."""

    def __init__(self, level: Level) -> None:
        self._cells, owners = search(level, level.whole)
        self._bits = Storage(I32, -(-self._cells.size // 32))
        _read_bits(*self._cells, self._bits.array)
        self.nbytes = owners.nbytes + self._bits.nbytes

    def restore(self) -> None:
        _write_bits(*self._cells, self._bits.array)


class _SavedLengths:
    def __init__(self, level: Level) -> None:
        self._lists, owners = search(level, level.whole)
        self._lengths = Storage(I32, self._lists.size)
        _read_lengths(*self._lists, self._lengths.array)
        self.nbytes = owners.nbytes + self._lengths.nbytes

    def restore(self) -> None:
        level = self._lists.level
        leaves = [leaf for leaf in level.below if leaf.kind == "place"]
        # A list is shortened by emptying it, so what it keeps, gradients too, has to be written again.
        shortening = _count_longer(*self._lists, self._lengths.array) > 0
        kept = [SavedValues(leaf.node, tuple(leaf.whole[axis] for axis in leaf.axes)) for leaf in leaves if shortening]
        _write_lengths(*self._lists, self._lengths.array, leaves[0])
        for values in kept:
            values.write(within=level)


def clear_inactive_gradients() -> None:
    """Clears the gradients in inactive cells, which Taichi skips. They would count again once a cell is written."""
    for gradient in fields.catalogue().masked_gradients:
        if gradient.handle.tree.destroyed:
            continue
        if leaf := direct_copies.layout_of(gradient):
            direct_copies.clear(leaf, only_inactive=True)
        else:
            level = level_of(gradient.handle.snode)
            _clear_inactive(*search(level, level.whole)[0])


# Values


@in_kernels
def _is_nonzero(value: Any) -> Any:
    """Tests the bits, since fast maths may take NaN and denormal numbers for zero."""
    type = state.ir_type(value.ptr.get_rvalue_type())
    return (ti.bit_cast(value, state.taichi_type(types.integer(type.bits))) if type.is_float else value) != 0


@in_kernels
def _keep_bits_as_they_are(leaf: Level) -> None:
    for mask in leaf.masks:
        ti.no_activate(mask.snode)


@launcher
def _gather(
    leaf: Static,
    owners: Array,
    start: Axes,
    end: Axes,
    span: Axes,
    count: Int,
    cells: Array,
    values: Array,
    capacity: Int,
) -> Int:
    total = 0
    for k in range(count):
        cell, is_inside = candidate(leaf, owners, start, end, span, k)
        if is_inside and _is_nonzero(element(leaf, cell)):
            slot = ti.atomic_add(total, 1)
            if slot < capacity:
                note(cell, cells, slot)
                store(values[slot], element(leaf, cell))
                cells[slot, leaf.rank] = has_all_bits(leaf, cell)
    return total


@launcher
def _clear(leaf: Static, owners: Array, start: Axes, end: Axes, span: Axes, count: Int):
    _keep_bits_as_they_are(leaf)
    for k in range(count):
        cell, is_inside = candidate(leaf, owners, start, end, span, k)
        if is_inside:
            store(element(leaf, cell), 0)


@launcher
def _clear_inactive(leaf: Static, owners: Array, start: Axes, end: Axes, span: Axes, count: Int):
    _keep_bits_as_they_are(leaf)
    for k in range(count):
        cell, is_inside = candidate(leaf, owners, start, end, span, k)
        if is_inside and not has_all_bits(leaf, cell):
            store(element(leaf, cell), 0)


@launcher
def _scatter(leaf: Static, within: Static, cells: Array, values: Array, count: Int):
    _keep_bits_as_they_are(leaf)
    for k in range(count):
        cell, is_wanted = ti.Vector([cells[k, axis] for axis in range(leaf.rank)]), True
        if ti.static(isinstance(within, Level)):
            entry = cell_above(leaf, within, cell)
            is_wanted = entry[within.growing_axis] < list_length(within, entry)
        if is_wanted:
            store(element(leaf, cell), values[k])
            if cells[k, leaf.rank]:
                for mask in ti.static(leaf.masks):
                    ti.activate(mask.snode, on_axes(cell_above(leaf, mask, cell), mask.axes))


@launcher
def _scatter_to_memory(leaf: Static, cells: Array, values: Array, count: Int) -> Int:
    _keep_bits_as_they_are(leaf)
    left = 0
    for k in range(count):
        cell = ti.Vector([cells[k, axis] for axis in range(leaf.rank)])
        if has_memory(leaf, cell):
            store(element(leaf, cell), values[k])
        else:
            left += 1
    return left


@launcher
def _add_rest(leaf: Static, annex: Static, cells: Array, values: Array, count: Int):
    for k in range(count):
        cell = ti.Vector([cells[k, axis] for axis in range(leaf.rank)])
        if not has_memory(leaf, cell):
            annex[on_axes(cell, leaf.axes)] += ti.cast(values[k], annex.dtype)


# Structure


@ti.func
def _deactivate(level: Static, cell: Static):
    """What a pointer's cell owns goes first, or it would never be freed."""
    if ti.static(level.kind == "dynamic"):
        ti.deactivate(level.snode, on_axes(cell, level.list_axes))
    elif ti.is_active(level.snode, on_axes(cell, level.axes)):
        for inner in ti.static(level.owned):
            block = ti.static(inner.block)
            for k in range(ti.static(math.prod(block))):
                _deactivate(inner, ti.Vector(unflatten(k, cell * ti.Vector(block), block, inner.rank)))
        ti.deactivate(level.snode, on_axes(cell, level.axes))


@launcher
def _read_bits(level: Static, owners: Array, start: Axes, end: Axes, span: Axes, count: Int, bits: Array):
    for k in range(count):
        cell, _ = candidate(level, owners, start, end, span, k)
        if ti.is_active(level.snode, on_axes(cell, level.axes)):
            bits[k >> 5] |= 1 << (k & 31)


@launcher
def _write_bits(level: Static, owners: Array, start: Axes, end: Axes, span: Axes, count: Int, bits: Array):
    for k in range(count):
        cell, _ = candidate(level, owners, start, end, span, k)
        if bits[k >> 5] >> (k & 31) & 1:
            ti.activate(level.snode, on_axes(cell, level.axes))
        else:
            _deactivate(level, cell)


@launcher
def _read_lengths(level: Static, owners: Array, start: Axes, end: Axes, span: Axes, count: Int, lengths: Array):
    for k in range(count):
        cell, _ = candidate(level, owners, start, end, span, k)
        lengths[k] = list_length(level, cell)


@launcher
def _count_longer(level: Static, owners: Array, start: Axes, end: Axes, span: Axes, count: Int, lengths: Array) -> Int:
    total = 0
    for k in range(count):
        cell, _ = candidate(level, owners, start, end, span, k)
        if list_length(level, cell) > lengths[k]:
            total += 1
    return total


@launcher
def _write_lengths(
    level: Static, owners: Array, start: Axes, end: Axes, span: Axes, count: Int, lengths: Array, leaf: Static
):
    _keep_bits_as_they_are(leaf)
    for k in range(count):
        cell, _ = candidate(level, owners, start, end, span, k)
        length = list_length(level, cell)
        if length > lengths[k]:
            _deactivate(level, cell)
        if length != lengths[k] and lengths[k] > 0:
            # `ti.activate` does not work on a dynamic node. A write to the last entry grows the list.
            cell[level.growing_axis] = lengths[k] - 1
            store(element(leaf, cell * ti.Vector(ti.static(leaf.cells_in(level)))), 0)
