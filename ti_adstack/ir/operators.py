"""The operators of scalar arithmetic. `semantics` says what each computes."""

import enum
from typing import Any


class Word(str, enum.Enum):
    """An enumeration whose members print as their own names, in lower case."""

    @staticmethod
    def _generate_next_value_(name: str, *_: Any) -> str:
        return name.lower()

    def __str__(self) -> str:
        return str.__str__(self)

    __hash__ = str.__hash__  # that of Enum is written in Python


class Operator(Word):
    ADD = enum.auto()
    SUB = enum.auto()
    MUL = enum.auto()
    DIV = enum.auto()  # of integers, rounds towards zero
    REM = enum.auto()  # has the sign of the dividend
    FLOORDIV = enum.auto()
    MOD = enum.auto()  # has the sign of the divisor
    NEG = enum.auto()
    ABS = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()
    LT = enum.auto()
    LE = enum.auto()
    EQ = enum.auto()
    NE = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    NOT = enum.auto()
    SHL = enum.auto()
    SHR = enum.auto()
    POPCNT = enum.auto()
    CLZ = enum.auto()
    SQRT = enum.auto()
    EXP = enum.auto()
    LOG = enum.auto()
    SIN = enum.auto()
    COS = enum.auto()
    TAN = enum.auto()
    TANH = enum.auto()
    ASIN = enum.auto()
    ACOS = enum.auto()
    ATAN2 = enum.auto()
    POW = enum.auto()
    FLOOR = enum.auto()
    CEIL = enum.auto()
    ROUND = enum.auto()
    SCALE = enum.auto()  # a product in which a zero first operand wins over infinity and NaN
    DETACH = enum.auto()  # the identity, with no derivative
    SELECT = enum.auto()
    CAST = enum.auto()
    BITCAST = enum.auto()
    EXCHANGE = enum.auto()  # the second operand; only an `Atomic` has it
