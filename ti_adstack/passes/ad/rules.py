"""The derivative of every scalar operation, stated once for both modes.

There is a rule for each operand: `rule(g, *operands, out)` is `g` times the slope of the result `out` in that operand.
In reverse mode, `g` is the adjoint of the result, and the rule gives a term of the operand's. In forward mode, `g` is
the tangent of the operand, and the rule gives a term of the result's.

At a tie, `min` and `max` choose their second operand. `abs` has slope 0 at 0.
"""

import functools
from collections.abc import Callable, Sequence

from ti_adstack.errors import UnsupportedError
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.formulas import Formula, cos, log, nearest, scale, sin, sqrt, where
from ti_adstack.ir.nodes import Op, Param, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Custom, Foreign, KnownRule, MemoryOp
from ti_adstack.ir.types import BOOL, F64
from ti_adstack.limits import MAX_NESTED_RULES

Rule = Callable[..., Formula]


class Differential(Formula):
    """An adjoint or a tangent. Where it is zero, so is its product with any slope, even an infinite one."""

    __slots__ = ()

    def __mul__(self, slope: Formula) -> Formula:
        return scale(self, slope)


_CHOICE = (lambda g, x, y, out: where(out == y, 0, g), lambda g, x, y, out: where(out == y, g, 0))

RULES: dict[Operator, tuple[Rule | None, ...]] = {
    Operator.ADD: (lambda g, x, y, out: g, lambda g, x, y, out: g),
    Operator.SUB: (lambda g, x, y, out: g, lambda g, x, y, out: -g),
    Operator.NEG: (lambda g, x, out: -g,),
    Operator.CAST: (lambda g, x, out: g,),
    Operator.MUL: (lambda g, x, y, out: g * y, lambda g, x, y, out: g * x),
    # A zero `x` hides a `y` that is not finite, and so must hide its tangent. Both choices are the product, so that the
    # rule can be differentiated in its turn.
    Operator.SCALE: (lambda g, x, y, out: g * y, lambda g, x, y, out: where(x == 0, scale(x, g), g * x)),
    Operator.DIV: (lambda g, x, y, out: g * (1 / y), lambda g, x, y, out: g * -(out * (1 / y))),
    Operator.REM: (lambda g, x, y, out: g, lambda g, x, y, out: g * nearest((out - x) / y)),
    Operator.ABS: (lambda g, x, out: where(x < 0, -g, where(x == 0, 0, g)),),
    Operator.MIN: _CHOICE,
    Operator.MAX: _CHOICE,
    Operator.SELECT: (None, lambda g, c, x, y, out: where(c, g, 0), lambda g, c, x, y, out: where(c, 0, g)),
    Operator.SQRT: (lambda g, x, out: g * (1 / out * 0.5),),
    Operator.EXP: (lambda g, x, out: g * out,),
    Operator.LOG: (lambda g, x, out: g * (1 / x),),
    Operator.SIN: (lambda g, x, out: g * cos(x),),
    Operator.COS: (lambda g, x, out: g * -sin(x),),
    Operator.TAN: (lambda g, x, out: g * (1 + out * out),),
    Operator.TANH: (lambda g, x, out: g * (1 - out * out),),
    Operator.ASIN: (lambda g, x, out: g * (1 / sqrt((1 - x) * (1 + x))),),
    Operator.ACOS: (lambda g, x, out: g * -(1 / sqrt((1 - x) * (1 + x))),),
    Operator.ATAN2: (
        lambda g, y, x, out: g * (x / (y * y + x * x)),
        lambda g, y, x, out: g * (-y / (y * y + x * x)),
    ),
    Operator.POW: (
        lambda g, x, y, out: g * scale(y, x ** (y - 1)),
        lambda g, x, y, out: g * scale(out, log(x)),
    ),
}

# These give a float and pass no gradient, on purpose. For any other operation, the lack of a rule is an error.
NO_GRADIENT = frozenset({Operator.FLOOR, Operator.CEIL, Operator.ROUND, Operator.DETACH, Operator.BITCAST, Foreign})


def differentiable_operands(op: Op) -> list[tuple[int, Value]]:
    """The operands through which a gradient should pass, with their positions. Memory and regions have none."""
    if op.regions or isinstance(op, MemoryOp) or (op.operator or type(op)) in NO_GRADIENT:
        return []
    if not op.results or not op.results[0].type.is_float:
        return []
    return [(position, arg) for position, arg in enumerate(op.args) if arg.type.is_float]


def apply(op: Op, position: int, g: Formula, values: Sequence[Value]) -> Value:
    """The rule for one operand. `values` stand for the operands of `op` and then its result."""
    if op.operator not in RULES:
        raise missing(op)
    rule = RULES[op.operator][position]
    assert rule
    return rule(g, *(Formula(g.b, value) for value in values)).value


def missing(op: Op) -> UnsupportedError:
    if isinstance(op, Custom) and op.rule is KnownRule.TOO_DEEP:
        reason = f"this goes through custom derivatives that call each other more than {MAX_NESTED_RULES} deep."
        return UnsupportedError(reason, op.where, "Write one of the rules with its `result` and plain arithmetic.")
    reason = f"a gradient passes through `{op.operator or op.name}`, which has no derivative rule."
    return UnsupportedError(reason, op.where, "Give the function around it a ti_adstack.custom_derivative.")


def values_read(op: Op, position: int) -> list[Value]:
    """The operands, and perhaps the result, that the rule for one operand reads."""
    values = [*op.args, *op.results]
    return [values[k] for k in _positions_read(op.operator, position)] if op.operator in RULES else []


@functools.cache
def _positions_read(operator: Operator, position: int) -> list[int]:
    b, rules = Builder(), RULES[operator]
    values = [Param(F64 if rule else BOOL, "operand") for rule in rules] + [Param(F64, "out")]
    rule = rules[position]
    assert rule
    rule(Differential(b, Param(F64, "g")), *(Formula(b, value) for value in values))
    read = {arg for op in b.finish().ops for arg in op.args}
    return [k for k, value in enumerate(values) if value in read]
