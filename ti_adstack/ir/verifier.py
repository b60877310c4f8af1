"""Checks that IR is well formed. A failure is a fault of the compiler, never of the user."""

from collections.abc import Sequence

from ti_adstack.errors import AdstackError
from ti_adstack.ir import semantics
from ti_adstack.ir.nodes import Const, Op, Param, Program, Region, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import (
    Cell,
    Check,
    Custom,
    Foreign,
    If,
    Jacobian,
    Keep,
    Load,
    Loop,
    Parallel,
    Print,
    Random,
    Scalar,
    Svd,
    WarpSum,
    Worker,
    Write,
)
from ti_adstack.ir.types import BOOL, I32, Type


class VerificationError(AdstackError):
    pass


def verify(program: Program) -> Program:
    _verify_region(program.body, set(), top_level=True)
    return program


def _require(holds: bool, op: Op | None, problem: str) -> None:
    if not holds:
        where, kind = (op.where, op.operator or op.name) if op else (None, "yield")
        raise VerificationError(f"internal error: {kind}: {problem}.", where, "Please report this kernel.")


def _verify_region(region: Region, visible: set[Value], top_level: bool = False) -> None:
    def require_visible(op: Op | None, values: Sequence[Value]) -> None:
        _require(all(v in visible or isinstance(v, (Const, Param)) for v in values), op, "uses a value out of scope")

    defined = list(region.params)
    visible.update(defined)
    for op in region.ops:
        require_visible(op, op.args)
        _require(top_level or not isinstance(op, Parallel), op, "is nested")
        for inner in op.regions:
            _verify_region(inner, visible)
        _require(_is_well_typed(op), op, f"has wrong types {_types(op.args)} -> {_types(op.results)}")
        _require(visible.isdisjoint(op.results), op, "defines a value twice")
        visible.update(op.results)
        defined += op.results
    require_visible(None, region.yields)
    visible.difference_update(defined)


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def _is_well_typed(op: Op) -> bool:
    args, results = _types(op.args), _types(op.results)
    match op:
        case Scalar(Operator.SELECT):
            return args == [BOOL, results[0], results[0]]
        case Scalar(Operator.CAST):
            return len(args) == 1
        case Scalar(Operator.BITCAST):
            return args[0].bits == results[0].bits
        case Scalar(operator):
            result = BOOL if operator in semantics.COMPARISONS else args[0]
            is_known = isinstance(operator, Operator) and semantics.accepts(operator, args[0])
            return is_known and len(set(args)) == 1 and results == [result]
        case Load():
            return args == [I32] * len(op.buffer.shape) and results == [op.buffer.type]
        case Write():
            return args == [I32] * len(op.buffer.shape) + [op.buffer.type]
        case If():
            return args == [BOOL] and all(_types(arm.yields) == results for arm in op.regions)
        case Loop():
            flagged = not op.guarded or (results[:1] == [BOOL] and not op.reverse)
            return flagged and args == _types(op.body.params) == [I32, *results] and _types(op.body.yields) == results
        case Parallel():
            return args == _types(op.body.params) == [I32] * len(args) and _types(op.body.yields) == results
        case Custom():
            return all(args == _types(r.yields) + results and _types(r.params) == args + results for r in op.regions)
        case Jacobian():
            outputs = _types(op.body.yields)
            return args == _types(op.body.params) and results == outputs + args * len(outputs)
        case WarpSum():
            return args == [I32, results[0]] and results[1:] == [BOOL]
        case Check():
            return args[:1] == [BOOL]
    return isinstance(op, (Cell, Svd, Random, Keep, Worker, Print, Foreign))
