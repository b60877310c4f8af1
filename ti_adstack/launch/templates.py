"""A launch's passes with its arrays left open, for callers whose arrays are new at every call.

They serve arrays of the same shapes with the same integers, of which those that are written overlap no other. Each run
is given the scalars, the seeds, and the span of each array and gradient.
"""

import copy
from typing import Any

from ti_adstack.executor.commands import Command
from ti_adstack.ir.nodes import Buffer, Param, Space
from ti_adstack.launch.backward import Backward, NoteStats
from ti_adstack.launch.forward import Forward, RecordingForward
from ti_adstack.launch.launch import Launch
from ti_adstack.launch.records import Recorded
from ti_adstack.passes.ad.reverse.memory import FOLLOWS_STALE_READS
from ti_adstack.passes.transforms.records import FIRST_RUN


class ForwardTemplate:
    """For a forward pass of ours that records nothing."""

    def __init__(self, launch: Launch, forward: Forward) -> None:
        runnable, numbers, bindings, _ = forward.prepared(launch, (), None)
        self._run, self._bindings = runnable.at(numbers), _without_arrays(bindings) | {FIRST_RUN: 1}
        self._scalars, self._clock = launch.scalars, launch.instance.forward_clock
        self._returned = launch.case.model.lowered.returned

    def __call__(self, bindings: dict[Any, Any]) -> list:
        """The numbers that the kernel returns."""
        if self._scalars:
            self._scalars.set_arguments(bindings)
        command, read = self._run.command(self._bindings | bindings, self._clock)
        command()
        return [read(buffer)[0] for buffer in self._returned]


class RecordingTemplate:
    """For a forward pass of ours that leaves records for its adjoint."""

    def __init__(self, launch: Launch, forward: Forward) -> None:
        self._runnable, self._numbers, bindings, _ = forward.prepared(launch, (), None)
        self._launch, self._bindings = _without_its_arrays(launch), _without_arrays(bindings)
        self.case, self.forward = launch.case, forward

    def __call__(self, bindings: dict[Any, Any], seeds: dict[Param, int], undo: Command) -> Recorded:
        """`undo` puts back the arrays that the kernel writes."""
        if self._launch.scalars:
            self._launch.scalars.set_arguments(bindings)
        run = RecordingForward(self._launch, self.forward, self._runnable, self._bindings | bindings, self._numbers)
        return run(seeds, True, None, undo)


class BackwardTemplate:
    def __init__(self, backward: Backward, note: NoteStats) -> None:
        """`backward` must be an adjoint of ours, and not Taichi's."""
        launch, derivative = _without_its_arrays(backward.launch), backward.derivative
        self.recorded_by = derivative if derivative.records.buffers else None
        self._backward, self._note = backward.for_launch(launch), note
        self.scalars, self._bindings = launch.scalars, launch.bindings | {FOLLOWS_STALE_READS: 0}

    def __call__(self, bindings: dict[Any, Any], recorded: Recorded) -> None:
        if self.scalars:
            self.scalars.set_arguments(bindings)
        self._backward.bound(self._bindings | bindings | recorded.seeds | recorded.bindings, recorded, self._note)()


def _without_its_arrays(launch: Launch) -> Launch:
    other = copy.copy(launch)
    other.arrays, other.stock_args, other.derived, other.bindings = {}, (), {}, _without_arrays(launch.bindings)
    return other


def _without_arrays(bindings: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in bindings.items() if not (isinstance(key, Buffer) and key.space is Space.ARRAY)}
