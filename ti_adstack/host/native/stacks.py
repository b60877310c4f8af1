"""The `ad_stack_size` that Taichi's own adjoint needs. Programs come straight from `lower`, and None is "no bound"."""

from collections import Counter, defaultdict
from collections.abc import Hashable

from ti_adstack.host.native.findings import Survey
from ti_adstack.ir.nodes import Op, Program, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import If, Loop, Parallel
from ti_adstack.passes.analysis import flow
from ti_adstack.passes.analysis.depths import Trips, UserLoop, total_trips, user_loops

_NEED_NO_STACK = frozenset(
    {Operator.ADD, Operator.SUB, Operator.NEG, Operator.CAST, Operator.LT, Operator.LE, Operator.EQ, Operator.NE}
)


def stacked_loops(program: Program, survey: Survey, trips: Trips) -> list[tuple[UserLoop, int | None]]:
    """The loops in which Taichi pushes, with how many trips each makes before its stacks are emptied."""
    loops = user_loops(program)
    stacked = {source: loop for source, loop in loops.items() if source.key in survey.pushes}
    return [(loop, total_trips((stacked[s] for s in loop.path if s in stacked), trips)) for loop in stacked.values()]


def stack_size(program: Program, survey: Survey, trips: Trips) -> int | None:
    """Enough entries for the deepest stack, since one size covers them all. 0 if there is no inner loop."""
    if not user_loops(program):
        return 0
    entries: Counter[Hashable] = Counter(survey.pushes_outside_loops)
    for loop, runs in stacked_loops(program, survey, trips):
        if runs is None:
            return None
        entries[loop.source] = runs  # the loop's index, and any temporary
        entries.update({local: count * runs for local, count in survey.pushes[loop.source.key].items()})
    return stack_size_for(entries)


def entry_bytes(program: Program, survey: Survey) -> int:
    """An estimate from above of the bytes that each unit of `ad_stack_size` costs a thread.

    An entry holds a value and its adjoint. Each top-level loop has a frame of its own.
    """
    stacked = {op for loop, _ in stacked_loops(program, survey, lambda _: 1) for op in loop.ops}
    frames: dict[Op | None, set[Value]] = defaultdict(set)
    for op, outer in flow.nesting(program).items():
        values = frames[outer[0] if outer and isinstance(outer[0], Parallel) else None]
        if op in stacked:
            values.update(op.body.params)
        elif isinstance(op, If) or op.operator is Operator.SELECT:
            values.update(op.results)  # a local that a branch assigns
        if not stacked.isdisjoint(outer) and not isinstance(op, Loop) and op.operator not in _NEED_NO_STACK:
            values.update(arg for arg in op.args if arg.op)
    return max((sum(2 * max(value.type.size, 4) for value in values) for values in frames.values()), default=0)


def stack_size_for(entries: Counter[Hashable]) -> int:
    """Every stack starts with a zero."""
    return 1 + max(entries.values(), default=0)
