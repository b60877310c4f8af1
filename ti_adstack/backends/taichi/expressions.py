"""Constants and scalar operations as Taichi expressions, each of exactly its type in the IR."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from ti_adstack.ir import semantics
from ti_adstack.ir.nodes import Const, Number, const
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Scalar, defined_by
from ti_adstack.ir.types import BOOL, F16, F32, I32, Type

Binding = enum.IntEnum("Binding", "LOGICAL NOT COMPARISON OR XOR AND SHIFT SUM PRODUCT SIGN ATOM")


class Code(NamedTuple):
    text: str
    binding: Binding = Binding.ATOM

    def __str__(self) -> str:
        return self.text

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


_INFIX = {
    Operator.LT: ("<", Binding.COMPARISON),
    Operator.LE: ("<=", Binding.COMPARISON),
    Operator.EQ: ("==", Binding.COMPARISON),
    Operator.NE: ("!=", Binding.COMPARISON),
    Operator.OR: ("|", Binding.OR),
    Operator.XOR: ("^", Binding.XOR),
    Operator.AND: ("&", Binding.AND),
    Operator.SHL: ("<<", Binding.SHIFT),
    Operator.SHR: (">>", Binding.SHIFT),
    Operator.ADD: ("+", Binding.SUM),
    Operator.SUB: ("-", Binding.SUM),
    Operator.MUL: ("*", Binding.PRODUCT),
    Operator.DIV: ("/", Binding.PRODUCT),
    Operator.FLOORDIV: ("//", Binding.PRODUCT),
    Operator.MOD: ("%", Binding.PRODUCT),
}
_FROM_LIBRARY = {Operator.SCALE: "scale", Operator.REM: "fmod", Operator.POPCNT: "popcnt", Operator.CLZ: "clz"}
_SAFE_DIVISIONS = {
    Operator.DIV: "truncated_div",
    Operator.REM: "truncated_mod",
    Operator.FLOORDIV: "floored_div",
    Operator.MOD: "floored_mod",
}


def call(function: str, *arguments: object) -> Code:
    return Code(f"{function}({', '.join(map(str, arguments))})")


def infix(operator: Operator, left: Code, right: Code) -> Code:
    symbol, binding = _INFIX[operator]
    chains = binding is Binding.COMPARISON
    return Code(f"{left.within(binding + chains)} {symbol} {right.within(binding + 1)}", binding)


def negation(condition: Code) -> Code:
    return Code(f"not {condition.within(Binding.ATOM)}", Binding.NOT)


def literal(type: Type, number: Number) -> Code:
    number = const(type, number).value
    if type is BOOL:
        return Code(str(bool(number)))
    short = str(type.numpy.type(number))
    text = short if not type.is_float or const(type, float(short)).value == number else repr(number)
    if type not in (F32, I32):
        return call(f"ti.{type}", text)
    return Code(text, Binding.SIGN if text.startswith("-") else Binding.ATOM)


def cast(value: Code, source: Type, target: Type) -> Code:
    if source is target:
        return value
    return _compare(Operator.NE, source, value, literal(source, 0)) if target is BOOL else call(f"ti.{target}", value)


def scalar(op: Scalar, args: Sequence[Code]) -> Code:
    operator, type, result, last = op.operator, op.args[-1].type, op.results[0].type, op.args[-1]
    if all(isinstance(arg, Const) for arg in op.args):
        # Python would compute with bare literals itself, by its own rules.
        args = [call(f"ti.{arg.type}", code) for arg, code in zip(op.args, args, strict=True)]
    if operator is Operator.CAST:
        if type.is_float and defined_by(last, Operator.CAST):  # Taichi would skip the first of two casts
            return cast(_plain(Operator.NEG, [_plain(Operator.NEG, args)]), type, result)
        return cast(args[0], type, result)
    if operator is Operator.BITCAST:
        return call("ti.bit_cast", args[0], f"ti.{result}")
    if operator in semantics.COMPARISONS and type is not BOOL:
        return _compare(operator, type, *args)
    if operator is Operator.SELECT:
        return call("ti.select", *args)
    return arithmetic(operator, type, args, last.value if isinstance(last, Const) else None)


def arithmetic(operator: Operator, type: Type, args: Sequence[Code], known_last: Number | None = None) -> Code:
    if type.is_float:
        return _float(operator, type, args)
    return _boolean(operator, args) if type is BOOL else _integer(operator, type, args, known_last)


def _compare(operator: Operator, type: Type, left: Code, right: Code) -> Code:
    # Taichi's != is false for a NaN.
    return (
        negation(infix(Operator.EQ, left, right))
        if operator is Operator.NE and type.is_float
        else infix(operator, left, right)
    )


def _float(operator: Operator, type: Type, args: Sequence[Code]) -> Code:
    if operator is Operator.DETACH:
        return args[0]
    if operator is Operator.ATAN2 and type is F16:
        return call("ti.f16", call("ti.atan2", *args))
    return _plain(operator, args)


def _boolean(operator: Operator, args: Sequence[Code]) -> Code:
    """Vulkan has neither arithmetic nor bitwise operations on booleans."""
    if operator in (Operator.NOT, Operator.CLZ):
        return negation(args[0])
    if operator in (Operator.AND, Operator.OR):
        return Code(f" {operator} ".join(arg.within(Binding.NOT) for arg in args), Binding.LOGICAL)
    if operator in (Operator.SHL, Operator.SHR, Operator.POPCNT):
        return args[0]
    wide = _integer(operator, I32, [cast(arg, BOOL, I32) for arg in args], None)
    return wide if operator in semantics.COMPARISONS else cast(infix(Operator.AND, wide, Code("1")), I32, BOOL)


def _integer(operator: Operator, type: Type, args: Sequence[Code], known_last: Number | None) -> Code:
    if operator in semantics.INTEGER_DIVISIONS:
        return _division(operator, type, args, is_safe=known_last is not None and known_last > 0)
    if operator in (Operator.SHL, Operator.SHR):
        masked = infix(Operator.AND, args[1], literal(type, type.bits - 1))
        return infix(operator, args[0], masked if known_last is None else literal(type, known_last % type.bits))
    if operator is Operator.NOT:
        return Code(f"~{args[0].within(Binding.SIGN)}", Binding.SIGN)
    if operator is Operator.ABS and not type.is_signed:
        return args[0]
    if operator is Operator.NEG and not type.is_signed:  # which Taichi lacks on Vulkan
        return infix(Operator.SUB, literal(type, 0), args[0])
    if operator in (Operator.ABS, Operator.MIN, Operator.MAX) and type.bits < 32:  # which Taichi lacks for narrow types
        return cast(_plain(operator, [cast(arg, type, I32) for arg in args]), I32, type)
    return _plain(operator, args)


def _division(operator: Operator, type: Type, args: Sequence[Code], is_safe: bool) -> Code:
    if not type.is_signed:
        operator = {Operator.FLOORDIV: Operator.DIV, Operator.MOD: Operator.REM}.get(operator, operator)
    # Taichi's remainder takes unsigned operands for signed ones, and its floor division of i8 gives a boolean.
    if not is_safe or type.bits == 8 or (operator is Operator.REM and not type.is_signed):
        return call(_SAFE_DIVISIONS[operator], *args)
    return (
        call("ti.raw_div" if operator is Operator.DIV else "ti.raw_mod", *args)
        if operator in (Operator.DIV, Operator.REM)
        else infix(operator, *args)
    )


def _plain(operator: Operator, args: Sequence[Code]) -> Code:
    if operator in _INFIX:
        return infix(operator, *args)
    if operator is Operator.NEG:
        return Code(f"-{args[0].within(Binding.ATOM)}", Binding.SIGN)
    return call(_FROM_LIBRARY.get(operator, f"ti.{operator}"), *args)
