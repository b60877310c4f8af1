"""Finds the allocated cells of a sparse tree, level by level, in time and memory that follow the box asked for.

A struct-for will not do: it visits the whole tree, and it skips inactive bitmasked cells, which still hold data.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import taichi as ti
from taichi.lang.snode import SNode

from ti_adstack.host import fields
from ti_adstack.host.storage import (
    Array,
    Axes,
    Int,
    Static,
    Storage,
    at,
    cast_like,
    in_kernels,
    launcher,
    per_axis,
    unflatten,
)
from ti_adstack.ir.types import I32
from ti_adstack.passes.analysis.boxes import Box

ALLOCATING = ("pointer", "dynamic")


@dataclasses.dataclass(unsafe_hash=True)
class Level:
    """A node of a tree. Its cells have a coordinate on every axis that the tree uses."""

    id: int
    node: Any = dataclasses.field(compare=False)

    @functools.cached_property
    def kind(self) -> str:
        return self.node.type.name

    @functools.cached_property
    def snode(self) -> Any:
        return SNode(self.node)

    @functools.cached_property
    def path(self) -> list["Level"]:
        """The levels above, topmost first."""
        parent = self.node.parent
        return [] if parent.type.name == "root" else [*(above := level_of(parent)).path, above]

    @functools.cached_property
    def below(self) -> list["Level"]:
        children = [level_of(self.node.get_ch(k)) for k in range(self.node.get_num_ch())]
        return [level for child in children for level in (child, *child.below)]

    @functools.cached_property
    def owner(self) -> "Level | None":
        """The nearest level above that allocates memory."""
        return next((level for level in reversed(self.path) if level.kind in ALLOCATING), None)

    @functools.cached_property
    def owned(self) -> list["Level"]:
        """The allocating levels of which this is the owner."""
        return [level for level in self.below if level.kind in ALLOCATING and level.owner == self]

    @functools.cached_property
    def masks(self) -> list["Level"]:
        return [level for level in self.path if level.kind == "bitmasked"]

    @functools.cached_property
    def axes(self) -> list[int]:
        """The axes by which Taichi indexes this node."""
        return self.node.get_physical_index_position()[: self.node.num_active_indices()]

    @functools.cached_property
    def list_axes(self) -> list[int]:
        """Of a dynamic node: the axes that pick a list."""
        return self.path[-1].axes if self.path else []

    @functools.cached_property
    def growing_axis(self) -> int | None:
        return next(axis for axis in self.axes if axis not in self.list_axes) if self.kind == "dynamic" else None

    @functools.cached_property
    def rank(self) -> int:
        top = self.path[0] if self.path else self
        return 1 + max(axis for level in (top, *top.below) for axis in level.axes)

    @functools.cached_property
    def shape(self) -> list[int]:
        extents = dict(zip(self.axes, fields.shape_of(self.node), strict=True))
        return [extents.get(axis, 1) for axis in range(self.rank)]

    @functools.cached_property
    def extents(self) -> list[int]:
        """The extents of one node."""
        return self.cells_in(self.path[-1]) if self.path else self.shape

    @functools.cached_property
    def cells(self) -> int:
        """The number of cells in one node."""
        return math.prod(self.extents)

    @functools.cached_property
    def block(self) -> list[int]:
        """The cells in one cell of the owner. A whole dynamic list counts as one."""
        ratios = self.cells_in(self.owner) if self.owner else self.shape
        return [1 if axis == self.growing_axis else ratio for axis, ratio in enumerate(ratios)]

    @property
    def whole(self) -> Box:
        return tuple((0, extent) for extent in self.shape)

    def cells_in(self, above: "Level") -> list[int]:
        return [fine // coarse for fine, coarse in zip(self.shape, above.shape, strict=True)]


def level_of(node: Any) -> Level:
    return Level(node.id, node)


class CellSearch(NamedTuple):
    """The arguments with which a kernel visits the cells of a level that have memory and may lie in a box."""

    level: Level
    owners: Any
    start: list[int]
    end: list[int]
    span: list[int]  # how much of a block the box can cover
    size: int


def search(level: Level, box: Box) -> tuple[CellSearch, Storage]:
    """With the list of the owner's cells that the search reads."""
    if level.owner:
        ratios = zip(box, level.cells_in(level.owner), strict=True)
        owners = _allocated(level.owner, tuple((start // n, -(-end // n)) for (start, end), n in ratios))
    else:
        owners = Storage(I32, 1, level.rank)
    span = [max(min(n, end - start), 0) for n, (start, end) in zip(level.block, box, strict=True)]
    starts, ends = zip(*box, strict=True)
    count = owners.count * math.prod(span)
    return CellSearch(level, owners.array, per_axis(starts), per_axis(ends), per_axis(span), count), owners


def _allocated(level: Level, box: Box) -> Storage:
    candidates, _ = search(level, box)
    found = Storage(I32, _list_allocated(*candidates, Storage(I32, 0, level.rank).array, 0), level.rank)
    _list_allocated(*candidates, found.array, found.count)
    return found


@in_kernels
def candidate(level: Level, owners: Any, start: Any, end: Any, span: Any, k: Any) -> tuple[Any, Any]:
    """The k-th cell of a search, and whether it is in the box."""
    axes = range(level.rank)
    owner = k // functools.reduce(operator.mul, (at(span, axis) for axis in axes))
    corner = [at(owners, owner, axis) * level.block[axis] for axis in axes]
    cell = unflatten(k, [ti.max(corner[axis], at(start, axis)) for axis in axes], span, level.rank)
    within = [cell[a] < ti.min(at(end, a), corner[a] + level.block[a]) for a in axes if a != level.growing_axis]
    return ti.Vector(cell), functools.reduce(operator.and_, within, 1)


@in_kernels
def on_axes(cell: Any, axes: Sequence[int]) -> list[Any]:
    """`ti.activate` warns that a bare variable or component is no i32. It sees the type of a sum."""
    return [at(cell, axis) + 0 for axis in axes]


@in_kernels
def list_length(level: Level, cell: Any) -> Any:
    """`append` goes on counting when a list is full."""
    return ti.min(ti.length(level.snode, on_axes(cell, level.list_axes)), level.shape[level.growing_axis or 0])


@in_kernels
def element(leaf: Level, cell: Any) -> Any:
    handle = fields.catalogue().buffer(leaf.node).handle
    index = [at(cell, axis) + offset for axis, offset in zip(leaf.axes, handle.offsets, strict=True)]
    return at(handle.field, *index)


@in_kernels
def cell_above(level: Level, above: Level, cell: Any) -> list[Any]:
    return [at(cell, axis) // ratio for axis, ratio in enumerate(level.cells_in(above))]


@ti.func
def store(place: Static, value: Static):
    place = cast_like(value, place)


@ti.func
def has_all_bits(leaf: Static, cell: Static):
    is_active = 1
    for mask in ti.static(leaf.masks):
        if not ti.is_active(mask.snode, on_axes(cell_above(leaf, mask, cell), mask.axes)):
            is_active = 0
    return is_active


@in_kernels
def cell_of(leaf: Level, index: Any) -> Any:
    """The cell of an index that counts from zero."""
    return ti.Vector([at(index, leaf.axes.index(axis)) if axis in leaf.axes else 0 for axis in range(leaf.rank)])


@in_kernels
def is_active(leaf: Level, cell: Any) -> Any:
    return _is_open(leaf, next(level for level in reversed(leaf.path) if level.kind != "dense"), cell)


@in_kernels
def has_memory(leaf: Level, cell: Any) -> Any:
    return _is_open(leaf, leaf.owner, cell) if leaf.owner else 1


def _is_open(leaf: Level, gate: Level, cell: Any) -> Any:
    above = cell_above(leaf, gate, cell)
    if gate.growing_axis is not None:
        return above[gate.growing_axis] < list_length(gate, above)
    return ti.is_active(gate.snode, on_axes(above, gate.axes))


@ti.func
def note(cell: Static, found: Static, slot: Static):
    for axis in ti.static(range(cell.n)):
        found[slot, axis] = cell[axis]


@launcher
def _list_allocated(
    level: Static, owners: Array, start: Axes, end: Axes, span: Axes, count: Int, found: Array, capacity: Int
) -> Int:
    total = 0
    for k in range(count):
        cell, is_inside = candidate(level, owners, start, end, span, k)
        if is_inside:
            if ti.static(level.kind == "dynamic"):
                axis = ti.static(level.growing_axis)
                for position in range(start[axis], ti.min(list_length(level, cell), end[axis])):
                    cell[axis] = position
                    slot = ti.atomic_add(total, 1)
                    if slot < capacity:
                        note(cell, found, slot)
            elif ti.is_active(level.snode, on_axes(cell, level.axes)):
                slot = ti.atomic_add(total, 1)
                if slot < capacity:
                    note(cell, found, slot)
    return total
