"""The adjoint of straight-line code, branches and parallel loops.

y = f(x)             ->   dx += dy * f'(x)
if c: A else: B      ->   if c: replay A, sweep A   else: replay B, sweep B
parallel i: A        ->   parallel i: replay A, sweep A
"""

from collections.abc import Mapping, Sequence

from ti_adstack.ir import recipes
from ti_adstack.ir.formulas import Formula, is_finite, vector, where
from ti_adstack.ir.nodes import Op, Program, Region, Value, const
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Custom, Fault, If, KnownRule, Loop, Parallel
from ti_adstack.passes.ad import rules
from ti_adstack.passes.ad.forward.custom import apply_rule
from ti_adstack.passes.ad.plan import LoopPlan
from ti_adstack.passes.ad.reverse import decompositions, memory, reductions
from ti_adstack.passes.ad.reverse.stacks import Stack, StackedLoop
from ti_adstack.passes.ad.reverse.state import Adjoints, Sweep
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.transforms.cleanup import simplify

_NOT_FINITE = Fault("not_finite", "the backward pass makes a NaN or an infinity here.")


def differentiate(
    program: Program,
    activity: Activity,
    plans: Mapping[Op, LoopPlan],
    stacks: Mapping[Op, Stack],
    has_f64: bool = True,
    check_finite: bool = False,
    again: bool = False,
    annexes: memory.Annexes = lambda _: None,
    compensates: bool = False,
) -> Program:
    """`again` says that the adjoint will be differentiated. Its plans must then be made with `again` too."""
    sweep = _Sweep(activity, plans, stacks, has_f64, check_finite, again, annexes)
    sweep.b.where, sweep.compensates = program.where, compensates
    sweep.region(program.body, [], [])
    return simplify(program.with_body(sweep.b.finish()))


class _Sweep(Sweep):
    def __init__(
        self,
        activity: Activity,
        plans: Mapping[Op, LoopPlan],
        stacks: Mapping[Op, Stack],
        has_f64: bool,
        check_finite: bool,
        again: bool,
        annexes: memory.Annexes,
    ) -> None:
        super().__init__(activity, plans, has_f64, again)
        self.stacks, self.check_finite, self.annexes = stacks, check_finite, annexes

    def region(self, region: Region, params: Sequence[Value], seeds: Sequence[Value | None]) -> Adjoints:
        primal, loops = self.primal, {}
        primal.bind(region.params, params)
        for op in region.ops:
            self.b.where = op.where
            if isinstance(op, Loop) and op in self.plans and self.plans[op].reductions is None:
                loops[op] = StackedLoop(self, op, self.stacks.get(op))
                primal.bind(op.results, loops[op].forward())
            else:
                primal.bind(op.results, primal.visit(op))
        adjoints: Adjoints = {}
        for value, seed in zip(region.yields, seeds, strict=True):
            self.add(adjoints, value, seed)
        for op in reversed(region.ops):
            seeds = [adjoints.pop(result, None) for result in op.results]
            touches_memory = (op.regions or op.has_effect) and not self.probing
            if op in self.activity.ops and (touches_memory or any(seeds)):
                self.b.where = op.where
                found = loops[op].backward(seeds) if op in loops else self.operation(op, seeds)
                self.b.where = op.where
                for value, adjoint in found:
                    self.add(adjoints, value, adjoint)
        return adjoints

    def add(self, adjoints: Adjoints, value: Value, term: Value | None) -> None:
        if term and value in self.activity.values and term is not const(term.type, 0):
            term = self.b.cast(term, value.type)
            adjoints[value] = self.b.add(adjoints[value], term) if value in adjoints else term
            if self.check_finite and not self.probing:
                self.b.check(recipes.is_finite(self.b, adjoints[value]), _NOT_FINITE)

    def operation(self, op: Op, seeds: Sequence[Value | None]) -> Sequence[tuple[Value, Value | None]]:
        match op:
            case Loop():
                return reductions.backward(self, op, seeds)
            case If() | Parallel():
                return self.nested(op, seeds)
            case Custom():
                return self.custom(op, seeds) if any(seeds) else []
        if op.buffer:
            task, args = (*self.activity.around[op], op)[0], self.primal.map(op.args)
            return [] if self.probing else memory.backward(self.b, op, task, args, seeds, self.again, self.annexes)
        values, seed = self.primal.map([*op.args, *op.results]), rules.Differential(self.b, next(filter(None, seeds)))
        if op.operator is Operator.MUL and op.args[0] is op.args[1]:  # one term for a square, in place of two
            return [(op.args[0], rules.apply(op, 0, rules.Differential(self.b, (seed + seed).value), values))]
        return [
            (operand, rules.apply(op, position, seed, values))
            for position, operand in rules.differentiable_operands(op)
            if operand in self.activity.values
        ]

    def nested(self, op: Op, seeds: Sequence[Value | None]) -> Sequence[tuple[Value, Value]]:
        free, args = self.free(op), self.primal.map(op.args)

        def sweep(region: Region, *params: Value) -> list[Value]:
            adjoints = self.region(region, params, seeds)
            return [adjoints.get(value) or const(value.type, 0) for value in free]

        if isinstance(op, Parallel):
            totals = self.b.parallel(args, lambda *index: sweep(op.body, *index), Parallel(op.cells))
        else:
            totals = self.b.branch(args[0], lambda: sweep(op.regions[0]), lambda: sweep(op.regions[1]))
        return list(zip(free, totals, strict=True))

    def custom(self, op: Custom, seeds: Sequence[Value | None]) -> Sequence[tuple[Value, Value]]:
        args = self.primal.map([*op.args[: -len(op.results)], *op.results])
        filled = [seed or const(result.type, 0) for seed, result in zip(seeds, op.results, strict=True)]
        if op.rule is KnownRule.IDENTITY:
            return [(op.args[0], filled[0])]
        if op.rule is KnownRule.TOO_DEEP:
            raise rules.missing(op)
        b = self.b
        if op.rule is None:
            results = args[-len(filled) :]
            adjoints = (
                apply_rule(self.primal, op, results, filled)
                if self.again
                else self.primal.inline(op.body, args + filled)
            )
        else:
            adjoints = decompositions.backward(b, op, args, filled, self.check_finite and not self.probing, self.again)
        # As in `scale`, zero seeds win over slopes that are not finite. The rest stays, for higher derivatives.
        is_unused = Formula(b, b.all([b.eq(seed, 0) for seed in filled]))
        terms = (where(is_unused & ~is_finite(adjoint), 0, adjoint).value for adjoint in vector(b, adjoints))
        return list(zip(op.args, terms, strict=False))
