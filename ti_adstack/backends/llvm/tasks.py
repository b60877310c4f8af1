"""The entry point, and one function for the workers of each parallel loop.

A loop is cut into items, each one vector of iterations, and the items into chunks that workers take in turn. A banded
loop runs its even chunks and then its odd ones, so that two chunks that run at once are never neighbours. Workers
with private copies take their chunks in a fixed order, so that the same number of workers always gives the same bits.
"""

from collections.abc import Mapping, Sequence

from ti_adstack.backends.llvm.control import ControlEmitter
from ti_adstack.backends.llvm.frame import POOL, RUN_POOL, Frame
from ti_adstack.backends.llvm.lanes import LaneChooser, Lanes
from ti_adstack.backends.llvm.text import Function, Module, Operand, constant
from ti_adstack.ir.nodes import Const, Op, Param, Program, free_values
from ti_adstack.ir.ops import Loop, Parallel, Worker

ENTRY = "kernel"
_MOST_TURNS, _OPERATIONS_PER_TURN = 8, 200_000
_TASK = "void (i8*, i32)*"


class EntryEmitter(ControlEmitter):
    def __init__(self, vectorised: Mapping[Op, Lanes], chooser: LaneChooser) -> None:
        super().__init__(Function(Module(chooser.vector_bits), ENTRY, ["i8*"]), Frame(), vectorised, chooser)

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
        _Worker(task, frame, self.vectorised, self.chooser).run_chunks(op)
        workers, run = self[op.workers], frame.read(f, RUN_POOL, f"void (i8*, {_TASK}, i8*, i32)*")

        def share_out() -> None:
            for phase in range(1 if op.reach is None else 2):
                frame.write(f, (op, "phase"), constant("i64", phase))
                frame.write(f, (op, "next"), f.convert("sext", workers, "i64"))
                pool = frame.read(f, POOL, "i8*")
                f.lines.append(f"call void {run.name}({pool}, {_TASK} @{task.name}, {f.params[0]}, {workers})")

        def run_alone() -> None:
            frame.write(f, (op, "phase"), constant("i64", 0))
            f.call(task.name, "void", 0, f.params[0], constant("i32", 0))

        f.when(f.binary("icmp sgt", workers, 1), share_out, run_alone)
        return ()


class _Worker(ControlEmitter):
    def run_chunks(self, op: Parallel) -> None:
        assert op.workers
        f, self.worker = self.f, self.f.params[1]
        self.is_alone = f.binary("icmp sle", self[op.workers], 1)
        workers, lanes = f.convert("sext", self[op.workers], "i64"), self.vectorised.get(op)
        counts = [f.convert("sext", f.intrinsic("smax", self[extent], constant("i32", 0)), "i64") for extent in op.args]
        if lanes:
            counts[lanes.counter.index] = self._ceil_div(counts[lanes.counter.index], constant("i64", lanes.width))
        per_row = constant("i64", 1)
        for count in counts[1:]:
            per_row = f.binary("mul", per_row, count)
        items = f.binary("mul", per_row, counts[0]) if counts else per_row
        phases, turns = 1 if op.reach is None else 2, self._turns(op, items, workers)
        size = self._ceil_div(items, f.binary("mul", f.binary("mul", workers, turns), phases))
        if op.reach is not None:
            rows = -(-op.reach // (lanes.width if lanes and lanes.counter.index == 0 else 1)) + 1
            size = f.intrinsic("smax", size, f.binary("mul", per_row, rows))
        size, phase = f.select(self.is_alone, items, size), self.frame.read(f, (op, "phase"), "i64")

        def first_item(turn: Operand) -> Operand:
            return f.binary("mul", f.add(f.binary("mul", turn, phases), phase), size)

        def chunk(turn: Operand) -> list[Operand]:
            start = first_item(turn)
            self._items(op, start, f.intrinsic("smin", f.add(start, size), items), counts)
            if any(isinstance(inner, Worker) for inner in op.nested()):
                return [f.add(turn, workers)]
            claim = f"atomicrmw add {self.frame.pointer(f, (op, 'next'), 'i64')}, i64 1 monotonic"
            has_one_turn = f.binary("or", self.is_alone, f.binary("icmp eq", turns, 1))
            return f.branch(has_one_turn, lambda: [f.add(turn, workers)], lambda: [f.value("i64", 0, claim)])

        f.loop(
            [f.convert("sext", self.worker, "i64")], lambda turn: f.binary("icmp slt", first_item(turn), items), chunk
        )

    def _turns(self, op: Op, items: Operand, workers: Operand) -> Operand:
        """How many chunks there are for each worker.

        Several even out the load. With one, a worker finds in its cache what it touched in the launch before.
        """
        f, affine, most = self.f, self.chooser.affine, constant("i64", _MOST_TURNS)
        loops = [inner for inner in op.nested() if isinstance(inner, Loop)]
        if any(loop.guarded or affine.changes_with(loop.args[0]) for loop in loops):
            return most
        per_turn = max(_OPERATIONS_PER_TURN // self.chooser.operations(op), 1)
        wanted = f.binary("udiv", items, f.binary("mul", workers, per_turn))
        return f.intrinsic("smin", f.binary("add", wanted, 1), most)

    def _items(self, op: Op, start: Operand, end: Operand, counts: Sequence[Operand]) -> None:
        """The last axis has a loop of its own, which divides nothing."""
        f, counters = self.f, op.body.params
        if not counters:
            self.region(op.body)
            return

        def row(first: Operand) -> list[Operand]:
            positions: list[Operand] = []
            rest = first
            for count in reversed(counts[1:]):
                positions.insert(0, f.binary("urem", rest, count))
                rest = f.binary("udiv", rest, count)
            *outer, column = [rest, *positions]
            length = f.intrinsic("smin", f.binary("sub", counts[-1], column), f.binary("sub", end, first))
            f.count(column, f.add(column, length), lambda last: self._item(op, [*outer, last]))
            return [f.add(first, length)]

        f.loop([start], lambda first: f.binary("icmp slt", first, end), row)

    def _item(self, op: Op, positions: Sequence[Operand]) -> None:
        f = self.f
        self.values.update(zip(op.body.params, (f.convert("trunc", p, "i32") for p in positions), strict=True))
        if lanes := self.vectorised.get(op):
            first = f.binary("mul", self[lanes.counter], lanes.width)
            remaining = f.binary("sub", self[op.args[lanes.counter.index]], first)
            self.across_lanes(op, lanes, first, remaining, lambda: self.run(op.body, ()))
        else:
            self.region(op.body)

    def _ceil_div(self, count: Operand, step: Operand) -> Operand:
        return self.f.binary("udiv", self.f.binary("add", count, self.f.binary("sub", step, 1)), step)
