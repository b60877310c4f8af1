"""The derivative of every scalar operation, stated once.

A rule turns the adjoint `g` of the result `out` into the adjoint of one operand. Multiplying by `scale` makes a zero
adjoint contribute zero, whatever the slope. At a tie, `min` and `max` choose their second operand; `abs` has slope 0
at 0. An operation that is not listed, such as `floor`, passes no gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

from ti_adstack.ir.nodes import Op, Value

Rule = Callable[..., Any]


def _slope(derivative: Rule) -> Rule:
    return lambda b, g, *values: b("scale", g, derivative(b, *values))


def _inverse_cosine_of_arcsine(b: Any, x: Value) -> Value:
    return b("div", 1, b("sqrt", b("mul", b("sub", 1, x), b("add", 1, x))))


def _over_squared_length(b: Any, numerator: Value, y: Value, x: Value) -> Value:
    return b("div", numerator, b("add", b("mul", y, y), b("mul", x, x)))


RULES: dict[str, tuple[Rule | None, ...]] = {
    "add": (lambda b, g, x, y, out: g, lambda b, g, x, y, out: g),
    "sub": (lambda b, g, x, y, out: g, lambda b, g, x, y, out: b("neg", g)),
    "neg": (lambda b, g, x, out: b("neg", g),),
    "cast": (lambda b, g, x, out: g,),
    "mul": (_slope(lambda b, x, y, out: y), _slope(lambda b, x, y, out: x)),
    "div": (
        _slope(lambda b, x, y, out: b("div", 1, y)),
        _slope(lambda b, x, y, out: b("neg", b("mul", out, b("div", 1, y)))),
    ),
    "rem": (lambda b, g, x, y, out: g, _slope(lambda b, x, y, out: b("round", b("div", b("sub", out, x), y)))),
    "abs": (lambda b, g, x, out: b("select", b("lt", x, 0), b("neg", g), b("select", b("eq", x, 0), 0, g)),),
    "min": (
        lambda b, g, x, y, out: b("select", b("eq", out, y), 0, g),
        lambda b, g, x, y, out: b("select", b("eq", out, y), g, 0),
    ),
    "select": (None, lambda b, g, c, x, y, out: b("select", c, g, 0), lambda b, g, c, x, y, out: b("select", c, 0, g)),
    "sqrt": (_slope(lambda b, x, out: b("mul", b("div", 1, out), 0.5)),),
    "exp": (_slope(lambda b, x, out: out),),
    "log": (_slope(lambda b, x, out: b("div", 1, x)),),
    "sin": (_slope(lambda b, x, out: b("cos", x)),),
    "cos": (_slope(lambda b, x, out: b("neg", b("sin", x))),),
    "tan": (_slope(lambda b, x, out: b("add", 1, b("mul", out, out))),),
    "tanh": (_slope(lambda b, x, out: b("sub", 1, b("mul", out, out))),),
    "asin": (_slope(lambda b, x, out: _inverse_cosine_of_arcsine(b, x)),),
    "acos": (_slope(lambda b, x, out: b("neg", _inverse_cosine_of_arcsine(b, x))),),
    "atan2": (
        _slope(lambda b, y, x, out: _over_squared_length(b, x, y, x)),
        _slope(lambda b, y, x, out: _over_squared_length(b, b("neg", y), y, x)),
    ),
    "pow": (
        _slope(lambda b, x, y, out: b("scale", y, b("pow", x, b("sub", y, 1)))),
        _slope(lambda b, x, y, out: b("scale", out, b("log", x))),
    ),
}
RULES["max"] = RULES["min"]


def differentiable_operands(op: Op) -> list[tuple[int, Value]]:
    if op.kind not in RULES or not op.results[0].type.is_float:
        return []
    return [(k, arg) for k, arg in enumerate(op.args) if RULES[op.kind][k] and arg.type.is_float]


def values_read(op: Op, position: int) -> list[Value]:
    """The operands, and perhaps the result, that the rule for one operand reads."""
    values = [*op.args, *op.results]
    return [values[k] for k in _positions_read(op.kind, position)]


@functools.cache
def _positions_read(kind: str, position: int) -> frozenset[int]:
    """Runs the rule on sets of positions in place of values."""

    def union(_: str, *operands: object) -> frozenset[int]:
        return frozenset().union(*(operand for operand in operands if isinstance(operand, frozenset)))

    rule = RULES[kind][position]
    assert rule
    return rule(union, frozenset(), *(frozenset({k}) for k in range(len(RULES[kind]) + 1)))
