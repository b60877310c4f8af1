"""The rewrites by which Taichi's own optimiser changes the value of an operation. Cells and walls hang on them.

Under `advanced_optimization`:    int(float(n))  ->  n
With `fast_math` as well:         x / c  ->  x * (1 / c)      x / x  ->  1      x - x  ->  0      x <= x  ->  true

What LLVM does to the result afterwards is in `passes.transforms.regrouping`.
"""

import math

from ti_adstack.capture.trace import Trace
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Const, Value, const
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import defined_by
from ti_adstack.ir.types import BOOL, F16, Type

_OF_EQUAL_OPERANDS = {Operator.DIV: 1, Operator.SUB: 0}
_EQUAL_OPERANDS_SATISFY = {Operator.EQ: True, Operator.LE: True, Operator.NE: False, Operator.LT: False}


class Simplifier:
    def __init__(self, b: Builder, source: Trace) -> None:
        self.b, self.fast_math, self.is_on = b, source.fast_math, source.advanced_optimization
        self._scaled: dict[Value, tuple[Operator, Value, Value]] = {}  # products and quotients with a literal

    def cast(self, value: Value, type: Type) -> Value:
        while self.is_on and value.type is not type and (inner := defined_by(value, Operator.CAST)):
            if not self._is_skipped(value.type, type):
                break
            value = inner.args[0]
        return self.b.cast(value, type)

    def _is_skipped(self, first: Type, second: Type) -> bool:
        """Whether a cast to `first` is left out before one to `second`."""
        if second.is_float:
            return first.is_float and second.bits <= first.bits
        if first.is_float:
            return second.bits <= 2 * first.bits or self.fast_math
        return second is BOOL and not first.is_signed  # for other integers it makes no difference

    def on_floats(self, operator: Operator, x: Value, y: Value, has_literal: bool) -> Value:
        """`has_literal` says that a constant operand was written as a scalar of this very type."""
        b = self.b
        if isinstance(x, Const) and isinstance(y, Const):
            return b(operator, x, y)
        if operator is Operator.MUL and isinstance(x, Const):
            x, y = y, x
        if self.is_on and self.fast_math:
            if x is y and operator in _EQUAL_OPERANDS_SATISFY:
                return const(BOOL, _EQUAL_OPERANDS_SATISFY[operator])
            if x is y and operator in _OF_EQUAL_OPERANDS:
                return const(x.type, _OF_EQUAL_OPERANDS[operator])
            if operator in (Operator.MUL, Operator.DIV) and isinstance(y, Const):
                return self._by_literal(operator, x, y) if has_literal else self._by_constant(operator, x, y)
        if operator is Operator.MUL and isinstance(y, Const) and y.value == 0 and not self.fast_math:
            # The builder would take the product for zero. This has its sign, and is NaN where it is.
            return b.div(x, math.copysign(math.inf, y.value))
        if operator is Operator.NE:  # false for a NaN, unlike ours
            return b.or_(b.lt(x, y), b.lt(y, x))
        return b(operator, x, y)

    def _by_literal(self, operator: Operator, x: Value, literal: Value) -> Value:
        """Two literals in a row are combined before either becomes a reciprocal."""
        if x in self._scaled:
            first, x, other = self._scaled[x]
            return self._by_constant(first, x, (self.b.mul if first is operator else self.b.div)(other, literal))
        result = self._by_constant(operator, x, literal)
        if result is not x and not isinstance(result, Const):
            self._scaled[result] = operator, x, literal
        return result

    def _by_constant(self, operator: Operator, x: Value, constant: Value) -> Value:
        if operator is Operator.DIV and constant.type is not F16 and constant is not const(x.type, 0):
            return self.b.mul(x, self.b.div(1, constant))
        return self.b(operator, x, constant)
