"""Taichi's element-wise operations on scalars, with its rules for operand types."""

from collections.abc import Sequence

from ti_adstack.capture import debugging, trace
from ti_adstack.capture.simplifier import Simplifier
from ti_adstack.ir import recipes, types
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Const, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.types import BOOL, F32, F64, I32

_RENAMED = {
    "bit_and": Operator.AND,
    "bit_or": Operator.OR,
    "bit_xor": Operator.XOR,
    "bit_not": Operator.NOT,
    "mod": Operator.REM,
    "truediv": Operator.DIV,
    "cmp_lt": Operator.LT,
    "cmp_le": Operator.LE,
    "cmp_eq": Operator.EQ,
    "cmp_ne": Operator.NE,
}
_SWAPPED = {"cmp_gt": Operator.LT, "cmp_ge": Operator.LE}
_ON_FLOATS = frozenset({"sqrt", "rsqrt", "exp", "log", "truediv"})


class Arithmetic:
    def __init__(self, b: Builder, source: trace.Trace) -> None:
        self.b, self.source, self.simplifier = b, source, Simplifier(b, source)
        self.cast = self.simplifier.cast

    def promoted(self, x: Value, y: Value) -> tuple[Value, Value]:
        type = types.promote(x.type, y.type)
        return self.cast(x, type), self.cast(y, type)

    def apply(self, node: trace.Apply, operands: Sequence[Value], is_scalar: bool) -> Value:
        """One component of the result."""
        b, operation, written = self.b, node.operation, operands
        if operation in _ON_FLOATS:
            operands = [x if x.type.is_float else b.cast(x, self.source.default_float) for x in operands]
        first, last = operands[0], operands[-1]
        match operation:
            case "cast":
                assert node.type
                return self.cast(first, node.type)
            case "bitcast":
                assert node.type
                return b.bitcast(first, node.type)
            case "logic_not":
                return b.not_(self.cast(first, BOOL))
            case "rsqrt":
                return b.div(1, b.sqrt(first))
            case "frexp_0" | "frexp_1":
                return recipes.frexp(b, first)[int(operation[-1])]
            case "select":
                return b.select(b.cast(first, BOOL), *self.promoted(operands[1], last))
            case "pow":
                return self._power(first, last)
            case "atan2":
                return b.atan2(*(b.cast(x, F64 if F64 in (first.type, last.type) else F32) for x in operands))
            case "bit_shl" | "bit_sar" | "bit_shr":
                return self._shift(node, first, last)
            case "logical_and" | "logical_or":
                truths = (b.cast(x, BOOL) for x in self.promoted(first, last))
                operator = Operator(operation.removeprefix("logical_"))
                return b.cast(b(operator, *truths), types.promote(first.type, last.type))
        operator = _SWAPPED.get(operation) or _RENAMED.get(operation) or Operator(operation)
        if len(operands) == 1:
            return b(operator, first)
        x, y = self.promoted(first, last)[:: -1 if operation in _SWAPPED else 1]
        if operator is Operator.FLOORDIV and x.type.is_float:
            return b.floor(self.binary(Operator.DIV, x, y, node.quotation, is_scalar))
        has_literal = is_scalar and any(isinstance(value, Const) and value.type is x.type for value in written)
        return self.binary(operator, x, y, node.quotation, has_literal)

    def binary(self, operator: Operator, x: Value, y: Value, quotation: str = "", has_literal: bool = False) -> Value:
        """Of two operands of one type."""
        if x.type.is_float:
            return self.simplifier.on_floats(operator, x, y, has_literal)
        if quotation:
            debugging.report_overflow(self.b, operator, x, y, quotation)
        return self.b(operator, x, y)

    def _shift(self, node: trace.Apply, x: Value, count: Value) -> Value:
        b = self.b
        if self.source.debug:
            debugging.check_shift(b, x, count)
        operator, count = Operator.SHL if node.operation == "bit_shl" else Operator.SHR, b.cast(count, x.type)
        if node.quotation:
            debugging.report_overflow(b, operator, x, count, node.quotation)
        is_logical = node.operation == "bit_shr" and x.type.is_signed
        shifted = b.cast(x, types.integer(x.type.bits, signed=False)) if is_logical else x
        # Processors shift 8 and 16 bits as 32, so a count past the width shifts everything out.
        shifted = b.cast(shifted, I32) if x.type.bits < 32 else shifted
        return b.cast(b(operator, shifted, b.cast(count, shifted.type)), x.type)

    def _power(self, base: Value, exponent: Value) -> Value:
        if exponent.type.is_float:
            base, exponent = self.promoted(base, exponent)
        elif self.source.debug and not base.type.is_float:
            debugging.check_exponent(self.b, exponent)
        return recipes.power(self.b, base, exponent)
