"""Decides, for one launch, how many workers run each loop and how their additions to one buffer are combined."""

import dataclasses
import enum
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ti_adstack.ir import semantics
from ti_adstack.ir.nodes import Buffer, Op, Param, Program, Space, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Atomic, MemoryOp, Parallel, Svd
from ti_adstack.ir.types import F16, I32
from ti_adstack.passes.analysis import accesses, boxes, dependence, flow
from ti_adstack.passes.analysis.accesses import Access
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.transforms.sums import Bins
from ti_adstack.passes.transforms.warps import WARP, pooled_additions

_RUN_IN_ORDER = 512  # Taichi gives this many iterations to one thread
_FIXED_WORKERS = 16  # in deterministic mode, whatever the number of threads
_COPIES_ON_GPU = 63
_WIDEST_BAND = 16
_MOST_GROUPS = 24  # beyond which accesses are not compared in pairs
_GUESSED_TRIPS, _GUESSED_ITERATIONS = 32, 2**16
_MANY_TERMS = 64  # for one element, which f32 would add up badly
_MANY_TERMS_ON_GPU = 1024  # where copies take two more launches
_ELEMENTS_PER_ATOMIC = 8  # this many elements of a private copy are cleared and merged in the time of one atomic
_LARGEST_COPIES = 2**26  # elements

# Work is counted in operations, each one lane's share of a vector instruction.
_OPERATIONS_PER_WORKER = 150_000  # fewer take less time than handing them to a thread does
_OPERATIONS_PER_COPIED = 30  # to clear an element of a private copy, and to merge it on another core


class AdditionMode(enum.Enum):
    OWNED = "plain adds: no other iteration touches the element"
    BANDED = "plain adds, in two passes over alternate bands of the loop"
    PRIVATE = "each worker sums into a copy of its own"
    SPREAD = "atomic adds to several copies"
    BINNED = "atomic adds of integers, whose order does not matter"
    ATOMIC = "atomic adds"


@dataclasses.dataclass(frozen=True)
class Machine:
    threads: int
    is_cpu: bool
    has_f64: bool
    has_warps: bool
    runs_bands: bool
    deterministic: bool


class AdditionPlan(NamedTuple):
    """What a compiled program depends on."""

    mode: AdditionMode
    exchanges_alone: bool
    reach: int = 0
    is_wide: bool = False  # the copies are in f64


class Schedule(NamedTuple):
    choices: tuple[AdditionPlan, ...]  # for each recipient in turn
    numbers: dict[Param, int]  # that go with them


class PrivateCopies(NamedTuple):
    """The parameters that describe the private copies of a recipient."""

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


class _Demand(NamedTuple):
    """What one launch asks of a recipient, whatever the number of workers."""

    direct: AdditionPlan  # if it gets no copies
    box: Box | None = None  # that copies would cover; None if it can have none, or has no use for them
    elements: int = 0  # of one copy
    terms: int = 0

    @property
    def has_many_terms(self) -> bool:
        return self.box is not None and self.terms >= _MANY_TERMS * self.elements


class _Total:
    """Of numbers that count once for each run of a nest of loops. Most are the same at every launch."""

    def __init__(self, counts: Mapping[tuple[Value, ...], int], intervals: Intervals) -> None:
        self._varying = {nest: count for nest, count in counts.items() if any(map(intervals.follows_launch, nest))}
        self._fixed = sum(n * _iterations(nest, intervals) for nest, n in counts.items() if nest not in self._varying)

    def at(self, intervals: Intervals) -> int:
        return self._fixed + sum(count * _iterations(nest, intervals) for nest, count in self._varying.items())


