"""What each scalar operation computes. Constant folding and the interpreter both use this."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ti_adstack.ir.nodes import Number
from ti_adstack.ir.types import BOOL, Type

TRANSCENDENTAL = frozenset({"exp", "log", "sin", "cos", "tan", "tanh", "asin", "acos", "atan2", "pow"})
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "eq", "ne"})
INTEGER_DIVISIONS = frozenset({"div", "rem", "floordiv", "mod"})


def _truncated(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_COMMON: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
}
FLOAT: dict[str, Callable[..., Any]] = {
    **_COMMON,
    "div": operator.truediv,
    "rem": np.fmod,
    "min": np.fmin,
    "max": np.fmax,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "tanh": np.tanh,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan2": np.arctan2,
    "pow": np.power,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": lambda x: np.copysign(np.floor(abs(x)) + (abs(x) % 1 >= 0.5), x),
    # An adjoint times a derivative: zero wins over infinity and NaN.
    "scale": lambda adjoint, slope: adjoint * slope if adjoint != 0 else 0.0,
    # The identity, with no derivative.
    "detach": lambda x: x,
}
INTEGER: dict[str, Callable[..., Any]] = {
    **_COMMON,
    "div": _truncated,
    "rem": lambda a, b: a - b * _truncated(a, b),
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else a,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
_BITWISE: dict[str, Callable[..., Any]] = {
    "shl": lambda bits, a, b: a << b % bits,
    "shr": lambda bits, a, b: a >> b % bits,
    "popcnt": lambda bits, a: (a % 2**bits).bit_count(),
    "clz": lambda bits, a: bits - (a % 2**bits).bit_length(),
}
SCALAR = frozenset({*FLOAT, *INTEGER, *_BITWISE, "select", "cast", "bitcast"})


def accepts(kind: str, type: Type) -> bool:
    return kind in FLOAT if type.is_float else kind in INTEGER or kind in _BITWISE


def evaluate(kind: str, operand_type: Type, result_type: Type, operands: Sequence[Any]) -> Number:
    """The result, not yet rounded or wrapped to `result_type`."""
    first = operands[0]
    if kind == "select":
        return operands[1] if first else operands[2]
    if kind == "bitcast":
        return np.array(first, operand_type.numpy).view(result_type.numpy).item()
    if kind == "cast":
        if result_type is BOOL:
            return int(first != 0)
        return first if result_type.is_float or math.isfinite(first) else 0
    if operand_type.is_float:
        with np.errstate(all="ignore"):
            return float(FLOAT[kind](*map(operand_type.numpy.type, operands)))
    if kind in _BITWISE:
        return _BITWISE[kind](operand_type.bits, *operands)
    return int(INTEGER[kind](*operands))
