"""Gives each `ti.ad.Tape` its journal, and runs our backward pass in place of Taichi's.

What belongs to one `ti.ad.Tape` is kept on that object, in attributes that begin with `adstack_`:
- `journal`, from its first launch until its gradient is taken, and `return`, which keeps that for the next round;
- `floats`, once Python has read a float with a gradient;
- `is_inner`, if it is inside another Tape;
- `thread`, `in_block` and `start`, which say where and when it opened.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ti_adstack.compile.instance import Instance
from ti_adstack.errors import AdstackError, calling_line
from ti_adstack.executor import commands
from ti_adstack.host import annexes, hooks, kernels, sparse_copies, state, status
from ti_adstack.host.turns import ONE_AT_A_TIME
from ti_adstack.launch.launch import Launch
from ti_adstack.options import Options
from ti_adstack.session.dispatch.switching import ModeSwitch
from ti_adstack.session.dispatch.watching import Watching
from ti_adstack.session.journal import Journal, fields_are_gone
from ti_adstack.session.python.follower import close_floats

_MOST_JOURNALS = 8


class Opener(NamedTuple):
    """Stands for the first kernel of a Tape on which Python stores a float before any launch."""

    options: Options


class TapeHooks(ModeSwitch, Watching):
    """The part of the dispatcher that opens, evaluates and closes Tapes."""

    # While a Tape opens. Its fill is ours to run, since waking Taichi's threads takes a tenth of a small step.
    loss_being_cleared: Any = None

    def open_tape(self, tape: Any, enter: Callable[[], Any]) -> Any:
        tape.adstack_in_block, tape.adstack_thread = state.runtime().grad_replaced, threading.get_ident()
        other = state.runtime().target_tape or (self._journal and self._journal.host_tape)
        if getattr(other, "adstack_thread", tape.adstack_thread) != tape.adstack_thread:
            reason = "a Tape of another thread is under way, and Taichi has one for the whole process."
            raise AdstackError(reason, calling_line(), "Hold a lock around each step, or use processes.")
        tape.adstack_start = time.perf_counter(), commands.busy_seconds()
        self.note_gradients()
        self.registry.spot_checks.forget()
        annexes.empty()
        sparse_copies.clear_inactive_gradients()
        if self.mode:
            self.mode.before_tape()
        if state.runtime().target_tape is not None and (self.installed is not None or self.mode):
            enter = functools.partial(self.nested_mode().open_inner, tape, enter)
        elif state.runtime().target_tape is not None:
            reason = "this Tape is inside another, and Taichi stops recording the outer one when this one closes."
            self.registry.warn(reason, calling_line(), "Call ti_adstack.install(), with which Tapes nest.")
        self.loss_being_cleared = tape.loss if self.installed is not None else None
        try:
            with self.unscripted():
                entered = enter()
        finally:
            self.loss_being_cleared = None
        if self.script:
            self.script.open_tape(tape)
        return entered

    def journal_for(self, tape: Any, launch: Launch) -> Journal | None:
        """The journal for a launch on this Tape.

        A Tape gets one at its first launch that we differentiate, or whose `grad_for` needs records or a `Loan`.
        """
        instance, model = launch.instance, launch.case.model
        is_served = model.leaves_records or any(buffer.is_apart_from_grad for buffer in model.written)
        is_wanted = instance.is_ours and (not state.runtime().grad_replaced or is_served)
        return self.journal_of(tape, instance if is_wanted else None)

    def journal_for_solve(self, kernel: Any = None) -> Journal | None:
        """The open Tape's journal, made if need be.

        None off a Tape or in a block. `kernel` may have its own options.
        """
        runtime = state.runtime()
        if runtime.grad_replaced:
            return None
        self.require_plain_tape()
        if (tape := runtime.target_tape) is None:
            return None
        if not (self.differentiates(kernel) or hasattr(tape, "adstack_journal")):
            return None
        return self.journal_of(tape, Opener(self.options_for(kernel)))

    def journal_of(self, tape: Any, first: Instance | Opener | None) -> Journal | None:
        """Makes this Tape's journal the current one. Given its `first` kernel, a Tape without one gets one.

        That is the journal of the last round from the same line and kernel, if it is still kept.
        """
        if first and not hasattr(tape, "adstack_journal") and not hasattr(tape, "adstack_is_inner"):
            journals, where = self.registry.journals, calling_line()
            journal = journals.pop((first, where), None) or Journal(first.options, self.registry, self.metrics, where)
            # The budget is for all that Tapes hold, so only the latest keeps its memory.
            for key in [
                key for k, key in enumerate(journals) if journals[key].tape.holds_memory or k >= _MOST_JOURNALS
            ]:
                del journals[key]
            journal.begin(tape)
            tape.adstack_journal, tape.adstack_return = journal, functools.partial(journals.__setitem__, (first, where))
        self._journal = getattr(tape, "adstack_journal", None)
        return self._journal

    def evaluate_tape(self, tape: Any, evaluate: Callable[[], None]) -> None:
        """Carries out `tape.grad()`."""
        journal: Journal | None = vars(tape).pop("adstack_journal", None)
        if journal is None:
            return evaluate()
        if tape.runtime is not state.runtime():
            raise fields_are_gone()
        if journal.closed_at:
            journal.check_since_closed()
        outer, self._journal = self._journal, journal
        try:
            with kernels.unobserved():
                backward, summary = journal.prepare()
            self.metrics.tapes.append(summary)
            with hooks.backward_replaced(tape, backward):
                evaluate()
            start, busy = getattr(tape, "adstack_start", (time.perf_counter(), commands.busy_seconds()))
            summary.seconds, summary.command_seconds = time.perf_counter() - start, commands.busy_seconds() - busy
            vars(tape).pop("adstack_return")(journal)
        finally:
            journal.begin(None)
            self._journal = None if outer is journal else outer

    def close_tape(self, tape: Any, failed: bool, close: Callable[[], None]) -> None:
        with ONE_AT_A_TIME:  # what another thread is putting on the Tape comes first
            close_floats(tape)
            if self.script:
                self.script.close_tape(tape)
            if self.mode and self.close_nesting(tape, failed):
                return
            tape.runtime.target_tape = None
        if failed and (self.installed is not None or hasattr(tape, "adstack_journal")):
            tape.eval_on_exit = False  # a gradient of half a computation would only hide the exception
        try:
            with self.unscripted():
                close()
        finally:
            if failed or tape.runtime is not state.runtime():
                vars(tape).pop("adstack_journal", None)
                vars(tape.runtime)["grad_replaced"] = getattr(tape, "adstack_in_block", False)
            elif journal := getattr(tape, "adstack_journal", None):  # `tape.grad()` is still to come
                journal.closed_at = object()
                self.registry.events.append((journal.closed_at, ()))
            self._journal = None
            if self._detach_after_tape:
                self.detach()
            status.words().check(failed)

    def abandon_tape(self, tape: Any) -> None:
        close_floats(tape)
        vars(tape).pop("adstack_journal", None)
        if tape.runtime.target_tape is tape:
            tape.runtime.target_tape = None
            vars(tape.runtime)["grad_replaced"] = getattr(tape, "adstack_in_block", False)
        if self._journal and self._journal.host_tape in (tape, None):
            self._journal = None
        if getattr(self.mode, "tape", None) is tape:
            self.mode = None

    @contextlib.contextmanager
    def unscripted(self) -> Iterator[None]:
        """Hides a block from the script of the frozen function that is running."""
        script, self.script = self.script, None
        try:
            yield
        finally:
            self.script = script
