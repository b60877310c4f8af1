"""Makes an adjoint put back what its forward pass saved in slabs, which on a GPU spares a launch for each slab.

Its last parallel loop does so. An adjoint that needs the old values reads them from the slab, and so meets no store:

    parallel i: use(x[j])   ->   parallel i: use(slab[j - start] if j is in the window else x[j])
                                             x[start + i] = slab[i]

One that needs the new values must have done with them before that loop, or read only one element in each iteration:

    parallel i: use(x[i])   ->   parallel i: use(x[i]); x[i] = slab[i - start]
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ti_adstack.ir import recipes
from ti_adstack.ir.nodes import Buffer, Const, Op, Param, Program, Value, i32
from ti_adstack.ir.ops import Load, Parallel
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.passes.analysis.affine import Affine, Form
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.transforms.saving import Slab

_MOST_TURNS = 16  # elements of one slab for each iteration, past which a launch of its own has more threads for it


class Restoring:
    """An adjoint that puts back the slabs which it can."""

    def __init__(self, adjoint: Program, slabs: Sequence[Slab], on_entry: Collection[Buffer]) -> None:
        """`on_entry` holds the buffers that the adjoint needs as the launch found them."""
        self.on_entry, self._intervals, top = on_entry, Intervals(Affine(adjoint)), adjoint.body.ops
        self.task = task = next((op for op in reversed(top) if isinstance(op, Parallel) and not op.cells), None)
        inside = list(task.nested()) if task else []
        after = [op for outer in top[top.index(task) + 1 :] for op in (outer, *outer.nested())] if task else []
        self.shared_out: list[Slab] = []
        self.owned: dict[Slab, list[Form]] = {}  # with the index of each iteration's element
        for slab in slabs:
            loads, later = ([op for op in ops if _may_read(op, slab)] for ops in (inside, after))
            if slab.write.buffer in on_entry or not (loads or later):
                self.shared_out.append(slab)
            elif not later and (index := self._own_element(loads)):
                self.owned[slab] = index
        self.program = _Restoring(self).run(adjoint) if self.shared_out or self.owned else adjoint

    def at(self, numbers: Mapping[Any, Any]) -> Intervals:
        return self._intervals.at(numbers)

    def puts_back(self, slab: Slab, window: Box, intervals: Intervals) -> bool:
        """Whether one launch is sure to reach all of the window."""
        extents = [intervals[extent] for extent in self.task.args] if self.task else []
        if slab in self.owned:
            reached = zip(map(intervals.bounds, self.owned[slab]), window, strict=True)
            is_exact = all(low == high > 0 for low, high in extents)
            return is_exact and all(low <= start and end <= high + 1 for (low, high), (start, end) in reached)
        iterations = math.prod(max(low, 0) for low, _ in extents)
        return slab in self.shared_out and math.prod(end - start for start, end in window) <= _MOST_TURNS * iterations

    def _own_element(self, loads: Sequence[Op]) -> list[Form] | None:
        """The index of them all, if each counter of the loop steps along one axis of its own."""
        assert self.task
        first, *others = ([self._intervals.affine[i] for i in op.indices] for op in loads)
        moving = [[(a, step) for a, step in form.terms.items() if not isinstance(a, Param)] for form in first]
        counters = [atom for axis in moving for atom, step in axis if abs(step) == len(axis) == 1]
        is_own = len(counters) == sum(map(len, moving)) == len(self.task.body.params)
        is_own = is_own and set(counters) == set(self.task.body.params) and all(i == first for i in others)
        return first if is_own else None


def _fixed_axes(slab: Slab) -> dict[int, Value]:
    """Such as the component of a vector."""
    axes = enumerate(zip(slab.write.terms, slab.write.constants, strict=True))
    return {axis: i32(constant) for axis, (terms, (constant, _)) in axes if not terms}


def _may_read(op: Op, slab: Slab) -> bool:
    return op.buffer is slab.write.buffer and not any(
        isinstance(op.indices[axis], Const) and op.indices[axis] is not i for axis, i in _fixed_axes(slab).items()
    )


class _Restoring(Rewriter):
    def __init__(self, plan: Restoring) -> None:
        super().__init__()
        self.plan = plan

    def run(self, program: Program) -> Program:
        self.b.where = program.where
        self.inline(program.body)
        if not self.plan.task:
            self.put_back(i32(0), i32(1))
        return program.with_body(self.b.finish())

    def visit_load(self, op: Load) -> Sequence[Value]:
        def load(slabs: Sequence[Slab]) -> Sequence[Value]:
            if not slabs:
                return self.copy(op)
            is_held, offsets = self.place_in(slabs[0], self.map(op.args))
            return self.b.branch(is_held, lambda: [self.b.load(slabs[0].log, offsets)], lambda: load(slabs[1:]))

        is_old = op.buffer in self.plan.on_entry
        return load([slab for slab in self.plan.shared_out if is_old and _may_read(op, slab)])

    def visit_parallel(self, op: Parallel) -> Sequence[Value]:
        if op is not self.plan.task:
            return self.copy(op)
        b, extents = self.b, self.map(op.args)

        def body(*index: Value) -> Sequence[Value]:
            terms = self.inline(op.body, index)
            for slab, forms in self.plan.owned.items():
                self.put_own_element(slab, forms)
            self.put_back(recipes.flat_index(b, index, extents), functools.reduce(b.mul, [i32(1), *extents]))
            return terms

        return b.parallel(extents, body, op)

    def place_in(self, slab: Slab, index: Sequence[Value]) -> tuple[Value, list[Value]]:
        """Whether an element is in the window, and where."""
        b = self.b
        offsets = [b.sub(i, start) for i, start in zip(index, slab.starts, strict=True)]
        return recipes.in_bounds(b, slab.log, offsets) if offsets else b.ne(slab.is_used, 0), offsets

    def put_own_element(self, slab: Slab, forms: Sequence[Form]) -> None:
        b = self.b
        b.where = slab.write.ops[0].where
        index = [b.sum([*(b.mul(self[atom], step) for atom, step in f.terms.items()), i32(f.constant)]) for f in forms]
        is_held, offsets = self.place_in(slab, index)
        b.when(is_held, lambda: b.store(slab.write.buffer, index, b.load(slab.log, offsets)))

    def put_back(self, iteration: Value, iterations: Value) -> None:
        b = self.b
        for slab in self.plan.shared_out:
            b.where = slab.write.ops[0].where
            volume = functools.reduce(b.mul, list[Value](slab.extents or [slab.is_used]))
            turns = recipes.ceil_div(b, b.sub(volume, iteration), iterations)
            b.loop(turns, [], functools.partial(self.put_element, slab, iteration, iterations))

    def put_element(self, slab: Slab, iteration: Value, iterations: Value, turn: Value) -> Sequence[Value]:
        b, fixed = self.b, _fixed_axes(slab)
        flat, offsets = b.add(b.mul(turn, iterations), iteration), list[Value]([i32(0)] * len(slab.starts))
        moving = [axis for axis in range(len(offsets)) if axis not in fixed]
        for axis in reversed(moving[1:]):
            offsets[axis], flat = b.rem(flat, slab.extents[axis]), b.div(flat, slab.extents[axis])
        if moving:
            offsets[moving[0]] = flat
        index = [fixed.get(axis) or b.add(offset, slab.starts[axis]) for axis, offset in enumerate(offsets)]
        b.store(slab.write.buffer, index, b.load(slab.log, offsets))
        return ()
