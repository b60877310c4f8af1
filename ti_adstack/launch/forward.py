"""The commands of a launch's forward pass."""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from ti_adstack.compile.runnable import Runnable
from ti_adstack.errors import AdstackError
from ti_adstack.executor.commands import Command, timed
from ti_adstack.host import kernels
from ti_adstack.host.stores import Stores
from ti_adstack.ir.nodes import Param
from ti_adstack.launch import records
from ti_adstack.launch.choice import Choice, choose
from ti_adstack.launch.launch import Launch
from ti_adstack.launch.logs import LogPlan
from ti_adstack.launch.records import Recorded
from ti_adstack.memory.heap import Heap
from ti_adstack.memory.parts import Part
from ti_adstack.memory.stores import Copy, restore
from ti_adstack.passes.transforms.records import FIRST_RUN


class Forward:
    """The forward pass of a launch, on a Tape or off one. It holds no reference to the launch, which keeps it."""

    def __init__(self, launch: Launch, is_taped: bool, keeps_records: bool = True) -> None:
        """`is_taped` promises that an adjoint of ours will find memory as the launch's case asks."""
        instance, case, model = launch.instance, launch.case, launch.case.model
        self.derivative = case.derivative(is_taped) if keeps_records else model.derivative(frozenset())
        needs_records = bool(self.derivative.records.buffers) or (model.leaves_records and instance.is_ours)
        key = (choose, needs_records, launch.is_replayed)
        self.choice: Choice = model.remember(key, choose, instance, model, *key[1:])
        # What it leaves differs from run to run, so its command is made anew each time.
        self.is_recording = self.choice.is_ours and (model.draws or bool(self.derivative.records.buffers))
        # On a GPU, a fixed order of sums would cost far more than checkpoints save.
        self._is_deterministic = launch.is_replayed and model.sums_floats and instance.device.is_cpu
        self.failure: AdstackError | None = None  # of our compiler, for which Taichi's has stood in
        self._result = [None]
        # A plan follows the data of its time, so one that a step still holds must not be made anew.
        self._plans: weakref.WeakValueDictionary[tuple, LogPlan] = weakref.WeakValueDictionary()
        self._recent_plans: deque[LogPlan] = deque(maxlen=8)
        self._plain: Command | None = None

    @staticmethod
    def of(launch: Launch, is_taped: bool) -> "Forward":
        if ("forward", is_taped) not in launch.derived:
            launch.derived["forward", is_taped] = Forward(launch, is_taped)
        return launch.derived["forward", is_taped]

    @property
    def result(self) -> Any:
        """What the kernel last returned."""
        return self._result[0]

    def log_plan(self, launch: Launch, parts: Sequence[Part]) -> LogPlan:
        """How this pass would save the old values of `parts`."""
        key = tuple([part[:2] for part in parts])
        if (plan := self._plans.get(key)) is None:
            saving = self.derivative.forward.saving if self.choice.is_ours else None
            # Slabs would change how the iterations are shared out, and with that the order of sums.
            plan = self._plans[key] = LogPlan(launch, parts, saving, with_slabs=not self._is_deterministic)
            self._recent_plans.append(plan)
        return plan

    def command(self, launch: Launch) -> Command:
        """The command of a pass that saves nothing and is not recording. It is made once."""
        if self._plain is None:
            self._plain = self.once(launch)
        return self._plain

    def once(self, launch: Launch) -> Command:
        """As `command`, but it is not kept, and so neither are the launch's arrays."""
        return self._command(launch, (), None, is_replay=False)[0]

    def saving(self, launch: Launch, parts: Sequence[Part], heap: Heap, is_replay: bool) -> tuple[Command, list[Copy]]:
        """The command of a pass that is not recording, and the copies for the old values of `parts`.

        The caller runs each copy's `save` first.
        """
        if parts or (is_replay and (launch.instance.is_validated or launch.case.model.prints)):
            return self._command(launch, parts, heap, is_replay)
        return self.command(launch), []

    def recorder(
        self, launch: Launch, parts: Sequence[Part], heap: Heap | None
    ) -> tuple["RecordingForward", list[Copy]]:
        """As `saving`, for a pass that draws or records."""
        runnable, numbers, bindings, copies = self.prepared(launch, parts, heap)
        return RecordingForward(launch, self, runnable, bindings, numbers), copies

    def _command(
        self, launch: Launch, parts: Sequence[Part], heap: Heap | None, is_replay: bool
    ) -> tuple[Command, list[Copy]]:
        instance = launch.instance
        # Taichi's checks would take a replay for an overwrite.
        if self.choice.is_ours or (is_replay and instance.is_validated):
            try:
                runnable, numbers, bindings, copies = self.prepared(launch, parts, heap)
                return self.bound(launch, runnable, numbers, bindings | {FIRST_RUN: int(not is_replay)})[0], copies
            except AdstackError as error:
                if instance.is_derived or instance.takes_derivatives:
                    raise
                self.failure, self.choice = error.with_traceback(None), Choice(False, error.reason)
                self._plans.clear()
        run = functools.partial(_keep_result, self._result, instance.launch_stock, launch.stock_args)
        copies = self.log_plan(launch, parts).allocate(heap, False)[1] if heap else []
        return timed(run, instance.forward_clock), copies

    def prepared(
        self, launch: Launch, parts: Sequence[Part], heap: Heap | None
    ) -> tuple[Runnable, dict, dict, list[Copy]]:
        """The program, the numbers that decide its schedule, all its bindings, and the copies."""
        instance, numbers = launch.instance, launch.case.numbers
        bindings, copies = launch.with_gradients(launch.case.model.touched), list[Copy]()
        with instance.analysing():
            plan = self.log_plan(launch, parts) if parts else None
            runnable, has_slabs = self.derivative.forward.runnable(
                self._is_deterministic, bool(plan and plan.slabs), plan.trailed if plan else frozenset()
            )
            if plan or has_slabs:
                plan = plan or self.log_plan(launch, ())
                logs, copies = plan.allocate(heap or instance.scratch.idle, has_slabs)
                bindings, numbers = bindings | logs, numbers | plan.numbers if plan.trails else numbers
        return runnable, numbers, bindings, copies

    def bound(
        self, launch: Launch, runnable: Runnable, numbers: dict, bindings: dict
    ) -> tuple[Command, Callable[..., list]]:
        """The command, and what reads its results."""
        instance, returned = launch.instance, launch.case.model.lowered.returned
        with instance.analysing():
            run = launch.case.remember((runnable, *numbers.values()), runnable.at, numbers)
            command, read = run.command(bindings, instance.forward_clock)
        if instance.kernel.return_type is None:
            return command, read

        def run_and_read(result: list = self._result) -> None:
            command()
            result[0] = kernels.rebuild_return(instance.kernel, [read(buffer)[0] for buffer in returned])

        return run_and_read, read


