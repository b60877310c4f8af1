"""The command of a launch's adjoint. All that can be refused is refused before it is made."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ti_adstack.compile import sizing
from ti_adstack.compile.derivative import Derivative
from ti_adstack.compile.instance import Instance
from ti_adstack.compile.model import Case, Model
from ti_adstack.compile.sizing import Sizing, TripCounter
from ti_adstack.errors import UnsupportedError
from ti_adstack.executor.commands import Command, nothing, timed
from ti_adstack.ir.nodes import Op, Param
from ti_adstack.launch import checks
from ti_adstack.launch.choice import Choice
from ti_adstack.launch.forward import Forward, save_written
from ti_adstack.launch.launch import Launch
from ti_adstack.launch.records import NOTHING, Recorded
from ti_adstack.launch.restoring import Restorer, may_restore
from ti_adstack.memory.stores import restore
from ti_adstack.passes.ad.reverse.memory import FOLLOWS_STALE_READS

_NOT_NATIVE = "Taichi's own adjoint cannot be given the old values. Write the result to another field."


class AdjointStats(NamedTuple):
    """What the report says of one launch of an adjoint."""

    instance: Instance
    case: Case
    choice: Choice
    sizing: Sizing | None  # None where Taichi's own adjoint serves, or no gradient flows
    stack_bytes: int
    record_bytes: int
    bindings: Mapping[Any, Any]  # numbers only


NoteStats = Callable[[AdjointStats], None]


class Backward:
    """The adjoint of a launch, with its stacks sized."""

    def __init__(self, launch: Launch, forward: Forward, budget: int, may_have_log: bool = False) -> None:
        """`budget` is for the stacks. Where they cannot meet it, `stack_bytes` is the least that would do."""
        self.launch, self._choice, self._budget = launch, forward.choice, budget
        self.derivative: Derivative = forward.derivative
        self.sizing: Sizing | None = None
        self.restorer: Restorer | None = None
        self._native: Callable[[], None] | None = None
        self.counts_trips, self.stack_bytes = False, 0
        self._plain: dict[bool, Command] = {}
        case = launch.case
        if not case.model.activity.ops:
            return
        if forward.failure:
            raise forward.failure
        checks.check_launch(launch)
        if case.model.is_native:
            self._prepare_native()
            return
        with launch.instance.analysing():
            self.sizing, self.counts_trips = _sized(case, self.derivative, budget)
            if may_have_log and not self.counts_trips and may_restore(launch, forward):
                restoring = self.derivative.restoring(case.resolution.on_entry)
                self.sizing, _ = _sized(case, restoring, budget)
                self.restorer = Restorer(launch, forward, restoring.restorings[self.sizing.run.variant.runnable])
        self.stack_bytes = 0 if self.counts_trips else self.sizing.total

    @staticmethod
    def of(launch: Launch, forward: Forward, budget: int, may_have_log: bool = False) -> "Backward":
        key = forward, budget, may_have_log and not launch.instance.device.is_cpu
        if not launch.is_lasting:
            return Backward(launch, *key)
        if key not in launch.derived:
            launch.derived[key] = Backward(launch, *key)
        return launch.derived[key]

    def compile(self) -> None:
        self.launch.with_gradients()
        if self.sizing and not self.counts_trips:
            self._require_fit(self.sizing)
            self.sizing.run.variant.compile()

    def command(self, recorded: Recorded, is_under_tape: bool, note: NoteStats, slabs: dict | None = None) -> Command:
        """`slabs` comes from the `restorer`."""
        if slabs or recorded is not NOTHING:
            return self._command(recorded, is_under_tape, note, slabs)
        if is_under_tape not in self._plain:
            self._plain[is_under_tape] = self._command(recorded, is_under_tape, note)
        return self._plain[is_under_tape]

    def stats(self, sized: Sizing | None, recorded: Recorded = NOTHING) -> AdjointStats:
        launch, stack_bytes = self.launch, sized.total if sized else self.stack_bytes
        numbers = launch.bindings
        if launch.arrays or launch.scalars:
            numbers = {key: value for key, value in numbers.items() if isinstance(key, Param)}
        return AdjointStats(launch.instance, launch.case, self._choice, sized, stack_bytes, recorded.nbytes, numbers)

    def _command(self, recorded: Recorded, is_under_tape: bool, note: NoteStats, slabs: dict | None = None) -> Command:
        clock = self.launch.instance.backward_clock
        if not self.counts_trips:
            note(self.stats(self.sizing, recorded))
        if not self.sizing:
            return timed(self._run_native, clock) if self._native else nothing
        bindings = {**self.launch.with_gradients(), **recorded.seeds, **recorded.bindings}
        bindings[FOLLOWS_STALE_READS] = int(is_under_tape)
        if self.restorer:
            bindings |= self.restorer.idle | (slabs or {})
        return self.bound(bindings, recorded, note)

    def bound(self, bindings: dict[Any, Any], recorded: Recorded, note: NoteStats) -> Command:
        """The command of our own adjoint, given all its bindings."""
        assert self.sizing
        if self.counts_trips:
            return functools.partial(self._count_and_run, bindings, recorded, note)
        return self.sizing.run.command(bindings, self.launch.instance.backward_clock)[0]

    def for_launch(self, launch: Launch) -> "Backward":
        """The same adjoint with none of its commands, for a launch that differs only in its arrays."""
        other = copy.copy(self)
        other.launch, other._plain = launch, {}
        return other

    def _count_and_run(self, bindings: dict[Any, Any], recorded: Recorded, note: NoteStats) -> None:
        """Counts the trips that depend on data, sizes the stacks for them, and runs the adjoint."""
        case, budget = self.launch.case, self._budget
        counter = case.remember((TripCounter, self.derivative, budget), TripCounter, self.sizing, case.numbers, budget)
        sized = counter(bindings)
        self._require_fit(sized)
        note(self.stats(sized, recorded))
        sized.run.command(bindings, self.launch.instance.backward_clock)[0]()

    def _require_fit(self, sized: Sizing) -> None:
        """Refuses stacks that pass the user's budget. The default budget is soft."""
        limit = self.launch.instance.options.memory_budget
        if limit is not None and sized.total > limit:
            raise sizing.refusal(sized, limit, sized.total)

    def _prepare_native(self) -> None:
        launch = self.launch
        instance, model = launch.instance, launch.case.model
        if model.foreign and instance.options.strategy not in ("auto", "native"):
            reason = f"strategy={instance.options.strategy!r} cannot serve {model.foreign.construct}."
            raise UnsupportedError(reason, model.foreign.where, "Use strategy='auto', which falls back to 'native'.")
        if launch.scalars:
            reason = f"`{instance.name}` uses Taichi's own adjoint, which has no gradients for arguments and results."
            raise UnsupportedError(reason, instance.where, "Pass the number in a field or an ndarray.")
        native = instance.native_adjoint(model)
        checks.check_overwrites(launch, lambda _: True, _NOT_NATIVE)
        trips = source_trips(model, launch.bindings)
        self._native, self.stack_bytes = native.prepare(launch.stock_args, trips), native.stack_bytes(trips)
        if model.foreign and instance.options.strategy == "auto":
            construct = model.foreign.construct
            reason = f"{construct} is compiled by Taichi alone, so `{instance.name}` uses Taichi's own adjoint."
            instance.warn(reason, model.foreign.where, "Pass strategy='native' to say that this is meant.")

    def _run_native(self) -> None:
        """Runs Taichi's adjoint, and undoes the writes that it repeats to whatever has no gradient."""
        assert self._native
        kept = save_written(self.launch, self.launch.instance.native_adjoint(self.launch.case.model).rewritten)
        self._native()
        restore(kept)


def _sized(case: Case, derivative: Derivative, budget: int) -> tuple[Sizing, bool]:
    return case.remember((derivative, budget), sizing.from_bounds, derivative, case.numbers, budget)


def source_trips(model: Model, numbers: Mapping[Any, Any]) -> Callable[[Op], int | None]:
    """The most trips of each loop as the user wrote it; None where only the data can tell."""
    intervals = model.source_intervals.at(numbers)

    def trips(loop: Op) -> int | None:
        most = intervals.most_trips(loop.body.params[0])
        return most if intervals.is_counted(loop.body.params[0]) or most < 2**30 else None

    return trips
