"""A launch's pass with its arrays left open, for callers whose arrays are new at every call."""

from typing import Any, NamedTuple

from ti_adstack.compile.runnable import Run
from ti_adstack.executor.commands import Clock
from ti_adstack.ir.nodes import Buffer, Space
from ti_adstack.launch.backward import Backward
from ti_adstack.launch.forward import Forward
from ti_adstack.launch.launch import Launch
from ti_adstack.passes.ad.reverse.memory import FOLLOWS_STALE_READS
from ti_adstack.passes.transforms.records import FIRST_RUN


class Template(NamedTuple):
    """It serves arrays of the same shapes and the same integers. Those that are written must overlap no other."""

    pass_: Run
    bindings: dict[Any, Any]
    clock: Clock

    @staticmethod
    def of_forward(launch: Launch, forward: Forward) -> "Template":
        """For one that is ours, and neither records nor returns."""
        runnable, numbers, bindings, _ = forward._prepared(launch, (), None)
        return Template(runnable.at(numbers), _without_arrays(bindings) | {FIRST_RUN: 1}, launch.instance.forward_clock)

    @staticmethod
    def of_backward(backward: Backward) -> "Template | None":
        """None if it takes more than one command."""
        if not backward.sizing or backward.counts_trips:
            return None
        bindings = _without_arrays(backward.launch.bindings) | {FOLLOWS_STALE_READS: 0}
        return Template(backward.sizing.run, bindings, backward.launch.instance.backward_clock)

    def run(self, bindings: dict[Any, Any]) -> None:
        """With the scalars, and the span of each array and gradient."""
        self.pass_.command(self.bindings | bindings, self.clock)[0]()


def _without_arrays(bindings: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in bindings.items() if not (isinstance(key, Buffer) and key.space is Space.ARRAY)}
