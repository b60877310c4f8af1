"""`print`, by way of the C library's `printf`. Taichi calls that too, so the lines of both keep their order."""

import math
from collections.abc import Iterator, Sequence

from ti_adstack.backends.llvm.arithmetic import cast
from ti_adstack.backends.llvm.text import Function, Operand
from ti_adstack.ir import formats
from ti_adstack.ir.ops import Print
from ti_adstack.ir.types import F64, I64


def emit(f: Function, op: Print, values: Sequence[Operand]) -> None:
    """The values are scalars: a loop that prints has no lanes, which would shuffle its lines."""
    template, arguments = "", []
    remaining = iter(zip(values, op.args, strict=True))
    for piece, specification in op.pieces:
        if isinstance(piece, str):
            template += "%s"
            arguments.append(_string(f, piece))
            continue
        entries = [next(remaining) for _ in range(math.prod(piece))]
        template += _bracketed(piece, (formats.for_printf(specification, value.type) for _, value in entries))
        arguments += [cast(f, x, value.type, F64 if value.type.is_float else I64) for x, value in entries]
    f.module.declarations["printf"] = "declare i32 @printf(i8*, ...) nobuiltin"
    f.value("i32", 0, f"call i32 (i8*, ...) @printf({', '.join(map(str, [_string(f, template), *arguments]))})")


def _bracketed(shape: Sequence[int], entries: Iterator[str]) -> str:
    return f"[{', '.join(_bracketed(shape[1:], entries) for _ in range(shape[0]))}]" if shape else next(entries)


def _string(f: Function, text: str) -> Operand:
    data, name = text.encode() + b"\0", f"text{len(f.module.declarations)}"
    array, escaped = f"[{len(data)} x i8]", "".join(f"\\{byte:02X}" for byte in data)
    f.module.declarations[name] = f'@{name} = private constant {array} c"{escaped}"'
    return f.value("i8*", 0, f"bitcast {array}* @{name} to i8*")
