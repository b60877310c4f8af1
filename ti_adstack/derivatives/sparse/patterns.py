"""Where the entries of many dense blocks go in a sparse matrix. csrc/assembly.cpp has the loops."""

import ctypes
import functools
from typing import Any

import numpy as np
from scipy import sparse

from ti_adstack import limits
from ti_adstack.errors import LimitError, calling_line


class SparsityPattern:
    """Only the upper triangle is added up, so the matrix is symmetric to the bit."""

    def __init__(self, indices: np.ndarray, entries: tuple, size: int, project: bool) -> None:
        """`entries` has the row, the column and the position among a run's values of each in a block's triangle."""
        self.key, self.indices, self.is_reused = (size, project), np.array(indices, np.int32, order="C"), False
        (rows, columns, positions), (runs, width) = entries, indices.shape
        if runs * len(rows) > limits.MAX_HESSIAN_TERMS:
            reason = f"this Hessian is a sum of more than {limits.MAX_HESSIAN_TERMS:,} terms."
            raise LimitError(reason, calling_line(), "Use ti_adstack.hvp.")
        self._positions, self._slots = positions.astype(np.int32), np.zeros((runs, len(rows)), np.uint32)
        # Room for the worst case costs nothing, since the pages that go unused are never touched.
        block, upper = (*_partners(rows, columns, width), len(rows)), _zeros(size + 1, self._slots.size)
        scratch = _zeros(size + 1, indices.size, size)
        count = _call("number_entries", self.indices, runs, width, size, *block, *scratch, self._slots, *upper)
        self._indptr, columns, numbers = _zeros(size + 1, 2 * count, 2 * count)
        length = _call("mirror_entries", size, *upper, scratch[0], self._indptr, columns, numbers)
        self._columns, self._numbers, self._sums = columns[:length], numbers[:length], np.empty(count + 1)

    def filled(self, values: np.ndarray) -> sparse.csr_array:
        """The matrix, given a row of values for each run."""
        values, data, size = np.ascontiguousarray(values), np.empty(len(self._columns)), len(self._indptr) - 1
        entries = self._positions, len(self._positions), self._slots
        self._sums.fill(0)
        _call(f"add_entries_{values.dtype}", values, *values.shape, *entries, self._sums)
        _call("spread_sums", self._sums, self._numbers, len(data), data)
        return sparse.csr_array((data, self._columns.copy(), self._indptr.copy()), shape=(size, size))


def _zeros(*lengths: int) -> list[np.ndarray]:
    return [np.zeros(length, np.int32) for length in lengths]


def _partners(rows: np.ndarray, columns: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Both triangles of a block in compressed rows: where each row starts, and pairs of a column and an entry."""
    entries = np.full((width, width), -1, np.int32)
    entries[rows, columns] = entries[columns, rows] = np.arange(len(rows))
    rows, columns = np.nonzero(entries >= 0)
    starts = np.searchsorted(rows, np.arange(width + 1))
    return starts.astype(np.int32), np.stack([columns, entries[rows, columns]], axis=1).astype(np.int32)


def _call(name: str, *args: np.ndarray | int) -> int:
    words = [arg.ctypes.data if isinstance(arg, np.ndarray) else arg for arg in args]
    return ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(words))(_library()[f"adstack_{name}"])(*words)


@functools.cache
def _library() -> Any:
    from ti_adstack.executor import jit  # llvmlite is slow to load

    names = ("number_entries", "mirror_entries", "spread_sums", "add_entries_float32", "add_entries_float64")
    return jit.load_helper("assembly", [f"adstack_{name}" for name in names])
