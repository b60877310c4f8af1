"""The additions that the threads of a warp are likely to make together, and to one element. They sum those first.

All threads of the warp must get there, so one under a branch is made after it:

    if c: x[k] += v   ->   term = v if c else 0; total = warp_sum(term); if leads and total != 0: x[k] += total
"""

import itertools

from ti_adstack.ir.nodes import Op
from ti_adstack.ir.ops import Accumulate, If, Loop, Parallel
from ti_adstack.ir.types import F16
from ti_adstack.passes.analysis.affine import Affine

WARP = 32  # threads
_MOST_SUMS = 32  # in one loop, since each is dozens of statements for Taichi to compile


def pooled_additions(task: Op, affine: Affine) -> dict[Op, list[Op]]:
    """Each with the branches that it has to leave, outermost first."""
    if not isinstance(task, Parallel) or task.cells or not task.body.params:
        return {}
    lane, found = task.body.params[-1], dict[Op, list[Op]]()
    otherwise_used = {op.buffer for op in task.nested() if not isinstance(op, Accumulate)}
    for op in task.nested():
        if not isinstance(op, Accumulate) or op.buffer in otherwise_used:
            continue
        buffer, around = op.buffer, affine.around[op][1:]
        rounds_each_term = buffer.is_quantised or (buffer.type is F16 and not buffer.is_gradient)
        if not buffer.type.is_float or rounds_each_term or buffer.container:
            continue
        branches = list(itertools.dropwhile(lambda outer: isinstance(outer, Loop) and not outer.guarded, around))
        depth = 1 + len(around) - len(branches)
        is_shared = all(i.depth <= depth and lane not in affine.changes_with(i) for i in op.indices)
        if is_shared and all(isinstance(outer, If) for outer in branches):
            found[op] = branches
    return found if len(found) <= _MOST_SUMS else {}
