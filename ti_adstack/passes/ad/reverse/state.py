"""What the adjoints of all constructs share while one program is differentiated."""

import abc
from collections.abc import Mapping, Sequence

from ti_adstack.ir.nodes import Op, Region, Value, free_values
from ti_adstack.ir.types import F64, Type
from ti_adstack.passes.ad.plan import LoopPlan
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.transforms.replay import DifferentiableReplay, Replay

Adjoints = dict[Value, Value]  # a value that is missing has a zero adjoint


class Sweep(abc.ABC):
    def __init__(self, activity: Activity, plans: Mapping[Op, LoopPlan], has_f64: bool, again: bool) -> None:
        self.activity, self.plans, self.has_f64 = activity, plans, has_f64
        self.again, self.primal = again, DifferentiableReplay() if again else Replay()
        self.b = self.primal.b
        self.compensates = False  # long sums of f32 carry their rounding error, where f64 would be slow
        self.probing = False  # only a slope is wanted, so memory is left alone
        self.gradients = frozenset(op.buffer.grad for op in activity.ops if op.buffer and op.buffer.grad)

    @abc.abstractmethod
    def region(self, region: Region, params: Sequence[Value], seeds: Sequence[Value | None]) -> Adjoints:
        """Replay `region`, then turn the adjoints of its yields into those of its parameters and free values."""

    def free(self, op: Op) -> list[Value]:
        """The values with a gradient that the regions of `op` use from outside."""
        return [value for value in free_values(op) if value in self.activity.values]

    def wide(self, type: Type) -> Type:
        """The type in which many terms are added."""
        return F64 if self.has_f64 else type
