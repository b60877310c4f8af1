"""A derivative inside a Tape, as one step of that Tape.

The inner derivative takes gradients g to J^T g, where J is the Jacobian of its launches. Let u be the outer adjoint of
the result. Then the outer adjoint of g is J u, the tangent of the launches along u. The outer adjoint of their inputs
is the gradient of g . J u. So the step's adjoint runs the launches with their tangents, on a Tape of its own.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ti_adstack.errors import Location
from ti_adstack.executor.commands import Command, run_each
from ti_adstack.ir.nodes import Param
from ti_adstack.launch.backward import Backward
from ti_adstack.launch.forward import Forward
from ti_adstack.launch.launch import Launch
from ti_adstack.launch.records import Recorded
from ti_adstack.memory.heap import Heap, chunk_bytes
from ti_adstack.memory.parts import Part, Touches
from ti_adstack.memory.snapshots import Snapshot
from ti_adstack.memory.stores import Copy
from ti_adstack.options import Options
from ti_adstack.session.metrics import Metrics
from ti_adstack.session.registry import Registry
from ti_adstack.session.steps import LaunchStep, step_key
from ti_adstack.tape.steps import Step
from ti_adstack.tape.tape import Tape


class InnerLaunch(NamedTuple):
    """A launch to be run once more, with the draws that it had."""

    launch: Launch
    is_differentiated: bool
    seeds: dict[Param, int]


class InnerResources:
    """The budget and heap that a program's inner derivatives share. They get a quarter, as stacks do."""

    def __init__(self, registry: Registry, metrics: Metrics, options: Options) -> None:
        self.registry, self.metrics = registry, metrics
        self.budget, self.is_hard = options.budget // 4, options.memory_budget is not None
        self.heap = Heap(registry.scratch.allocate, self.budget, registry.device.page)
        self.spare_bytes = self.budget // 4  # for Tapes that stay ready to be run again
        self._whole_budget = options.budget

    def new_tape(self) -> Tape:
        allocate, page = self.registry.scratch.allocate, self.registry.device.page
        return Tape(self.budget - self.budget // 4, self.is_hard, allocate, page, self._whole_budget)


class Rerun:
    """A command that runs some launches forwards and then backwards, on a Tape of its own."""

    def __init__(self, launches: Sequence[InnerLaunch], resources: InnerResources) -> None:
        self._launches, self._resources = launches, resources
        self._keys = [step_key(launch, is_differentiated) for launch, is_differentiated, _ in launches]
        self._ready: Tape | None = None

    def compile(self) -> None:
        """Compiles the adjoints, so that whatever can be refused is refused before anything runs."""
        for launch, is_differentiated, _ in self._launches:
            if is_differentiated:
                Backward.of(launch, Forward.of(launch, is_taped=True), self._resources.budget).compile()

    def __call__(self) -> None:
        resources = self._resources
        tape = self._ready or resources.new_tape()
        tape.begin()
        try:
            if not tape.follow_all(self._keys):
                for repeat, key in zip(self._launches, self._keys, strict=True):
                    if not tape.follow(key):
                        self._record(tape, repeat, key)
            backward, statistics = tape.vjp()
            backward()
        finally:
            tape.end()
        resources.metrics.launches.update(
            launch.instance for launch, is_differentiated, _ in self._launches if is_differentiated
        )
        size = statistics.peak_bytes and max(statistics.peak_bytes, chunk_bytes(tape.budget))
        if self._ready is None and size <= resources.spare_bytes and not any(seeds for _, _, seeds in self._launches):
            self._ready, resources.spare_bytes = tape, resources.spare_bytes - size

    def _record(self, tape: Tape, repeat: InnerLaunch, key: Hashable) -> None:
        launch, registry = repeat.launch, self._resources.registry
        # The order of atomics must be the same in every run.
        launch = launch.replayed() if tape.history.segments or launch.instance.trace.may_differ_on_replay else launch
        touches = launch.touches(registry.stores, repeat.is_differentiated)
        step = _Repeated(launch, touches, repeat.is_differentiated, key, registry, self._resources.metrics)
        step.recorded = Recorded(repeat.seeds, {}, {})
        tape.record(step)


class _Repeated(LaunchStep):
    """The step of a launch that has run before, so it draws nothing new and prints nothing."""

    def forward(self, parts: Sequence[Part], heap: Heap, is_replay: bool) -> tuple[list[Command], list[Copy]]:
        return super().forward(parts, heap, is_replay=True)


class InnerStep(Step):
    """The outer Tape's step for one inner derivative."""

    can_replay = counts_trips = stands_for_launches = True

    def __init__(
        self, touches: Touches, run: Command, tangents: Rerun | None, heap: Heap, key: Hashable, where: Location | None
    ) -> None:
        """With no `tangents`, no gradient passes through it."""
        adjoint = tangents and functools.partial(_leaving, touches.writes, heap, tangents)
        super().__init__(touches._replace(needs_on_entry=touches.reads) if tangents else touches, run, adjoint, key)
        self._tangents, self._where = tangents, where

    def line_of(self, op: object) -> Location | None:
        return self._where

    def compile_adjoint(self) -> None:
        if self._tangents:
            self._tangents.compile()
            self._tangents = None


def _leaving(parts: Sequence[Part], heap: Heap, command: Command) -> None:
    """Runs a command, and leaves these parts as they were."""
    before = Snapshot(heap)
    for store, box, _ in parts:
        before.save(store, box)
    try:
        command()
    finally:
        run_each(before.restoring())
