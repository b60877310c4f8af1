"""Constant folding and algebraic identities, applied as each operation is built."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ti_adstack.ir import semantics
from ti_adstack.ir.nodes import FALSE, TRUE, Const, Value, const
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import defined_by
from ti_adstack.ir.types import BOOL, Type

Emit = Callable[..., Value]


def fold(emit: Emit, operator: Operator, args: Sequence[Value], type: Type) -> Value | None:
    """A simpler value equal to the operation, if there is one. Constants come last in commutative operations."""
    for arg in args:
        if not isinstance(arg, Const):
            rule = _RULES.get(operator)
            return rule(emit, type, *args) if rule else None
    return _folded(operator, type, *args)


@functools.lru_cache(maxsize=4096)  # unrolled code asks for the same few again and again
def _folded(operator: Operator, type: Type, *args: Const) -> Const:
    return const(type, semantics.evaluate(operator, args[-1].type, type, [arg.value for arg in args]))


def _number(value: Value) -> Any:
    return value.value if isinstance(value, Const) else None


def _add(emit: Emit, type: Type, a: Value, b: Value) -> Value | None:
    if _number(b) == 0:
        return a
    if type.is_float:
        negated = defined_by(b, Operator.NEG)
        return emit(Operator.SUB, a, negated.args[0]) if negated else None
    inner = defined_by(a, Operator.ADD)
    if inner and isinstance(b, Const) and isinstance(inner.args[1], Const):
        return emit(Operator.ADD, inner.args[0], emit(Operator.ADD, inner.args[1], b))
    return None


def _sub(emit: Emit, type: Type, a: Value, b: Value) -> Value | None:
    if _number(b) == 0:
        return a
    if type.is_float:
        return None
    if a is b:
        return const(type, 0)
    if isinstance(b, Const):
        return emit(Operator.ADD, a, const(type, -b.value))
    if (total := defined_by(a, Operator.ADD)) and b in total.args:
        return total.args[1 - total.args.index(b)]
    # Taichi spells `a % n` as `a - n * (a // n)`.
    if product := defined_by(b, Operator.MUL):
        for factor, divisor in (product.args, product.args[::-1]):
            if (quotient := defined_by(factor, Operator.FLOORDIV)) and quotient.args == [a, divisor]:
                return emit(Operator.MOD, a, divisor)
    return None


def _mul(emit: Emit, type: Type, a: Value, b: Value) -> Value | None:
    # A literal zero wins over NaN, as under Taichi's default fast_math.
    if _number(b) == -1:
        return emit(Operator.NEG, a)
    return {0: b, 1: a}.get(_number(b))


def _scale(emit: Emit, type: Type, adjoint: Value, slope: Value) -> Value | None:
    needs_no_guard = isinstance(adjoint, Const) or (isinstance(slope, Const) and math.isfinite(slope.value))
    return emit(Operator.MUL, adjoint, slope) if needs_no_guard else None


def _select(emit: Emit, type: Type, condition: Value, a: Value, b: Value) -> Value | None:
    if isinstance(condition, Const) or a is b:
        return b if condition is FALSE else a
    if negated := defined_by(condition, Operator.NOT):
        return emit(Operator.SELECT, negated.args[0], b, a)
    if type is not BOOL:
        return None
    if isinstance(b, Const):
        return emit(Operator.OR, emit(Operator.NOT, condition), a) if b is TRUE else emit(Operator.AND, condition, a)
    if isinstance(a, Const):
        return emit(Operator.OR, condition, b) if a is TRUE else emit(Operator.AND, emit(Operator.NOT, condition), b)
    return None


def _cast(emit: Emit, type: Type, a: Value) -> Value | None:
    if a.type is type:
        return a
    inner = defined_by(a, Operator.CAST)
    if inner and inner.args[0].type is BOOL:
        return emit(Operator.CAST, inner.args[0], type=type)
    return emit(Operator.NE, a, const(a.type, 0)) if type is BOOL else None


def _and(emit: Emit, type: Type, a: Value, b: Value) -> Value | None:
    return b if _number(b) == 0 else a if a is b or b is const(type, -1) else None


def _or(emit: Emit, type: Type, a: Value, b: Value) -> Value | None:
    return a if _number(b) == 0 or a is b else b if b is const(type, -1) else None


def _undoes(operator: Operator) -> Callable[..., Value | None]:
    return lambda emit, type, a: inner.args[0] if (inner := defined_by(a, operator)) else None


def _neutral(number: int) -> Callable[..., Value | None]:
    return lambda emit, type, a, b: a if _number(b) == number else None


def _idempotent(emit: Emit, type: Type, a: Value, b: Value) -> Value | None:
    return a if a is b else None


_RULES: dict[Operator, Callable[..., Value | None]] = {
    Operator.ADD: _add,
    Operator.SUB: _sub,
    Operator.MUL: _mul,
    Operator.SCALE: _scale,
    Operator.SELECT: _select,
    Operator.CAST: _cast,
    Operator.AND: _and,
    Operator.OR: _or,
    Operator.NEG: _undoes(Operator.NEG),
    Operator.NOT: _undoes(Operator.NOT),
    Operator.DIV: _neutral(1),
    Operator.FLOORDIV: _neutral(1),
    Operator.SHL: _neutral(0),
    Operator.SHR: _neutral(0),
    Operator.MIN: _idempotent,
    Operator.MAX: _idempotent,
    Operator.BITCAST: lambda emit, type, a: a if a.type is type else None,
}
