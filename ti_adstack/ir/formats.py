"""The formats of `print`, which are those of C's `printf` without the percent sign."""

import re

from ti_adstack.ir.types import BOOL, F64, Type

_SPECIFICATION = re.compile(r"%?([-+ #0]*\d*)(\.\d+)?(?:hh|ll|[hljztL])?([a-zA-Z])?", re.ASCII)


def suits(specification: str, type: Type) -> bool:
    """Whether Taichi accepts it for a value of this type."""
    conversions = "fFeEaAgG" if type.is_float else "di" if type.is_signed else "oxXu"
    parts = _SPECIFICATION.fullmatch(specification)
    return parts is not None and (parts[3] or "") in conversions


def for_printf(specification: str | None, type: Type) -> str:
    """For a value that has been widened to 64 bits."""
    parts = _SPECIFICATION.fullmatch(specification or "")
    assert parts
    flags_and_width, precision, conversion = parts.groups("")
    if type.is_float:
        return f"%{flags_and_width}{precision or ('.12' if type is F64 else '')}{conversion or 'f'}"
    return f"%{flags_and_width}{precision}ll{'d' if type is BOOL else conversion or ('d' if type.is_signed else 'u')}"
