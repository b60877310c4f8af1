"""Commands that copy parts of dense memory on the host. csrc/copies.cpp carries them out, or else numpy."""

import ctypes
import enum
import functools
import math
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from ti_adstack.executor.availability import has_machine_code
from ti_adstack.executor.commands import Command, NativeCommand
from ti_adstack.ir.nodes import Digit
from ti_adstack.memory.spans import Span
from ti_adstack.passes.analysis import boxes
from ti_adstack.passes.analysis.boxes import Box

_BYTES_PER_WORKER = 2**19  # fewer take less time than waking a thread does


class Direction(enum.IntEnum):
    SAVE = 0
    RESTORE = 1
    CLEAR = 2


@functools.cache
def _library() -> tuple[Any, Any]:
    from ti_adstack.executor import jit, threads  # llvmlite is slow to load, and a GPU does without it

    return jit.load_helper("copies", ("adstack_copy_box", "adstack_scatter")), threads.pool()


class DenseMemory:
    """Elements whose address is a sum with one term for each axis."""

    def __init__(self, address: int, size: int, shape: Sequence[int], layout: Sequence[Digit], threads: int) -> None:
        """`size` is that of an element, in bytes."""
        self._address, self._size, self._threads = address, size, threads
        self._strides: list[int] = []
        self._offsets: list[np.ndarray | None] = []  # for an axis that is cut into blocks
        for axis, extent in enumerate(shape):
            digits = [digit for digit in layout if digit.axis == axis]
            self._strides.append(sum(digit.stride for digit in digits) * size)
            index = np.arange(extent if len(digits) > 1 else 0, dtype=np.int64)
            terms = [index // d.divisor % (d.modulus or extent) * d.stride * size for d in digits]
            self._offsets.append(np.sum(terms, axis=0) if len(digits) > 1 else None)

    def copy(self, direction: Direction, box: Box, packed: Span | None) -> Command:
        """The command that saves, restores or clears a box. `packed` holds its elements in row-major order."""
        if not has_machine_code():
            return functools.partial(self._copy_with_numpy, direction, box, packed)
        code, pool = _library()
        address, axes = self._address, list[list[int]]()
        for (start, end), stride, offsets in zip(box, self._strides, self._offsets, strict=True):
            if offsets is not None:
                axes.append([end - start, 0, offsets.ctypes.data + 8 * start])
                continue
            address += start * stride
            if axes and not axes[-1][2] and axes[-1][1] == (end - start) * stride:
                axes[-1] = [axes[-1][0] * (end - start), stride, 0]
            elif end - start > 1:
                axes.append([end - start, stride, 0])
        axes = axes or [[1, self._size, 0]]
        workers = max(min(boxes.volume(box) * self._size // _BYTES_PER_WORKER, self._threads, axes[0][0]), 1)
        if workers > 1:
            pool.use_threads(self._threads)
        words = array("Q", [code["adstack_copy_box"], 0, 0, pool.address, pool.run_address, workers, direction])
        words.extend([self._size, address, packed.address if packed else 0, len(axes)])
        words.extend(word for axis in axes for word in axis)
        return NativeCommand(words, (self, packed))

    def scatter(self, values: Span, indices: Span, count: int) -> Command:
        """The command that writes values to scattered elements.

        `indices` has a row for each value, whose first entry is negative if there is no value.
        """
        if not has_machine_code():
            return functools.partial(self._scatter_with_numpy, values, indices, count)
        words = array("Q", [_library()[0]["adstack_scatter"], 0, 0, self._size, self._address, values.address])
        words.extend([indices.address, count, len(self._strides)])
        for stride, offsets in zip(self._strides, self._offsets, strict=True):
            words.extend([0, stride, 0 if offsets is None else offsets.ctypes.data])
        return NativeCommand(words, (self, values, indices))

    def _copy_with_numpy(self, direction: Direction, box: Box, packed: Span | None) -> None:
        if not (count := boxes.volume(box)):
            return
        extents = [end - start for start, end in box]
        index: Any
        if any(offsets is not None for offsets in self._offsets):
            memory, index = self._at(np.ix_(*[np.arange(start, end, dtype=np.int64) for start, end in box]))
        else:
            first = self._address + sum(start * stride for (start, _), stride in zip(box, self._strides, strict=True))
            memory, index = _view(first, self._size, extents, self._strides), ...
        values: Any = 0 if packed is None else _view(packed.address, self._size, [count], [self._size]).reshape(extents)
        if direction is Direction.SAVE:
            np.copyto(values, memory[index])
        else:
            memory[index] = values

    def _scatter_with_numpy(self, values: Span, indices: Span, count: int) -> None:
        rank = len(self._strides)
        rows = _view(indices.address, 4, [count, rank], [4 * rank, 4]).astype(np.int64)
        if (kept := np.flatnonzero((rows[:, :1] >= 0).all(axis=1))).size:
            memory, index = self._at(list(rows[kept].T))
            memory[np.broadcast_to(index, kept.shape)] = _view(values.address, self._size, [count], [self._size])[kept]

    def _at(self, index: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """A view with an element at every byte, and where in it these elements are. `index` has an array per axis."""
        axes = zip(index, self._strides, self._offsets, strict=False)
        places = np.asarray(sum(k * stride if offsets is None else offsets[k] for k, stride, offsets in axes))
        return _view(self._address, self._size, [int(places.max()) + 1], [1]), places


def _view(address: int, size: int, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """A numpy view of raw memory as integers, which keep every bit of whatever the elements are."""
    first = np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), f"i{size}")
    return np.lib.stride_tricks.as_strided(first, shape, strides)


def row_major(shape: Sequence[int]) -> list[Digit]:
    return [Digit(axis, 1, 0, math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
