"""Follows a `ti.ad.Tape`, and puts on a Tape of ours its launches, its blocks and the writes from Python."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ti_adstack.compile.instance import Instance
from ti_adstack.errors import AdstackError, Location, calling_line
from ti_adstack.executor.commands import Command
from ti_adstack.host import annexes, sparse_copies, status
from ti_adstack.host.elements import Element
from ti_adstack.host.stores import HostStore, Stores
from ti_adstack.ir.nodes import Buffer
from ti_adstack.launch.launch import Launch
from ti_adstack.memory.parts import Part, Touches
from ti_adstack.memory.stores import Store
from ti_adstack.options import Options
from ti_adstack.session.backups import GradientBackup
from ti_adstack.session.loans import Loan, gradients_written_apart
from ti_adstack.session.metrics import Metrics, Round
from ti_adstack.session.python.follower import Follower
from ti_adstack.session.registry import Registry
from ti_adstack.session.steps import CallStep, LaunchStep, SolveStep, step_key
from ti_adstack.tape.steps import Step
from ti_adstack.tape.tape import Tape

_has_external = operator.attrgetter("has_external")


class Journal:
    """The link between one `with ti.ad.Tape` block and our `Tape`.

    One serves every round of the block, so that the commands which refer to it can be run again.
    """

    def __init__(
        self, options: Options, registry: Registry, metrics: Metrics, where: Location | None, tape: Tape | None = None
    ) -> None:
        self._registry, self._metrics, self._where = registry, metrics, where
        is_hard = options.memory_budget is not None
        self.tape = tape or Tape(options.budget, is_hard, registry.scratch.allocate, registry.device.page)
        self.python = Follower(self.tape, registry)
        self._adjoints: tuple[Any, Counter[Instance], int] = None, Counter(), 0  # of the round with these statistics
        self.begin(None)

    def begin(self, host_tape: Any) -> None:
        """Starts a round of this `ti.ad.Tape`. With None, it only lets go of all that the last round held."""
        self.host_tape, self.stores = host_tape, Stores(self._registry.device, self._registry.stores)
        self.tape.end()
        self.tape.begin()
        self.python.begin(host_tape, self.stores)
        self.failure: AdstackError | None = None  # why there can be no backward pass
        self.closed_at: object = None  # its mark among the events, if the backward pass was put off
        self.is_descending = False
        self.written_by_call: list[Part] | None = None  # while a call of Taichi's runs, if that matters
        self._calls: list = host_tape.calls if host_tape else []
        self._known_calls = 0  # how many of them have their step
        self._arrays: list = []  # kept alive, since launches hold ndarrays weakly
        self._lost: set[Store] = set()
        self._frozen_launches = 0
        self._backup: GradientBackup | None = None  # on the way down
        self._loan = Loan(self.stores)  # to the call of Taichi's that is running

    # The way up

    def launch(self, launch: Launch, in_block: bool, is_among_calls: bool = True, args: tuple = ()) -> Any:
        """Runs a launch as the next step, and returns the kernel's result. One in a block has no adjoint of ours."""
        is_differentiated, calls = launch.instance.is_ours and not in_block, len(self._calls)
        if calls - is_among_calls > self._known_calls:
            self.catch_up(calls - (is_among_calls or in_block))
        if is_differentiated:
            self._known_calls = calls
        if launch.arrays:
            self.keep_arrays([launch])
        try:
            if launch.meets_python or (launch.takes_floats and self.python.exits):
                return self.python.launch(launch, args, is_differentiated, in_block, self._carry_out)
            if not self.tape.follow(launch if is_differentiated else (launch,)):
                self._record(launch, is_differentiated)
            return None  # a kernel with a result meets Python
        except BaseException:
            self.failure = self.failure or _broken_by(launch.instance)
            raise

    def launch_all(self, launches: list[Launch], in_block: bool) -> None:
        """Runs a frozen function's launches as the next steps.

        They are ours to differentiate, are not among Taichi's calls, and have their arrays kept alive by the caller.
        """
        self.catch_up(len(self._calls) - in_block)
        self._frozen_launches += len(launches)
        try:
            if not (in_block or any(map(_has_external, launches))) and self.tape.follow_all(launches):
                return
        except BaseException:
            self.failure = self.failure or _broken_by(launches[0].instance)
            raise
        for launch in launches:
            self.launch(launch, in_block, is_among_calls=False)

    def launch_unknown(self, run: Callable[[], Any], in_block: bool, failure: AdstackError | None) -> Any:
        """Runs a call that cannot be analysed, as a step that may write to anything.

        It is the last of Taichi's calls, or inside that.
        """
        self.catch_up(len(self._calls) - 1)
        self.failure, returned = self.failure or failure, []
        everything = [(store, store.whole, None) for store in self.python.usage.stores()]
        self.python.external.notice(everything, in_block)
        self.tape.record(Step(Touches(writes=everything), lambda: returned.append(run())))
        self.python.external.shadows.refresh(everything)
        return returned[0]

    def keep_arrays(self, launches: list[Launch]) -> None:
        """Keeps the arrays of these launches, and their gradients, alive until the round ends."""
        owners = (array.owner for launch in launches for array in launch.arrays.values())
        self._arrays += [(owner, getattr(owner, "grad", None)) for owner in owners]

    def put(self, key: Hashable, make: Callable[[], Step], in_block: bool) -> None:
        """Runs a step that is not among Taichi's calls. `make` builds it, unless the last round had `key` here."""
        self.catch_up(len(self._calls) - in_block)
        try:
            if key is None or not self.tape.follow(key):
                self.tape.record(make())
        except AdstackError as error:
            self.failure = self.failure or error
            raise

    def write_element(self, element: Element, value: Any, in_block: bool, write: Callable[[], None]) -> None:
        self.catch_up(len(self._calls) - in_block)
        self.python.write_element(element, value, in_block, write)

    def cross_edge_of_block(self, in_block: bool) -> None:
        self.catch_up(len(self._calls) - in_block)
        self.python.external.at_edge_of_block(in_block)

    @property
    def position(self) -> int:
        """How many steps stand for all that has happened so far."""
        return len(self.tape.steps) + len(self._calls) - self._known_calls

    def catch_up(self, count: int) -> None:
        """Give a step to each of Taichi's first `count` calls that lacks one. They have all come to their end."""
        while self._known_calls < count:
            key, self._known_calls = (CallStep, self._known_calls), self._known_calls + 1
            if not self.tape.follow(key):
                inside = itertools.takewhile(lambda step: not isinstance(step, CallStep), reversed(self.tape.steps))
                launches = itertools.takewhile(
                    lambda step: not step.is_differentiated, (step for step in inside if isinstance(step, LaunchStep))
                )
                of_call = list(launches)[::-1]
                with_records, apart = [s for s in of_call if s.serves_bare_calls], gradients_written_apart(of_call)
                adjoint = functools.partial(self._call_back, key[1], with_records, apart)
                self.tape.record(CallStep(Touches(), None, adjoint, key))

    def _carry_out(self, launch: Launch, is_differentiated: bool) -> Step:
        return self.tape.follow(step_key(launch, is_differentiated)) or self._record(launch, is_differentiated)

    def _record(self, launch: Launch, is_differentiated: bool) -> Step:
        instance, history = launch.instance, self.tape.history
        if is_differentiated and "memory_budget" in getattr(instance.kernel, "adstack_options", ()):
            self.tape.adopt_budget(instance.options.budget, instance.options.memory_budget is not None)
        key = step_key(launch, is_differentiated) if launch.is_lasting else None
        launch = launch.replayed() if history.segments else launch
        touches = launch.touches(self.stores, is_differentiated)
        if launch.has_external:
            touches = touches._replace(writes=self.python.external.shadows.widened(touches.writes))
        step = LaunchStep(launch, touches, is_differentiated, key, self._registry, self._metrics)
        step.combs = launch.combs(self.stores)
        self.tape.record(step)
        return step

    # Trees that are destroyed

    def look_for_lost_fields(self, in_block: bool) -> None:
        """Deals with steps that used a tree which is being destroyed, or has been.

        A block may do that to its own temporaries, as solvers do. If an adjoint needs the tree, the Tape has failed.
        """
        lost = {store for store in self.python.usage.stores() if store.is_destroyed} - self._lost
        self._lost |= lost
        if not lost or self.is_descending:
            return
        self.catch_up(len(self._calls) - in_block)
        history = self.tape.history
        history.is_repeatable = False
        steps = [entry.step for entry in history.entries]
        using = [k for k, step in enumerate(steps) if step.uses(lost)]
        replayed = [k for k in using if history.segments and k >= history.pinned]
        # Only the state after a block matters to the adjoints, so one copy can stand for its launches.
        spans_blocks = replayed and any(step.has_adjoint for step in steps[replayed[0] :])
        is_needed = any(steps[k].has_adjoint or self._has_taichis_adjoint(steps, k) for k in using)
        if is_needed or spans_blocks or any(store.is_sparse for store in lost):
            self.failure = fields_are_gone()
        elif replayed:
            history.replace_by_outputs(replayed[0])

    def _has_taichis_adjoint(self, steps: list[Step], position: int) -> bool:
        call = next((step.key for step in steps[position:] if isinstance(step, CallStep)), None)
        step = steps[position]
        return (
            isinstance(call, tuple)
            and isinstance(step, LaunchStep)
            and self._calls[call[1]][0] is step.launch.instance.kernel
        )

    def check_since_closed(self) -> None:
        """Warns if a value that the gradient needs may have changed between the `with` block and `tape.grad()`."""
        self.look_for_lost_fields(in_block=False)
        needed = {part[0] for step in self.tape.steps for parts in step.touches[2:] for part in parts}
        for store in needed:
            if isinstance(store, HostStore) and self._registry.events.may_have_written(store, since=self.closed_at):
                reason = f"`{store.buffer.name}`, which the gradient needs, may have changed since the Tape was closed."
                self._registry.warn(reason, calling_line(), "Call tape.grad() straight after the `with` block.")

    # The way down

    def prepare(self) -> tuple[Callable[[], None], Round]:
        """Compiles and plans the backward pass, which is returned. Whatever is refused is refused here."""
        if self.failure:
            raise self.failure
        self.catch_up(len(self._calls))
        self.python.before_descent()
        backward, statistics = self.tape.vjp()
        is_repeat, steps = statistics is self._adjoints[0], self.tape.steps
        if not is_repeat:
            launches = [step for step in steps if isinstance(step, LaunchStep)]
            adjoints = Counter(step.launch.instance for step in launches if step.is_differentiated)
            self._adjoints = statistics, adjoints, len(launches)
        count = self._adjoints[2]
        # Only the way down finds a system singular, or a trip count too large for the budget.
        may_be_refused_late = not is_repeat and any(isinstance(step, SolveStep) for step in steps)
        may_be_refused_late |= self.tape.is_hard and any(step.counts_trips for step in steps)
        backup = GradientBackup(self.stores, steps, self.python.elements()) if may_be_refused_late else None
        summary = Round(
            self._where, count, statistics, 2 * self._frozen_launches > count, is_repeat, self.stores.device.is_cpu
        )
        return functools.partial(self._descend, backward, backup), summary

    def before_write_by_call(self, key: Hashable, index: tuple[int, ...] | None = None) -> None:
        """A `grad_for` function may be about to write an element or a whole store."""
        if self.written_by_call is None:
            return
        if store := self.stores.of(key) if isinstance(key, Buffer) else self.stores.get(key):
            self._before_writes_by_call([(store, store.whole if index is None else store.element(index), None)])

    def before_launch_by_call(self, launch: Launch) -> None:
        self._before_writes_by_call(launch.touches(self.stores, with_needs=False).writes)

    def run_adjoint_for_call(self, launch: Launch, run: Command) -> None:
        """Carries out a `kernel.grad()` call of a `grad_for` function."""
        with self._loan.suspended():
            if self._backup:
                self._backup.before_adjoint(launch, launch.touches(self.stores, with_needs=False))
            run()

    def _before_writes_by_call(self, parts: Sequence[Part]) -> None:
        """The way down is to keep what is written, unless it is refused."""
        assert self.written_by_call is not None
        self.written_by_call += parts
        if self._backup:
            self._backup.before_writes(parts)

    def _descend(self, backward: Callable[[], None], backup: GradientBackup | None) -> None:
        self.is_descending, self._backup = True, backup
        try:
            with status.read_afterwards(), self.python.without_leftovers(self._registry.leftovers):
                backward()
            self.python.end_descent()
            annexes.hand_over()
        except Exception:
            if backup:
                backup.put_back()
            raise
        finally:
            self.is_descending, self._backup = False, None
            annexes.empty()
            sparse_copies.clear_inactive_gradients()
        self._metrics.launches.update(self._adjoints[1])
        self.python.after_descent()

    def _call_back(self, position: int, with_records: list[LaunchStep], apart: set[Buffer]) -> None:
        """Runs Taichi's own adjoint, or the user's `grad_for` function, of one call. What that writes stays."""
        function, args = self._calls[position]
        if hasattr(function, "grad"):
            self._registry.pending.make_latest([(step.launch, step.recorded) for step in with_records])
            self.written_by_call = [] if self.tape.restores_memory or self._backup else None
            lost, self._loan = set(self._lost), Loan(self.stores, apart)
            try:
                self._loan.lend()
                function.grad(*args)
            finally:
                self._loan.take_back()
                self._loan = Loan(self.stores)
                written, self.written_by_call = self.written_by_call, None
                self.tape.keep_written(part for part in written or () if not part[0].is_destroyed)
            if self._registry.runtime.prog is None or self._still_needs(self._lost - lost, position):
                raise fields_are_gone()
        for step in with_records:
            step.drop_records()

    def _still_needs(self, stores: set[Store], position: int) -> bool:
        """Whether the way down, from this call of Taichi's on, would touch them."""
        if not stores:
            return False
        steps = itertools.takewhile(lambda step: step.key != (CallStep, position), self.tape.steps)
        return any(step.uses(stores) and (step.has_adjoint or self.tape.restores_memory) for step in steps)


def fields_are_gone() -> AdstackError:
    reason = "fields that this Tape used are gone, through ti.reset, ti.init or the end of their SNode tree."
    return AdstackError(reason, calling_line(), "Close the Tape first.")


def _broken_by(instance: Instance) -> AdstackError:
    reason = f"a launch of `{instance.name}` failed on this Tape, so the Tape has no gradient."
    return AdstackError(reason, calling_line(), "Let the exception leave the `with` block, and start a new Tape.")
