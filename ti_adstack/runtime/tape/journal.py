"""Follows one Tape: every launch and every write from Python on the way up, and then the way down."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ti_adstack.errors import AdstackError, BudgetError
from ti_adstack.host import arrays, fields, kernels
from ti_adstack.options import Options, format_size
from ti_adstack.passes.analysis.footprint import ACTIVE_CELLS
from ti_adstack.runtime import bare
from ti_adstack.runtime.backward import Backward
from ti_adstack.runtime.instance import Instance
from ti_adstack.runtime.launch import Launch, Seeds
from ti_adstack.runtime.stores import Store, Stores, Values, restore_all, slices
from ti_adstack.runtime.tape.descent import Descent
from ti_adstack.runtime.tape.entries import Entry, Touches, touches_of
from ti_adstack.runtime.tape.history import History, Statistics
from ti_adstack.runtime.tape.regions import Part, Region, Snapshot
from ti_adstack.runtime.tape.shadows import Shadows


class Journal:
    def __init__(self, tape: Any, options: Options, stores: Stores) -> None:
        self.tape, self.limit, self.stores = tape, options.memory_budget, stores
        self.statistics = Statistics(options.budget, kernels.calling_line())
        self.history, self.shadows = History(stores, self.statistics), Shadows()
        self.failure: AdstackError | None = None  # why there can be no backward pass
        self.descent: Descent | None = None
        self.has_lost_fields = False
        self._touched, self._folded = Region(), 0

    # The way up

    def launch(self, instance: Instance, args: tuple, in_block: bool, seeds: Seeds) -> Any:
        """A launch in a `grad_replaced` or `no_grad` block has no adjoint of ours."""
        history, call, is_differentiated = self.history, len(self.tape.calls) - 1, instance.is_ours and not in_block
        self.statistics.launches += 1
        try:
            launch = Launch(instance, args, is_differentiated, repeatable=bool(history.segments))
            touches = touches_of(launch, self.stores, is_differentiated)
        except AdstackError as error:
            self.failure = self.failure or (error if is_differentiated else None)
            return self._launch_unknown(instance, args, call)
        has_external = launch.arrays and any(array.is_external for array in launch.arrays.values())
        if has_external:
            touches = self._follow_arrays(touches, call)
        try:
            returned = history.record(Entry(touches, call, launch, is_differentiated), launch.forward, seeds)
        except BaseException:
            self.failure = self.failure or _broken_by(instance)
            raise
        if launch.runs_forward:
            bare.keep_for_adjoint(launch)
        if has_external:
            self.shadows.update(touches.writes)
            self.shadows.watch(touches.needs_on_exit)
        return returned

    def _launch_unknown(self, instance: Instance, args: tuple, call: int) -> Any:
        """A kernel that cannot be analysed may write to anything."""
        everything = [(store, store.whole, None) for store in self.touched()]
        self._notice_python_writes(everything, call)
        returned = self.history.record(Entry(Touches(writes=everything), call), instance.launch_stock, args)
        self.shadows.update(everything)
        return returned

    def write_element(self, key: Hashable, index: tuple[int, ...], in_block: bool, write: Callable[[], None]) -> None:
        store = self.stores.get(key)
        if store is None:
            return write()
        offsets = (0,) * len(index) if store.array else store.buffer.handle.offsets
        box = tuple((i - offset, i - offset + 1) for i, offset in zip(index, offsets, strict=False))
        touched, structure = self.touched(), store.buffer.structure
        writes: list[Part] = [(store, box, None)] if touched.inside(store, box) else []
        clears = writes and not in_block
        if structure and self.stores.of(structure) in touched:
            writes = [(self.stores.of(structure), ACTIVE_CELLS, None), (store, box, None)]
        if not writes:
            return write()
        entry = Entry(Touches(writes=writes), len(self.tape.calls) - in_block)
        if clears and store.array and store.array.owner.grad is not None:
            entry.adjoint = functools.partial(arrays.write_zero, store.array.owner.grad, index)
        elif clears and not store.array and store.buffer.grad:
            entry.adjoint = functools.partial(fields.write_zero, store.buffer.grad, index)
        return self.history.record(entry, write)

    def has_touched(self, key: Hashable) -> bool:
        return self.stores.get(key) in self.touched()

    def touched(self) -> Region:
        for entry in self.history.entries[self._folded :]:
            self._touched.add(entry.touches.reads)
            self._touched.add(entry.touches.writes)
        self._folded = len(self.history.entries)
        return self._touched

    def _follow_arrays(self, touches: Touches, call: int) -> Touches:
        shadows, parts = self.shadows, [*touches.reads, *touches.writes]
        for store, _, _ in parts:
            if store.array and store.array.is_external:
                shadows.meet(store)
        self._notice_python_writes(shadows.widened(parts), call)
        shadows.watch(touches.needs_on_entry)
        shadows.watch(part for part in parts if self.history.segments or part[0].buffer.grad)
        return touches._replace(writes=shadows.widened(touches.writes))

    def _notice_python_writes(self, parts: list[Part], call: int) -> None:
        """They are found after the fact, so the old values go back in for as long as it takes to save them."""
        changes = list(self.shadows.changes(parts))
        if not changes:
            return
        writes = self.shadows.widened((old.store, old.box, None) for old, _ in changes)
        cuts = [(old, differs & self._touched_in(old)) for old, differs in changes if old.store.buffer.grad]
        entry, new = Entry(Touches(writes=writes), call), [(old.store, old.store.save(old.box)) for old, _ in changes]
        entry.adjoint = functools.partial(self._clear_gradients, cuts)
        restore_all([(old.store, old) for old, _ in changes])
        self.history.record(entry, restore_all, new)
        self.shadows.update(writes)

    def _touched_in(self, part: Values) -> np.ndarray:
        mask = np.zeros(part.values.shape, bool)
        for inner in self.touched().inside(part.store, part.box):
            mask[slices(tuple((a - s, b - s) for (a, b), (s, _) in zip(inner, part.box, strict=True)))] = True
        return mask

    def _clear_gradients(self, cuts: list[tuple[Values, np.ndarray]]) -> None:
        for (store, box, _), mask in cuts:
            assert store.array and store.buffer.grad
            gradient = arrays.describe(arrays.gradient_of(store.array.owner), self.stores.is_cpu)
            target = Store(store.buffer.grad, gradient, self.stores.is_cpu)
            target.write(box, np.where(mask, 0, target.read(box)))

    # The way down

    def prepare(self, note: Callable[[Backward], None]) -> Callable[[], None]:
        """Compiles and plans the backward pass, which is returned. Whatever is refused is refused here."""
        if self.failure:
            raise self.failure
        history = self.history
        self._notice_python_writes([(store, store.whole, None) for store in self.shadows.copies], len(self.tape.calls))
        is_shared = bool(history.nbytes)
        adjoints = []
        for entry in history.entries:
            if entry.owns_call and entry.launch:
                budget = min(entry.launch.instance.options.budget, history.budget // 4 if is_shared else history.budget)
                adjoints.append(backward := Backward(entry.launch, budget))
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
        if counts_trips and self.limit is not None:
            return functools.partial(_run_or_undo, descent, self._save_gradients())
        return descent.run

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


def _run_or_undo(descent: Descent, gradients: Snapshot) -> None:
    """A trip count that depends on data is known only when the backward pass gets there."""
    try:
        descent.run()
    except BudgetError:
        gradients.restore()
        raise


def _run_adjoint(backward: Backward, note: Callable[[Backward], None]) -> None:
    if backward.counts_trips:
        backward.count_trips()
        backward.require_fit()
    backward.run()
    note(backward)


def _broken_by(instance: Instance) -> AdstackError:
    reason = f"a launch of `{instance.name}` failed on this Tape, so the Tape has no gradient."
    return AdstackError(
        reason, kernels.calling_line(), "Let the exception leave the `with` block, and start a new Tape."
    )
