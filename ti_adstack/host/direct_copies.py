"""Saves and restores sparse trees with machine code of our own, where their layout is known.

It keeps to what `sparse_copies` does with Taichi's kernels, and compiles nothing.
"""

import ctypes
import functools
from array import array
from ctypes import c_char_p, c_int32, c_int64, c_uint64, c_void_p
from typing import Any

from ti_adstack.executor.commands import NativeCommand
from ti_adstack.host import storage, tree_layouts
from ti_adstack.host.tree_layouts import MOST_AXES, LevelLayout
from ti_adstack.ir.nodes import Buffer
from ti_adstack.memory.spans import Span, out_of_memory
from ti_adstack.passes.analysis.boxes import Box


class _Bytes(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_int64), ("capacity", c_int64), ("has_failed", ctypes.c_bool))


class _Box(ctypes.Structure):
    _fields_ = (("leaf", c_uint64), ("start", c_int32 * MOST_AXES), ("end", c_int32 * MOST_AXES))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "save_structure": (ctypes.POINTER(_Bytes), c_void_p),
    "restore_structure": (None, c_void_p, c_char_p),
    "save_values": (ctypes.POINTER(_Bytes), c_void_p, ctypes.POINTER(_Box)),
    "clear_values": (None, c_void_p, ctypes.POINTER(_Box), c_int32),
    "restore_values": (c_int64, c_void_p, ctypes.POINTER(_Box), c_char_p, c_int64, c_int32),
    "annex_saved": (None, c_void_p, c_void_p, c_char_p, c_int64),
    "move_gradients": (None, c_void_p, c_void_p, c_int32),
}


@functools.cache
def _function(name: str) -> Any:
    return ctypes.PYFUNCTYPE(*_SIGNATURES[name])(tree_layouts.library()[f"adstack_{name}"])


def layout_of(buffer: Buffer) -> LevelLayout | None:
    """The layout of a sparse field or structure. None if only Taichi's kernels can serve it."""
    return tree_layouts.of_buffer(buffer) if storage.is_on_host() else None


class SavedValues:
    """The elements of a box that are not zero."""

    def __init__(self, leaf: LevelLayout, box: Box) -> None:
        self._leaf, self._box = leaf, _Box(leaf.address)
        spans = dict(zip(leaf.level.axes, box, strict=True))
        for axis in range(leaf.level.rank):
            self._box.start[axis], self._box.end[axis] = spans.get(axis, (0, 1))
        self._bytes = _taken(_function("save_values")(leaf.address, self._box))
        self.nbytes = len(self._bytes)

    def restore(self) -> None:
        _function("restore_values")(self._leaf.address, self._box, self._bytes, self.nbytes, True)

    def restore_where_there_is_memory(self) -> bool:
        """Activates nothing. Returns whether any value is left over."""
        return _function("restore_values")(self._leaf.address, self._box, self._bytes, self.nbytes, False) > 0

    def add_rest_to(self, annex: Buffer) -> None:
        own = layout_of(annex)
        assert own
        _function("annex_saved")(own.address, self._leaf.address, self._bytes, self.nbytes)


class SavedStructure:
    def __init__(self, layout: LevelLayout) -> None:
        self._top = layout.top
        self._bytes = _taken(_function("save_structure")(self._top.address))
        self.nbytes = len(self._bytes)

    def restore(self) -> None:
        _function("restore_structure")(self._top.address, self._bytes)


def clear(leaf: LevelLayout, only_inactive: bool = False) -> None:
    """Zeroes a sparse field, and activates and deactivates nothing."""
    _function("clear_values")(leaf.address, None, only_inactive)


def scatter(leaf: LevelLayout, values: Span, indices: Span, count: int) -> NativeCommand:
    """`indices` has a row for each value, whose first entry is negative if there is no value."""
    axes, code = leaf.level.axes, tree_layouts.library()["adstack_restore_trail"]
    words = array("Q", [code, 0, 0, leaf.address, values.address, indices.address, count, len(axes), *axes])
    return NativeCommand(words, (leaf, values, indices))


def move_gradients(annex: LevelLayout, gradient: LevelLayout, move: int) -> None:
    _function("move_gradients")(annex.address, gradient.address, move)


def _taken(pointer: Any) -> bytes:
    saved = pointer.contents
    if saved.has_failed:
        raise out_of_memory(2 * saved.capacity)
    return bytes((ctypes.c_char * saved.size).from_address(saved.data)) if saved.size else b""
