"""The scalar operations, on scalars or on vectors. None can trap, whatever an inactive lane holds."""

from collections.abc import Sequence

from ti_adstack.backends.llvm.text import Function, Operand, constant, element_of, tag
from ti_adstack.ir import semantics
from ti_adstack.ir.nodes import Const
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Scalar
from ti_adstack.ir.types import BOOL, Type

_FLOAT_INSTRUCTIONS = {
    **{operator: f"f{operator}" for operator in (Operator.ADD, Operator.SUB, Operator.MUL, Operator.DIV, Operator.REM)},
    Operator.LT: "fcmp olt",
    Operator.LE: "fcmp ole",
    Operator.EQ: "fcmp oeq",
    Operator.NE: "fcmp une",
}
_FLOAT_INTRINSICS = {
    Operator.ABS: "fabs",
    Operator.MIN: "minnum",
    Operator.MAX: "maxnum",
    **{k: str(k) for k in (Operator.SQRT, Operator.FLOOR, Operator.CEIL, Operator.ROUND)},
}


def emit(f: Function, op: Scalar, args: Sequence[Operand]) -> Operand:
    type = op.args[-1].type
    match op.operator:
        case Operator.SELECT:
            return f.select(*args)
        case Operator.CAST:
            return cast(f, args[0], type, op.results[0].type)
        case Operator.BITCAST:
            return f.convert("bitcast", args[0], element_of(op.results[0].type))
        case operator if operator in semantics.INTEGER_DIVISIONS and not type.is_float:
            is_safe = isinstance(op.args[1], Const) and op.args[1].value > 0
            return _divide(f, operator, type.is_signed, args[0], args[1], is_safe)
    return apply(f, op.operator, type, args)


def apply(f: Function, operator: Operator, type: Type, args: Sequence[Operand]) -> Operand:
    return _float(f, operator, args) if type.is_float else _integer(f, operator, type, args)


def _float(f: Function, operator: Operator, args: Sequence[Operand]) -> Operand:
    first = args[0]
    if operator in _FLOAT_INSTRUCTIONS:
        return f.binary(_FLOAT_INSTRUCTIONS[operator], *args)
    if operator in _FLOAT_INTRINSICS:
        return f.intrinsic(_FLOAT_INTRINSICS[operator], *args)
    if operator in semantics.TRANSCENDENTAL:
        return call_helper(f, "math", operator, [[arg] for arg in args], 1)[0]
    if operator is Operator.SCALE:
        return f.select(
            f.binary("fcmp une", first, 0), f.binary("fmul", *args), constant(first.element, 0, first.lanes)
        )
    return f.value(first.element, first.lanes, f"fneg {first}") if operator is Operator.NEG else first


def call_helper(
    f: Function, module: str, name: str, inputs: Sequence[Sequence[Operand]], count: int, *extra: Operand
) -> list[Operand]:
    """A function of csrc/, which passes arrays of vectors by address."""
    element, lanes, _ = inputs[0][0]
    width = max(lanes, 1)
    variant = f"{tag(element)}x{width}"
    f.module.helpers.add(f"{module}_{variant}")
    output, *arrays = (f.scratch(element, size * width, slot) for slot, size in enumerate([count, *map(len, inputs)]))
    for array, vectors in zip(arrays, inputs, strict=True):
        for position, vector in enumerate(vectors):
            f.store(f.offset(array, position * width), vector)
    f.call(f"adstack_{name}_{variant}", "void", 0, output, *arrays, *extra)
    return [f.load(f.offset(output, position * width), lanes) for position in range(count)]


def _integer(f: Function, operator: Operator, type: Type, args: Sequence[Operand]) -> Operand:
    first, sign = args[0], "s" if type.is_signed else "u"
    match operator:
        case Operator.LT | Operator.LE:
            return f.binary(f"icmp {sign}{operator}", *args)
        case Operator.EQ | Operator.NE:
            return f.binary(f"icmp {operator}", *args)
        case Operator.MIN | Operator.MAX:
            return f.intrinsic(sign + operator, *args)
        case Operator.NEG:
            return f.binary("sub", constant(first.element, 0, first.lanes), first)
        case Operator.NOT:
            return f.binary("xor", first, -1)
        case Operator.ABS:
            return f.intrinsic("abs", first, constant("i1", 0)) if type.is_signed else first
        case Operator.POPCNT:
            return f.intrinsic("ctpop", first)
        case Operator.CLZ:
            return f.intrinsic("ctlz", first, constant("i1", 0))
        case Operator.SHL | Operator.SHR:
            instruction = "shl" if operator is Operator.SHL else "ashr" if type.is_signed else "lshr"
            return f.binary(instruction, first, f.binary("and", args[1], type.bits - 1))
    return f.binary(operator, *args)


def _divide(f: Function, operator: Operator, is_signed: bool, a: Operand, divisor: Operand, is_safe: bool) -> Operand:
    zero, one = (constant(a.element, number, a.lanes) for number in (0, 1))
    is_remainder = operator in (Operator.REM, Operator.MOD)
    if not is_safe:
        # Dividing the least integer by -1 traps too, so both signs are flipped instead.
        flips = f.binary("icmp eq", divisor, -1) if is_signed else constant("i1", 0, a.lanes)
        a = f.select(flips, f.binary("sub", zero, a), a)
        divisor = f.select(f.binary("or", flips, f.binary("icmp eq", divisor, 0)), one, divisor)
    if not is_signed:
        return f.binary("urem" if is_remainder else "udiv", a, divisor)
    quotient = f.binary("sdiv", a, divisor)
    remainder = f.binary("sub", a, f.binary("mul", quotient, divisor))
    if operator in (Operator.DIV, Operator.REM):
        return remainder if is_remainder else quotient
    rounded_up = f.binary(
        "and", f.binary("icmp ne", remainder, 0), f.binary("icmp slt", f.binary("xor", remainder, divisor), 0)
    )
    if is_remainder:
        return f.binary("add", remainder, f.select(rounded_up, divisor, zero))
    return f.binary("sub", quotient, f.select(rounded_up, one, zero))


def cast(f: Function, a: Operand, source: Type, target: Type) -> Operand:
    element = element_of(target)
    if target is BOOL:
        return f.binary("fcmp une" if source.is_float else "icmp ne", a, 0)
    if source.is_float and target.is_float:
        return f.convert("fpext" if target.bits > source.bits else "fptrunc", a, element)
    if source.is_float:
        converted = f.convert("fptosi" if target.is_signed else "fptoui", a, element)
        return f.value(element, a.lanes, f"freeze {converted}")
    if target.is_float:
        return f.convert("sitofp" if source.is_signed else "uitofp", a, element)
    return f.convert("trunc" if target.bits < source.bits else "sext" if source.is_signed else "zext", a, element)
