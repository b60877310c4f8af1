"""The tangent of a function with a custom derivative.

Its rule turns the adjoints of the outputs into those of the inputs. Given a one for output k and zeros for the others,
it gives row k of the Jacobian. That holds only if the rule is linear in the adjoints, as clipping is not.
"""

from collections import defaultdict
from collections.abc import Sequence

from ti_adstack.errors import UnsupportedError
from ti_adstack.ir.nodes import Const, Region, Value, const
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Custom, If, Loop, Scalar
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.passes.analysis import flow

_LINEAR = frozenset({Operator.ADD, Operator.SUB, Operator.NEG, Operator.CAST})


def jacobian(primal: Rewriter, op: Custom, results: Sequence[Value], wanted: Sequence[int]) -> dict[int, list[Value]]:
    """Some of its rows. `results` are the copies of those of `op`."""
    if not _is_linear(op.body, op.body.params[len(op.args) :]):
        raise UnsupportedError(
            "the custom derivative of this function is not linear in the gradient that it is given, so it has no "
            "forward mode and no second derivative.",
            op.where,
            "Let the rule only multiply that gradient and add up its components.",
        )
    units = {k: [const(result.type, int(j == k)) for j, result in enumerate(results)] for k in wanted}
    return {k: apply_rule(primal, op, results, seeds) for k, seeds in units.items()}


def apply_rule(primal: Rewriter, op: Custom, results: Sequence[Value], seeds: Sequence[Value]) -> list[Value]:
    """The rule reads `results` in place of the function's outputs, so that its own derivative goes by the rule."""
    inputs, outputs = op.args[: -len(results)], op.args[-len(results) :]
    pairs = zip(outputs, results, strict=True)
    standing = {output: result for output, result in pairs if output not in inputs and not isinstance(output, Const)}
    rule = Rewriter(primal.b)
    rule.values = {**primal.values, **standing}
    adjoints = rule.inline(op.body, [*primal.map(inputs), *results, *seeds])
    primal.b.where = op.where
    return adjoints


def _is_linear(region: Region, seeds: Sequence[Value]) -> bool:
    users: dict[Value, list[Value]] = defaultdict(list)
    for value in flow.in_order(region):
        for source in flow.sources(value):
            users[source].append(value)
    reached = flow.closure(seeds, users.__getitem__)

    def are_linear(values: Sequence[Value]) -> bool:
        return all(value in reached or (isinstance(value, Const) and value.value == 0) for value in values)

    def keeps_linear(value: Value) -> bool:
        op = value.op
        if not value.type.is_float:
            return False
        if isinstance(op, (If, Loop)):
            return are_linear(flow.data_sources(value))
        if not isinstance(op, Scalar):
            return False
        if op.operator in (Operator.MUL, Operator.SCALE):
            return sum(arg in reached for arg in op.args) == 1
        if op.operator is Operator.DIV:
            return op.args[1] not in reached
        operands = op.args[1:] if op.operator is Operator.SELECT else op.args
        return (op.operator in _LINEAR or op.operator is Operator.SELECT) and are_linear(operands)

    return are_linear(region.yields) and all(map(keeps_linear, reached.difference(seeds)))
