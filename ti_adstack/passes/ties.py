"""Finds the comparisons that only the forward pass can decide, and marks them to be recorded.

    if depth_of(i) == nearest[pixel]:   ->   if keep(depth_of(i) == nearest[pixel]):

Such a test asks whether a value is the very one that another launch computed and stored. It holds only if both were
rounded alike, and the adjoint does not round as Taichi's `fast_math` does.
"""

from collections.abc import Collection, Sequence

from ti_adstack.ir import semantics
from ti_adstack.ir.nodes import Const, Op, Param, Program, Value
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.passes.analysis import flow

_ROUNDED_ALIKE = ("add", "sub", "mul")  # as long as there is only one, so that nothing can be fused or reordered
_ROUNDED_FREELY = ("div", "sqrt", "svd", *semantics.TRANSCENDENTAL)


def find_ties(program: Program) -> list[Op]:
    return [
        op
        for op, around in flow.nesting(program).items()
        if _tests_for_a_tie(op) and all(outer.kind != "custom" for outer in around)
    ]


def keep_ties(program: Program) -> Program:
    return _Keeping(set(find_ties(program))).run(program)


def stores_extrema(program: Program) -> bool:
    """Whether another kernel may test for a tie with what this one leaves."""
    atomics = (op for op in program.body.walk() if op.kind == "atomic" and op.attr in ("min", "max"))
    return any(op.buffer.type.is_float and op.buffer.is_users for op in atomics)


def multiply_by_reciprocals(program: Program) -> Program:
    """As Taichi's `advanced_optimization` does under `fast_math`, for a forward pass that has to go without it."""
    return _Reciprocals().run(program)


class _Keeping(Rewriter):
    def __init__(self, ties: Collection[Op]) -> None:
        super().__init__()
        self.ties = ties

    def visit(self, op: Op) -> Sequence[Value]:
        results = super().visit(op)
        return self.b.op("keep", results, [results[0].type]) if op in self.ties else results


class _Reciprocals(Rewriter):
    def visit_div(self, op: Op) -> Sequence[Value]:
        dividend, divisor = self.map(op.args)
        if not (isinstance(divisor, Const) and divisor.type.is_float and divisor.value):
            return self.copy(op)
        return [self.b("mul", dividend, self.b("div", 1, divisor))]


def _tests_for_a_tie(op: Op) -> bool:
    if op.kind not in semantics.COMPARISONS or not op.args[0].type.is_float:
        return False
    if any(isinstance(arg, Const) for arg in op.args):
        return False
    low, high = (flow.closure([arg], _passed_on) for arg in op.args)
    if op.kind == "le":  # `value <= minimum` and `maximum <= value` pick the winner
        is_tie = bool(_loads_of("min", high) or _loads_of("max", low))
    elif op.kind == "lt":  # which pick the losers, but against one global extremum are a cut-off or a bounding box
        loads = _loads_of("min", low) + _loads_of("max", high)
        is_tie = any(not isinstance(index, Const) for load in loads for index in load.args)
    else:
        is_tie = any(map(_is_given, low | high))
    return is_tie and _depends_on_compiler(op.args)


def _passed_on(value: Value) -> Sequence[Value]:
    """What `value` may be a copy of, but for an added tolerance, which may be smaller than the rounding."""
    op = value.op
    if op is None or value.is_param:
        return ()
    if op.kind in ("add", "sub") and any(arg.op is None for arg in op.args):
        return [arg for arg in op.args if arg.op]
    return flow.data_sources(value)[-2:] if op.kind in ("cast", "detach", "select", "if") else ()


def _loads_of(extremum: str, values: Collection[Value]) -> list[Op]:
    return [
        value.op for value in values if value.op and value.op.kind == "load" and extremum in value.op.buffer.extrema
    ]


def _is_given(value: Value) -> bool:
    is_loaded = value.op is not None and value.op.kind == "load" and value.op.buffer.is_users
    return value.type.is_float and (is_loaded or isinstance(value, Param))


def _depends_on_compiler(values: Sequence[Value]) -> bool:
    floats = flow.closure(values, lambda value: [s for s in flow.data_sources(value) if s.type.is_float])
    kinds = [value.op.kind for value in floats if value.op]
    return sum(kind in _ROUNDED_ALIKE for kind in kinds) > 1 or any(kind in _ROUNDED_FREELY for kind in kinds)
