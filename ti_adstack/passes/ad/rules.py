"""The derivative of every scalar operation, stated once.

A rule turns the adjoint `g` of the result `out` into the adjoint of one operand. Multiplying by `scale` makes a zero
adjoint contribute zero, whatever the slope. At a tie, `min` and `max` choose their second operand; `abs` has slope 0
at 0. An operation that is not listed, such as `floor`, passes no gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

from ti_adstack.ir.nodes import Op, Value
from ti_adstack.ir.operators import Operator

Rule = Callable[..., Any]


def _slope(derivative: Rule) -> Rule:
    return lambda b, g, *values: b.scale(g, derivative(b, *values))


def _inverse_cosine_of_arcsine(b: Any, x: Value) -> Value:
    return b.div(1, b.sqrt(b.mul(b.sub(1, x), b.add(1, x))))


def _over_squared_length(b: Any, numerator: Value, y: Value, x: Value) -> Value:
    return b.div(numerator, b.add(b.mul(y, y), b.mul(x, x)))


RULES: dict[Operator, tuple[Rule | None, ...]] = {
    Operator.ADD: (lambda b, g, x, y, out: g, lambda b, g, x, y, out: g),
    Operator.SUB: (lambda b, g, x, y, out: g, lambda b, g, x, y, out: b.neg(g)),
    Operator.NEG: (lambda b, g, x, out: b.neg(g),),
    Operator.CAST: (lambda b, g, x, out: g,),
    Operator.MUL: (_slope(lambda b, x, y, out: y), _slope(lambda b, x, y, out: x)),
    Operator.DIV: (
        _slope(lambda b, x, y, out: b.div(1, y)),
        _slope(lambda b, x, y, out: b.neg(b.mul(out, b.div(1, y)))),
    ),
    Operator.REM: (lambda b, g, x, y, out: g, _slope(lambda b, x, y, out: b.round(b.div(b.sub(out, x), y)))),
    Operator.ABS: (lambda b, g, x, out: b.select(b.lt(x, 0), b.neg(g), b.select(b.eq(x, 0), 0, g)),),
    Operator.MIN: (
        lambda b, g, x, y, out: b.select(b.eq(out, y), 0, g),
        lambda b, g, x, y, out: b.select(b.eq(out, y), g, 0),
    ),
    Operator.SELECT: (None, lambda b, g, c, x, y, out: b.select(c, g, 0), lambda b, g, c, x, y, out: b.select(c, 0, g)),
    Operator.SQRT: (_slope(lambda b, x, out: b.mul(b.div(1, out), 0.5)),),
    Operator.EXP: (_slope(lambda b, x, out: out),),
    Operator.LOG: (_slope(lambda b, x, out: b.div(1, x)),),
    Operator.SIN: (_slope(lambda b, x, out: b.cos(x)),),
    Operator.COS: (_slope(lambda b, x, out: b.neg(b.sin(x))),),
    Operator.TAN: (_slope(lambda b, x, out: b.add(1, b.mul(out, out))),),
    Operator.TANH: (_slope(lambda b, x, out: b.sub(1, b.mul(out, out))),),
    Operator.ASIN: (_slope(lambda b, x, out: _inverse_cosine_of_arcsine(b, x)),),
    Operator.ACOS: (_slope(lambda b, x, out: b.neg(_inverse_cosine_of_arcsine(b, x))),),
    Operator.ATAN2: (
        _slope(lambda b, y, x, out: _over_squared_length(b, x, y, x)),
        _slope(lambda b, y, x, out: _over_squared_length(b, b.neg(y), y, x)),
    ),
    Operator.POW: (
        _slope(lambda b, x, y, out: b.scale(y, b.pow(x, b.sub(y, 1)))),
        _slope(lambda b, x, y, out: b.scale(out, b.log(x))),
    ),
}
RULES[Operator.MAX] = RULES[Operator.MIN]


def differentiable_operands(op: Op) -> list[tuple[int, Value]]:
    if op.operator not in RULES or not op.results[0].type.is_float:
        return []
    return [(k, arg) for k, arg in enumerate(op.args) if RULES[op.operator][k] and arg.type.is_float]


def values_read(op: Op, position: int) -> list[Value]:
    """The operands, and perhaps the result, that the rule for one operand reads."""
    values = [*op.args, *op.results]
    assert op.operator
    return [values[k] for k in _positions_read(op.operator, position)]


@functools.cache
def _positions_read(operator: Operator, position: int) -> frozenset[int]:
    """Runs the rule on sets of positions in place of values."""

    class Union:
        def __getattr__(self, _: str) -> Rule:
            return lambda *operands: frozenset().union(*(x for x in operands if isinstance(x, frozenset)))

    rule = RULES[operator][position]
    assert rule
    return rule(Union(), frozenset(), *(frozenset({k}) for k in range(len(RULES[operator]) + 1)))
