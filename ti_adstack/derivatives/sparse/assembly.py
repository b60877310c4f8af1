"""Adds up symmetric dense blocks into a sparse matrix, by a pattern that is kept while their indices stay the same."""

import weakref

import numpy as np
from scipy import sparse

from ti_adstack.derivatives.sparse.patterns import SparsityPattern
from ti_adstack.executor.availability import has_machine_code
from ti_adstack.passes.ad.blocks.functions import BlockFunction

_MOST_PATTERNS = 4  # of one block, whose kernel may be launched on several sets of elements
_BLOCKS_AT_ONCE = 4096

_patterns: weakref.WeakKeyDictionary[BlockFunction, list[SparsityPattern]] = weakref.WeakKeyDictionary()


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
    if not has_machine_code():
        return _without_pattern(indices, entries, values, size)
    known = _patterns.setdefault(gradient, [])
    pattern = next((p for p in known if p.key == (size, project) and np.array_equal(p.indices, indices)), None)
    if pattern is None:
        # One that was never used twice belongs to contacts that have moved on.
        known[:] = [p for p in known if p.is_reused or p is known[0]][: _MOST_PATTERNS - 1]
        known.insert(0, pattern := SparsityPattern(indices, entries, size, project))
    else:
        pattern.is_reused = True
    return pattern.filled(values)


def _without_pattern(indices: np.ndarray, entries: tuple, values: np.ndarray, size: int) -> sparse.csr_array:
    """For a process that cannot run machine code of ours."""
    rows, columns, positions = entries
    first, second = indices[:, rows], indices[:, columns]
    terms, is_kept = values[:, positions] * np.where(rows == columns, 0.5, 1), (first >= 0) & (second >= 0)
    half = sparse.csr_array((terms[is_kept], (first[is_kept], second[is_kept])), shape=(size, size))
    return half + half.T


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
