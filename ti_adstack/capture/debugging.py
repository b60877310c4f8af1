"""The checks and reports that Taichi adds to integer arithmetic under `debug=True`."""

from ti_adstack.ir import recipes
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Const, Value, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Fault, Print
from ti_adstack.ir.types import BOOL

_NAMES = {
    Operator.ADD: "Addition",
    Operator.SUB: "Subtraction",
    Operator.MUL: "Multiplication",
    Operator.SHL: "Shift left",
}


def report_overflow(b: Builder, operator: Operator, x: Value, y: Value, quotation: str) -> None:
    """Print a line if the operation wraps. That is no error."""
    if operator in _NAMES and x.type is not BOOL and not (isinstance(x, Const) and isinstance(y, Const)):
        line = Print(((f"{_NAMES[operator]} overflow detected in {quotation}\n", None),))
        b.when(_overflows(b, operator, x, y), lambda: b.op(line, []))


def _overflows(b: Builder, operator: Operator, x: Value, y: Value) -> Value:
    result = b(operator, x, y)
    if operator is Operator.SHL:
        return b.ne(b.shr(result, y), x)
    if operator is Operator.MUL:
        x, y = (y, x) if isinstance(x, Const) else (x, y)
        differs = b.and_(b.ne(y, 0), b.ne(b.div(result, y), x))
        return b.or_(differs, b.and_(b.eq(y, -1), b.eq(x, x.type.range[0]))) if x.type.is_signed else differs
    goes_back = b.lt(result, x) if operator is Operator.ADD else b.lt(x, result)
    return b.xor(goes_back, b.lt(y, 0)) if x.type.is_signed else goes_back


def check_shift(b: Builder, x: Value, count: Value) -> None:
    if count.type is not x.type and count.type is not BOOL:
        message = f"Detected overflow for bit_shift_op with rhs = %d, exceeding limit of {x.type.bits}."
        b.check(b.le(count, x.type.bits), Fault("assertion", message), count)


def check_exponent(b: Builder, exponent: Value) -> None:
    b.check(b.le(0, exponent), Fault("assertion", "Negative exponent in pow(int, int) is not allowed."))


def check_component(b: Builder, position: Value, shape: tuple[int, ...], count: int) -> None:
    """As in Taichi, only the row-major position is checked."""
    fault = Fault("assertion", f"Out of bound access to a {list(shape)} matrix with index [%d].")
    b.check(recipes.within(b, position, i32(count)), fault, position)
