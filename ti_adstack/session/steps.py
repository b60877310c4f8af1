"""The steps that a Tape of Taichi's is made of."""

import functools
from collections.abc import Container, Sequence
from typing import Any

from ti_adstack.errors import Location, calling_line
from ti_adstack.executor.commands import Command
from ti_adstack.host import kernels
from ti_adstack.launch.backward import Backward
from ti_adstack.launch.forward import Forward, RecordingForward
from ti_adstack.launch.launch import Launch
from ti_adstack.launch.logs import LogPlan
from ti_adstack.launch.records import NOTHING
from ti_adstack.memory.heap import Heap
from ti_adstack.memory.parts import Part, Touches
from ti_adstack.memory.stores import Copy, Store, restoring
from ti_adstack.session.metrics import Metrics
from ti_adstack.session.registry import Registry
from ti_adstack.tape.steps import Step


def step_key(launch: Launch, is_differentiated: bool) -> Any:
    """What a later round must match in order to reuse this launch's step."""
    return launch if is_differentiated else (launch,)


class LaunchStep(Step):
    """A launch on a Tape, with its `Forward` and its `Backward`."""

    def __init__(
        self, launch: Launch, touches: Touches, is_differentiated: bool, key: Any, registry: Registry, metrics: Metrics
    ) -> None:
        """One that is not differentiated is in a block, or has Taichi's own adjoint."""
        self.launch, self.is_differentiated = launch, is_differentiated
        self._registry, self._metrics = registry, metrics
        self._forward = forward = Forward.of(launch, is_differentiated)
        # Records that follow the data differ in size from round to round.
        super().__init__(touches, key=None if forward.derivative.records.tally.positions else key)
        # Gradients are not the same on the way down, and an array argument may turn out to be one.
        self.can_replay = not launch.case.model.foreign and not any(store.is_gradient for store, _, _ in touches.reads)
        self.opens_group = not is_differentiated and self.serves_bare_calls
        self.sets_input = False  # it is a fill that cuts no gradient, unless a launch writes the same memory
        # Its adjoint is left out. So it is for a kernel that only returns floats, until one of those is used.
        self.is_idle = launch.scalars is not None and not launch.case.model.writes_gradients
        self.recorded = NOTHING
        self._backward: Backward | None = None
        self._log_plan: LogPlan | None = None  # kept for a later round that has to work out what this step saved

    @property
    def has_adjoint(self) -> bool:
        return self.is_differentiated

    @property
    def result(self) -> Any:
        return self._forward.result

    def log_size(self, parts: Sequence[Part]) -> tuple[int, Container[Store]]:
        plan = self._forward.log_plan(self.launch, parts)
        return plan.nbytes, plan.saved_in_part

    def forward(self, parts: Sequence[Part], heap: Heap, is_replay: bool) -> tuple[list[Command], list[Copy]]:
        launch, forward = self.launch, self._forward
        command: Command
        if forward.is_recording:
            recorder, copies = forward.recorder(launch, parts, heap)
            command = functools.partial(self._run_recording, recorder, is_replay)
        else:
            command, copies = forward.saving(launch, parts, heap, is_replay)
        if parts and not is_replay:
            self._log_plan = forward.log_plan(launch, parts)
        if self.is_idle or not self.is_differentiated:
            self._metrics.note_forward(launch.instance, forward.choice)
        return [*(copy.save for copy in copies), command], copies

    def _run_recording(self, recorder: RecordingForward, is_replay: bool) -> None:
        model, seeds = self.launch.case.model, self.recorded.seeds
        if model.draws and not is_replay:
            seeds = self._registry.seeds.next()
        self.recorded = recorder(seeds, not is_replay, None)
        self.record_bytes = self.recorded.nbytes
        if self.serves_bare_calls and not is_replay:
            self._registry.pending.keep(self.launch, self.recorded, is_spare=self.is_differentiated)

    @property
    def serves_bare_calls(self) -> bool:
        """Whether its records would also serve a `kernel.grad()` call, as in a `grad_for` function."""
        case = self.launch.case
        return case.model.leaves_records and self._forward.derivative is case.derivative(is_taped=False)

    def line_of(self, op: Any) -> Location | None:
        return calling_line() if kernels.is_taichis_own(self.launch.instance.kernel) else getattr(op, "where", None)

    def records(self) -> list[tuple[str, Any, int]]:
        return [(b.name.removesuffix(".record"), b.handle, size) for b, size in self.recorded.sizes.items()]

    def drop_records(self) -> None:
        self.recorded = self.recorded.dropped()

    def plan_adjoint(self, stack_budget: int | None) -> None:
        self._backward = None
        if self.is_differentiated and not self.is_idle:
            budget, may_have_log = self.launch.instance.options.budget, stack_budget is not None
            budget = min(budget, stack_budget or budget)
            self._backward = backward = Backward.of(self.launch, self._forward, budget, may_have_log)
            self.stack_bytes, self.counts_trips = backward.stack_bytes, backward.counts_trips

    def compile_adjoint(self) -> None:
        if self._backward:
            self._backward.compile()

    def backward(self, slabs: dict | None = None) -> list[Command]:
        if not self._backward:
            return []
        if self._forward.is_recording:
            return [functools.partial(self._run_adjoint, slabs)]
        return [self._backward.command(NOTHING, True, self._metrics.note_adjoint, slabs)]

    def unwind(self, early: Sequence[Copy], late: Sequence[Copy]) -> list[Command]:
        if not (self._backward and self._backward.restorer):
            return super().unwind(early, late)
        slabs, early, late = self._backward.restorer.take(early, late)
        return [*restoring(early), *self.backward(slabs), *restoring(late)]

    def _run_adjoint(self, slabs: dict | None) -> None:
        assert self._backward
        self._backward.command(self.recorded, True, self._metrics.note_adjoint, slabs)()
        self.drop_records()


class SolveStep(Step):
    """A step of a solver. What it writes counts as computed, like the output of a launch, and not as an input."""

    stands_for_launches = True


class CallStep(Step):
    """The end of a block, or a kernel with Taichi's own adjoint. Its adjoint calls back into Taichi's Tape."""

    closes_group = True
