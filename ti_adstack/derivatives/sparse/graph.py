"""The variables of a function and the slopes between them, as one sparse graph.

A variable that is only added into one other shares that one's node. So a sum of a million terms is one node deep.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ti_adstack import limits
from ti_adstack.errors import Location, calling_line
from ti_adstack.launch.blocks import BlockRuns, too_dense


class Edges(NamedTuple):
    targets: np.ndarray
    sources: np.ndarray
    slopes: np.ndarray

    def where(self, chosen: np.ndarray) -> "Edges":
        return Edges(*(array[chosen] for array in self))


class Graph:
    """Nodes joined by slopes. The first nodes are the inputs, and the last one stands for every constant."""

    def __init__(self, inputs: int, variables: int, blocks: Sequence[BlockRuns], kept: Sequence[np.ndarray]) -> None:
        """The variables in `kept` get nodes of their own."""
        self.inputs, self._blocks = inputs, blocks
        edges = _edges(blocks, inputs, variables)
        is_shared = np.bincount(edges.sources, minlength=variables + 1) != 1
        for numbers in kept:
            is_shared[numbers] = True
        is_merged = ~is_shared[edges.sources] & (edges.slopes == 1)
        targets, sources, ones = edges.where(is_merged)
        merges = sparse.coo_array((ones, (sources - inputs, targets - inputs)), shape=(variables - inputs,) * 2)
        count, labels = csgraph.connected_components(merges, directed=False)
        self.size = inputs + count + 1
        self.nodes = np.concatenate([np.arange(inputs), inputs + labels, [self.size - 1]])  # of the variables
        targets, sources, slopes = edges.where(~is_merged)
        self._inner = Edges(self.nodes[targets], self.nodes[sources], slopes)

    def push(self, tangents: np.ndarray) -> np.ndarray:
        """The tangents of all nodes, from those of the inputs."""
        targets, sources, slopes = self._from_inputs
        values = np.bincount(targets, _scaled(tangents[sources], slopes), self.size).astype(float, copy=False)
        values[: self.inputs] = tangents
        for targets, sources, slopes in self._levels:
            np.add.at(values, targets, _scaled(values[sources], slopes))
        return values

    def weigh(self, seeds: np.ndarray) -> np.ndarray:
        """Completes the adjoints of all nodes but the inputs, in place."""
        for targets, sources, slopes in reversed(self._levels):
            np.add.at(seeds, sources, _scaled(seeds[targets], slopes))
        return seeds

    def pull(self, seeds: np.ndarray) -> np.ndarray:
        """The adjoints of the inputs, from seeds on the nodes. It overwrites the seeds."""
        weights, (targets, sources, slopes) = self.weigh(seeds), self._from_inputs
        return weights[: self.inputs] + np.bincount(sources, _scaled(weights[targets], slopes), self.inputs)

    def jacobian(self, nodes: np.ndarray) -> sparse.csr_array:
        """The Jacobian of these nodes in the inputs. Each squaring doubles the length of the paths followed."""
        inputs, size = self.inputs, self.size
        own = Edges(np.arange(inputs), np.arange(inputs), np.ones(inputs))
        targets, sources, slopes = _joined([self._inner, self._from_inputs, own])
        steps = sparse.csr_array((slopes, (targets, sources)), shape=(size, size))
        rows = steps[nodes]
        while rows.nnz and rows.indices.max() >= inputs:
            rows = self.product(rows, steps)
            if rows.nnz and rows.indices.max() >= inputs:
                needed = sparse.diags_array(_reached(steps, rows.indices).astype(float), format="csr") @ steps
                steps = self.product(needed, steps)
        return sparse.csr_array((rows.data, rows.indices, rows.indptr), shape=(len(nodes), inputs))

    def product(self, left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
        """`left @ right`. It is refused, before any work is done, if it would be dense."""
        work = np.bincount(left.indices, minlength=left.shape[1]) * np.diff(right.indptr)
        most = max(limits.MAX_DENSE_ENTRIES, limits.MAX_ENTRIES_PER_ELEMENT * max(*left.shape, *right.shape))
        if work.sum() > most:
            worst = int(work.argmax())
            count = right.indptr[worst + 1] - right.indptr[worst]
            raise too_dense(f"a value that is computed here couples {count:,} elements", self._line_of(worst))
        return left @ right

    def _line_of(self, node: int) -> Location | None:
        variable = np.flatnonzero(self.nodes == node)[0]
        return next((runs.where for runs in self._blocks[::-1] if runs.first_variable <= variable), calling_line())

    @functools.cached_property
    def _from_inputs(self) -> Edges:
        targets, sources, slopes = _edges(self._blocks, 0, self.inputs)
        return Edges(self.nodes[targets], sources, slopes)

    @functools.cached_property
    def _levels(self) -> list[Edges]:
        """The edges between inner nodes, each after all those that end at its source."""
        edges = self._inner.where(np.argsort(self._inner.sources, kind="stable"))
        counts, waiting = (np.bincount(ends, minlength=self.size) for ends in (edges.sources, edges.targets))
        ends, ready, levels = np.cumsum(counts), np.flatnonzero((waiting == 0) & (counts > 0)), []
        while len(ready):
            sizes = counts[ready]
            levels.append(
                level := edges.where(np.repeat(ends[ready] - np.cumsum(sizes), sizes) + np.arange(sizes.sum()))
            )
            np.subtract.at(waiting, level.targets, 1)
            ready = np.unique(level.targets[waiting[level.targets] == 0])
        return levels


def _edges(blocks: Sequence[BlockRuns], start: int, end: int) -> Edges:
    """The edges whose source is in this range of variables, and whose slope is not zero."""
    found = [Edges(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]

    def add(runs: BlockRuns, outputs: Sequence[int] | np.ndarray, sources: np.ndarray, slopes: np.ndarray) -> None:
        chosen = (start <= sources) & (sources < end) & (slopes != 0)
        found.append(Edges(runs.outputs[:, outputs], sources, slopes).where(chosen))

    for runs in (runs for runs in blocks if len(runs.inputs)):
        add(runs, runs.table.terms, runs.earlier, np.ones(runs.earlier.shape))
        if runs.inputs.max() >= start and runs.inputs.min() < end:
            rows, columns, positions = runs.table.outputs.entries
            add(runs, rows, runs.inputs[:, columns], runs.slopes[:, positions])
    return _joined(found)


def _joined(parts: Sequence[Edges]) -> Edges:
    return Edges(*map(np.concatenate, zip(*parts, strict=True)))


def _scaled(differentials: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """The products, in which a zero differential wins over a slope that is not finite."""
    return np.multiply(differentials, slopes, out=np.zeros(len(slopes)), where=differentials != 0)


def _reached(steps: sparse.csr_array, starts: np.ndarray) -> np.ndarray:
    size, indices = steps.shape[0], np.r_[steps.indices, np.unique(starts)]
    rooted = sparse.csr_array(
        (np.ones(len(indices)), indices, np.r_[steps.indptr, len(indices)]), shape=(size + 1,) * 2
    )
    return np.bincount(csgraph.breadth_first_order(rooted, size, return_predecessors=False))[:size] > 0
