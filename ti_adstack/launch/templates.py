"""A launch's passes with its arrays left open, for callers whose arrays are new at every call.

They serve arrays of the same shapes with the same integers, of which those that are written overlap no other. Each run
is given the scalars, the seeds, and the span of each array and gradient.
"""

import copy
from typing import Any

from ti_adstack.ir.nodes import Buffer, Space
from ti_adstack.launch.backward import Backward, NoteStats
from ti_adstack.launch.forward import Forward
from ti_adstack.launch.launch import Launch
from ti_adstack.launch.records import NOTHING
from ti_adstack.passes.ad.reverse.memory import FOLLOWS_STALE_READS
from ti_adstack.passes.transforms.records import FIRST_RUN


def can_be_template(forward: Forward) -> bool:
    return forward.choice.is_ours and not forward.derivative.records.buffers


class ForwardTemplate:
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


class BackwardTemplate:
    def __init__(self, backward: Backward, note: NoteStats) -> None:
        """`backward` must be an adjoint of ours, and not Taichi's."""
        launch = copy.copy(backward.launch)  # which must keep no array alive
        launch.arrays, launch.stock_args, launch.derived = {}, (), {}
        launch.bindings = _without_arrays(launch.bindings)
        self._backward, self._note = backward.for_launch(launch), note
        self.scalars, self._bindings = launch.scalars, launch.bindings | {FOLLOWS_STALE_READS: 0}

    def __call__(self, bindings: dict[Any, Any]) -> None:
        if self.scalars:
            self.scalars.set_arguments(bindings)
        self._backward.bound(self._bindings | bindings, NOTHING, self._note)()


def _without_arrays(bindings: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in bindings.items() if not (isinstance(key, Buffer) and key.space is Space.ARRAY)}
