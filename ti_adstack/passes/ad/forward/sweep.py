"""The tangent of a program or a region. Branches and loops are done as in `ad/tangents.py`.

y = f(x)                     ->   y = f(x); dy = dx * f'(x)
parallel i: ... yield y      ->   parallel i: ... yield y, dy

The primal values keep their bits. The result is a program like any other, which can be differentiated in either mode.
To take the tangent of an adjoint, make it with `differentiate(..., again=True)`.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from ti_adstack.errors import UnsupportedError
from ti_adstack.ir import recipes
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Buffer, Op, Program, Region, Value, const, written_buffers
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Atomic, Cell, Custom, Foreign, Keep, KnownRule, Load, Loop, Parallel, Write
from ti_adstack.passes.ad import rules
from ti_adstack.passes.ad.forward import custom, decompositions, memory
from ti_adstack.passes.ad.forward.state import ForwardSweep, TangentDirection
from ti_adstack.passes.analysis.accesses import changes_its_cells
from ti_adstack.passes.transforms.cleanup import remove_dead_code


def with_tangents(
    program: Program, buffers: Mapping[Buffer, Buffer], again: bool = False, only_tangents: bool = False
) -> Program:
    """Does what `program` does, and the same to the tangents of these buffers.

    `again` says that the result will be differentiated. With `only_tangents`, it has no other effect, and takes every
    value from memory as it finds it, as an adjoint does.
    """
    sweep = _Sweep(Builder(program.where), program.body, [TangentDirection(buffers=buffers)], again, only_tangents)
    return remove_dead_code(sweep.run(program))


def inline_with_tangents(
    b: Builder,
    region: Region,
    params: Sequence[Value],
    directions: Sequence[TangentDirection],
    free: Mapping[Value, Value] | None = None,
    again: bool = False,
) -> tuple[list[Value], list[list[Value]]]:
    """Copies `region` to where `b` is. It gives the yields, and their tangents along each direction.

    `free` replaces values that the region uses from outside. Those that it does not name stay.
    """
    sweep, where = _Sweep(b, region, directions, again, only_tangents=False), b.where
    sweep.values.update(free or {})
    sweep.seed(value for way in directions for value in way.values)
    yields = sweep.inline(region, params)
    b.where = where
    return yields, [[sweep.tangent(value, k) for value in region.yields] for k in range(len(directions))]


class _Sweep(ForwardSweep):
    def __init__(
        self, b: Builder, region: Region, directions: Sequence[TangentDirection], again: bool, only_tangents: bool
    ) -> None:
        super().__init__(b, region, directions, again)
        self.only_tangents = only_tangents
        self.contests: Sequence[Op] = ()  # of the parallel loop that is being copied
        self.is_awarding = False  # in the second pass over a parallel loop, which only finds the winners of contests

    def visit(self, op: Op) -> Sequence[Value]:
        if isinstance(op, Foreign):
            raise UnsupportedError(f"{op.construct} is compiled by Taichi alone, and has no tangent here.", op.where)
        results = self.effect(op) if op.has_effect else super().visit(op)
        self.seed(op.results)
        for position, k in self.slots(op.results):
            if (op.results[position], k) not in self.tangents:
                raise rules.missing(op)
        return results

    def effect(self, op: Op) -> Sequence[Value]:
        zeros = [const(result.type, 0) for result in op.results]
        if isinstance(op, Custom):
            return zeros  # a result that is read back has other uses now
        if self.is_awarding:
            if isinstance(op, Atomic) and memory.needs_order(self, op):
                memory.award(self, op)
            return zeros
        if isinstance(op, Atomic) and memory.needs_order(self, op):
            return self.copy(op) if op in self.contests else memory.in_order(self, op)
        results = zeros if self.only_tangents else self.copy(op)
        if isinstance(op, Write):
            memory.write(self, op)
        elif isinstance(op, Cell):
            memory.clear_cell(self, op)
        return results

    def visit_load(self, op: Load) -> Sequence[Value]:
        results = self.copy(op)
        memory.load(self, op)
        return results

    def visit_keep(self, op: Keep) -> Sequence[Value]:
        for k in self.moves(op):
            [self.tangents[op.results[0], k]] = self.b.op(op, [self.tangent(op.args[0], k)], [op.args[0].type])
        return self.copy(op)

    def visit_custom(self, op: Custom) -> Sequence[Value]:
        b, inputs = self.b, op.args[: -len(op.results)]
        if op.rule in (KnownRule.IDENTITY, KnownRule.TOO_DEEP):  # the second gets no tangent, which is an error
            return super().visit_custom(op)
        if op.rule is None:
            results = self.copy(op)
            slots = self.slots(op.results)
            rows = custom.jacobian(self, op, results, [position for position, _ in slots]) if slots else {}
            for position, k in slots:
                pairs = zip(inputs, rows[position], strict=True)
                terms = [b.cast(b.scale(self.tangent(x, k), slope), results[position].type) for x, slope in pairs]
                self.tangents[op.results[position], k] = b.sum(terms)
            return results
        results = self.without_splits(op)
        for k in self.moves(op):
            moved, wanted = [self.tangent(x, k) for x in inputs], [x in self.moving[k] for x in op.results]
            found = decompositions.tangents(b, op, [*self.map(inputs), *results], moved, wanted, self.again)
            self.tangents.update({(result, k): tangent for result, tangent in zip(op.results, found, strict=True)})
        return results

    def without_splits(self, op: Custom) -> Sequence[Value]:
        """They are zero. What is differentiated again needs splits that reach the tangents too, and so new ones."""
        count = decompositions.count_splits(op) if self.again else 0
        if not count:
            return self.copy(op)
        args, types = self.map(op.args), [result.type for result in op.results]
        return [*self.b.op(dataclasses.replace(op, is_followed=True), args[:-count], types[:-count]), *args[-count:]]

    def visit_parallel(self, op: Parallel) -> Sequence[Value]:
        b, slots, extents = self.b, self.slots(op.results), self.map(op.args)
        ordered = [inner for inner in op.nested() if memory.needs_order(self, inner)]
        if ordered and not _can_award_later(op, ordered):
            return self._unpack(op.results, slots, self.serially(op))
        self.contests = ordered
        results = b.parallel(extents, lambda *index: self._run(op.body, slots, index), op)
        if ordered:
            self.is_awarding, b.where = True, op.where
            b.parallel(extents, lambda *index: self.inline(op.body, index)[:0], Parallel(op.cells))
        self.contests, self.is_awarding = (), False
        return self._unpack(op.results, slots, results)

    def serially(self, op: Parallel) -> Sequence[Value]:
        b, slots = self.b, self.slots(op.results)

        def body(index: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
            return [b.add(total, term) for total, term in zip(sums, self._run(op.body, slots, index), strict=True)]

        zeros = [const(value.type, 0) for value in (*op.results, *(op.results[position] for position, _ in slots))]
        visits = recipes.cells_to_visit(b, op.cells, changes_its_cells(op))
        return recipes.loop_nest(b, self.map(op.args), zeros, body, Loop(), visits)


def _can_award_later(task: Parallel, atomics: Sequence[Op]) -> bool:
    """Whether these are contests, and a second pass over the loop would compute the same entries."""
    operations = {(op.buffer, op.operation) for op in atomics if isinstance(op, Atomic)}
    contested = {buffer for buffer, operation in operations if operation in (Operator.MIN, Operator.MAX)}
    ops, written = list(task.nested()), written_buffers(task.body)
    used = {value for op in (task, *ops) for value in (*op.args, *(y for region in op.regions for y in region.yields))}

    def disturbs(op: Op) -> bool:
        if op.has_effect:
            return not used.isdisjoint(op.results) or (op.buffer in contested and op not in atomics)
        return op.buffer in written

    return len(contested) == len(operations) and task.buffer not in written and not any(map(disturbs, ops))
