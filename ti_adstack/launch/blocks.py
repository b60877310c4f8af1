"""Runs the programs that write out the blocks of one launch."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ti_adstack import limits
from ti_adstack.compile import notices
from ti_adstack.compile.model import Model
from ti_adstack.compile.runnable import Runnable, runs_on_llvm
from ti_adstack.errors import LimitError, Location, OverwriteError
from ti_adstack.ir.nodes import Buffer, Const, Program
from ti_adstack.launch.launch import Launch
from ti_adstack.memory import spans
from ti_adstack.memory.spans import Layout, Span
from ti_adstack.passes.ad.blocks.programs import CHUNKS, FIRST_SUM, HOLDERS, NO_VARIABLE, BlockPrograms, Table
from ti_adstack.passes.ad.blocks.regions import Blocks
from ti_adstack.passes.analysis import boxes
from ti_adstack.passes.analysis.boxes import Box


def too_dense(what: str, where: Location | None) -> LimitError:
    reason = (
        f"{what}, so the matrix is dense. The limit is {limits.MAX_DENSE_ENTRIES:,} entries, or "
        f"{limits.MAX_ENTRIES_PER_ELEMENT:,} for each element."
    )
    return LimitError(reason, where, "Use ti_adstack.hvp, which multiplies by the Hessian without forming it.")


class BlockRunnables:
    """The three programs of one kernel, for one choice of the buffers that hold variables."""

    def __init__(self, model: Model, moving: frozenset[Buffer], followed: frozenset[Buffer]) -> None:
        self._model, self.programs = model, BlockPrograms(Blocks(model.program, moving, followed))
        self.tables = list(self.programs.tables.values())
        self.room: tuple[dict[Any, int], dict[Buffer, Span]] = {}, {}  # for the curvatures, with its rows

    @functools.cached_property
    def counting(self) -> Runnable:
        return self._runnable(self.programs.counting, "count_blocks")

    @functools.cached_property
    def slopes(self) -> Runnable:
        programs, model = self.programs, self._model
        has_exchange = runs_on_llvm(model.program, model.context) or not any(table.terms for table in self.tables)
        return self._runnable(programs.slopes if has_exchange else programs.slopes_in_order, "jacobian")

    @functools.cached_property
    def curvatures(self) -> Runnable:
        return self._runnable(self.programs.curvatures, "hessian")

    def _runnable(self, write: Callable[[], Program], role: str) -> Runnable:
        with notices.compiling(self._model.program.name, self._model.program.where):
            return Runnable(write(), self._model.context, role)


class BlockRuns(NamedTuple):
    """What the runs of one block wrote out.

    Each array has a row for each run, and outputs are numbered in that order.
    """

    table: Table
    first_variable: int
    inputs: np.ndarray
    earlier: np.ndarray
    slopes: np.ndarray
    where: Location | None

    @property
    def outputs(self) -> np.ndarray:
        count = len(self.table.block.outputs)
        return np.arange(self.first_variable, self.first_variable + len(self.inputs) * count).reshape(-1, count)


class HolderTable(NamedTuple):
    """For each element in some windows, the number of the variable that it holds."""

    cells: np.ndarray
    first_sum: int
    windows: Mapping[Buffer, tuple[int, Box]]  # the first cell, and the box


class BlockLaunch:
    """Runs a launch's block programs. For each, memory must be as the launch found it, and is left in any state."""

    def __init__(self, launch: Launch, moving: frozenset[Buffer], followed: frozenset[Buffer]) -> None:
        self.launch, model = launch, launch.case.model
        with launch.instance.analysing():
            self.compiled = model.remember((BlockRunnables, moving, followed), BlockRunnables, model, moving, followed)
        self.programs, self.tables = self.compiled.programs, self.compiled.tables
        self.runs: list[BlockRuns] = []
        self._starts = self._ends = np.zeros((len(self.tables), CHUNKS), np.int64)

    def count(self) -> None:
        """Counts how often each block runs, which sizes the tables."""
        if not self.tables:
            return
        counts = self._run("counting", {table.rows: 1 for table in self.tables}, self._arrays({}))
        self._ends = np.cumsum(counts.astype(np.uint32), axis=1, dtype=np.int64)
        self._starts = self._ends - counts
        footprint = self.launch.case.footprint
        elements = sum(boxes.volume(box) for buffer, box, _ in (*footprint.reads, *footprint.writes) if buffer.shape)
        for table, runs in zip(self.tables, self._ends[:, -1].tolist(), strict=True):
            entries = runs * len(table.block.inputs) ** 2
            if entries > max(limits.MAX_DENSE_ENTRIES, limits.MAX_ENTRIES_PER_ELEMENT * elements):
                raise too_dense(f"this runs {runs:,} times on {elements:,} elements", self._where(table))

    def write_slopes(self, holders: HolderTable, first_variable: int) -> int:
        """Fills `runs` with each block's first derivatives. Returns the number of the next variable."""
        numbers: dict[Any, int] = {FIRST_SUM: holders.first_sum, HOLDERS.shape[0]: len(holders.cells), **self._rows}
        for buffer, window in self.programs.windows.items():
            numbers[window.first], box = holders.windows[buffer]
            numbers.update(zip(window.starts, (start for start, _ in box), strict=True))
            numbers.update(zip(window.extents, (end - start for start, end in box), strict=True))
        for table in self.tables:
            numbers[table.first_variable] = first_variable
            first_variable += (numbers[table.rows] - 1) * len(table.block.outputs)
        if first_variable > limits.MAX_SCRATCH_ELEMENTS:
            reason = "this function computes more than 2**31 values that a sparse derivative has to follow."
            raise LimitError(reason, self.launch.instance.where, "Use ti_adstack.hvp.")
        holders.cells[holders.first_sum :] = NO_VARIABLE
        arrays = self._arrays(numbers, *(b for t in self.tables for b in (t.inputs, t.earlier, t.slopes)))
        self._write("slopes", numbers, {**arrays, HOLDERS: Span(holders.cells, holders.cells.ctypes.data)})
        for table in self.tables:
            written = (self._view(arrays, b, numbers)[:-1] for b in (table.inputs, table.earlier, table.slopes))
            self.runs.append(BlockRuns(table, numbers[table.first_variable], *written, self._where(table)))  # type: ignore[call-arg,arg-type]
        return first_variable

    @property
    def is_curved(self) -> bool:
        with self.launch.instance.analysing():
            return any(len(runs.inputs) and runs.table.gradient.mask.any() for runs in self.runs)

    def write_curvatures(self, weights: list[np.ndarray]) -> list[np.ndarray]:
        """The weighted second derivatives of each block. The next call for the same kernel overwrites them."""
        numbers, compiled = self._rows, self.compiled
        if compiled.room[0] != numbers:
            compiled.room = {}, {}
            buffers = (buffer for table in self.tables for buffer in (table.weights, table.curvatures))
            compiled.room = numbers, self._arrays(numbers, *buffers)
        arrays = compiled.room[1]
        for table, values in zip(self.tables, weights, strict=True):
            self._view(arrays, table.weights, numbers)[:-1] = values
        self._write("curvatures", numbers, arrays)
        return [self._view(arrays, table.curvatures, numbers)[:-1] for table in self.tables]

    @property
    def _rows(self) -> dict[Any, int]:
        return {table.rows: int(ends[-1]) + 1 for table, ends in zip(self.tables, self._ends, strict=True)}

    def _where(self, table: Table) -> Location | None:
        return (table.block.owner and table.block.owner.where) or self.launch.instance.where

    def _write(self, role: str, numbers: dict[Any, int], arrays: dict[Buffer, Span]) -> None:
        if not np.array_equal(self._run(role, numbers, arrays), self._ends):
            reason = f"`{self.launch.instance.name}` took other branches when it ran again on the same data."
            raise OverwriteError(reason, self.launch.instance.where, "Look for a race, with check_races=True.")

    def _run(self, role: str, numbers: dict[Any, int], arrays: dict[Buffer, Span]) -> np.ndarray:
        """Runs one of the three programs, and returns the row at which each chunk stopped."""
        launch, cursors = self.launch, self._view(arrays, self.programs.cursors, {})
        cursors[:] = self._starts
        with launch.instance.analysing():
            run = getattr(self.compiled, role).at({**launch.case.numbers, **numbers})
            command, _ = run.command({**launch.with_gradients(launch.case.model.touched), **arrays})
        command()
        return cursors

    def _arrays(self, numbers: Mapping[Any, int], *buffers: Buffer) -> dict[Buffer, Span]:
        counts = {buffer: spans.elements(buffer, numbers) for buffer in (self.programs.cursors, *buffers)}
        return Layout(counts, self.launch.instance.where).allocate(spans.allocate_on_host)

    @staticmethod
    def _view(arrays: Mapping[Buffer, Span], buffer: Buffer, numbers: Mapping[Any, int]) -> np.ndarray:
        """A buffer as a numpy matrix, with its later axes as one."""
        owner, _, offset = arrays[buffer]
        rows, *rest = (n.value if isinstance(n, Const) else numbers[n] for n in buffer.shape)
        return owner[offset : offset + rows * math.prod(rest)].reshape(rows, math.prod(rest))
