"""How often locals change through nested loops, and from that the `ad_stack_size` that Taichi's own adjoint needs.

Programs must come straight from `lower`, with every loop of the user's still there. None stands for "no bound".
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from ti_adstack.ir.nodes import LoopSource, Op, Program, Value
from ti_adstack.ir.survey import Survey
from ti_adstack.passes.analysis import flow

Trips = Callable[[Op], int | None]

_NEED_NO_STACK = frozenset({"add", "sub", "neg", "cast", "lt", "le", "eq", "ne", "loop"})


class UserLoop(NamedTuple):
    """One loop of the source, which for an `ndrange` is a nest of operations."""

    source: LoopSource
    ops: list[Op]
    path: list[LoopSource]  # the inner loops around it, outermost first, and then itself


def user_loops(program: Program) -> dict[LoopSource, UserLoop]:
    found: dict[LoopSource, UserLoop] = {}
    for op, outer in flow.nesting(program).items():
        if op.kind == "loop" and (source := op.attr.source):
            around = (loop.attr.source for loop in (*outer, op) if loop.kind == "loop" and loop.attr.source)
            found.setdefault(source, UserLoop(source, [], list(dict.fromkeys(around)))).ops.append(op)
    return found


def survey_of(program: Program) -> Survey | None:
    return next((source.survey() for source in user_loops(program) if source.survey), None)


def chain_depths(program: Program, trips: Trips) -> dict[LoopSource, dict[str, int | None]]:
    """How many times one run of each loop, with those inside it, assigns each local that outlives a trip."""
    loops = user_loops(program)
    depths: dict[LoopSource, dict[str, int | None]] = {
        source: {name: 0 for name in source.assignments if name not in source.declared} for source in loops
    }
    for inner in loops.values():
        for name, count in inner.source.assignments.items():
            for start in reversed(range(len(inner.path))):
                chains = depths[inner.path[start]]
                if name not in chains:
                    break
                runs = _runs((loops[source] for source in inner.path[start:]), trips) if count else 0
                so_far = chains[name]
                chains[name] = None if runs is None or so_far is None else so_far + count * runs
    return depths


def stacked_loops(program: Program, trips: Trips) -> list[tuple[UserLoop, int | None]]:
    """The loops in which Taichi pushes, with how many trips each makes before its stacks are emptied."""
    loops, survey = user_loops(program), survey_of(program)
    stacked = {source: loop for source, loop in loops.items() if survey and source.key in survey.pushes}
    return [(loop, _runs((stacked[s] for s in loop.path if s in stacked), trips)) for loop in stacked.values()]


def native_stack_size(program: Program, trips: Trips) -> int | None:
    """Enough entries for the deepest stack, since one size covers them all. 0 if there is no inner loop."""
    survey = survey_of(program)
    if survey is None:
        return 0
    entries: Counter[Hashable] = Counter(survey.pushes_outside_loops)
    for loop, runs in stacked_loops(program, trips):
        if runs is None:
            return None
        entries[loop.source] = runs  # the loop's index, and any temporary
        entries.update({local: count * runs for local, count in survey.pushes[loop.source.key].items()})
    return stack_size_for(entries)


def native_entry_bytes(program: Program) -> int:
    """An estimate from above of the bytes that each unit of `ad_stack_size` costs a thread.

    An entry holds a value and its adjoint. Each top-level loop has a frame of its own.
    """
    stacked = {op for loop, _ in stacked_loops(program, lambda _: 1) for op in loop.ops}
    frames: dict[Op | None, set[Value]] = defaultdict(set)
    for op, outer in flow.nesting(program).items():
        values = frames[outer[0] if outer and outer[0].kind == "parallel" else None]
        if op in stacked:
            values.update(op.body.params)
        elif op.kind in ("if", "select"):
            values.update(op.results)  # a local that a branch assigns
        if not stacked.isdisjoint(outer) and op.kind not in _NEED_NO_STACK:
            values.update(arg for arg in op.args if arg.op)
    return max((sum(2 * max(value.type.size, 4) for value in values) for values in frames.values()), default=0)


def stack_size_for(entries: Counter[Hashable]) -> int:
    """Every stack starts with a zero."""
    return 1 + max(entries.values(), default=0)


def _runs(nest: Iterable[UserLoop], trips: Trips) -> int | None:
    counts = [trips(op) for loop in nest for op in loop.ops]
    bounded = [max(count, 0) for count in counts if count is not None]
    return math.prod(bounded) if len(bounded) == len(counts) or 0 in bounded else None
