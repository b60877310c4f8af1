"""Knows, by its digits, a plain number that was made from a tracked float where that could not be seen.

`math.sqrt(v)` tells nobody. But a number that has all the digits of `math.sqrt(v)` is that, and no coincidence.
"""

import contextlib
import math
import re
from collections.abc import Callable

import numpy as np

from ti_adstack.session.python.floats import FloatNode, Ledger

_FUNCTIONS: list[Callable[[float], float]] = [
    *(float, math.fabs, math.sqrt, math.exp, math.log, math.log10, math.log2, math.log1p),
    *(math.sin, math.cos, math.tan, math.asin, math.acos, math.atan, math.tanh),
]
_LATEST = 16  # nodes, and entries of an array
_ON_PURPOSE = re.compile(r"\bfloat\b|^$")


class Strays:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._known = ledger, 0
        self._images: dict[float, int] = {}

    def source_of(self, value: float) -> FloatNode | None:
        """`value` may be one function of a recent float, or the reciprocal of that."""
        if not _has_many_digits(value):
            return None
        nodes = self._ledger.nodes
        if len(self._images) > 4 * _LATEST * len(_FUNCTIONS):
            self._images, self._known = {}, 0
        for index in range(max(self._known, len(nodes) - _LATEST), len(nodes)):
            for function in _FUNCTIONS:
                with contextlib.suppress(ArithmeticError, ValueError):
                    self._images[image := function(nodes[index].value)] = index
                    self._images[1 / image] = index
        self._known = len(nodes)
        return self._unless_on_purpose(self._images.get(value))

    def source_in(self, values: np.ndarray) -> FloatNode | None:
        """A short array may hold a float that numpy took from the ledger."""
        if values.size > _LATEST or values.dtype not in (np.float32, np.float64):
            return None
        taken = range(len(self._ledger.nodes))[-_LATEST:]
        with np.errstate(over="ignore"):
            rounded = {values.dtype.type(self._ledger.nodes[index].value): index for index in taken}
        found = (rounded.get(value) for value in values.ravel() if _has_many_digits(value))
        return next(filter(None, map(self._unless_on_purpose, found)), None)

    def _unless_on_purpose(self, index: int | None) -> FloatNode | None:
        where = None if index is None else self._ledger.converted.get(index)
        return None if index is None or (where and _ON_PURPOSE.search(where.text)) else self._ledger.nodes[index]


def _has_many_digits(value: float) -> bool:
    """More than one would type."""
    return math.isfinite(value) and type(value)(f"{value:.5g}") != value