class Recipient:
    """The buffers that one top-level loop adds to at the very same indices, as it does a vector's components."""

    def __init__(self, task: Op, buffers: list[Buffer], groups: list[Access], intervals: Intervals) -> None:
        """`groups` holds the accesses to the first buffer."""
        self.task, self.buffers, self.buffer = task, buffers, buffers[0]
        self.additions = [access for access in groups if isinstance(access.ops[0], Accumulate)]
        axes = range(len(self.buffer.shape))
        starts, extents = ([Param(I32, f"{name}{axis}") for axis in axes] for name in ("first", "extent"))
        self.copies = PrivateCopies(
            Param(I32, "copies"), Param(I32, "copy_size"), starts, extents, Param(I32, "mergers")
        )
        self.fixed_spans: dict[int, tuple[int, int]] = {}  # of the copies, on the axes where no launch could differ
        self.fixed_spans = self._find_fixed_spans(intervals)
        if len(groups) > _MOST_GROUPS:
            kinds = {a.kind: accesses.whole(a.ops[0], self.buffer, intervals.affine) for a in groups}
            groups = list(kinds.values())
        pairs = (
            pair for pair in itertools.combinations_with_replacement(groups, 2) if any(a.ops[0].writes for a in pair)
        )
        meetings = (
            _Meeting(a, b, self._reach(a, b, intervals))
            for a, b in pairs
            if dependence.distance(a, b, None, (), intervals)
        )
        self._meetings = [m for m in meetings if m.reach is not None or m.involving(Accumulate) == 1]
        counts: Counter[tuple[Value, ...]] = Counter()
        for access in self.additions:
            counts[tuple(access.counters)] += len(access.ops) * len(buffers)
        self._terms = _Total(counts, intervals)
        self._fewest_elements = len(buffers) * boxes.volume(tuple(self.fixed_spans.values()))

    def _reach(self, a: Access, b: Access, intervals: Intervals) -> int | None:
        counters = self.task.body.params if isinstance(self.task, Parallel) else []
        apart = dependence.distances(a, b, counters, intervals) if counters else None
        return max(map(abs, apart.get(counters[0], (0, 0)))) if apart else None

    def demand(self, intervals: Intervals, machine: Machine, is_alone: bool) -> _Demand:
        """`is_alone` tells that the loop has too little work for a second worker."""
        meetings = [m for m in self._meetings if m.a is m.b or _overlap(m.a.box(intervals), m.b.box(intervals))]
        across = [m for m in meetings if m.reach is not None]
        exchanges_alone = not any(m.involving(Atomic) for m in across)
        shared = [m for m in across if m.involving(Accumulate)]
        reach = max((m.reach or 0 for m in shared), default=0)
        has_bands = machine.runs_bands and not self.task.buffer  # active cells come in no order along an axis
        is_banded = has_bands and reach <= _WIDEST_BAND and all(m.involving(Accumulate) == 2 for m in shared)
        mode = AdditionMode.OWNED if not shared else AdditionMode.BANDED if is_banded else AdditionMode.ATOMIC
        direct = AdditionPlan(mode, exchanges_alone, reach if mode is AdditionMode.BANDED else 0)
        terms = self._terms.at(intervals)
        if (is_alone or mode is not AdditionMode.ATOMIC) and terms < _MANY_TERMS * self._fewest_elements:
            return _Demand(direct, terms=terms)
        is_read = any(m.involving(Accumulate) == 1 for m in meetings)
        box = self._box(intervals) if self._can_copy(machine, mode) and not is_read else None
        return _Demand(direct, box, 0 if box is None else len(self.buffers) * boxes.volume(box), terms)

    def _can_copy(self, machine: Machine, mode: AdditionMode) -> bool:
        """Integers add up exactly, so they are copied only to spare a CPU its atomics."""
        buffer = self.buffer
        if buffer.type is F16 and buffer.is_users and not buffer.is_gradient:
            return False  # Taichi rounds such a sum after every term, which shows
        is_plain = buffer.type.bits >= 32 and (buffer.space is not Space.FIELD or buffer.layout is not None)
        return not buffer.container and (
            buffer.type.is_float or (machine.is_cpu and is_plain and mode is AdditionMode.ATOMIC)
        )

    def _box(self, intervals: Intervals) -> Box | None:
        found = [box for access in self.additions if (box := access.box(intervals)) is not None]
        return tuple(self.fixed_spans.get(axis, span) for axis, span in enumerate(boxes.hull(found))) if found else None

    def _find_fixed_spans(self, intervals: Intervals) -> dict[int, tuple[int, int]]:
        return {
            axis: span
            for axis, span in enumerate(self._box(intervals) or ())
            if not intervals.follows_launch(self.buffer.shape[axis])
            and not any(intervals.follows_launch(atom) for access in self.additions for atom in access.terms[axis])
        }


