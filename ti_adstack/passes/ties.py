"""Marks the comparisons that only the forward pass can decide.

    if depth_of(i) == nearest[pixel]:   ->   if keep(depth_of(i) == nearest[pixel]):

Such a test asks whether a value is the very one that another launch computed and stored. It holds only if both were
rounded alike, and the adjoint does not round as Taichi's `fast_math` does. So the outcome is recorded.
"""

import math
from collections.abc import Collection, Sequence

from ti_adstack.ir import semantics
from ti_adstack.ir.nodes import Buffer, Const, Op, Param, Program, Value
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.types import BOOL
from ti_adstack.passes.analysis import flow

_MOST_CELLS = 2**27  # of a sparse grid, since a record has an entry for the inactive ones too
_ROUNDED_ALIKE = ("add", "sub", "mul")  # as long as there is only one, so that nothing can be fused or reordered
_ROUNDED_FREELY = ("div", "sqrt", "svd", *semantics.TRANSCENDENTAL)


def keep_ties(program: Program, extrema: Collection[Buffer]) -> tuple[Program, list[Op]]:
    """With the tests that cannot be kept. `extrema` are known to be the targets of atomic minima or maxima."""
    around = flow.nesting(program)
    ties = {
        op for op in around if _tests_for_a_tie(op, extrema) and all(outer.kind != "custom" for outer in around[op])
    }
    lost = [op for op in around if op in ties and any(map(_is_over_a_vast_grid, around[op]))]
    ties.difference_update(lost)
    return _Keeping(ties).run(program) if ties else program, lost


def needs_taichis_rounding(source: Program, prepared: Program) -> bool:
    """Whether a kernel tests for a tie, or stores an extremum that another may test for."""
    return any(op.kind == "keep" and op.results[0].type is BOOL for op in prepared.body.walk()) or any(
        op.kind == "atomic" and op.attr in ("min", "max") and op.buffer.type.is_float and op.buffer.is_users
        for op in source.body.walk()
    )


def multiply_by_reciprocals(program: Program) -> Program:
    """As Taichi's `advanced_optimization` does under `fast_math`, for a forward pass that has to go without it."""
    return _Reciprocals().run(program)


class _Reciprocals(Rewriter):
    def visit_div(self, op: Op) -> Sequence[Value]:
        dividend, divisor = self.map(op.args)
        if not (isinstance(divisor, Const) and divisor.type.is_float and divisor.value):
            return self.copy(op)
        return [self.b("mul", dividend, self.b("div", 1, divisor))]


class _Keeping(Rewriter):
    def __init__(self, ties: set[Op]) -> None:
        super().__init__()
        self.ties = ties

    def visit(self, op: Op) -> Sequence[Value]:
        results = super().visit(op)
        return self.b.op("keep", results, [results[0].type]) if op in self.ties else results


def _is_over_a_vast_grid(op: Op) -> bool:
    return op.kind == "parallel" and bool(op.attr.cells) and math.prod(op.attr.cells.shape) > _MOST_CELLS


def _tests_for_a_tie(op: Op, extrema: Collection[Buffer]) -> bool:
    if op.kind not in semantics.COMPARISONS or not op.args[0].type.is_float:
        return False
    sides = flow.closure(op.args, _passed_on)
    has_literal = any(isinstance(arg, Const) for arg in op.args)
    is_equality = op.kind in ("eq", "ne") and not has_literal and any(map(_is_given, sides))
    # Against a minimum, `<=` asks the same.
    meets_extremum = any(side.op and side.op.kind == "load" and side.op.buffer in extrema for side in sides)
    return (is_equality or meets_extremum) and _depends_on_compiler(op.args)


def _passed_on(value: Value) -> Sequence[Value]:
    """What `value` may be a copy of, but for an added tolerance, which may be smaller than the rounding."""
    op = value.op
    if op is None or value.is_param:
        return ()
    if op.kind in ("add", "sub") and any(arg.op is None for arg in op.args):
        return [arg for arg in op.args if arg.op]
    return flow.data_sources(value)[-2:] if op.kind in ("cast", "detach", "select", "if") else ()


def _is_given(value: Value) -> bool:
    is_loaded = value.op is not None and value.op.kind == "load" and value.op.buffer.is_users
    return value.type.is_float and (is_loaded or isinstance(value, Param))


def _depends_on_compiler(values: Sequence[Value]) -> bool:
    floats = flow.closure(values, lambda value: [s for s in flow.data_sources(value) if s.type.is_float])
    kinds = [value.op.kind for value in floats if value.op]
    return sum(kind in _ROUNDED_ALIKE for kind in kinds) > 1 or any(kind in _ROUNDED_FREELY for kind in kinds)
