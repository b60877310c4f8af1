"""Scalar types, with Taichi's names and promotion rule."""

import dataclasses
import functools

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Type:
    name: str
    bits: int
    is_float: bool
    is_signed: bool

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple:
        return _named, (self.name,)

    @functools.cached_property
    def size(self) -> int:
        return max(self.bits // 8, 1)

    @functools.cached_property
    def numpy(self) -> np.dtype:
        return np.dtype(bool if self.bits == 1 else f"{self.name[0]}{self.size}")

    @functools.cached_property
    def range(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        low = -(2 ** (self.bits - 1)) if self.is_signed else 0
        return low, low + 2**self.bits - 1


BY_NAME = {
    name: Type(name, int(name[1:]), name[0] == "f", name[0] != "u")
    for name in ("u1", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f16", "f32", "f64")
}
BOOL, I32, I64, U32, F16, F32, F64 = (BY_NAME[name] for name in ("u1", "i32", "i64", "u32", "f16", "f32", "f64"))


def _named(name: str) -> Type:
    return BY_NAME[name]


def integer(bits: int, signed: bool = True) -> Type:
    return BY_NAME[f"{'i' if signed else 'u'}{bits}"]


def promote(a: Type, b: Type) -> Type:
    """Floats beat integers, then more bytes win, then the unsigned, then `b`. So u8 with u1 is u1."""
    return max(b, a, key=lambda t: (t.is_float, t.size, not t.is_signed))
