"""What each scalar operation computes. Constant folding and the interpreter both use this."""

import math
import operator as python
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ti_adstack.ir.nodes import Number
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.types import BOOL, Type

TRANSCENDENTAL = frozenset(
    {
        Operator.EXP,
        Operator.LOG,
        Operator.SIN,
        Operator.COS,
        Operator.TAN,
        Operator.TANH,
        Operator.ASIN,
        Operator.ACOS,
        Operator.ATAN2,
        Operator.POW,
    }
)
COMPARISONS = frozenset({Operator.LT, Operator.LE, Operator.EQ, Operator.NE})
COMMUTATIVE = frozenset({Operator.ADD, Operator.MUL, Operator.AND, Operator.OR, Operator.XOR, Operator.EQ, Operator.NE})
INTEGER_DIVISIONS = frozenset({Operator.DIV, Operator.REM, Operator.FLOORDIV, Operator.MOD})


def _truncated(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_COMMON: dict[Operator, Callable[..., Any]] = {
    Operator.ADD: python.add,
    Operator.SUB: python.sub,
    Operator.MUL: python.mul,
    Operator.NEG: python.neg,
    Operator.ABS: abs,
    Operator.LT: python.lt,
    Operator.LE: python.le,
    Operator.EQ: python.eq,
    Operator.NE: python.ne,
}
FLOAT: dict[Operator, Callable[..., Any]] = {
    **_COMMON,
    Operator.DIV: python.truediv,
    Operator.REM: np.fmod,
    Operator.MIN: np.fmin,
    Operator.MAX: np.fmax,
    Operator.SQRT: np.sqrt,
    Operator.EXP: np.exp,
    Operator.LOG: np.log,
    Operator.SIN: np.sin,
    Operator.COS: np.cos,
    Operator.TAN: np.tan,
    Operator.TANH: np.tanh,
    Operator.ASIN: np.arcsin,
    Operator.ACOS: np.arccos,
    Operator.ATAN2: np.arctan2,
    Operator.POW: np.power,
    Operator.FLOOR: np.floor,
    Operator.CEIL: np.ceil,
    Operator.ROUND: lambda x: np.copysign(np.floor(abs(x)) + (abs(x) % 1 >= 0.5), x),
    # An adjoint times a derivative: zero wins over infinity and NaN.
    Operator.SCALE: lambda adjoint, slope: adjoint * slope if adjoint != 0 else 0.0,
    # The identity, with no derivative.
    Operator.DETACH: lambda x: x,
}
INTEGER: dict[Operator, Callable[..., Any]] = {
    **_COMMON,
    Operator.DIV: _truncated,
    Operator.REM: lambda a, b: a - b * _truncated(a, b),
    Operator.FLOORDIV: lambda a, b: a // b if b else 0,
    Operator.MOD: lambda a, b: a % b if b else a,
    Operator.MIN: min,
    Operator.MAX: max,
    Operator.AND: python.and_,
    Operator.OR: python.or_,
    Operator.XOR: python.xor,
    Operator.NOT: python.invert,
}
_BITWISE: dict[Operator, Callable[..., Any]] = {
    Operator.SHL: lambda bits, a, b: a << b % bits,
    Operator.SHR: lambda bits, a, b: a >> b % bits,
    Operator.POPCNT: lambda bits, a: (a % 2**bits).bit_count(),
    Operator.CLZ: lambda bits, a: bits - (a % 2**bits).bit_length(),
}


def accepts(operator: Operator, type: Type) -> bool:
    return operator in FLOAT if type.is_float else operator in INTEGER or operator in _BITWISE


def evaluate(operator: Operator, operand_type: Type, result_type: Type, operands: Sequence[Any]) -> Number:
    """The result, not yet rounded or wrapped to `result_type`."""
    first = operands[0]
    if operator is Operator.SELECT:
        return operands[1] if first else operands[2]
    if operator is Operator.BITCAST:
        return np.array(first, operand_type.numpy).view(result_type.numpy).item()
    if operator is Operator.CAST:
        if result_type is BOOL:
            return int(first != 0)
        return first if result_type.is_float or math.isfinite(first) else 0
    if operand_type.is_float:
        with np.errstate(all="ignore"):
            # Taichi works out a function of constants in f64.
            precision = np.float64 if operator in TRANSCENDENTAL else operand_type.numpy.type
            return float(operand_type.numpy.type(FLOAT[operator](*map(precision, operands))))
    if operator in _BITWISE:
        return _BITWISE[operator](operand_type.bits, *operands)
    return int(INTEGER[operator](*operands))
