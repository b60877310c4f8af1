"""How often locals change through nested loops.

Programs must come straight from `lower`, with every loop of the user's still there. None stands for "no bound".
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ti_adstack.ir.nodes import LoopSource, Op, Program
from ti_adstack.ir.ops import Loop
from ti_adstack.passes.analysis import flow

Trips = Callable[[Op], int | None]


class UserLoop(NamedTuple):
    """One loop of the source, which for an `ndrange` is a nest of operations."""

    source: LoopSource
    ops: list[Op]
    path: list[LoopSource]  # the inner loops around it, outermost first, and then itself


def user_loops(program: Program) -> dict[LoopSource, UserLoop]:
    found: dict[LoopSource, UserLoop] = {}
    for op, outer in flow.nesting(program).items():
        if isinstance(op, Loop) and (source := op.source):
            around = (loop.source for loop in (*outer, op) if isinstance(loop, Loop) and loop.source)
            found.setdefault(source, UserLoop(source, [], list(dict.fromkeys(around)))).ops.append(op)
    return found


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
                runs = total_trips((loops[source] for source in inner.path[start:]), trips) if count else 0
                so_far = chains[name]
                chains[name] = None if runs is None or so_far is None else so_far + count * runs
    return depths


def total_trips(nest: Iterable[UserLoop], trips: Trips) -> int | None:
    counts = [trips(op) for loop in nest for op in loop.ops]
    bounded = [max(count, 0) for count in counts if count is not None]
    return math.prod(bounded) if len(bounded) == len(counts) or 0 in bounded else None
