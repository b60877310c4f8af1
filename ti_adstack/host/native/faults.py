"""The patterns that Taichi's own autodiff refuses, crashes on or gets wrong.

The list errs towards refusing, since Taichi is right on some instances of a pattern by the luck of its optimiser.
It leaves out what depends on the data, such as a NaN from an operand that is not chosen, and overwritten fields.
"""

from collections.abc import Iterator

from ti_adstack.errors import Location, UnsupportedError
from ti_adstack.host.native.findings import Pattern, Survey
from ti_adstack.ir.nodes import Op, Program, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Atomic, Cell, Custom, Foreign, Loop, Parallel, Random, Svd
from ti_adstack.ir.types import BOOL
from ti_adstack.passes.analysis import flow

_UNROLL = "unroll the inner loop with ti.static"
_SPLIT = "split the kernel in two"

_PATTERNS = {
    Pattern.WHILE: ("refuses a while loop", "write it as a for loop"),
    Pattern.JUMP: ("refuses break and continue", "guard the rest of the body with an if"),
    Pattern.LOST_OPERAND: ("gives a wrong gradient for {} in an inner loop", _UNROLL),
    Pattern.LOST_VECTOR: (
        "gives a wrong gradient where an inner loop computes or indexes with a vector's components",
        _UNROLL,
    ),
    Pattern.LOST_LOCAL: ("gives a wrong gradient for a local that a branch sets in an inner loop", "use ti.select"),
    Pattern.OLD_VALUE: (
        "gives a wrong gradient where the old value of a local is used after the local has changed",
        "change the local after this line",
    ),
    Pattern.OUTER_VALUE: (
        "loses part of the gradient of a value that is computed before an inner loop and used in it",
        "load and compute the value inside the loop",
    ),
    Pattern.RUN_TIME_COMPONENT: ("fails on a vector that an inner loop indexes at run time", _UNROLL),
    Pattern.INNER_BOUND: (
        "crashes on a loop whose bound is computed inside another inner loop or a branch",
        "use a bound that is computed at the top of the parallel loop, and an if in the body",
    ),
    Pattern.LOOP_IN_BRANCH: (
        "loses the gradient of a local that a loop inside a branch updates",
        "move the branch into the loop",
    ),
    Pattern.BRANCHED_SIBLINGS: (
        "can crash or go wrong on a loop inside a branch that has another inner loop beside it",
        "move the branch into the loop",
    ),
    Pattern.STORE_BESIDE_LOOP: ("repeats this store instead of differentiating it", _SPLIT),
    Pattern.DEPENDENT_SIBLINGS: ("differentiates two inner loops that share a field in the wrong order", _SPLIT),
}

# Taichi refuses these even where no gradient passes through them.
_OPERATIONS: dict[type[Op] | Operator, tuple[str, str]] = {
    Random: ("ti.random", "draw the numbers into a field in another kernel"),
    Svd: ("the 3x3 SVD", "write the kernel's gradient with ti.ad.grad_for"),
    Operator.BITCAST: ("a bit cast, on which isnan, isinf and frexp are built", _SPLIT),
    Operator.TAN: ("tan", "write it as sin over cos"),
    Operator.ROUND: ("round", "write it as floor(x + 0.5)"),
    Operator.NOT: ("the operator ~", "write it as -1 - x"),
    Operator.POPCNT: ("popcnt", _SPLIT),
    Operator.CLZ: ("clz", _SPLIT),
    Cell: ("is_active, length, append, activate and deactivate", _SPLIT),
}


def faults(program: Program, survey: Survey) -> Iterator[UnsupportedError]:
    """What Taichi's adjoint would refuse or get wrong, in a program straight from `lower`."""
    yield from _at_top_level(program)
    ops = list(program.body.walk())
    live = flow.closure(value for op in ops if op.has_effect or op.regions for value in op.args)
    # The iteration inside a decomposition may be full of faults of its own, so its calls go first.
    for op in sorted(ops, key=lambda op: not isinstance(op, Svd)):
        yield from _of_operation(op, live)
    for pattern, where, operation in survey.findings:
        reason, remedy = _PATTERNS[pattern]
        yield fault(reason.format(operation), where, remedy)


def fault(reason: str, where: Location | None, remedy: str) -> UnsupportedError:
    fix = f'Use a strategy other than "native" if the kernel allows one, or {remedy}.'
    return UnsupportedError(f"Taichi's own autodiff {reason}.", where, fix)


def _at_top_level(program: Program) -> Iterator[UnsupportedError]:
    ops = program.body.ops
    for op in ops:
        if isinstance(op, Loop) and op.source and op.source.keyword == "for":
            reason = "does not run a serial top-level loop backwards"
            yield fault(reason, op.source.where, "launch the kernel once for each step")
    if any(isinstance(op, Parallel) for op in ops):
        # The bounds of a loop may be loaded, and those of a mesh loop are foreign.
        for op in ops:
            if (op.has_effect and not isinstance(op, Foreign)) or (op.regions and not isinstance(op, Parallel)):
                yield fault("refuses a statement beside a top-level loop", op.where, _SPLIT)


def _of_operation(op: Op, live: set[Value]) -> Iterator[UnsupportedError]:
    is_used = not live.isdisjoint(op.results)
    is_logical = op.operator is Operator.NOT and op.results[0].type is BOOL
    kind = op.operator or type(op)
    if kind in _OPERATIONS and (is_used or op.has_effect) and not is_logical:
        construct, remedy = _OPERATIONS[kind]
        yield fault(f"refuses {construct}", op.where, remedy)
    elif isinstance(op, Custom) and op.regions and is_used:
        yield fault("ignores a custom derivative", op.where, "write the kernel's gradient with ti.ad.grad_for")
    elif isinstance(op, Atomic) and is_used:
        yield fault("cannot recover the value that an atomic returned", op.where, "store it in a kernel of its own")
    elif isinstance(op, Atomic) and op.buffer.grad and op.operation is not Operator.ADD:
        reason = f"differentiates atomic {op.operation} as if it were add"
        yield fault(reason, op.where, "write the kernel's gradient with ti.ad.grad_for")
