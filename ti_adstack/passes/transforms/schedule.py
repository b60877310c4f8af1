"""Decides, for one launch, how many workers run each loop and how their additions to one buffer are combined."""

import dataclasses
import enum
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ti_adstack.ir import semantics
from ti_adstack.ir.nodes import Buffer, Op, Param, Program, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Atomic, MemoryOp, Parallel, Print, Svd
from ti_adstack.ir.types import I32
from ti_adstack.passes.analysis import accesses, boxes, dependence
from ti_adstack.passes.analysis.accesses import Access
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.intervals import Intervals

_OPERATIONS_PER_WORKER = 150_000  # fewer take less time than waking a thread does
_PRINTED_IN_ORDER = 512  # Taichi gives this many iterations to one thread, so their lines do not mix
_FIXED_WORKERS = 16  # in deterministic mode, whatever the number of threads
_COPIES_ON_GPU = 63
_WIDEST_BAND = 16
_MOST_GROUPS = 24  # beyond which accesses are not compared in pairs
_GUESSED_TRIPS, _GUESSED_ITERATIONS = 32, 2**16
_MANY_TERMS = 64  # for one element, which f32 would add up badly
_ELEMENTS_PER_ATOMIC = 8  # this many elements of a private copy are cleared and merged in the time of one atomic
_LARGEST_COPIES = 2**26  # elements


class Mode(enum.Enum):
    OWNED = "plain adds: no other iteration touches the element"
    BANDED = "plain adds, in two passes over alternate bands of the loop"
    PRIVATE = "each worker sums into a copy of its own"
    SPREAD = "atomic adds to several copies"
    ATOMIC = "atomic adds"


@dataclasses.dataclass(frozen=True)
class Machine:
    threads: int
    is_cpu: bool
    has_f64: bool
    has_warps: bool
    runs_bands: bool
    deterministic: bool


class Choice(NamedTuple):
    """What a compiled program depends on."""

    mode: Mode
    exchanges_alone: bool
    reach: int


class Copies(NamedTuple):
    """The parameters that describe the private copies of a buffer."""

    number: Param
    stride: Param
    starts: list[Param]
    extents: list[Param]
    workers: Param  # that clear and merge them


class _Meeting(NamedTuple):
    a: Access
    b: Access
    reach: int | None  # on the first axis of a parallel loop; None if only within one iteration

    def involving(self, kind: type[Op]) -> int:
        return (self.a.kind is kind) + (self.b.kind is kind)


class Recipient:
    """One buffer that one top-level loop adds to."""

    def __init__(self, task: Op, groups: list[Access], intervals: Intervals) -> None:
        self.task, self.buffer = task, groups[0].buffer
        self.additions = [access for access in groups if isinstance(access.ops[0], Accumulate)]
        axes = range(len(self.buffer.shape))
        starts, extents = ([Param(I32, f"{name}{axis}") for axis in axes] for name in ("first", "extent"))
        self.copies = Copies(Param(I32, "copies"), Param(I32, "copy_size"), starts, extents, Param(I32, "mergers"))
        if len(groups) > _MOST_GROUPS:
            kinds = {a.kind: accesses.whole(a.ops[0], self.buffer, intervals.affine) for a in groups}
            groups = list(kinds.values())
        pairs = (
            pair for pair in itertools.combinations_with_replacement(groups, 2) if any(a.ops[0].writes for a in pair)
        )
        self.meetings = [
            _Meeting(a, b, self._reach(a, b, intervals))
            for a, b in pairs
            if dependence.distance(a, b, None, (), intervals)
        ]

    def _reach(self, a: Access, b: Access, intervals: Intervals) -> int | None:
        counters = self.task.body.params if isinstance(self.task, Parallel) else []
        apart = dependence.distances(a, b, counters, intervals) if counters else None
        return max(map(abs, apart.get(counters[0], (0, 0)))) if apart else None

    def real_meetings(self, intervals: Intervals) -> list[_Meeting]:
        box = functools.cache(lambda access: access.box(intervals))
        return [
            m
            for m in self.meetings
            if None not in (box(m.a), box(m.b)) and boxes.overlap(box(m.a), box(m.b)) is not None
        ]

    def box(self, intervals: Intervals) -> Box | None:
        found = [box for access in self.additions if (box := access.box(intervals)) is not None]
        return boxes.hull(found) if found else None


