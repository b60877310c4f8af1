"""What a Tape is made of."""

import functools
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

from ti_adstack.errors import Location, calling_line
from ti_adstack.executor.commands import Command
from ti_adstack.memory.heap import Heap
from ti_adstack.memory.parts import Part, Touches
from ti_adstack.memory.stores import Copy, Store, restoring
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.combs import Comb


class Step:
    """One thing on a Tape: what it reads and writes, how to run it, and its adjoint.

    This base class takes any two commands. `session.steps.LaunchStep` is the one for launches.
    """

    can_replay = False  # if not, what it writes is kept, once there are checkpoints
    record_bytes = 0  # of what its last forward pass left for its adjoint
    stack_bytes = 0  # that its adjoint takes
    # The records of one that opens a group serve the adjoint of the one that closes it, so no checkpoint parts them.
    opens_group = closes_group = False
    before_adjoint: Command | None = None  # runs when the way down has come this far
    stands_for_launches = False  # what it writes is computed, though it is no launch itself
    counts_trips = False  # `stack_bytes` is known only when the way down gets there
    combs: Sequence[Mapping[Store, Comb]] = ({}, {})  # that hold its writes, and its needs, where any are known

    def __init__(
        self, touches: Touches, run: Command | None = None, adjoint: Command | None = None, key: Hashable = None
    ) -> None:
        """Steps with equal keys have the same commands. With no `key`, its commands serve one Tape only."""
        self.touches, self.key = touches, key
        self._run, self._adjoint = run, adjoint

    @property
    def result(self) -> Any:
        return None

    @property
    def has_adjoint(self) -> bool:
        return self._adjoint is not None

    @functools.cached_property
    def boxes(self) -> dict[Store, list[Box]]:
        """All that it may read or write, by store."""
        found: dict[Store, list[Box]] = {}
        for store, box, _ in (*self.touches.reads, *self.touches.writes):
            found.setdefault(store, []).append(box)
        return found

    def uses(self, stores: Container[Store]) -> bool:
        return any(store in stores for store in self.boxes)

    def log_size(self, parts: Sequence[Part]) -> tuple[int, Container[Store]]:
        """The bytes that `forward` takes for these parts, and the stores of which it saves only what it changes."""
        return sum(store.cost(box) for store, box, _ in parts), ()

    def forward(self, parts: Sequence[Part], heap: Heap, is_replay: bool) -> tuple[list[Command], list[Copy]]:
        """The commands that carry it out, and the copies in which they leave the old values of `parts`."""
        copies = [store.copy(box, heap) for store, box, _ in parts]
        return [*(copy.save for copy in copies), *filter(None, [self._run])], copies

    def line_of(self, op: Any) -> Location | None:
        """The user's line behind an operation of one of its parts."""
        return calling_line()

    def records(self) -> list[tuple[str, Any, int]]:
        """The name, the operation and the bytes of each record that its last run left."""
        return []

    def drop_records(self) -> None:
        """Frees its records. Only a replay brings them back."""

    def plan_adjoint(self, stack_budget: int | None) -> None:
        """Refuse what can be refused without compiling."""

    def compile_adjoint(self) -> None:
        pass

    def backward(self) -> list[Command]:
        """The commands of its adjoint."""
        return [self._adjoint] if self._adjoint else []

    def unwind(self, early: Sequence[Copy], late: Sequence[Copy]) -> list[Command]:
        """Its backward pass, with the copies that go back before it and after it."""
        return [*restoring(early), *self.backward(), *restoring(late)]
