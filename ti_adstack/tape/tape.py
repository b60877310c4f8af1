"""A list of steps, and its vector-Jacobian product.

Training repeats the same Tape. So a Tape keeps its commands, and runs them again for as long as the steps of a later
round have the same keys. From the first that differs, it goes on as a new Tape would.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ti_adstack.errors import BudgetError
from ti_adstack.executor.commands import Command, chained, in_batches, run_each
from ti_adstack.executor.interrupts import run_and_clean_up
from ti_adstack.memory.heap import Grant, Heap
from ti_adstack.memory.parts import BoxSet, Part
from ti_adstack.memory.snapshots import Snapshot
from ti_adstack.memory.spans import Allocate
from ti_adstack.memory.stores import Copy, restore
from ti_adstack.options import format_size
from ti_adstack.passes.analysis import boxes
from ti_adstack.tape.descent import Descent
from ti_adstack.tape.history import Forecast, History, Statistics
from ti_adstack.tape.steps import Step

# How often one step may be replayed, before a hard budget is refused or a soft one exceeded.
_MOST_PASSES_IF_HARD, _MOST_PASSES_IF_SOFT = 32, 6


class _Precedent(NamedTuple):
    """The last round's steps and commands, ready to be run again."""

    steps: list[Step]
    keys: list[Hashable]
    forwards: list[Command]  # one for each step
    grants: list[Grant]  # of memory to them
    forecast: Forecast | None  # that they follow
    backward: list[Command]  # complete once the round has been run backwards
    finals: Snapshot
    statistics: Statistics
    runs: dict[tuple[int, int], Command]  # of several steps at once


