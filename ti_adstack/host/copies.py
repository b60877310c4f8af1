"""Saves and restores parts of users' memory with Taichi kernels, for memory that numpy cannot view.

Boxes count from zero and are run-time arguments, so a field is compiled for once. Restore a sparse tree's structure
first and its values second.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs
# (Taichi takes a return annotation, even None, for a type to return.)

import math
from collections.abc import Callable
from typing import Any

import taichi as ti

from ti_adstack.host import sparse_copies
from ti_adstack.host.storage import (
    Array,
    Axes,
    Box,
    Int,
    Saved,
    Static,
    Storage,
    cast_like,
    holding_type,
    launcher,
    per_axis,
    pick,
    unflatten,
)
from ti_adstack.ir.nodes import Buffer


def save_field(buffer: Buffer, box: Box) -> Saved:
    handle = buffer.handle
    if buffer.container:
        return sparse_copies.SavedValues(handle.snode, box)
    shifted = tuple((start + offset, end + offset) for (start, end), offset in zip(box, handle.offsets, strict=True))
    return _SavedBox(_copy_field, handle.field, handle.snode.data_type(), shifted)


def save_ndarray(ndarray: Any, box: Box) -> Saved:
    """`box` covers the axes of an element too."""
    return _SavedBox(_copy_ndarray, ndarray, ndarray.dtype, box, len(ndarray.shape), len(box))


def save_structure(structure: Buffer) -> Saved:
    return sparse_copies.SavedStructure(structure)


class _SavedBox:
    def __init__(self, copy: Callable[..., None], memory: Any, dtype: Any, box: Box, *ranks: int) -> None:
        extents = [max(end - start, 0) for start, end in box]
        saved = Storage(holding_type(dtype), math.prod(extents))
        self.nbytes, self._copy = saved.nbytes, copy
        starts = per_axis([start for start, _ in box])
        self._arguments = (memory, *ranks, starts, per_axis(extents), saved.count, saved.array)
        copy(*self._arguments, False)

    def restore(self) -> None:
        self._copy(*self._arguments, True)


@ti.func
def _transfer(element: Static, saved: Static, restoring: Static):
    if ti.static(restoring):
        element = cast_like(saved, element)
    else:
        saved = cast_like(element, saved)


@launcher
def _copy_field(field: Static, start: Axes, extents: Axes, count: Int, saved: Array, restoring: Static):
    rank = ti.static(len(field.shape))
    for k in range(count):
        index = unflatten(k, start, extents, rank)
        _transfer(field[pick(index, 0, rank)], saved[k], restoring)


@launcher
def _copy_ndarray(
    array: Array, outer: Static, rank: Static, start: Axes, extents: Axes, count: Int, saved: Array, restoring: Static
):
    for k in range(count):
        index = unflatten(k, start, extents, rank)
        if ti.static(outer == rank):
            _transfer(array[pick(index, 0, rank)], saved[k], restoring)
        else:
            _transfer(array[pick(index, 0, outer)][pick(index, outer, rank)], saved[k], restoring)
