"""Saves and restores parts of users' memory with Taichi kernels, on a GPU and for sparse and quantised fields.

Boxes count from zero and are run-time arguments, so a field is compiled for once. Restore a sparse tree's structure
first and its values second.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs
# (Taichi takes a return annotation, even None, for a type to return.)

import functools
import math
from typing import Any

import taichi as ti

from ti_adstack.executor.commands import Command
from ti_adstack.host import arrays, direct_copies, sparse_copies, state
from ti_adstack.host.storage import (
    Array,
    Axes,
    Int,
    Static,
    Storage,
    at,
    cast_like,
    holding_type,
    in_kernels,
    per_axis,
    pick,
    quick_launcher,
    unflatten,
)
from ti_adstack.ir.nodes import Buffer
from ti_adstack.memory.spans import Span
from ti_adstack.memory.stores import Saved
from ti_adstack.passes.analysis.boxes import Box


def transfer(buffer: Buffer, array: arrays.Array | None, box: Box, packed: Span, restoring: bool) -> Command:
    """Between a box of a dense field or an ndarray, and its elements in row-major order."""
    offsets = _offsets(buffer, array)
    starts = per_axis([start + offset for (start, _), offset in zip(box, offsets, strict=True)])
    extents = [max(end - start, 0) for start, end in box]
    arguments = (starts, per_axis(extents), math.prod(extents), packed.owner, packed.offset, restoring)
    if array:
        return lambda: _copy_ndarray(array.owner, len(array.owner.shape), len(box), *arguments)
    return functools.partial(_copy_field, buffer.handle.field, *arguments)


def scatter(buffer: Buffer, array: arrays.Array | None, values: Span, indices: Span, count: int) -> Command:
    """`indices` has a row for each value, whose first entry is negative if there is no value."""
    offsets = _offsets(buffer, array)
    arguments = (count, values.owner, values.offset, indices.owner, indices.offset)
    if array:
        return lambda: _scatter_ndarray(array.owner, len(array.owner.shape), len(offsets), *arguments)
    return functools.partial(_scatter_field, buffer.handle.field, offsets, *arguments)


def save_field(buffer: Buffer, box: Box) -> Saved:
    """It serves sparse and quantised fields too."""
    if not buffer.container:
        return _SavedBox(buffer, box)
    leaf = direct_copies.layout_of(buffer)
    return direct_copies.SavedValues(leaf, box) if leaf else sparse_copies.SavedValues(buffer.handle.snode, box)


def save_structure(structure: Buffer) -> Saved:
    layout = direct_copies.layout_of(structure)
    return direct_copies.SavedStructure(layout) if layout else sparse_copies.SavedStructure(structure)


def _offsets(buffer: Buffer, array: arrays.Array | None) -> tuple[int, ...]:
    return (0,) * len(array.shape) if array else buffer.handle.offsets


class _SavedBox:
    def __init__(self, buffer: Buffer, box: Box) -> None:
        count = math.prod(max(end - start, 0) for start, end in box)
        saved = Storage(holding_type(buffer.handle.snode.data_type()), count)
        self.nbytes, self.restore = saved.nbytes, transfer(buffer, None, box, Span(saved.array), True)
        transfer(buffer, None, box, Span(saved.array), False)()


@ti.func
def _transfer(element: Static, saved: Static, restoring: Static):
    if ti.static(restoring):
        element = cast_like(saved, element)
    else:
        saved = cast_like(element, saved)


@in_kernels
def _element(array: Any, index: Any, outer: int, rank: int) -> Any:
    """The last axes of `index` are those of a vector or matrix element."""
    element = at(array, pick(index, 0, outer))
    return element if outer == rank else at(element, pick(index, outer, rank))


@in_kernels
def _workers(count: Any) -> Any:
    """On a GPU, a range that is not constant would take a launch of its own to work out."""
    device = state.device()
    return count if device.is_cpu else device.threads


@in_kernels
def _turns(count: Any, worker: Any) -> Any:
    return (count - 1 - worker) // _workers(count) + 1


@quick_launcher
def _copy_field(field: Static, start: Axes, extents: Axes, count: Int, saved: Array, first: Int, restoring: Static):
    rank = ti.static(len(field.shape))
    for worker in range(_workers(count)):
        for turn in range(_turns(count, worker)):
            k = turn * _workers(count) + worker
            index = unflatten(k, start, extents, rank)
            _transfer(field[pick(index, 0, rank)], saved[first + k], restoring)


@quick_launcher
def _copy_ndarray(
    array: Array,
    outer: Static,
    rank: Static,
    start: Axes,
    extents: Axes,
    count: Int,
    saved: Array,
    first: Int,
    restoring: Static,
):
    for worker in range(_workers(count)):
        for turn in range(_turns(count, worker)):
            k = turn * _workers(count) + worker
            index = unflatten(k, start, extents, rank)
            _transfer(_element(array, index, outer, rank), saved[first + k], restoring)


@quick_launcher
def _scatter_field(field: Static, offsets: Static, count: Int, values: Array, first: Int, indices: Array, row: Int):
    rank = ti.static(len(offsets))
    for k in range(count):
        if indices[row + k * rank] >= 0:
            index = ti.Vector([indices[row + k * rank + axis] + offsets[axis] for axis in range(rank)])
            _transfer(field[index], values[first + k], True)


@quick_launcher
def _scatter_ndarray(
    array: Array, outer: Static, rank: Static, count: Int, values: Array, first: Int, indices: Array, row: Int
):
    for k in range(count):
        if indices[row + k * rank] >= 0:
            index = ti.Vector([indices[row + k * rank + axis] for axis in range(rank)])
            _transfer(_element(array, index, outer, rank), values[first + k], True)
