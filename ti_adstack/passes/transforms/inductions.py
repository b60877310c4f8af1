"""Gives a closed form to each variable that grows by the same step on every trip.

    k += c        ->   k = k0 + trip * c

A float keeps its rounded running value, which may decide a branch. Only its gradient takes the closed form.
"""

from collections.abc import Sequence

from ti_adstack.ir.nodes import FALSE, TRUE, Program, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Custom, If, KnownRule, Loop, defined_by, result_of
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.transforms.cleanup import remove_dead_code


def close_inductions(program: Program) -> Program:
    loops = [op for op in program.body.walk() if isinstance(op, Loop) and op.results]
    active = Activity(program).values if loops else set()
    found = {loop: steps for loop in loops if (steps := _steps(loop, active))}
    return remove_dead_code(_Closing(found).run(program)) if found else program


def _steps(loop: Loop, active: set[Value]) -> dict[int, tuple[Operator, Value]]:
    """By carried position: whether the step is added or subtracted, and the step."""
    facts = _implied(loop.body.yields[0], True) if loop.guarded else {}
    steps = {}
    for k, (param, last) in enumerate(zip(loop.body.params[1:], loop.body.yields, strict=True)):
        if not param.type.is_float:
            last = _given(last, facts)
        update = defined_by(last, Operator.ADD) or defined_by(last, Operator.SUB)
        if not update or param.type.bits == 1 or (param.type.is_float and param not in active):
            continue
        operands = [arg if param.type.is_float else _given(arg, facts) for arg in update.args]
        for variable, step in (operands, operands[::-1])[: 1 + (update.operator is Operator.ADD)]:
            if variable is param and step.depth < param.depth:
                steps[k] = update.operator, step
    return steps


def _implied(flag: Value, truth: bool) -> dict[Value, bool]:
    """The conditions that are settled on a trip after which the loop goes on."""
    facts, op = {flag: truth}, flag.op
    if op is None or flag.is_param:
        return facts
    if op.operator is Operator.NOT:
        facts |= _implied(op.args[0], not truth)
    elif op.operator is (Operator.AND if truth else Operator.OR):
        facts |= _implied(op.args[0], truth) | _implied(op.args[1], truth)
    elif isinstance(op, If):
        arms = [region.yields[flag.index] for region in op.regions]
        for taken, other in ((0, 1), (1, 0)):
            if arms[other] is (FALSE if truth else TRUE) or (truth and taken == 0 and arms[other] is op.args[0]):
                facts |= _implied(op.args[0], taken == 0) | _implied(arms[taken], truth)
    return facts


def _given(value: Value, facts: dict[Value, bool]) -> Value:
    while (op := defined_by(value, Operator.SELECT) or result_of(value, If)) and op.args[0] in facts:
        arm = 0 if facts[op.args[0]] else 1
        value = op.args[1 + arm] if op.operator is Operator.SELECT else op.regions[arm].yields[value.index]
    return value


class _Closing(Rewriter):
    def __init__(self, found: dict[Loop, dict[int, tuple[Operator, Value]]]) -> None:
        super().__init__()
        self.found = found

    def visit_loop(self, op: Loop) -> Sequence[Value]:
        if op not in self.found:
            return self.copy(op)
        b, steps = self.b, self.found[op]
        trips, *inits = self.map(op.args)

        def body(trip: Value, *carried: Value) -> list[Value]:
            seen = list(carried)
            for k, (operator, step) in steps.items():
                seen[k] = b(operator, inits[k], b.mul(b.cast(trip, step.type), self[step]))
                if step.type.is_float:
                    [seen[k]] = b.op(Custom(KnownRule.IDENTITY), [seen[k], carried[k]], [step.type])
            nexts = self.inline(op.body, [trip, *seen])
            for k, (operator, step) in steps.items():
                carried[k].name = op.body.params[k + 1].name
                nexts[k] = b(operator, carried[k], self[step]) if step.type.is_float else nexts[k]
            return nexts

        return b.loop(trips, inits, body, op, self.written_in(op))