def _keep_result(result: list, launch_stock: Callable[[tuple], Any], args: tuple) -> None:
    result[0] = launch_stock(args)


class RecordingForward:
    """Runs a forward pass that draws or records.

    A loop that outruns its record is measured on the way. The launch is then undone and run again.
    """

    def __init__(self, launch: Launch, forward: Forward, runnable: Runnable, bindings: dict, numbers: dict) -> None:
        self._launch, self._forward, self._runnable = launch, forward, runnable
        self._bindings, self._numbers = bindings, numbers

    def __call__(
        self, seeds: dict[Param, int], is_first: bool, allowance: int | None, undo: Command | None = None
    ) -> Recorded:
        """Records that would pass the `allowance`, in bytes, are given up. A caller who can `undo` spares a copy."""
        launch, derivative = self._launch, self._forward.derivative
        tally, room = derivative.records.tally, records.likely_room(derivative, launch.case)
        if undo is None:
            may_outrun = room != records.most_room(derivative, launch.case)
            undo = functools.partial(restore, save_written(launch) if may_outrun else [])
        while True:
            try:
                recorded = records.allocate(derivative, room, seeds)
            except AdstackError:
                undo()
                raise
            capacities = {param: room[counter] for counter, param in derivative.records.capacities.items()}
            bindings = {**self._bindings, **recorded.bindings, **seeds, FIRST_RUN: int(is_first)}
            command, read = self._forward.bound(launch, self._runnable, self._numbers | capacities, bindings)
            command()
            counts = dict(zip(tally.positions, read(tally.buffer), strict=True)) if tally.positions else {}
            derivative.recorded_trips = {counter: count + count // 8 + 1 for counter, count in counts.items()}
            if all(count <= room[counter] for counter, count in counts.items()):
                return recorded
            room |= {counter: max(count, room[counter]) for counter, count in counts.items()}
            sizes = records.record_sizes(derivative, room)
            if allowance is not None and sum(sizes.values()) > allowance:
                return Recorded(seeds, {}, sizes)
            undo()
            is_first = False


def save_written(launch: Launch, among: Any = None) -> list[Copy]:
    """Copies of what a launch may write, or of its buffers among these."""
    stores = Stores(launch.instance.device)
    parts = [part for part in launch.case.footprint.writes if among is None or part.buffer in among]
    return [stores.of(part.buffer, launch.array_of(part.buffer)).save(part.box) for part in parts]
