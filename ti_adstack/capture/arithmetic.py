"""Taichi's element-wise operations on scalars, with its rules for operand types."""

from collections.abc import Sequence

from ti_adstack.ir import recipes, types
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.types import BOOL, F32, F64, Type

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


def promoted(b: Builder, operands: Sequence[Value]) -> list[Value]:
    type = types.promote(operands[0].type, operands[-1].type)
    return [b.cast(operand, type) for operand in operands]


def apply(b: Builder, operation: str, operands: Sequence[Value], target: Type | None, default_float: Type) -> Value:
    if operation in _ON_FLOATS:
        operands = [x if x.type.is_float else b.cast(x, default_float) for x in operands]
    first, last = operands[0], operands[-1]
    match operation:
        case "cast" | "bitcast":
            return b(Operator(operation), first, type=target)
        case "logic_not":
            return b.not_(b.cast(first, BOOL))
        case "rsqrt":
            return b.div(1, b.sqrt(first))
        case "frexp_0" | "frexp_1":
            return recipes.frexp(b, first)[int(operation[-1])]
        case "select":
            return b.select(b.cast(first, BOOL), *promoted(b, operands[1:]))
        case "pow":
            return recipes.power(b, *(promoted(b, operands) if last.type.is_float else operands))
        case "atan2":
            return b.atan2(*(b.cast(x, F64 if F64 in (first.type, last.type) else F32) for x in operands))
        case "bit_shl" | "bit_sar":
            return (b.shl if operation == "bit_shl" else b.shr)(first, b.cast(last, first.type))
        case "bit_shr":
            unsigned = types.integer(first.type.bits, signed=False)
            return b.cast(b.shr(b.cast(first, unsigned), b.cast(last, unsigned)), first.type)
        case "logical_and" | "logical_or":
            truths = b(Operator(operation.removeprefix("logical_")), b.cast(first, BOOL), b.cast(last, BOOL))
            return b.cast(truths, types.promote(first.type, last.type))
    operands = promoted(b, operands)
    if operation in _SWAPPED:
        return b(_SWAPPED[operation], *operands[::-1])
    if operation == "floordiv" and operands[0].type.is_float:
        return b.floor(b.div(*operands))
    return b(_RENAMED.get(operation) or Operator(operation), *operands)
