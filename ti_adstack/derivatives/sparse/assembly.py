"""Adds up symmetric dense blocks into a sparse matrix, by a pattern that is kept while their indices stay the same."""

import weakref
from typing import Any

import numpy as np
from scipy import sparse

from ti_adstack.passes.ad.blocks.functions import BlockFunction

_MOST_PATTERNS = 4  # of one block, whose kernel may be launched on several sets of elements
_BLOCKS_AT_ONCE = 4096

_patterns: weakref.WeakKeyDictionary[BlockFunction, list["SparsityPattern"]] = weakref.WeakKeyDictionary()


def assemble(
    gradient: BlockFunction, indices: np.ndarray, values: np.ndarray, size: int, project: bool
) -> sparse.csr_array:
    """The sum of a block's second derivatives over its runs.

    `indices` and `values` have a row for each run. A negative index is that of a constant.
    """
    rows, columns, positions = gradient.entries
    is_upper = (rows <= columns) & gradient.mask.T[rows, columns]
    entries = rows[is_upper], columns[is_upper], positions[is_upper]
    if project:
        entries, values = _projected(entries, indices, values)
    known = _patterns.setdefault(gradient, [])
    pattern = next((p for p in known if p.key == (size, project) and np.array_equal(p.indices, indices)), None)
    if pattern is None:
        # One that was never used twice belongs to contacts that have moved on.
        known[:] = [p for p in known if p.is_reused or p is known[0]][: _MOST_PATTERNS - 1]
        known.insert(0, pattern := SparsityPattern(indices, entries, values, size, project))
    else:
        pattern.is_reused = True
    return pattern.filled(values)


class SparsityPattern:
    """Where each entry of each run goes in the matrix.

    Only the upper triangle is added up, so the matrix is symmetric to the bit.
    """

    def __init__(self, indices: np.ndarray, entries: tuple, values: np.ndarray, size: int, project: bool) -> None:
        self.key, self.indices, self.is_reused = (size, project), indices.copy(), False
        rows, columns, positions = entries
        first, second = np.take(indices, rows, axis=1), np.take(indices, columns, axis=1)
        places = np.arange(0, values.size, values.shape[1], dtype=np.int32)[:, None] + positions.astype(np.int32)
        terms = [array.ravel() for array in (np.minimum(first, second), np.maximum(first, second), places)]
        # Where a block names one element twice, both of its mirrored entries fall on the diagonal.
        if len(twice := np.flatnonzero((first == second) & (rows != columns))):
            terms = [np.r_[array, array[twice]] for array in terms]
        del first, second, places
        if indices.min() < 0:
            terms = [array[terms[0] >= 0] for array in terms]
        ordered = _sorted(terms, size)
        del terms
        is_new = np.ones(ordered.nnz + 1, bool)
        np.not_equal(ordered.indices[1:], ordered.indices[:-1], out=is_new[1:-1])
        is_new[ordered.indptr] = True
        starts = np.flatnonzero(is_new).astype(np.int32)
        count = len(starts) - 1
        ones = np.ones(ordered.nnz, values.dtype)
        self._sums = sparse.csr_array((ones, ordered.data, starts), shape=(count, values.size))
        indptr = np.searchsorted(starts, ordered.indptr).astype(np.int32)
        numbered = np.arange(1, count + 1, dtype=np.int32)
        upper = sparse.csr_array((numbered, ordered.indices[starts[:-1]], indptr), shape=(size, size))
        self._whole = upper.maximum(upper.T)
        self._whole.data = self._whole.data.astype(np.intp) - 1  # in any other type, `take` would copy them

    def filled(self, values: np.ndarray) -> sparse.csr_array:
        whole, sums = self._whole, (self._sums @ values.ravel()).astype(np.float64, copy=False)
        return sparse.csr_array((sums.take(whole.data), whole.indices.copy(), whole.indptr.copy()), shape=whole.shape)


def _sorted(terms: list[np.ndarray], size: int) -> Any:
    """The terms by row and then by column, with repeats kept. Each change of format is a counting sort."""
    (rows, columns, data), count = terms, len(terms[0])
    by_column = sparse.csr_array((rows, columns, np.arange(count + 1, dtype=np.int32)), shape=(count, size)).tocsc()
    parts = data.take(by_column.indices), by_column.data, by_column.indptr
    return sparse.csc_array(parts, shape=(size, size)).tocsr()


def _projected(entries: tuple, indices: np.ndarray, values: np.ndarray) -> tuple[tuple, np.ndarray]:
    """Each block with its negative eigenvalues set to zero. One that is not finite becomes NaN."""
    rows, columns, positions = entries
    used = np.union1d(rows, columns)
    rows, columns = np.searchsorted(used, rows), np.searchsorted(used, columns)
    upper = np.triu_indices(len(used))
    projected = np.empty((len(values), len(upper[0])), values.dtype)
    for start in range(0, len(values), _BLOCKS_AT_ONCE):
        part = slice(start, start + _BLOCKS_AT_ONCE)
        blocks, is_variable = np.zeros((len(values[part]), len(used), len(used))), indices[part][:, used] >= 0
        blocks[:, rows, columns] = blocks[:, columns, rows] = values[part][:, positions]
        blocks[~(is_variable[:, :, None] & is_variable[:, None, :])] = 0
        is_finite = np.isfinite(blocks.sum(axis=(1, 2)))
        eigenvalues, vectors = np.linalg.eigh(np.where(is_finite[:, None, None], blocks, 0))
        blocks -= (vectors * np.minimum(eigenvalues, 0)[:, None, :]) @ vectors.transpose(0, 2, 1)
        projected[part] = np.where(is_finite[:, None], blocks[:, upper[0], upper[1]], np.nan)
    return (used[upper[0]], used[upper[1]], np.arange(len(upper[0]))), projected
