"""Follows one Tape: every launch and every write from Python on the way up, and then the way down."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from ti_adstack.errors import AdstackError, BudgetError
from ti_adstack.host import kernels, sparse_copies
from ti_adstack.options import Options, format_size
from ti_adstack.runtime import bare
from ti_adstack.runtime.backward import Backward
from ti_adstack.runtime.instance import Instance
from ti_adstack.runtime.launch import Launch, Seeds
from ti_adstack.runtime.notices import Warner
from ti_adstack.runtime.stores import Store, Stores
from ti_adstack.runtime.tape.descent import Descent
from ti_adstack.runtime.tape.entries import Entry, Touches, touches_of
from ti_adstack.runtime.tape.history import History, Statistics
from ti_adstack.runtime.tape.python_writes import PythonWrites
from ti_adstack.runtime.tape.regions import Snapshot


class Journal:
    def __init__(self, tape: Any, options: Options, stores: Stores) -> None:
        self.tape, self.limit, self.stores = tape, options.memory_budget, stores
        self.statistics = Statistics(options.budget, kernels.calling_line())
        self.history = History(stores, self.statistics)
        self.python = PythonWrites(self.history)
        self.failure: AdstackError | None = None  # why there can be no backward pass
        self.descent: Descent | None = None
        self.has_lost_fields = False  # that the backward pass needs
        self._lost: set[Store] = set()
        self.closed_at: object = None  # its mark among the events, if the backward pass was put off

    # The way up

    def launch(self, instance: Instance, args: tuple, in_block: bool, seeds: Seeds) -> Any:
        """A launch in a `grad_replaced` or `no_grad` block has no adjoint of ours."""
        history, call, is_differentiated = self.history, len(self.tape.calls) - 1, instance.is_ours and not in_block
        if is_differentiated and instance.options.memory_budget != self.limit:
            self._adopt_budget(instance)
        self.statistics.launches += 1
        repeatable = bool(history.segments)
        try:
            launch = Launch(instance, args, is_differentiated, repeatable)
            touches = touches_of(launch, self.stores, is_differentiated)
        except AdstackError as error:
            self.failure = self.failure or (error if is_differentiated else None)
            return self._launch_unknown(instance, args, call, in_block)
        has_external = launch.arrays and any(array.is_external for array in launch.arrays.values())
        if has_external:
            touches = self.python.before_launch(touches, call, in_block, instance.warn)
            if history.segments and not repeatable:  # what Python wrote to the arrays has started the checkpoints
                self.statistics.launches -= 1
                return self.launch(instance, args, in_block, seeds)
        try:
            returned = history.record(Entry(touches, call, launch, is_differentiated), launch.forward, seeds)
        except BaseException:
            self.failure = self.failure or _broken_by(instance)
            raise
        if launch.runs_forward:
            bare.keep_for_adjoint(launch, is_differentiated)
        elif repeatable and self.tape.validation and not launch.case.model.foreign:
            launch.runs_forward = True  # Taichi's checks would take a replay for an overwrite
        if has_external:
            self.python.after_launch(touches)
        return returned

    def _adopt_budget(self, instance: Instance) -> None:
        """A decorator's budget wins over that of `install`, up to the first value that is saved."""
        if "memory_budget" in getattr(instance.kernel, "adstack_options", ()) and not self.history.nbytes:
            self.limit = instance.options.memory_budget
            self.history.budget = self.statistics.budget = instance.options.budget

    def _launch_unknown(self, instance: Instance, args: tuple, call: int, in_block: bool) -> Any:
        """A kernel that cannot be analysed may write to anything."""
        everything = [(store, store.whole, None) for store in self.python.touched()]
        self.python.notice(everything, call, in_block)
        returned = self.history.record(Entry(Touches(writes=everything), call), instance.launch_stock, args)
        self.python.shadows.update(everything)
        return returned

    def write_element(self, key: Hashable, index: tuple[int, ...], in_block: bool, write: Callable[[], None]) -> None:
        self.python.element(key, index, len(self.tape.calls) - in_block, in_block, write)

    def cross_edge_of_block(self, in_block: bool) -> None:
        self.python.at_edge_of_block(len(self.tape.calls) - in_block, in_block)

    def has_touched(self, key: Hashable) -> bool:
        return self.stores.get(key) in self.python.touched()

    def look_for_lost_fields(self) -> None:
        """A tree is about to be destroyed, or has been. A block may do that to its own temporaries, as solvers do."""
        history, calls = self.history, self.tape.calls
        lost = {store for store in self.python.touched() if store.is_destroyed} - self._lost
        self._lost |= lost
        using = [k for k, entry in enumerate(history.entries) if entry.uses(lost)] if lost else []
        for entry in (history.entries[k] for k in using):
            is_outside_blocks = entry.launch and calls[entry.call][0] is entry.launch.instance.kernel
            self.has_lost_fields |= bool(entry.owns_call or entry.adjoint or is_outside_blocks)
        self.has_lost_fields |= any(store.buffer.container for store in lost)
        first = next((k for k in using if history.segments and k >= history.pinned), None)
        if first is not None and not self.has_lost_fields:
            # Only the state after a block matters to the adjoints, so one copy can stand for its launches.
            if self.closed_at or history.entries[first].call != len(calls) - 1:
                self.has_lost_fields = True
            else:
                history.replace_by_outputs(first)

    def check_since_closed(self, events: bare.Events, warn: Warner) -> None:
        """Nothing was saved between the end of the `with` block and `tape.grad()`."""
        self.look_for_lost_fields()
        for store in self.history.needed:
            if events.may_have_written(store, since=self.closed_at):
                reason = f"`{store.buffer.name}`, which the gradient needs, may have changed since the Tape was closed."
                warn(reason, kernels.calling_line(), "Call tape.grad() straight after the `with` block.")

    # The way down

    def prepare(self, note: Callable[[Backward], None], warn: Warner) -> Callable[[], None]:
        """Compiles and plans the backward pass, which is returned. Whatever is refused is refused here."""
        if self.failure:
            raise self.failure
        history = self.history
        self.python.at_end(len(self.tape.calls), warn)
        is_shared = bool(history.nbytes)
        adjoints = []
        for entry in history.entries:
            if entry.owns_call and entry.launch:
                budget = entry.launch.instance.options.budget
                backward = Backward(entry.launch, min(budget, history.budget // 4) if is_shared else budget)
                adjoints.append(backward)
                entry.adjoint = functools.partial(_run_adjoint, backward, note)
        largest = max(adjoints, key=lambda backward: backward.stack_bytes, default=None)
        counts_trips = any(backward.counts_trips for backward in adjoints)
        stacks = max(largest.stack_bytes if largest else 0, history.budget // 4 * counts_trips)
        descent = self.descent = Descent(history, self.tape.calls, stacks)
        if self.limit is not None and is_shared and descent.nbytes + stacks > self.limit:
            raise self._over_budget(descent.nbytes + stacks)
        for backward in adjoints:
            backward.require_fit()
            backward.compile()
        gradients = self._save_gradients() if counts_trips and self.limit is not None else None
        return functools.partial(self._descend, descent, gradients, warn)

    def _descend(self, descent: Descent, gradients: Snapshot | None, warn: Warner) -> None:
        entries = self.history.entries
        try:
            descent.run()
        except BudgetError:
            # A trip count that depends on data is known only when the backward pass gets there.
            if gradients:
                gradients.restore()
            raise
        finally:
            sparse_copies.clear_inactive_gradients()
        self.python.cuts.give_back(entries, warn)

    def note_write_by_call(self, key: Hashable, index: tuple[int, ...] | None = None) -> None:
        """Python writes an element, or the whole, in a `grad_for` function."""
        if self.descent and self.descent.written_by_calls is not None and (store := self.stores.get(key)):
            self.descent.written_by_calls.append((store, store.whole if index is None else store.element(index), None))

    def _save_gradients(self) -> Snapshot:
        gradients = Snapshot(self.stores)
        for entry in self.history.entries:
            for store, box, op in (*entry.touches.reads, *entry.touches.writes):
                if entry.launch and op and op.buffer.grad and not store.is_structure:
                    gradients.save(self.stores.of(op.buffer.grad, entry.launch.array_of(op.buffer.grad)), box)
        return gradients

    def _over_budget(self, needed: int) -> BudgetError:
        [((name, where), _)] = self.statistics.saved.most_common(1)
        # A larger budget keeps more logs and snapshots: up to an eighth and a third of itself.
        return BudgetError(
            f"the old values of `{name}`, which this line overwrites, do not fit "
            f"memory_budget={format_size(self.history.budget)}, even with checkpoints.",
            where,
            f"A budget of {needed * 2} bytes would do.",
        )


def _run_adjoint(backward: Backward, note: Callable[[Backward], None]) -> None:
    if backward.counts_trips:
        backward.count_trips()
        backward.require_fit()
    backward.run(is_under_tape=True)
    note(backward)


def _broken_by(instance: Instance) -> AdstackError:
    reason = f"a launch of `{instance.name}` failed on this Tape, so the Tape has no gradient."
    return AdstackError(
        reason, kernels.calling_line(), "Let the exception leave the `with` block, and start a new Tape."
    )
