"""Python's own notation for building scalar operations: `g * cos(x)` in place of `b.mul(g, b.cos(x))`.

A numpy array of formulas is a matrix, with `@` and `.T`.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Number, Value
from ti_adstack.ir.operators import Operator

Matrix = np.ndarray  # of formulas


def _function(operator: Operator) -> Callable[..., "Formula"]:
    def apply(*operands: Any) -> Any:
        if any(isinstance(x, np.ndarray) for x in operands):
            return NotImplemented  # numpy then applies it to each entry
        b = next(x.b for x in operands if isinstance(x, Formula))
        return Formula(b, b(operator, *(x.value if isinstance(x, Formula) else x for x in operands)))

    return apply


def _reflected(operator: Operator) -> Callable[..., "Formula"]:
    function = _function(operator)
    return lambda right, left: function(left, right)


class Formula:
    """A value, with the builder to which arithmetic on it adds operations."""

    __slots__ = ("b", "value")

    def __init__(self, b: Builder, value: Value) -> None:
        self.b, self.value = b, value

    __add__ = __radd__ = _function(Operator.ADD)
    __mul__ = __rmul__ = _function(Operator.MUL)
    __sub__, __rsub__ = _function(Operator.SUB), _reflected(Operator.SUB)
    __truediv__, __rtruediv__ = _function(Operator.DIV), _reflected(Operator.DIV)
    __pow__, __neg__, __abs__ = _function(Operator.POW), _function(Operator.NEG), _function(Operator.ABS)
    __lt__, __gt__ = _function(Operator.LT), _reflected(Operator.LT)
    __le__, __ge__ = _function(Operator.LE), _reflected(Operator.LE)
    __and__, __or__, __invert__ = _function(Operator.AND), _function(Operator.OR), _function(Operator.NOT)
    __eq__: Any = _function(Operator.EQ)

    def __bool__(self) -> bool:
        raise TypeError("A formula has no value until the kernel runs. Use `where`.")

    @property
    def limits(self) -> np.finfo:
        return np.finfo(self.value.type.numpy)


sqrt, log, sin, cos = map(_function, (Operator.SQRT, Operator.LOG, Operator.SIN, Operator.COS))
atan2, maximum, nearest = map(_function, (Operator.ATAN2, Operator.MAX, Operator.ROUND))
where, scale = _function(Operator.SELECT), _function(Operator.SCALE)


def is_finite(x: Formula) -> Formula:
    return abs(x) <= float(x.limits.max)


def largest(entries: Iterable[Formula]) -> Formula:
    """The greatest magnitude."""
    return functools.reduce(maximum, [abs(entry) for entry in entries])


def vector(b: Builder, values: Sequence[Value]) -> Matrix:
    return np.array([Formula(b, value) for value in values], object)


def square(b: Builder, values: Sequence[Value]) -> Matrix:
    """From its entries, row by row."""
    return vector(b, values).reshape(math.isqrt(len(values)), -1)


def matrix(size: int, entry: Callable[[int, int], Formula | Number]) -> Matrix:
    return np.array([[entry(i, j) for j in range(size)] for i in range(size)], object)


def values_of(*matrices: Matrix) -> list[Value]:
    return [entry.value for entries in matrices for entry in entries.flat]
