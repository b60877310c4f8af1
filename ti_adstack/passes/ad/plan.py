"""Chooses how each loop is differentiated. The plan is plain data, read by the differentiator and by the report."""

import dataclasses
import itertools
from collections import defaultdict

from ti_adstack.errors import UnsupportedError
from ti_adstack.ir.nodes import Buffer, Op, Value
from ti_adstack.ir.ops import Accumulate, Cell, Load, Loop
from ti_adstack.passes.analysis import accesses, dependence, needs, recurrences
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.analysis.recurrences import Slope

# Finding the slope of a selection or a product differentiates the body once more, at every level of a nest.
_MOST_NESTED_PROBES = 3

_NAMES = {Slope.SUM: "a sum", Slope.SELECTION: "a selection (min, max or last assigned)", Slope.PRODUCT: "a product"}


@dataclasses.dataclass(frozen=True)
class LoopPlan:
    reason: str
    # If given, the adjoint runs the trips in their own order, and so recomputes every value as it goes.
    reductions: dict[Value, Slope] | None = None
    # Otherwise it runs them last to first, and these carried values come from a stack.
    history: tuple[Value, ...] = ()


def plan_loops(activity: Activity, intervals: Intervals, strategy: str, again: bool = False) -> dict[Op, LoopPlan]:
    """`again` is for an adjoint that will be differentiated. A product with a zero factor then needs its stack."""
    plans: dict[Op, LoopPlan] = {}
    probes: dict[Op, int] = defaultdict(int)  # the deepest nest of probing loops inside each loop
    for op in reversed(activity.around):
        if isinstance(op, Loop) and op in activity.ops:
            plan = _plan(op, activity, intervals, strategy, probes[op] < _MOST_NESTED_PROBES)
            if again and Slope.PRODUCT in (plan.reductions or {}).values():
                plan = _plan(op, activity, intervals, "stack", may_probe=False)
            plans[op] = plan
            depth = probes[op] + any(slope > Slope.SUM for slope in (plan.reductions or {}).values())
            probes.update({outer: max(probes[outer], depth) for outer in activity.around[op]})
    return plans


def _plan(loop: Loop, activity: Activity, intervals: Intervals, strategy: str, may_probe: bool) -> LoopPlan:
    history = tuple(needs.history_needed(loop, activity))
    if strategy in ("stack", "checkpoint") and history:
        return LoopPlan(f"strategy={strategy!r} was asked for; the adjoint reads {_names(history)}", history=history)
    kinds = recurrences.classify(loop, activity)
    reductions = {param: kind for param, kind in kinds.items() if kind and kind < Slope.NONLINEAR}
    recurrent = [param for param in kinds if param not in reductions]
    only_sums = all(kind is Slope.SUM for kind in kinds.values())
    through_memory = None if recurrent else _carried_through(loop, activity, intervals)
    if not recurrent and not through_memory and (only_sums or (history and may_probe)):
        described = "; ".join(dict.fromkeys(f"{_names([p])} is {_NAMES[kind]}" for p, kind in _named_first(reductions)))
        return LoopPlan(described or "no trip depends on another's gradient", reductions)
    if not history:
        return LoopPlan("the adjoint reads no value that one trip leaves to the next, so it needs no history")
    if recurrent:
        cause = f"{_names(recurrent)} {'form a recurrence' if ',' in _names(recurrent) else 'is a recurrence'}"
    else:
        cause = f"trips depend on each other through `{through_memory.name}`" if through_memory else "the nest is deep"
    reason = f"{cause}, and the adjoint reads {_names(history)} from every trip"
    if strategy == "recompute":
        fix = "Use strategy='auto', which keeps a stack for this loop alone."
        raise UnsupportedError(f"strategy='recompute' cannot serve this loop: {reason}.", loop.where, fix)
    return LoopPlan(reason, history=history)


def _named_first(reductions: dict[Value, Slope]) -> list[tuple[Value, Slope]]:
    """The user's variables, or the temporaries if there are none."""
    return [(param, kind) for param, kind in reductions.items() if param.name] or list(reductions.items())


def _names(values: list[Value] | tuple[Value, ...]) -> str:
    return ", ".join(
        dict.fromkeys(f"`{value.name.partition('[')[0]}`" if value.name else "a temporary" for value in values)
    )


def _carried_through(loop: Op, activity: Activity, intervals: Intervals) -> Buffer | None:
    """A buffer on whose gradient the order of the trips matters."""
    by_buffer: dict[Buffer, list[accesses.Access]] = defaultdict(list)
    for access in accesses.grouped(filter(activity.is_active_memory, loop.nested()), intervals.affine, intervals):
        by_buffer[access.buffer].append(access)
    for op in loop.nested():
        if isinstance(op, Cell) and op in activity.ops:
            return op.buffer
    for buffer, group in by_buffer.items():
        if {access.kind for access in group} in ({Load}, {Accumulate}):
            continue
        for a, b in itertools.combinations_with_replacement(group, 2):
            commute = a.kind is b.kind and a.kind in (Load, Accumulate)
            if not commute and dependence.meet_across(a, b, loop.body.params[:1], intervals):
                return buffer
    return None
