"""Runs a function on a Tape of ours, and hands back its pullback.

A Tape's way down wants memory as the way up left it, and can be taken once. So a pullback keeps a copy of what the
function touched, which it swaps in while it runs, and what the function overwrote, from which it can run it again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import taichi as ti

from ti_adstack.errors import AdstackError, UnsupportedError, calling_line
from ti_adstack.executor.commands import Command, chained, nothing, run_each
from ti_adstack.host import state, twins
from ti_adstack.host.stores import HostStore
from ti_adstack.memory.dense import Direction
from ti_adstack.memory.parts import BoxSet, Part, Touches
from ti_adstack.memory.snapshots import Snapshot
from ti_adstack.memory.spans import Allocate
from ti_adstack.memory.stores import Store
from ti_adstack.options import Options
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.session.dispatch import dispatcher
from ti_adstack.session.journal import Journal
from ti_adstack.session.python.follower import close_floats
from ti_adstack.session.registry import Registry
from ti_adstack.session.sandbox import Sandbox
from ti_adstack.tape.steps import Step
from ti_adstack.tape.tape import Tape

_MOST_SPARES, _MOST_EXTENTS = 1024, 4


class _RewindableTape(Tape):
    """A Tape that can put memory back as the round found it. `start` holds what it read and then overwrote."""

    def __init__(self, budget: int, is_hard: bool, allocate: Allocate) -> None:
        super().__init__(budget, is_hard, allocate)
        self.start, self._read = Snapshot(), BoxSet()
        self._is_following = True
        self._arrays: dict[Store, Any] = {}  # that it has copies of, kept alive

    def begin(self) -> None:
        super().begin()
        self._is_following = True

    @property
    def nbytes(self) -> int:
        held = (
            self._history.nbytes if self._history else self._precedent.statistics.peak_bytes if self._precedent else 0
        )
        return held + self.start.nbytes

    def record(self, step: Step) -> None:
        if self._is_following:  # `start` was filled beforehand, for all the steps of the last round
            written = {store for earlier in self.steps for store, _, _ in earlier.touches.writes}
            self.start.copies = [copy for copy in self.start.copies if copy.store in written]
            kept, self.start, self._read, self._is_following = self.start, Snapshot(), BoxSet(), False
            self.start.absorb(kept)
            self._arrays = {store: array for store, array in self._arrays.items() if store in written}
            self._read.add(part for earlier in self.steps for part in earlier.touches.reads)
        self._read.add(step.touches.reads)
        for store, box, _ in step.touches.writes:
            for piece in () if store.is_gradient else self._read.inside(store, box):
                self.start.save(store, piece)
                self._arrays[store] = _array_of(store)
        super().record(step)


class _SavedParts(NamedTuple):
    """The two commands that save some parts and restore them."""

    save: Command
    restore: Command
    nbytes: int

    @staticmethod
    def of(parts: Sequence[Part]) -> "_SavedParts":
        snapshot = Snapshot()
        for store, box, _ in parts:
            snapshot.extend(store, box)
        size = sum(store.cost(box) for store, box, _ in parts)
        return _SavedParts(chained(copy.save for copy in snapshot.copies), chained(snapshot.restoring()), size)


class _Extent:
    """All that some rounds touch, with room for what the user has there while one of their pullbacks runs."""

    def __init__(self, parts: Sequence[Part], journal: Journal) -> None:
        self.values = [part for part in parts if not part[0].is_gradient]
        found = BoxSet()
        for store, box, _ in parts:
            if gradient := store if store.is_gradient else _gradient_of(store, journal):
                found.add([(gradient, box if _is_plain(gradient) else gradient.whole, None)])
        gradients = found.parts()
        self.clear = chained(_clearing(store, box) for store, box, _ in gradients)
        self.users_values, self.users_gradients = _SavedParts.of(self.values), _SavedParts.of(gradients)
        self._arrays = [_array_of(store) for store, _, _ in (*parts, *gradients)]


def _array_of(store: Any) -> Any:
    """Stores hold ndarrays weakly."""
    return store.array and store.array.owner


def _gradient_of(store: Any, journal: Journal) -> HostStore | None:
    if not store.buffer.grad:
        return None
    if not store.array:
        return journal.stores.of(store.buffer.grad)
    if store.array.is_external:
        reason = f"the tensor `{store.buffer.name}` needs a gradient, and is not among the inputs of this simulation."
        raise UnsupportedError(reason, calling_line(), "Give it a field or an ndarray in `inputs`, or detach it.")
    gradient = store.array.owner.grad
    return gradient and journal.stores.get(id(gradient.arr))


def _is_plain(store: Any) -> bool:
    return state.device().is_cpu and store.restores_from_spans


def _clearing(store: Any, box: Box) -> Command:
    return store.dense.copy(Direction.CLEAR, box, None) if _is_plain(store) else twins.clearing(store)


class _TapedRun:
    """A Tape and its journal, which serve one pullback at a time.

    The next pullback reuses the commands and the memory, if it launches the same.
    """

    def __init__(self, options: Options, registry: Registry) -> None:
        self.tape = _RewindableTape(options.budget, options.memory_budget is not None, registry.scratch.allocate)
        self.journal = Journal(options, registry, dispatcher.metrics, calling_line(), self.tape)
        self.journal.python.every_write_cuts = True  # the function would write the same over any other inputs
        self.metrics, self.tape_bytes = dispatcher.metrics, 0
        self.steps: list[Step] = []
        self.extent: _Extent | None = None
        self.outer_gradients: list[HostStore] = []  # of the gradients that derivatives inside the function took
        self.end = _SavedParts(nothing, nothing, 0)

    @property
    def nbytes(self) -> int:
        return self.tape_bytes + self.end.nbytes

    def run(self, function: Callable[[], Any], inputs: Sequence[HostStore]) -> None:
        host_tape, runtime = ti.ad.Tape(), state.runtime()
        self.journal.begin(host_tape)
        run_each(copy.save for copy in self.tape.start.copies)
        host_tape.adstack_journal, runtime.target_tape = self.journal, host_tape
        has_failed = True
        with dispatcher.following(self.journal):
            try:
                # So that a write from Python to an input cuts its gradient, even before any launch has used it.
                key = (_TapedRun, *inputs)
                if not self.tape.follow(key):
                    self.tape.record(Step(Touches(reads=[(store, store.whole, None) for store in inputs]), key=key))
                function()
                has_failed = False
            finally:
                close_floats(host_tape)
                self.outer_gradients = dispatcher.mode.outer_gradients() if dispatcher.mode else []
                dispatcher.close_nesting(host_tape, has_failed)
                runtime.target_tape = None
                del host_tape.adstack_journal


class Pullbacks:
    """Makes the pullbacks of one function, whose inputs and outputs are fields and ndarrays.

    It lasts as long as their addresses do.
    """

    def __init__(self, name: str, inputs: Sequence[HostStore], outputs: Sequence[HostStore]) -> None:
        self.name, self.inputs, self.outputs, self.sandbox = name, inputs, outputs, Sandbox(name)
        self._spares: list[_TapedRun] = []
        self._extents: dict[tuple, _Extent] = {}

    def vjp(self, function: Callable[[], Any], seed: Callable[[], int]) -> "Pullback":
        """Runs `function`, which leaves the fields as it would without us, and returns its pullback."""
        seed = functools.cache(seed)
        with self.sandbox.entered(seed):
            while self._spares and self._spares[0].metrics is not dispatcher.metrics:
                del self._spares[0]
            taped = self._spares.pop() if self._spares else _TapedRun(self.sandbox.options, self.sandbox.registry)
            taped.run(function, self.inputs)
            if taped.journal.failure:
                raise taped.journal.failure
            if taped.tape.steps != taped.steps:
                taped.steps, extent = list(taped.tape.steps), self._extent_of(taped.journal)
                if extent is not taped.extent:
                    taped.extent, taped.end = extent, _SavedParts.of(extent.values)
            taped.tape_bytes = taped.tape.nbytes
            taped.end.save()
        return Pullback(self, taped, function, seed)

    def take_back(self, taped: _TapedRun) -> None:
        """Keeps the run of a dead pullback as a spare, within the budget."""
        taped.journal.begin(None)
        self._spares.append(taped)
        most = min(self.sandbox.options.budget // max(taped.nbytes, 1), _MOST_SPARES)
        del self._spares[: -max(most, 1)]

    def _extent_of(self, journal: Journal) -> _Extent:
        touched = BoxSet()
        touched.add((store, store.whole, None) for store in self.outputs)
        for touches in {id(step.touches): step.touches for step in journal.tape.steps}.values():
            touched.add(part for parts in touches for part in parts)
        key = tuple(touched.parts())
        if key not in self._extents:
            if len(self._extents) >= _MOST_EXTENTS:
                del self._extents[next(iter(self._extents))]
            self._extents[key] = _Extent(key, journal)
        return self._extents[key]


class Pullback:
    """The backward pass of one run.

    Many may be alive at once, and each may be called many times, whatever has become of the fields.
    """

    def __init__(
        self, owner: Pullbacks, taped: _TapedRun, function: Callable[[], Any], seed: Callable[[], int]
    ) -> None:
        self._owner, self._taped, self._function, self._seed = owner, taped, function, seed
        self._is_spent, self._is_reusable = False, True

    @property
    def nbytes(self) -> int:
        return self._taped.nbytes

    def __call__(self, give: Callable[[], None], take: Callable[[], None], agrees: Callable[[], Any]) -> None:
        """`give` writes the gradients of the outputs, and `take` reads those of the inputs. All memory is put back.

        Every call but the first runs the function again. `agrees()` is called before that, and what it returns is
        called afterwards, to tell whether the outputs are still the same.
        """
        with self._swapped_in() as extent:
            if self._is_spent:
                self._run_again(agrees())
            self._is_spent, self._is_reusable, journal = True, False, self._taped.journal
            with dispatcher.following(journal):
                extent.clear()
                run_each(map(twins.clearing, self._taped.outer_gradients))
                backward, summary = journal.prepare()
                dispatcher.metrics.tapes.append(summary)
                give()
                backward()
            take()
            self._is_reusable = True

    @contextlib.contextmanager
    def rewound(self, agrees: Callable[[], Any]) -> Iterator[tuple[Callable[[], Any], Callable[[], bool]]]:
        """Runs a block with memory and draws as the function found them. Yields the function, and `agrees()`."""
        with self._swapped_in():
            still_agrees = agrees()
            run_each(self._taped.tape.start.restoring())
            yield self._function, still_agrees

    @contextlib.contextmanager
    def _swapped_in(self) -> Iterator[_Extent]:
        extent = self._taped.extent
        assert extent
        with self._owner.sandbox.entered(self._seed):
            if any(store.is_destroyed for store, _, _ in extent.values):
                reason = f"fields that `{self._owner.name}` used were destroyed before its backward pass."
                raise AdstackError(reason, calling_line(), "Call backward() first.")
            extent.users_values.save()
            extent.users_gradients.save()
            try:
                self._taped.end.restore()
                yield extent
            finally:
                extent.users_values.restore()
                extent.users_gradients.restore()

    def _run_again(self, still_agrees: Callable[[], bool]) -> None:
        owner, taped, was_reusable = self._owner, self._taped, self._is_reusable
        self._is_reusable = False
        run_each(taped.tape.start.restoring())
        taped.run(self._function, owner.inputs)
        if not still_agrees():
            raise other_results(owner.name)
        self._is_reusable = was_reusable

    def __del__(self) -> None:
        if self._is_reusable:
            self._owner.take_back(self._taped)


def other_results(name: str) -> AdstackError:
    return AdstackError(
        f"this derivative has to run `{name}` again, and that gave other results.",
        calling_line(),
        "Keep the Python variables that it reads as they were, or pass them as arguments. "
        "If it is chaotic, install with deterministic=True.",
    )
