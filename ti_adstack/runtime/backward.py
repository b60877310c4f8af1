"""The adjoint of one launch, in two steps: all that can fail, and then all that touches a gradient."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ti_adstack.errors import UnsupportedError
from ti_adstack.host.native.adjoint import NativeAdjoint
from ti_adstack.ir.nodes import Op, Param
from ti_adstack.passes.ad.reverse.memory import FOLLOWS_STALE_READS
from ti_adstack.runtime import checks, sizing
from ti_adstack.runtime.instance import Instance
from ti_adstack.runtime.launch import Launch
from ti_adstack.runtime.model import Case, Model
from ti_adstack.runtime.runnable import RUNNING
from ti_adstack.runtime.sizing import Sizing
from ti_adstack.runtime.stores import restore_all

_NOT_NATIVE = "Taichi's own adjoint cannot be given the old values. Write the result to another field."


class Usage(NamedTuple):
    """What the report says of a kernel."""

    instance: Instance
    case: Case
    sizing: Sizing | None  # None where Taichi's own adjoint serves, or no gradient flows
    stack_bytes: int
    record_bytes: int
    numbers: dict[Param, Any]


class Backward:
    __slots__ = ("_budget", "_native", "counts_trips", "launch", "sizing", "stack_bytes")

    def __init__(self, launch: Launch, budget: int) -> None:
        """`budget` is for the stacks. Where they cannot meet it, `stack_bytes` is the least that would do."""
        self.launch, self._budget = launch, budget
        self.sizing: Sizing | None = None
        self._native: Callable[[], None] | None = None
        self.counts_trips, self.stack_bytes = False, 0
        case = launch.case
        if not case.model.activity.ops:
            return
        checks.check_launch(launch)
        if case.model.is_native:
            self._prepare_native()
            return
        derivative = launch.derivative
        self.sizing, self.counts_trips = case.remember(
            (derivative, budget), sizing.from_bounds, derivative, case.numbers, budget
        )
        self.stack_bytes = 0 if self.counts_trips else self.sizing.total

    def compile(self) -> None:
        if self.launch.arrays:
            self.launch.bind_gradients()
        if self.sizing and not self.counts_trips:
            self.sizing.run.prepare()

    def require_fit(self, beside: int = 0) -> None:
        """Only a budget that the user gave is a hard one."""
        limit = self.launch.instance.options.memory_budget
        if self.sizing and limit is not None and self.stack_bytes and self.stack_bytes + beside > limit:
            raise sizing.refusal(self.sizing, limit, self.stack_bytes + beside)

    def count_trips(self) -> None:
        """Memory must be as the adjoint will find it."""
        if self.sizing and self.counts_trips:
            launch = self.launch
            with RUNNING:
                self.sizing = sizing.from_counts(self.sizing, launch.case.numbers, self._bindings(), self._budget)
            self.counts_trips, self.stack_bytes = False, self.sizing.total

    def run(self, is_under_tape: bool = False) -> None:
        if self._native:
            # Taichi's adjoint repeats the kernel's writes to whatever has no gradient.
            kept = self.launch.save_written(self.launch.case.model.native.rewritten)
            self._native()
            restore_all(kept)
        elif self.sizing:
            self.launch.bindings[FOLLOWS_STALE_READS] = int(is_under_tape)
            with RUNNING:
                self.sizing.run(self._bindings())

    @property
    def usage(self) -> Usage:
        launch = self.launch
        numbers = {key: value for key, value in launch.bindings.items() if isinstance(key, Param)}
        return Usage(launch.instance, launch.case, self.sizing, self.stack_bytes, launch.records.nbytes, numbers)

    def _bindings(self) -> dict[Any, Any]:
        bindings, records = self.launch.bindings, self.launch.records
        return {**bindings, **records.capacities, **records.memory} if records.memory else bindings

    def _prepare_native(self) -> None:
        launch = self.launch
        instance, model = launch.instance, launch.case.model
        if model.foreign and instance.options.strategy not in ("auto", "native"):
            reason = f"strategy={instance.options.strategy!r} cannot serve {model.foreign.construct}."
            raise UnsupportedError(reason, model.foreign.where, "Use strategy='auto', which falls back to 'native'.")
        if model.native is None:
            model.native = NativeAdjoint(instance.kernel, model.trace, model.source)
        checks.check_overwrites(launch, lambda _: True, _NOT_NATIVE)
        trips = source_trips(model, launch.bindings)
        self._native, self.stack_bytes = model.native.prepare(launch.args, trips), model.native.stack_bytes(trips)
        if model.foreign and instance.options.strategy == "auto":
            construct = model.foreign.construct
            reason = f"{construct} is compiled by Taichi alone, so `{instance.name}` uses Taichi's own adjoint."
            instance.warn(reason, model.foreign.where, "Pass strategy='native' to say that this is meant.")


def source_trips(model: Model, numbers: Mapping[Any, Any]) -> Callable[[Op], int | None]:
    """The most trips of each loop as the user wrote it; None where only the data can tell."""
    intervals = model.source_intervals.at(numbers)

    def trips(loop: Op) -> int | None:
        most = intervals.most_trips(loop.body.params[0])
        return most if intervals.is_counted(loop.body.params[0]) or most < 2**30 else None

    return trips
