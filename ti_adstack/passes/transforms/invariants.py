"""Moves a load out of the loops that never change it, so that its gradient is summed in a register.

The loop might not have run, so the moved load is guarded by a bounds check unless that is known to hold.
"""

from collections.abc import Sequence

from ti_adstack.ir import recipes
from ti_adstack.ir.nodes import TRUE, Op, Program, Value, const
from ti_adstack.ir.ops import Custom, Load, Loop
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.transforms.cleanup import remove_dead_code


def hoist_loads(program: Program) -> Program:
    if not any(isinstance(op, Loop) for op in program.body.walk()):
        return program
    return remove_dead_code(_Hoisting(Intervals(Affine(program))).run(program))


class _Hoisting(Rewriter):
    def __init__(self, intervals: Intervals) -> None:
        super().__init__()
        self.intervals, self.affine = intervals, intervals.affine
        self.depths: dict[Op, int] = {}
        self.moved: dict[tuple, Value] = {}

    def visit_loop(self, op: Loop) -> Sequence[Value]:
        self.depths[op] = self.b.depth
        return self.copy(op)

    def visit_load(self, op: Load) -> Sequence[Value]:
        b, buffer, index, around = self.b, op.buffer, self.map(op.args), self.affine.around[op]
        ready = max((value.depth for value in index), default=0)
        loops = [
            o
            for o in around
            if isinstance(o, Loop) and self.depths[o] >= ready and buffer not in self.affine.written[o]
        ]
        if not loops or buffer.container or any(isinstance(outer, Custom) for outer in around):
            return self.copy(op)
        key = (loops[0], buffer, op.detached, *index)
        if key not in self.moved:
            with b.outside(self.depths[loops[0]]):
                is_safe = TRUE if self._is_in_bounds(op) else recipes.in_bounds(b, buffer, index)
                loaded = b.branch(
                    is_safe, lambda: [b.load(buffer, index, op.detached)], lambda: [const(buffer.type, 0)]
                )
            self.moved[key] = loaded[0]
        return [self.moved[key]]

    def _is_in_bounds(self, op: Op) -> bool:
        bounds = [
            (self.intervals[i], self.intervals[extent]) for i, extent in zip(op.args, op.buffer.shape, strict=True)
        ]
        return all(low >= 0 and high < least for (low, high), (least, _) in bounds)
