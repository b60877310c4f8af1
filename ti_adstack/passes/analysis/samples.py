"""Works out the indices and conditions of one access for many iterations at once, where they depend on no data."""

import operator as python
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ti_adstack.ir.nodes import Const, Op, Param, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import If, Loop, Parallel, Scalar
from ti_adstack.passes.analysis import flow
from ti_adstack.passes.analysis.intervals import Intervals

_MOST_ITERATIONS = 4096
_DEEPEST = 200  # operations in a chain

_FUNCTIONS: dict[Operator, Callable[..., Any]] = {
    Operator.ADD: python.add,
    Operator.SUB: python.sub,
    Operator.MUL: python.mul,
    Operator.DIV: lambda a, b: (a - np.fmod(a, b)) // b,
    Operator.REM: np.fmod,
    Operator.FLOORDIV: python.floordiv,
    Operator.MOD: python.mod,
    Operator.NEG: python.neg,
    Operator.ABS: abs,
    Operator.MIN: np.minimum,
    Operator.MAX: np.maximum,
    Operator.LT: python.lt,
    Operator.LE: python.le,
    Operator.EQ: python.eq,
    Operator.NE: python.ne,
    Operator.AND: python.and_,
    Operator.OR: python.or_,
    Operator.XOR: python.xor,
    Operator.NOT: python.invert,
    Operator.SHL: python.lshift,
    Operator.SHR: python.rshift,
    Operator.SELECT: np.where,
    Operator.CAST: lambda a: a,
}


def is_computable(value: Value, depth: int = _DEEPEST, known: dict[Value, bool] | None = None) -> bool:
    """Whether integer arithmetic gives `value` from loop counters and the launch's numbers."""
    known, op = {} if known is None else known, value.op
    if value not in known:
        if value.type.is_float or not depth:
            known[value] = False
        elif op is None or value.is_param:
            known[value] = op is None or value in flow.indices_of(op)
        else:
            # Arithmetic on booleans is numpy's `or`, and not the IR's.
            is_known = isinstance(op, If) or (op.operator in _FUNCTIONS and not _is_boolean_sum(op))
            known[value] = is_known and all(is_computable(x, depth - 1, known) for x in flow.sources(value))
    return known[value]


def _is_boolean_sum(op: Op) -> bool:
    return op.results[0].type.bits == 1 and op.operator in (Operator.ADD, Operator.SUB, Operator.NEG)


def conditions_of(around: Sequence[Op]) -> list[Value] | None:
    """All that decides whether an operation inside these runs. None if a flag or a sparse tree has a say."""
    if any(
        (isinstance(op, Loop) and op.guarded) or op.buffer or not isinstance(op, (If, Loop, Parallel)) for op in around
    ):
        return None
    return [value for op in around for value in flow.controls(op)]


class UnknownError(Exception):
    """A value depends on an argument that the analysis is not given, or the nest is too deep to sample."""


class Sample:
    """Iterations of the loops around an access: all of them if they are few, or else the first, middle and last."""

    def __init__(self, op: Op, intervals: Intervals) -> None:
        self._intervals, around = intervals, intervals.affine.around[op]
        self.counters = intervals.affine.counters_around(op)
        side = round(_MOST_ITERATIONS ** (1 / len(self.counters)))
        if side < 3:
            raise UnknownError
        grid = np.meshgrid(*(_picked(intervals.most_trips(counter), side) for counter in self.counters), indexing="ij")
        self._values: dict[Value, np.ndarray] = {c: axis.ravel() for c, axis in zip(self.counters, grid, strict=True)}
        self._count = grid[0].size
        self.runs = np.ones(self._count, bool)  # where the access happens, and in bounds
        for counter in self.counters:
            self.runs &= self[counter] < self[flow.extent_of(counter)]
        for outer, inner in zip(around, (*around[1:], op), strict=True):
            if isinstance(outer, If):
                self.runs &= self[outer.args[0]] == (inner in outer.body.ops)
        for index, extent in zip(op.indices, op.buffer.shape, strict=True):
            self.runs &= (self[index] >= 0) & (self[index] < self[extent])

    def __getitem__(self, value: Value) -> np.ndarray:
        """`value` must be computable."""
        if value not in self._values:
            with np.errstate(all="ignore"):
                found = np.asarray(self._compute(value)).astype(value.type.numpy)
            self._values[value] = np.broadcast_to(found, self._count)
        return self._values[value]

    def _compute(self, value: Value) -> Any:
        op = value.op
        if isinstance(op, Scalar):
            return _FUNCTIONS[op.operator](*(self[arg] for arg in op.args))
        if isinstance(op, If):
            return np.where(self[op.args[0]], *(self[arm.yields[value.index]] for arm in op.regions))
        low, high = self._intervals[value]
        if low != high or not isinstance(value, (Const, Param)):
            raise UnknownError
        return low

    def rows(self, values: Sequence[Value]) -> np.ndarray:
        """A row of these values for each iteration in which the access happens."""
        return np.array([self[value] for value in values], np.int64).reshape(len(values), self._count).T[self.runs]


def _picked(count: int, most: int) -> np.ndarray:
    if count <= most:
        return np.arange(count, dtype=np.int32)
    run = np.arange(max(most // 3, 1), dtype=np.int32)
    return np.concatenate([run, run + count // 2 - 1, run + (count - run.size)])
