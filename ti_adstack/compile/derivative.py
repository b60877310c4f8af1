"""The programs that serve one kernel, given which of its values the forward pass records."""

import copy
import functools

from ti_adstack.compile import notices
from ti_adstack.compile.forward import ForwardPrograms
from ti_adstack.compile.runnable import Context, Runnable
from ti_adstack.host import annexes
from ti_adstack.ir.nodes import Buffer, Op, Program
from ti_adstack.passes.ad.plan import LoopPlan, plan_loops
from ti_adstack.passes.ad.reverse.stacks import Stack, new_capacity
from ti_adstack.passes.ad.reverse.sweep import differentiate
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.transforms.counting import Tally, counting_program
from ti_adstack.passes.transforms.records import Records
from ti_adstack.passes.transforms.restoring import Restoring


class Derivative:
    """The forward programs, the plan and the adjoints of a model, for one set of recorded values."""

    def __init__(
        self, activity: Activity, program: Program, intervals: Intervals, sites: frozenset[Op], context: Context
    ) -> None:
        self.context, self._unrecorded = context, (activity, intervals)
        self.records = Records(program, sites, intervals)
        self.forward = ForwardPrograms(self.records.forward, context)
        self.recorded_trips: dict = {}  # by counter: how much room the last launch needed in its records
        self._adjoints: dict[tuple[int, ...], Runnable] = {}
        self._twins: dict[frozenset[Buffer], Derivative] = {}
        self._on_entry: frozenset[Buffer] | None = None  # of a twin
        self.restorings: dict[Runnable, Restoring] = {}  # of a twin's adjoints

    def restoring(self, on_entry: frozenset[Buffer]) -> "Derivative":
        """A twin whose adjoints put slabs back. They need these buffers as the launch found them."""
        if on_entry not in self._twins:
            twin = self._twins[on_entry] = copy.copy(self)
            twin._adjoints, twin._twins, twin._on_entry, twin.restorings = {}, {}, on_entry, {}
        return self._twins[on_entry]

    @functools.cached_property
    def program(self) -> Program:
        """The program that is differentiated, in which recorded values are loaded from their records."""
        return self.records.model()

    @functools.cached_property
    def activity(self) -> Activity:
        return self._unrecorded[0] if self.program is self.records.program else Activity(self.program)

    @functools.cached_property
    def intervals(self) -> Intervals:
        return self._unrecorded[1] if self.program is self.records.program else Intervals(Affine(self.program))

    @functools.cached_property
    def plans(self) -> dict[Op, LoopPlan]:
        return plan_loops(self.activity, self.intervals, self.context.options.strategy)

    @functools.cached_property
    def capacities(self) -> dict:
        """A parameter for each loop that has a stack."""
        return {loop: new_capacity() for loop, plan in self.plans.items() if plan.history}

    @functools.cached_property
    def tally(self) -> Tally:
        """The loops with a stack whose trip counts depend on data."""
        counters = (loop.body.params[0] for loop in self.capacities)
        return Tally([counter for counter in counters if not self.intervals.is_counted(counter)])

    @functools.cached_property
    def counting(self) -> Runnable:
        return Runnable(counting_program(self.program, self.tally), self.context, "count")

    def adjoint(self, levels: tuple[int, ...]) -> Runnable:
        """The adjoint whose stacks have these numbers of checkpoint levels."""
        if levels not in self._adjoints:
            context, pairs = self.context, zip(self.capacities.items(), levels, strict=True)
            stacks = {loop: Stack(capacity, count) for (loop, capacity), count in pairs}
            with notices.compiling(self.program.name, self.program.where):
                program = differentiate(
                    self.program,
                    self.activity,
                    self.plans,
                    stacks,
                    context.device.has_f64,
                    context.options.check_finite,
                    annexes=annexes.annexed,
                    compensates=not context.device.is_cpu,
                )
                if self._on_entry is None:
                    self._adjoints[levels] = Runnable(program, context, "reverse_grad")
                else:
                    restoring = Restoring(program, self.forward.saving.all_slabs, self._on_entry)
                    self._adjoints[levels] = Runnable(restoring.program, context, "reverse_grad")
                    self.restorings[self._adjoints[levels]] = restoring
        return self._adjoints[levels]