class Scheduler:
    def __init__(self, program: Program, machine: Machine) -> None:
        self.program, self.machine = program, machine
        self.intervals = Intervals(Affine(program))
        self.tasks = [op for op in program.body.ops if op.regions]
        self.workers = {task: Param(I32, "workers") for task in self.tasks}
        self.recipients = {task: self._recipients(task) for task in self.tasks}
        pooling = self.tasks if machine.has_warps else ()
        self.pooled = {task: pooled_additions(task, self.intervals.affine) for task in pooling}
        self._work = {task: _Total(self._count_operations(task), self.intervals) for task in self.tasks}

    def schedule(self, intervals: Intervals) -> Schedule:
        choices: list[AdditionPlan] = []
        numbers: dict[Param, int] = {}
        for task in self.tasks:
            work = self._work[task].at(intervals)
            is_alone = self.machine.is_cpu and not task.buffer and work < 2 * _OPERATIONS_PER_WORKER
            demands = {r: r.demand(intervals, self.machine, is_alone) for r in self.recipients[task]}
            workers = numbers[self.workers[task]] = 1 if is_alone else self._workers(task, intervals, work, demands)
            for recipient, demand in demands.items():
                choice, count = self._choose(recipient, demand, workers)
                choices.append(choice)
                numbers.update(self._describe(recipient.copies, demand, count, workers) if count else {})
        return Schedule(tuple(choices), numbers)

    def suits_all(self, schedule: Schedule, intervals: Intervals) -> bool:
        """Whether a schedule that allows for the most that these intervals hold also suits their smallest launch.

        A copy that follows the launch could reach past an array, and a short loop in order is promised one worker.
        """
        copied = (r for task in self.tasks for r in self.recipients[task] if r.copies.number in schedule.numbers)
        shared_out = [
            task for task in self.tasks if isinstance(task, Parallel) and schedule.numbers[self.workers[task]] > 1
        ]
        extents = (
            intervals[flow.extent_of(i)] for task in shared_out for i in task.body.params if intervals.is_counted(i)
        )
        return (
            all(len(recipient.fixed_spans) == len(recipient.buffer.shape) for recipient in copied)
            and not any(task.in_order for task in shared_out)
            and all(most <= 2 * least for least, most in extents)
        )

    def _choose(self, recipient: Recipient, demand: _Demand, workers: int) -> tuple[AdditionPlan, int]:
        """With the number of copies."""
        machine, (direct, box, elements, terms) = self.machine, demand
        if box is None:
            return direct, 0
        is_private = machine.is_cpu or machine.deterministic
        # An odd number, so that the first threads of the warps take turns at all of them.
        shared = min(_COPIES_ON_GPU, terms // elements // _MANY_TERMS) | 1
        if machine.deterministic and not machine.is_cpu and machine.has_f64 and direct.mode is AdditionMode.ATOMIC:
            words = elements * Bins(recipient.buffer.type).count
            if words <= _LARGEST_COPIES:
                return AdditionPlan(AdditionMode.BINNED, direct.exchanges_alone), min(shared, _LARGEST_COPIES // words)
        if not is_private and terms <= _MANY_TERMS_ON_GPU * elements * (WARP if self._is_pooled(recipient) else 1):
            return direct, 0
        count = workers if is_private else shared
        is_faster = direct.mode is AdditionMode.ATOMIC and is_private and workers > 1
        is_more_accurate = demand.has_many_terms and recipient.buffer.type.is_float
        if elements * count > min(_ELEMENTS_PER_ATOMIC * terms, _LARGEST_COPIES) or not (is_faster or is_more_accurate):
            return direct, 0
        mode = AdditionMode.PRIVATE if is_private else AdditionMode.SPREAD
        return AdditionPlan(mode, direct.exchanges_alone, is_wide=is_more_accurate and machine.has_f64), count

    def _is_pooled(self, recipient: Recipient) -> bool:
        pooled = self.pooled.get(recipient.task, {})
        return all(op in pooled for access in recipient.additions for op in access.ops)

    def _describe(self, copies: PrivateCopies, demand: _Demand, count: int, workers: int) -> dict[Param, int]:
        assert demand.box is not None
        stride = (demand.elements + 31) // 16 * 16  # no two copies share a cache line
        # Workers that clear their own copies then find them in their caches.
        is_shared_out = not self.machine.is_cpu or stride * count * _OPERATIONS_PER_COPIED > _OPERATIONS_PER_WORKER
        mergers = min(workers if self.machine.is_cpu else self.machine.threads, self.machine.threads, stride * count)
        return {
            copies.number: count,
            copies.stride: stride,
            copies.workers: mergers if is_shared_out else 1,
            **{param: start for param, (start, _) in zip(copies.starts, demand.box, strict=True)},
            **{param: end - start for param, (start, end) in zip(copies.extents, demand.box, strict=True)},
        }

    def _workers(self, task: Op, intervals: Intervals, work: int, demands: Mapping[Recipient, _Demand]) -> int:
        if not isinstance(task, Parallel):
            return 1
        machine, workers = self.machine, self.machine.threads  # Taichi shares out active cells itself
        if not task.cells:
            iterations = math.prod(map(intervals.most_trips, task.body.params))
            if machine.is_cpu and task.in_order and iterations <= _RUN_IN_ORDER:
                return 1
            if machine.is_cpu:
                workers = self._workers_on_cpu(
                    work, [d for d in demands.values() if d.direct.mode is AdditionMode.ATOMIC]
                )
            workers = max(min(workers, iterations), 1)
        while machine.deterministic and workers > 1 and not self._is_repeatable(task, demands, workers):
            workers //= 2
        return workers

    def _workers_on_cpu(self, work: int, contested: Sequence[_Demand]) -> int:
        """As many as pay for their private copies or their atomics. One alone needs neither."""
        most = work // _OPERATIONS_PER_WORKER
        if self.machine.deterministic:  # all the copies together are to cost little, however few threads there are
            copying = _OPERATIONS_PER_COPIED * sum(demand.elements for demand in contested)
            return 2 ** max(min(most, _FIXED_WORKERS, work // max(4 * copying, 1)).bit_length() - 1, 0)
        workers = min(most, self.machine.threads)
        atomics = (_ELEMENTS_PER_ATOMIC * demand.terms // workers for demand in contested)
        extra = sum(min(cost, demand.elements or cost) for demand, cost in zip(contested, atomics, strict=True))
        return workers if work // workers + _OPERATIONS_PER_COPIED * extra < work else 1

    def _is_repeatable(self, task: Op, demands: Mapping[Recipient, _Demand], workers: int) -> bool:
        """Whether no result depends on the order of atomics."""
        allowed = (
            AdditionMode.OWNED,
            AdditionMode.BINNED,
            *(() if task.buffer else (AdditionMode.BANDED, AdditionMode.PRIVATE)),
        )
        choices = (self._choose(r, demand, workers)[0] for r, demand in demands.items() if r.buffer.type.is_float)
        return all(choice.exchanges_alone and choice.mode in allowed for choice in choices)

    def _recipients(self, task: Op) -> list[Recipient]:
        affine, touching = self.intervals.affine, defaultdict[Buffer, list[Op]](list)
        for op in task.nested():
            if isinstance(op, MemoryOp):
                touching[op.buffer].append(op)
        alike: dict[tuple, list[Buffer]] = defaultdict(list)
        for buffer, ops in touching.items():
            if any(isinstance(op, Accumulate) or _is_exchange(op) for op in ops):
                uses = Counter((type(op), *op.indices, affine.around[op][-1]) for op in ops)
                kind = (buffer.type, buffer.shape, buffer.space, buffer.layout is None, buffer.container)
                alike[kind, frozenset(uses.items())].append(buffer)
        return [
            Recipient(task, buffers, accesses.grouped(touching[buffers[0]], affine, self.intervals), self.intervals)
            for buffers in alike.values()
        ]

    def _count_operations(self, task: Op) -> Counter[tuple[Value, ...]]:
        counts: Counter[tuple[Value, ...]] = Counter()
        for op in task.nested():
            counts[tuple(self.intervals.affine.counters_around(op))] += self._weight(op)
        return counts

    def _weight(self, op: Op) -> int:
        if isinstance(op, MemoryOp):
            return 20 if is_scattered(op, self.intervals.affine) else 5
        return 20 if op.operator in semantics.TRANSCENDENTAL else 1000 if isinstance(op, Svd) else 1


def is_scattered(op: Op, affine: Affine) -> bool:
    """Whether an index follows something else than the loops' counters, such as data."""
    atoms = (atom for index in op.indices for atom in affine[index].terms)
    return any(affine.changes_with(atom) and atom not in affine.changes_with(atom) for atom in atoms)


def _is_exchange(op: Op) -> bool:
    return isinstance(op, Atomic) and op.operation is Operator.EXCHANGE


def _overlap(a: Box | None, b: Box | None) -> bool:
    return a is not None and b is not None and boxes.overlap(a, b) is not None


def _iterations(counters: Sequence[Value], intervals: Intervals) -> int:
    def estimate(counter: Value) -> int:
        assert counter.op
        most = intervals.most_trips(counter)
        guess = _GUESSED_ITERATIONS if isinstance(counter.op, Parallel) else _GUESSED_TRIPS
        return most if most < 2**12 or intervals.is_counted(counter) else guess

    return math.prod(map(estimate, counters))
