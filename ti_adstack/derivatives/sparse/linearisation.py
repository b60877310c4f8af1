"""The first and second derivatives of a transcribed function, as sparse matrices and as products with vectors."""

import contextlib
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ti_adstack import limits
from ti_adstack.derivatives.operands import Vector
from ti_adstack.derivatives.sparse.assembly import assemble
from ti_adstack.derivatives.sparse.graph import Graph
from ti_adstack.derivatives.sparse.transcript import Event, Transcript
from ti_adstack.errors import LimitError, Location, UnsupportedError, calling_line
from ti_adstack.host.stores import slices
from ti_adstack.ir.nodes import Buffer, Space
from ti_adstack.launch.blocks import BlockLaunch, BlockRuns, HolderTable
from ti_adstack.memory.stores import Store, restore
from ti_adstack.passes.ad.blocks.programs import NO_VARIABLE
from ti_adstack.passes.analysis import boxes
from ti_adstack.passes.analysis.boxes import Box


class _Stage(NamedTuple):
    """A launch that lies between the inputs and the outputs."""

    blocks: BlockLaunch
    stores: dict[Buffer, Store]


class Linearisation:
    """The graph of slopes from `inputs` to `outputs`, at the values that memory holds now."""

    def __init__(
        self, transcript: Transcript, inputs: Vector, outputs: Vector, with_curvature: bool, follows_all: bool = False
    ) -> None:
        """With `follows_all`, derivatives pass through floats that have no gradient too."""
        self._transcript, self._follows_all = transcript, follows_all
        self._stages = self._plan(inputs, outputs)
        holders = _Holders(transcript, inputs, outputs, self._stages)
        variables = inputs.size
        with contextlib.closing(transcript.visit()) as events:  # type: ignore[type-var]
            for event in events:
                if stage := self._stages.get(id(event)):
                    stage.blocks.count()
                    restore(event.before)
                    variables = stage.blocks.write_slopes(holders.of(stage), variables)
                elif not event.launch and not event.is_ignored:
                    holders.clear(event)
                if event is transcript.events[-1]:
                    restore(event.after)
                    self.values = outputs.read()
        if not transcript.events:
            self.values = outputs.read()
        numbers, launches = holders.numbers(outputs), [stage.blocks for stage in self._stages.values()]
        curved = (runs for launch in launches if with_curvature and launch.is_curved for runs in launch.runs)
        kept = [runs.inputs[:, runs.table.gradient.rows] for runs in curved if not _is_direct(runs, inputs.size)]
        self.graph = Graph(inputs.size, variables, [runs for one in launches for runs in one.runs], [numbers, *kept])
        self._outputs = self.graph.nodes[numbers]

    def jacobian(self) -> sparse.csr_array:
        return self.graph.jacobian(self._outputs)

    def times(self, tangents: np.ndarray) -> np.ndarray:
        return self.graph.push(tangents)[self._outputs]

    def transposed_times(self, adjoints: np.ndarray) -> np.ndarray:
        return self.graph.pull(np.bincount(self._outputs, adjoints, self.graph.size))

    def curvature(self, project: bool = False) -> "Curvature":
        """The second derivatives of the sum of the outputs."""
        graph, direct, chained = self.graph, [], []
        weights = graph.weigh(np.bincount(self._outputs, minlength=graph.size).astype(float))
        with contextlib.closing(self._transcript.visit()) as events:  # type: ignore[type-var]
            for event in events:
                if not ((stage := self._stages.get(id(event))) and stage.blocks.is_curved):
                    continue
                all_runs = stage.blocks.runs
                found = stage.blocks.write_curvatures([weights[graph.nodes[runs.outputs]] for runs in all_runs])
                for runs, values in zip(all_runs, found, strict=True):
                    if values.size and _is_direct(runs, graph.inputs):
                        indices = np.where(runs.inputs < graph.inputs, runs.inputs, NO_VARIABLE)
                        direct.append(assemble(runs.table.gradient, indices, values, graph.inputs, project))
                    elif values.size:
                        nodes = np.where(runs.inputs < 0, NO_VARIABLE, graph.nodes[runs.inputs]).astype(np.int32)
                        chained.append(assemble(runs.table.gradient, nodes, values, graph.size, project))
        return Curvature(graph, _sum(direct, graph.inputs), _sum(chained, graph.size))

    def _plan(self, inputs: Vector, outputs: Vector) -> dict[int, _Stage]:
        """The launches that lie between the inputs and the outputs, by the id of their event."""
        needed, wanted = set[Store](outputs.stores), dict[int, set[Store]]()
        for event in reversed(self._transcript.events):
            if not event.is_ignored and any(store in needed for store, _, _ in event.touches.writes):
                needed = wanted[id(event)] = needed | {store for store, _, _ in event.touches.reads}
        moving, stages, left_at = set[Store](inputs.stores), {}, None
        for event in (event for event in self._transcript.events if not event.is_ignored):
            if left_at and id(event) in wanted and _takes_floats(event):
                raise _round_trip(left_at, event.where)
            if event.launch and id(event) in wanted and (stage := self._stage(event, moving, wanted[id(event)])):
                stages[id(event)] = stage
                moving.update(stage.stores.values())
            if _gives_floats(event) and any(store in moving for store, _, _ in event.touches.reads):
                left_at = event.where
        return stages

    def _stage(self, event: Event, moving: set[Store], needed: set[Store]) -> _Stage | None:
        launch = event.launch
        assert launch
        model = launch.case.model
        stores: dict[Buffer, Store] = {
            buffer: self._transcript.stores.of(buffer, launch.array_of(buffer))
            for buffer in model.touched
            if buffer.space in (Space.FIELD, Space.ARRAY) and buffer.type.is_float
        }
        stores = {b: s for b, s in stores.items() if b.grad or (self._follows_all and not s.is_external)}
        held = frozenset(buffer for buffer, store in stores.items() if store in moving and store in needed)
        if not held:
            return None
        if event.in_block or model.foreign or model.draws:
            what = model.foreign.construct if model.foreign else "a grad_replaced block" if event.in_block else "a draw"
            reason = f"`{launch.instance.name}` has no sparse Jacobian or Hessian, because of {what}."
            fix = "Draw into a field beforehand." if what == "a draw" else "Leave it out of the function."
            raise UnsupportedError(reason, model.foreign.where if model.foreign else event.where, fix)
        blocks = BlockLaunch(launch, held, frozenset(buffer for buffer, store in stores.items() if store in needed))
        return _Stage(blocks, {buffer: stores[buffer] for buffer in blocks.programs.windows})