class Tape:
    """Runs steps while saving what their adjoints need, and then runs the adjoints in reverse, within a budget."""

    def __init__(self, budget: int, is_hard: bool, allocate: Allocate, page: int = 1, whole_budget: int = 0) -> None:
        """`whole_budget` is the user's, where this Tape has only a share of it."""
        self.budget, self.is_hard, self._allocate, self._page = budget, is_hard, allocate, page
        self._whole_budget = whole_budget
        self.steps: list[Step] = []  # of this round
        self._precedent: _Precedent | None = None
        self._expected: Sequence[Hashable] = ()
        self._forecast: Forecast | None = None
        self._history: History | None = None  # None while this round follows the precedent
        self._forwards: list[Command] = []
        self._finals: Snapshot | None = None  # on the way down
        self._kept: dict[tuple, Copy] = {}

    # The way up

    def begin(self) -> None:
        """Start a round."""
        self.steps, self._history = [], None
        self._expected = self._precedent.keys if self._precedent else ()

    def end(self) -> None:
        """Let go of the round, with whatever arrays its steps hold."""
        self.steps, self._history, self._forwards = [], None, []

    def follow(self, key: Hashable) -> Step | None:
        """Carry out the next step as the last round did, if it has this key."""
        position = len(self.steps)
        if position >= len(self._expected) or self._expected[position] != key:
            return None
        assert self._precedent
        self.steps.append(step := self._precedent.steps[position])
        self._precedent.forwards[position]()
        return step

    def follow_all(self, keys: list[Any]) -> bool:
        """`follow` for many steps, with no Python between them. It runs all of them or none."""
        start, end, precedent = len(self.steps), len(self.steps) + len(keys), self._precedent
        if precedent is None or self._expected[start:end] != keys:
            return False
        if (start, end) not in precedent.runs:
            precedent.runs[start, end] = chained(precedent.forwards[start:end])
        self.steps += precedent.steps[start:end]
        precedent.runs[start, end]()
        return True

    def record(self, step: Step) -> None:
        """Carry out a new step, having saved what it overwrites."""
        history = self.history
        self.steps.append(step)
        self._keep_forward(history.record(step, lambda command: command()))

    @property
    def history(self) -> History:
        """What this round has saved. The first use stops following the last round, and works it out so far."""
        if self._history is None:
            precedent, self._precedent, self._expected, self._forwards = self._precedent, None, (), []
            heap = Heap(self._allocate, self.budget, self._page)
            heap.given = []
            self._history = History(self.budget, heap, precedent.forecast if precedent else self._forecast)
            heap.inherit(precedent.grants if precedent else ())
            for step in self.steps:  # which have run already, and saved into the same spans
                self._keep_forward(self._history.record(step, lambda _: None))
            heap.inherit(())
        return self._history

    def revise(self) -> None:
        """Stops following the last round, since the adjoint of a step is about to change."""
        _ = self.history

    @property
    def is_repeat(self) -> bool:
        """Whether the steps so far are all those of the last round."""
        return bool(self._precedent and len(self.steps) == len(self._precedent.steps))

    def adopt_budget(self, budget: int, is_hard: bool) -> None:
        """Changes the budget, unless something has been saved already."""
        if not self.history.nbytes:
            self.budget = self.history.statistics.budget = budget
            self.is_hard = is_hard

    @property
    def holds_memory(self) -> bool:
        return bool(self._precedent and self._precedent.statistics.peak_bytes)

    def _keep_forward(self, command: Command) -> None:
        history = self.history
        if history.is_repeatable:
            self._forwards.append(command)
        else:
            self._forwards, history.heap.given = [], None

    # The way down

    def vjp(self) -> tuple[Callable[[], None], Statistics]:
        """The backward pass of this round. Whatever can be refused is refused here, before any gradient is touched.

        The function turns the gradients of the outputs, as it finds them in memory, into those of the inputs. It leaves
        all other memory as it found it, even if it raises. It can be called once.
        """
        if (precedent := self._precedent) and self.is_repeat:
            return functools.partial(self._descend, precedent.backward, precedent.finals), precedent.statistics
        history = self.history
        grants, history.heap.given = history.heap.given, None
        descent = self._plan(history)
        finals, forecast = descent.finals(), descent.forecast() if not history.is_repeatable else None
        if history.forecast and not history.is_logging:  # it was shorter than the last
            history.is_repeatable, forecast = False, descent.forecast()
        batches = in_batches(descent.commands())
        if history.is_repeatable:
            keys = [step.key for step in self.steps]
            precedent = _Precedent(
                self.steps, keys, self._forwards, grants or [], history.forecast, [], finals, history.statistics, {}
            )
            batches = self._kept_for_later(batches, precedent)
        self._history, self._forwards, self._forecast = None, [], forecast
        return functools.partial(self._descend, batches, finals), history.statistics

    def keep_written(self, parts: Iterable[Part]) -> None:
        """A callback on the way down has written these parts, and they are to stay as they are now."""
        written = BoxSet()
        written.add(parts)
        for store, box, _ in written.parts() if self._finals else ():
            assert self._finals
            for piece in boxes.without([box], self._finals.covered.missing(store, box)):
                self._kept.pop((store, piece), None)
                self._kept[store, piece] = store.save(piece)

    @property
    def restores_memory(self) -> bool:
        """Whether the way down that is running has changed anything but gradients."""
        return bool(self._finals and self._finals.copies)

    def _plan(self, history: History) -> Descent:
        steps, is_shared = self.steps, bool(history.nbytes)
        for step in steps:
            step.plan_adjoint(self.budget // 4 if is_shared else None)
        stacks = max((self.budget // 4 if step.counts_trips else step.stack_bytes for step in steps), default=0)
        descent = Descent(history, stacks, _MOST_PASSES_IF_HARD if self.is_hard else _MOST_PASSES_IF_SOFT)
        if self.is_hard and is_shared and descent.nbytes + stacks > self.budget:
            [((name, where), _)] = history.statistics.saved.most_common(1)
            whole = self._whole_budget or self.budget
            # A larger budget keeps more logs and snapshots: up to an eighth and a third of itself.
            enough = 2 * (descent.nbytes + stacks) * whole // max(self.budget, 1)
            raise BudgetError(
                f"the old values of `{name}`, which this line overwrites, do not fit "
                f"memory_budget={format_size(whole)}, even with checkpoints.",
                where,
                f"A budget of {enough} bytes would do.",
            )
        for step in steps:
            step.compile_adjoint()
        return descent

    def _kept_for_later(self, batches: Iterable[Command], precedent: _Precedent) -> Iterator[Command]:
        for batch in batches:
            precedent.backward.append(batch)
            yield batch
        self._precedent = precedent

    def _descend(self, commands: Iterable[Command], finals: Snapshot) -> None:
        def put_back() -> None:
            chained(finals.restoring())()
            restore(kept.values())
            self._kept, self._finals = {}, None

        run_each(copy.save for copy in finals.copies)
        self._finals, kept = finals, self._kept
        run_and_clean_up(functools.partial(run_each, commands), put_back)
