"""Which values change when two columns of the vectors are turned, and where they have been put together again.

A sum such as `f[i] * U[a, i] * V[b, i] + f[j] * U[a, j] * V[b, j]` is *whole*: at a repeated value it does not change,
so nothing after it has to be followed. Finding that saves work. What is never seen to be whole is followed to memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ti_adstack.ir.nodes import Op, Region, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import If, Loop, Scalar
from ti_adstack.passes.analysis.activity import differentiable_sources
from ti_adstack.passes.spectral.factors import Factors, Pair


class _Polynomial(NamedTuple):
    """In the entries of the two columns."""

    degree: int
    first: int  # how many of its terms have the first column alone
    second: int


_UNKNOWN = _Polynomial(0, 0, 0)


class Turning:
    def __init__(self, factors: Factors, pair: Pair) -> None:
        self._factors = factors
        self._found = {
            value: _Polynomial(1, column == pair[0], column == pair[1])
            for value, (row, column) in factors.entries.items()
            if column in pair and pair[1] < len(row)
        }
        self.whole: set[Value] = set()
        self._region(factors.body)
        self.moving = self._found.keys() | self.whole

    def _region(self, region: Region) -> None:
        for op in region.ops:
            if isinstance(op, Loop):
                self._loop(op)
                continue
            for inner in op.regions:
                self._region(inner)
            for result in op.results if isinstance(op, (Scalar, If)) else ():
                self._note(result, op, self._of(differentiable_sources(result)))

    def _of(self, values: Sequence[Value]) -> list[_Polynomial]:
        return [self._found[value] for value in values if value in self._found]

    def _loop(self, op: Loop) -> None:
        params, before = op.body.params[1:], None
        while True:
            for param, result in zip(params, op.results, strict=True):
                if options := self._of([param, *differentiable_sources(param)]):
                    self._found[param] = self._found[result] = _either(options)
            if before == self._of(params):
                return
            before = self._of(params)
            self._region(op.body)

    def _note(self, value: Value, op: Op, operands: list[_Polynomial]) -> None:
        self._found.pop(value, None)
        self.whole.discard(value)
        if operands and not self._factors.is_zero(value):
            found = self._combined(op, operands)
            if found.degree % 2 == 0 and found.first == found.second > 0:
                self.whole.add(value)
            else:
                self._found[value] = found

    def _combined(self, op: Op, operands: list[_Polynomial]) -> _Polynomial:
        if isinstance(op, If) or op.operator is Operator.SELECT:
            return _either(operands)
        match op.operator, operands:
            case Operator.ADD | Operator.SUB | Operator.MUL | Operator.NEG | Operator.CAST, [only]:
                return only
            case Operator.DIV, [only] if op.args[0] in self._found:
                return only
            case Operator.ADD | Operator.SUB, [a, b] if a.degree == b.degree:
                return _Polynomial(a.degree, a.first + b.first, a.second + b.second)
            case Operator.MUL, [a, b] if a.degree and b.degree:
                return _Polynomial(a.degree + b.degree, a.first * b.first, a.second * b.second)
        return _UNKNOWN


def _either(options: Sequence[_Polynomial]) -> _Polynomial:
    return options[0] if len(set(options)) == 1 else _UNKNOWN