class Scheduler:
    def __init__(self, program: Program, machine: Machine) -> None:
        self.program, self.machine = program, machine
        self.intervals = Intervals(Affine(program))
        self.tasks = [op for op in program.body.ops if op.regions]
        self.workers = {task: Param(I32, "workers") for task in self.tasks}
        self.recipients = {task: self._recipients(task) for task in self.tasks}
        self._printing = {task for task in self.tasks if any(isinstance(op, Print) for op in task.nested())}
        self._work = {task: self._count_operations(task) for task in self.tasks}

    def schedule(self, intervals: Intervals) -> tuple[tuple[Choice, ...], dict[Param, int]]:
        """A choice for each recipient in turn, and the numbers that go with them."""
        choices: list[Choice] = []
        numbers: dict[Param, int] = {}
        for task in self.tasks:
            workers = self._workers(task, intervals)
            if self.machine.deterministic:
                workers = self._repeatable_workers(task, intervals, workers)
            numbers[self.workers[task]] = workers
            choices += [self._choose(recipient, intervals, workers, numbers) for recipient in self.recipients[task]]
        return tuple(choices), numbers

    def _choose(self, recipient: Recipient, intervals: Intervals, workers: int, numbers: dict[Param, int]) -> Choice:
        meetings, box, machine = recipient.real_meetings(intervals), recipient.box(intervals), self.machine
        across = [m for m in meetings if m.reach is not None]
        exchanges_alone = not any(m.involving(Atomic) for m in across)
        shared = [m for m in across if m.involving(Accumulate)]
        reach = max((m.reach or 0 for m in shared), default=0)
        is_banded = machine.runs_bands and reach <= _WIDEST_BAND and all(m.involving(Accumulate) == 2 for m in shared)
        mode = Mode.OWNED if not shared else Mode.BANDED if is_banded else Mode.ATOMIC
        can_copy = recipient.buffer.type.is_float and not recipient.buffer.container
        if box is not None and can_copy and not any(m.involving(Accumulate) == 1 for m in meetings):
            is_private = machine.is_cpu or machine.deterministic
            volume = boxes.volume(box)
            terms = sum(len(access.ops) * _iterations(access.counters, intervals) for access in recipient.additions)
            # An odd number, so that the first threads of the warps take turns at all of them.
            count = workers if is_private else min(_COPIES_ON_GPU, terms // volume // _MANY_TERMS) | 1
            is_faster = mode is Mode.ATOMIC and is_private and workers > 1
            is_affordable = volume * count <= min(_ELEMENTS_PER_ATOMIC * terms, _LARGEST_COPIES)
            if is_affordable and (is_faster or terms >= _MANY_TERMS * volume):
                mode = Mode.PRIVATE if is_private else Mode.SPREAD
                numbers.update(self._describe(recipient.copies, box, count))
        return Choice(mode, exchanges_alone, reach if mode is Mode.BANDED else 0)

    def _describe(self, copies: Copies, box: Box, count: int) -> dict[Param, int]:
        # Each copy starts on a cache line of its own.
        stride = (boxes.volume(box) + 15) // 8 * 8
        return {
            copies.number: count,
            copies.stride: stride,
            copies.workers: min(self._workers_for(stride * count * 10, self.machine.threads), stride * count),
            **{param: start for param, (start, _) in zip(copies.starts, box, strict=True)},
            **{param: end - start for param, (start, end) in zip(copies.extents, box, strict=True)},
        }

    def _workers(self, task: Op, intervals: Intervals) -> int:
        if not isinstance(task, Parallel):
            return 1
        threads = self.machine.threads
        if task.cells:
            return threads  # Taichi shares these out itself
        if self.machine.deterministic and self.machine.is_cpu:
            threads = _FIXED_WORKERS
        iterations = math.prod(map(intervals.most_trips, task.body.params))
        if self.machine.is_cpu and iterations <= _PRINTED_IN_ORDER and task in self._printing:
            return 1
        work = sum(count * _iterations(counters, intervals) for counters, count in self._work[task].items())
        return max(min(self._workers_for(work, threads), iterations), 1)

    def _workers_for(self, work: int, threads: int) -> int:
        return max(min(threads, work // _OPERATIONS_PER_WORKER), 1) if self.machine.is_cpu else threads

    def _repeatable_workers(self, task: Op, intervals: Intervals, workers: int) -> int:
        """The most for which no result depends on the order of atomics."""

        def is_repeatable() -> bool:
            choices = [
                (recipient, self._choose(recipient, intervals, workers, {})) for recipient in self.recipients[task]
            ]
            allowed = (Mode.OWNED,) if task.buffer else (Mode.OWNED, Mode.BANDED, Mode.PRIVATE)
            return all(
                c.exchanges_alone and c.mode in allowed for recipient, c in choices if recipient.buffer.type.is_float
            )

        while workers > 1 and not is_repeatable():
            workers //= 2
        return workers

    def _recipients(self, task: Op) -> list[Recipient]:
        ops = [op for op in task.nested() if isinstance(op, MemoryOp)]
        added_to = {
            op.buffer
            for op in ops
            if isinstance(op, Accumulate) or (isinstance(op, Atomic) and op.operation is Operator.EXCHANGE)
        }
        groups: dict[Buffer, list[Access]] = defaultdict(list)
        for access in accesses.grouped(
            (op for op in ops if op.buffer in added_to), self.intervals.affine, self.intervals
        ):
            groups[access.buffer].append(access)
        return [Recipient(task, group, self.intervals) for group in groups.values()]

    def _count_operations(self, task: Op) -> Counter[tuple[Value, ...]]:
        counts: Counter[tuple[Value, ...]] = Counter()
        for op in task.nested():
            weight = (
                20
                if op.operator in semantics.TRANSCENDENTAL
                else 1000
                if isinstance(op, Svd)
                else 5
                if op.buffer
                else 1
            )
            counts[tuple(self.intervals.affine.counters_around(op))] += weight
        return counts


def _iterations(counters: Sequence[Value], intervals: Intervals) -> int:
    def estimate(counter: Value) -> int:
        assert counter.op
        most = intervals.most_trips(counter)
        guess = _GUESSED_ITERATIONS if isinstance(counter.op, Parallel) else _GUESSED_TRIPS
        return most if intervals.is_counted(counter) or most < 2**12 else guess

    return math.prod(map(estimate, counters))
