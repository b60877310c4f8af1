"""The entry point, and one function for the workers of each parallel loop.

A loop is cut into items, each one vector of iterations, and the items into chunks that workers take in turn. A banded
loop runs its even chunks and then its odd ones, so that two chunks that run at once are never neighbours.
"""

from collections.abc import Mapping, Sequence

from ti_adstack.backends.llvm.control import ControlEmitter
from ti_adstack.backends.llvm.frame import POOL, RUN_POOL, Frame
from ti_adstack.backends.llvm.lanes import LaneChooser, Lanes
from ti_adstack.backends.llvm.text import Function, Module, Operand, constant
from ti_adstack.ir.nodes import Const, Op, Param, Program, free_values
from ti_adstack.ir.ops import Parallel

ENTRY = "kernel"
_CHUNKS_PER_WORKER = 8
_TASK = "void (i8*, i32)*"


class EntryEmitter(ControlEmitter):
    def __init__(self, vectorised: Mapping[Op, Lanes], chooser: LaneChooser, deterministic: bool) -> None:
        super().__init__(Function(Module(), ENTRY, ["i8*"]), Frame(), vectorised, chooser)
        self.deterministic = deterministic

    def emit(self, program: Program) -> Module:
        self.region(program.body)
        return self.f.module

    def emit_parallel(self, op: Parallel) -> Sequence[Operand]:
        assert op.workers
        f, frame = self.f, self.frame
        for value in (*op.args, *free_values(op)):
            if not isinstance(value, (Const, Param)):
                frame.write(f, value, self[value])
        task = Function(f.module, f"task{len(f.module.functions)}", ["i8*", "i32"], "noinline")
        _Worker(task, frame, self.vectorised, self.chooser).run_chunks(op, self.deterministic)
        workers, run = self[op.workers], frame.read(f, RUN_POOL, f"void (i8*, {_TASK}, i8*, i32)*")
        for phase in range(1 if op.reach is None else 2):
            frame.write(f, (op, "phase"), constant("i64", phase))
            frame.write(f, (op, "next"), f.convert("sext", workers, "i64"))
            f.lines.append(
                f"call void {run.name}({frame.read(f, POOL, 'i8*')}, {_TASK} @{task.name}, {f.params[0]}, {workers})"
            )
        return ()


class _Worker(ControlEmitter):
    def run_chunks(self, op: Parallel, deterministic: bool) -> None:
        assert op.workers
        f, self.worker = self.f, self.f.params[1]
        self.is_alone = f.binary("icmp eq", self[op.workers], 1)
        workers, lanes = f.convert("sext", self[op.workers], "i64"), self.vectorised.get(op)
        counts = [f.convert("sext", f.intrinsic("smax", self[extent], constant("i32", 0)), "i64") for extent in op.args]
        if lanes:
            counts[lanes.counter.index] = self._ceil_div(counts[lanes.counter.index], constant("i64", lanes.width))
        per_row = constant("i64", 1)
        for count in counts[1:]:
            per_row = f.binary("mul", per_row, count)
        items = f.binary("mul", per_row, counts[0]) if counts else per_row
        size = self._ceil_div(items, f.binary("mul", workers, _CHUNKS_PER_WORKER))
        phases = 1 if op.reach is None else 2
        if op.reach is not None:
            rows = -(-op.reach // (lanes.width if lanes and lanes.counter.index == 0 else 1)) + 1
            size = f.intrinsic("smax", size, f.binary("mul", per_row, rows))
        phase = self.frame.read(f, (op, "phase"), "i64")

        def first_item(turn: Operand) -> Operand:
            return f.binary("mul", f.binary("add", f.binary("mul", turn, phases), phase), size)

        def chunk(turn: Operand) -> list[Operand]:
            start = first_item(turn)
            f.count(
                start,
                f.intrinsic("smin", f.binary("add", start, size), items),
                lambda item: self._item(op, item, counts),
            )
            if deterministic:
                return [f.binary("add", turn, workers)]
            return [f.value("i64", 0, f"atomicrmw add {self.frame.pointer(f, (op, 'next'), 'i64')}, i64 1 monotonic")]

        f.loop(
            [f.convert("sext", self.worker, "i64")], lambda turn: f.binary("icmp slt", first_item(turn), items), chunk
        )

    def _item(self, op: Op, item: Operand, counts: Sequence[Operand]) -> None:
        f = self.f
        for axis, counter in reversed(list(enumerate(op.body.params))):
            position, item = (
                (f.binary("urem", item, counts[axis]), f.binary("udiv", item, counts[axis])) if axis else (item, item)
            )
            self.values[counter] = f.convert("trunc", position, "i32")
        if lanes := self.vectorised.get(op):
            first = f.binary("mul", self[lanes.counter], lanes.width)
            remaining = f.binary("sub", self[op.args[lanes.counter.index]], first)
            self.across_lanes(op, lanes, first, remaining, lambda: self.run(op.body, ()))
        else:
            self.region(op.body)

    def _ceil_div(self, count: Operand, step: Operand) -> Operand:
        return self.f.binary("udiv", self.f.binary("add", count, self.f.binary("sub", step, 1)), step)
