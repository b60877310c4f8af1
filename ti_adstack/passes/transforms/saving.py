"""Makes a forward program save what it overwrites, in logs whose windows each launch chooses.

A slab is for a write that fills a box. The iteration that owns an element saves it:

    parallel i: x[i] = f(x[i])   ->   parallel i: slab[i - start] = x[i]; x[i] = f(x[i])

A trail is for scatters, strides and wavefronts, whose boxes are far larger than what they change. Iterations may share
an element, so the program first runs just its index arithmetic, and saves each element with its index:

    parallel p: x[cell(p)] += v   ->   parallel p: trail[p] = cell(p), x[cell(p)]
                                       parallel p: x[cell(p)] += v

Both hold values as the launch found them, so they can be put back in any order. An element of a sparse field
that has no memory is saved as zero.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ti_adstack.ir import recipes
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Buffer, Op, Param, Program, Region, Space, Value, i32
from ti_adstack.ir.ops import Loop, Parallel, Write
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.types import I32
from ti_adstack.passes.analysis import accesses, dependence, flow
from ti_adstack.passes.analysis.accesses import Access
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.hazards import fills_its_box
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.transforms.cleanup import remove_dead_code
from ti_adstack.passes.transforms.replay import Replay

_MOST_WRITES = 16  # to one buffer, which are compared in pairs


class Slab:
    def __init__(self, write: Access) -> None:
        self.write, buffer = write, write.buffer
        self.starts = [Param(I32, "slab_start") for _ in buffer.shape]
        self.extents = [Param(I32, "slab_extent") for _ in buffer.shape]
        self.is_used = Param(I32, "saves")
        self.log = Buffer(f"{buffer.name}.slab", buffer.type, tuple(self.extents), Space.LOG)

    def box(self, intervals: Intervals) -> Box | None:
        """What it can save in this launch, if anything."""
        extents = [intervals[flow.extent_of(counter)] for counter in self.write.counters]
        is_exact = all(low == high for low, high in extents) and fills_its_box(self.write, intervals)
        return self.write.box(intervals) if is_exact else None

    def numbers(self, window: Box | None) -> dict[Param, int]:
        spans = window or [(0, 0)] * len(self.starts)
        return {
            self.is_used: int(window is not None),
            **{param: start for param, (start, _) in zip(self.starts, spans, strict=True)},
            **{param: end - start for param, (start, end) in zip(self.extents, spans, strict=True)},
        }


class Trail:
    def __init__(self, buffer: Buffer, writes: Mapping[Op, Sequence[Value]]) -> None:
        """`writes` gives the counters around each write."""
        self.buffer, self.writes, self.length = buffer, writes, Param(I32, "trail_length")
        self.nests: dict[tuple[Value, ...], list[Op]] = defaultdict(list)
        for write, counters in writes.items():
            self.nests[tuple(counters)].append(write)
        self.trips = {counter: Param(I32, "trail_trips") for counters in writes.values() for counter in counters}
        self.values = Buffer(f"{buffer.name}.trail", buffer.type, (self.length,), Space.LOG)
        self.indices = Buffer(f"{buffer.name}.trail_index", I32, (self.length, i32(len(buffer.shape))), Space.LOG)

    def numbers(self, intervals: Intervals) -> dict[Param, int]:
        length = sum(math.prod(map(intervals.most_trips, counters)) for counters in self.writes.values())
        return {self.length: length, **{param: intervals.most_trips(c) for c, param in self.trips.items()}}


class Saving:
    """The slabs and trails that a forward program can have."""

    def __init__(self, program: Program) -> None:
        self._program, self.intervals = program, Intervals(Affine(program))
        self._around = self.intervals.affine.around
        self._tasks = {op: position for position, op in enumerate(program.body.ops)}
        self._writes: dict[Buffer, list[Op]] = defaultdict(list)
        for op in self._around:
            for buffer in op.written:
                self._writes[buffer].append(op)
        saved = {
            buffer: ops
            for buffer, ops in self._writes.items()
            if (buffer.space is Space.ARRAY or buffer.layout is not None or buffer.container) and not buffer.is_gradient
        }
        self.slabs = {buffer: self._slabs(ops) for buffer, ops in saved.items() if not buffer.container}
        self.trails = {
            buffer: Trail(buffer, {op: self.intervals.affine.counters_around(op) for op in ops})
            for buffer, ops in saved.items()
            if buffer.shape and all(isinstance(op, Write) for op in ops) and self._can_be_foreseen(ops)
        }

    @functools.cached_property
    def all_slabs(self) -> list[Slab]:
        return [slab for slabs in self.slabs.values() for slab in slabs]

    def program(self, with_slabs: bool, trailed: Collection[Buffer]) -> Program:
        b = Builder(self._program.where)
        if trailed:
            _Trailing(b, [trail for buffer, trail in self.trails.items() if buffer in trailed]).add(self._program)
        _Slabbing(b, self.all_slabs if with_slabs else ()).inline(self._program.body)
        return remove_dead_code(self._program.with_body(b.finish()))

    def _task_of(self, op: Op) -> int:
        return self._tasks[(*self._around[op], op)[0]]

    def _slabs(self, ops: Sequence[Op]) -> list[Slab]:
        distinct: dict[tuple, Access] = {}
        for op in ops:
            distinct.setdefault((*op.indices, *self._loops_around(op)), accesses.access_of(op, self.intervals.affine))
        writes = list(distinct.values())
        if len(writes) > _MOST_WRITES:
            return []
        return [Slab(write) for write in writes if self._owns_its_element(write, writes)]

    def _owns_its_element(self, write: Access, writes: Sequence[Access]) -> bool:
        """Whether an iteration can tell its element as it starts, and finds it as the launch did."""
        [op], intervals = write.ops, self.intervals
        atoms, loops = {atom for terms in write.terms for atom in terms}, self._loops_around(op)
        is_plain = all(atom in write.counters or isinstance(atom, Param) for atom in atoms)
        is_regular = list(self._around[op][: len(loops)]) == loops and not any(
            loop.buffer or (isinstance(loop, Loop) and loop.guarded) for loop in loops
        )
        if not (is_plain and is_regular and atoms.issuperset(write.counters)):
            return False
        rivals = (other for other in writes if self._task_of(other.ops[0]) <= self._task_of(op))
        return all(
            other.counters == write.counters
            and not any(dependence.meet_across(write, other, flow.indices_of(loop), intervals) for loop in loops)
            for other in rivals
            if dependence.distance(write, other, None, (), intervals)
        )

    def _loops_around(self, op: Op) -> list[Op]:
        return [outer for outer in self._around[op] if flow.indices_of(outer)]

    def _can_be_foreseen(self, ops: Sequence[Op]) -> bool:
        """Whether the elements that these write follow from memory as the launch finds it."""
        outers = {outer for op in ops for outer in self._around[op]}
        if not all(self.intervals.is_counted(counter) for outer in outers for counter in flow.indices_of(outer)):
            return False
        deciding = [*(i for op in ops for i in op.indices), *(v for outer in outers for v in flow.controls(outer))]
        sources = {value.op for value in flow.closure(deciding) if value.op and not value.is_param} | outers
        return not any(
            source.has_effect
            or (isinstance(source, Parallel) and source not in outers)
            or any(self._task_of(write) <= self._task_of(source) for write in self._rivals_of(source))
            for source in sources
        )

    def _rivals_of(self, op: Op) -> list[Op]:
        """The writes that may change what it reads."""
        if op.buffer is None:
            return []
        structure = op.buffer.structure or op.buffer
        return [
            write for buffer, ops in self._writes.items() if structure in (buffer, buffer.structure) for write in ops
        ]


class _Slabbing(Rewriter):
    def __init__(self, builder: Builder, slabs: Sequence[Slab]) -> None:
        super().__init__(builder)
        self.slabs: dict[Value | None, list[Slab]] = defaultdict(list)  # by their innermost counter
        for slab in slabs:
            self.slabs[slab.write.counters[-1] if slab.write.counters else None].append(slab)
        self.save(None)

    def inline(self, region: Region, params: Sequence[Value] = ()) -> list[Value]:
        self.bind(region.params, params)
        for param in region.params:
            self.save(param)
        return super().inline(region, params)

    def save(self, counter: Value | None) -> None:
        b = self.b
        for slab in self.slabs.get(counter, ()):
            write, b.where = slab.write, slab.write.ops[0].where
            index = [
                b.sum([*(b.mul(self[atom], step) for atom, step in terms.items()), i32(constant)])
                for terms, (constant, _) in zip(write.terms, write.constants, strict=True)
            ]
            offsets = [b.sub(i, start) for i, start in zip(index, slab.starts, strict=True)]
            is_wanted = recipes.in_bounds(b, slab.log, offsets) if offsets else b.ne(slab.is_used, 0)
            b.when(is_wanted, functools.partial(self.copy_element, slab, index, offsets))

    def copy_element(self, slab: Slab, index: Sequence[Value], offsets: Sequence[Value]) -> None:
        self.b.store(slab.log, offsets, self.b.load(slab.write.buffer, index))


class _Trailing(Replay):
    def __init__(self, builder: Builder, trails: Sequence[Trail]) -> None:
        super().__init__()
        self.b, self.trails = builder, {trail.buffer: trail for trail in trails}

    def add(self, program: Program) -> None:
        b = self.b
        for trail in self.trails.values():
            b.parallel([trail.length], functools.partial(self.mark_unused, trail), Parallel())
        self.inline(program.body)

    def mark_unused(self, trail: Trail, position: Value) -> Sequence[Value]:
        self.b.store(trail.indices, [position, i32(0)], i32(-1))
        return ()

    def visit(self, op: Op) -> Any:
        if isinstance(op, Write) and (trail := self.trails.get(op.buffer)):
            index = self.map(op.indices)
            self.b.when(recipes.in_bounds(self.b, op.buffer, index), lambda: self.note(trail, op, index))
        return super().visit(op)

    def note(self, trail: Trail, op: Op, index: Sequence[Value]) -> None:
        """The writes of one loop nest take turns, so that an iteration fills consecutive places."""
        b, counters = self.b, trail.writes[op]
        first: Value = i32(0)
        for nest, writes in trail.nests.items():
            if nest == tuple(counters):
                break
            size: Value = i32(len(writes))
            first = b.add(first, functools.reduce(b.mul, list[Value](map(trail.trips.__getitem__, nest)), size))
        iteration = recipes.flat_index(b, self.map(counters), [trail.trips[c] for c in counters])
        place = b.sum([first, b.mul(iteration, len(writes)), i32(writes.index(op))])
        b.store(trail.values, [place], b.load(op.buffer, index))
        for axis, value in enumerate(index):
            b.store(trail.indices, [place, i32(axis)], value)
