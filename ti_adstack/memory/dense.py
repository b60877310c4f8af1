"""Commands that copy parts of dense memory on the host. csrc/copies.cpp carries them out."""

import enum
import functools
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from ti_adstack.executor.commands import NativeCommand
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

    def copy(self, direction: Direction, box: Box, packed: Span | None) -> NativeCommand:
        """`packed` holds the elements of the box in row-major order."""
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

    def scatter(self, values: Span, indices: Span, count: int) -> NativeCommand:
        """`indices` has a row for each value, whose first entry is negative if there is no value."""
        words = array("Q", [_library()[0]["adstack_scatter"], 0, 0, self._size, self._address, values.address])
        words.extend([indices.address, count, len(self._strides)])
        for stride, offsets in zip(self._strides, self._offsets, strict=True):
            words.extend([0, stride, 0 if offsets is None else offsets.ctypes.data])
        return NativeCommand(words, (self, values, indices))


def row_major(shape: Sequence[int]) -> list[Digit]:
    return [Digit(axis, 1, 0, int(np.prod(shape[axis + 1 :]))) for axis in range(len(shape))]