class Curvature(NamedTuple):
    """The second derivatives of the blocks that read inputs only, and of those that read other nodes too."""

    graph: Graph
    direct: sparse.csr_array
    chained: sparse.csr_array

    def matrix(self) -> sparse.csr_array:
        if not self.chained.nnz:
            return self.direct
        graph, is_used = self.graph, np.diff(self.chained.indptr) > 0
        slopes = graph.jacobian(np.where(is_used, np.arange(graph.size), graph.size - 1))
        half = graph.product(slopes.T.tocsr(), graph.product(self.chained, slopes)) * 0.5
        return self.direct + (half + half.T)

    def times(self, tangents: np.ndarray) -> np.ndarray:
        product = self.direct @ tangents
        return product + self.graph.pull(self.chained @ self.graph.push(tangents)) if self.chained.nnz else product


class _Holders:
    """For each element that may hold a variable, the number of the one that it does."""

    def __init__(self, transcript: Transcript, inputs: Vector, outputs: Vector, stages: dict[int, _Stage]) -> None:
        touched: dict[Store, list[Box]] = {store: [] for stage in stages.values() for store in stage.stores.values()}
        store: Store
        for store, box, _ in (*inputs.parts, *outputs.parts):
            touched.setdefault(store, []).append(box)
        for event in transcript.events:
            for store, box, _ in (*event.touches.reads, *event.touches.writes) if id(event) in stages else ():
                touched.get(store, []).append(box)
        self._windows: dict[Store, tuple[int, Box]] = {}
        self._first_sum = 2
        for store, known in touched.items():
            box = boxes.hull(known) if known else tuple((0, 0) for _ in store.whole)
            self._windows[store] = self._first_sum, box
            self._first_sum += boxes.volume(box)
            if self._first_sum > limits.MAX_FOLLOWED_ELEMENTS:
                reason = f"with `{store.buffer.name}`, this spans more than {limits.MAX_FOLLOWED_ELEMENTS:,} elements."
                raise LimitError(reason, calling_line(), "Use ti_adstack.hvp.")
        sums = max((len(stage.blocks.programs.sums) for stage in stages.values()), default=0)
        self._cells = np.full(self._first_sum + sums, NO_VARIABLE, np.int32)
        for store, box, positions in inputs.parts:
            self._view(store, box)[...] = positions

    def of(self, stage: _Stage) -> HolderTable:
        return HolderTable(self._cells, self._first_sum, {b: self._windows[store] for b, store in stage.stores.items()})

    def clear(self, event: Event) -> None:
        for store, box, _ in event.touches.writes:
            if store in self._windows and (common := boxes.overlap(box, self._windows[store][1])) is not None:
                self._view(store, common)[...] = NO_VARIABLE

    def numbers(self, vector: Vector) -> np.ndarray:
        found = np.empty(vector.size, np.int32)
        for store, box, positions in vector.parts:
            found[positions] = self._view(store, box)
        return found

    def _view(self, store: Store, box: Box) -> np.ndarray:
        first, window = self._windows[store]
        cells = self._cells[first : first + boxes.volume(window)].reshape(boxes.extents(window))
        return cells[slices(boxes.within(box, window))]


def _is_direct(runs: BlockRuns, inputs: int) -> bool:
    """Whether a block is linear in whatever is not an input."""
    if not runs.inputs.size or runs.inputs.max() < inputs:
        return True
    return runs.inputs[:, runs.table.gradient.rows].max(initial=0) < inputs


def _sum(matrices: Sequence[Any], size: int) -> sparse.csr_array:
    return functools.reduce(operator.add, matrices) if matrices else sparse.csr_array((size, size))


def _gives_floats(event: Event) -> bool:
    """Whether an event hands floats to Python."""
    if event.launch is None:
        return True
    is_returned = any(buffer.type.is_float for buffer in event.launch.case.model.lowered.returned)
    return is_returned or any(s.is_external and not s.buffer.grad for s, _, _ in event.touches.writes)


def _takes_floats(event: Event) -> bool:
    """Whether an event takes floats from Python."""
    if event.launch is None:
        return any(store.buffer.type.is_float for store, _, _ in event.touches.writes)
    arrays = (store for store, _, _ in event.touches.reads if store.is_external and not store.buffer.grad)
    values: tuple[Any, ...] = (*event.launch.instance.trace.scalars, *(store.buffer for store in arrays))
    return any(value.type.is_float for value in values)


def _round_trip(left_at: Location, where: Location | None) -> UnsupportedError:
    reason = (
        f"this takes floats from Python, which has read values that depend on the inputs at {left_at}. "
        "A sparse derivative cannot follow them through Python."
    )
    return UnsupportedError(reason, where, "Pass them on in a field, or read them after this line.")
