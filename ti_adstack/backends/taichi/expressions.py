"""Constants and scalar operations as Taichi expressions, each of exactly its type in the IR."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from ti_adstack.ir import semantics
from ti_adstack.ir.nodes import Const, Number, Op, const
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
    "lt": ("<", Binding.COMPARISON),
    "le": ("<=", Binding.COMPARISON),
    "eq": ("==", Binding.COMPARISON),
    "ne": ("!=", Binding.COMPARISON),
    "or": ("|", Binding.OR),
    "xor": ("^", Binding.XOR),
    "and": ("&", Binding.AND),
    "shl": ("<<", Binding.SHIFT),
    "shr": (">>", Binding.SHIFT),
    "add": ("+", Binding.SUM),
    "sub": ("-", Binding.SUM),
    "mul": ("*", Binding.PRODUCT),
    "div": ("/", Binding.PRODUCT),
    "floordiv": ("//", Binding.PRODUCT),
    "mod": ("%", Binding.PRODUCT),
}
_FROM_LIBRARY = {"scale": "scale", "rem": "fmod", "popcnt": "popcnt", "clz": "clz"}
_SAFE_DIVISIONS = {"div": "truncated_div", "rem": "truncated_mod", "floordiv": "floored_div", "mod": "floored_mod"}


def call(function: str, *arguments: object) -> Code:
    return Code(f"{function}({', '.join(map(str, arguments))})")


def infix(kind: str, left: Code, right: Code) -> Code:
    symbol, binding = _INFIX[kind]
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
    return _compare("ne", source, value, literal(source, 0)) if target is BOOL else call(f"ti.{target}", value)


def scalar(op: Op, args: Sequence[Code]) -> Code:
    kind, type, result, last = op.kind, op.args[-1].type, op.results[0].type, op.args[-1]
    if all(isinstance(arg, Const) for arg in op.args):
        # Python would compute with bare literals itself, by its own rules.
        args = [call(f"ti.{arg.type}", code) for arg, code in zip(op.args, args, strict=True)]
    if kind == "cast":
        return cast(args[0], type, result)
    if kind == "bitcast":
        return call("ti.bit_cast", args[0], f"ti.{result}")
    if kind in semantics.COMPARISONS and type is not BOOL:
        return _compare(kind, type, *args)
    if kind == "select":
        return call("ti.select", *args)
    return arithmetic(kind, type, args, last.value if isinstance(last, Const) else None)


def arithmetic(kind: str, type: Type, args: Sequence[Code], known_last: Number | None = None) -> Code:
    if type.is_float:
        return _float(kind, type, args)
    return _boolean(kind, args) if type is BOOL else _integer(kind, type, args, known_last)


def _compare(kind: str, type: Type, left: Code, right: Code) -> Code:
    # Taichi's != is false for a NaN.
    return negation(infix("eq", left, right)) if kind == "ne" and type.is_float else infix(kind, left, right)


def _float(kind: str, type: Type, args: Sequence[Code]) -> Code:
    if kind == "detach":
        return args[0]
    if kind == "atan2" and type is F16:
        return call("ti.f16", call("ti.atan2", *args))
    return _plain(kind, args)


def _boolean(kind: str, args: Sequence[Code]) -> Code:
    """Vulkan has neither arithmetic nor bitwise operations on booleans."""
    if kind in ("not", "clz"):
        return negation(args[0])
    if kind in ("and", "or"):
        return Code(f" {kind} ".join(arg.within(Binding.NOT) for arg in args), Binding.LOGICAL)
    if kind in ("shl", "shr", "popcnt"):
        return args[0]
    wide = _integer(kind, I32, [cast(arg, BOOL, I32) for arg in args], None)
    return wide if kind in semantics.COMPARISONS else cast(infix("and", wide, Code("1")), I32, BOOL)


def _integer(kind: str, type: Type, args: Sequence[Code], known_last: Number | None) -> Code:
    if kind in semantics.INTEGER_DIVISIONS:
        return _division(kind, type, args, is_safe=known_last is not None and known_last > 0)
    if kind in ("shl", "shr"):
        masked = infix("and", args[1], literal(type, type.bits - 1))
        return infix(kind, args[0], masked if known_last is None else literal(type, known_last % type.bits))
    if kind == "not":
        return Code(f"~{args[0].within(Binding.SIGN)}", Binding.SIGN)
    if kind == "abs" and not type.is_signed:
        return args[0]
    if kind == "neg" and not type.is_signed:  # which Taichi lacks on Vulkan
        return infix("sub", literal(type, 0), args[0])
    if kind in ("abs", "min", "max") and type.bits < 32:  # which Taichi lacks for narrow types
        return cast(_plain(kind, [cast(arg, type, I32) for arg in args]), I32, type)
    return _plain(kind, args)


def _division(kind: str, type: Type, args: Sequence[Code], is_safe: bool) -> Code:
    if not type.is_signed:
        kind = {"floordiv": "div", "mod": "rem"}.get(kind, kind)
    # Taichi's remainder takes unsigned operands for signed ones, and its floor division of i8 gives a boolean.
    if not is_safe or type.bits == 8 or (kind == "rem" and not type.is_signed):
        return call(_SAFE_DIVISIONS[kind], *args)
    return (
        call("ti.raw_div" if kind == "div" else "ti.raw_mod", *args) if kind in ("div", "rem") else infix(kind, *args)
    )


def _plain(kind: str, args: Sequence[Code]) -> Code:
    if kind in _INFIX:
        return infix(kind, *args)
    if kind == "neg":
        return Code(f"-{args[0].within(Binding.ATOM)}", Binding.SIGN)
    return call(_FROM_LIBRARY.get(kind, f"ti.{kind}"), *args)
