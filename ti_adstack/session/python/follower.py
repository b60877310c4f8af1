"""Applies the rules for Python between launches to the rounds of one Tape."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ti_adstack.compile.scalars import ScalarGradients
from ti_adstack.errors import calling_line
from ti_adstack.executor.commands import Command, nothing
from ti_adstack.host import elements
from ti_adstack.host.elements import Element
from ti_adstack.host.stores import Stores
from ti_adstack.launch.launch import Launch
from ti_adstack.memory.parts import Part, Touches
from ti_adstack.passes.analysis.footprint import ACTIVE_CELLS
from ti_adstack.session.leftovers import Leftovers, Written
from ti_adstack.session.python.cuts import Cut, Cuts
from ti_adstack.session.python.external import ExternalWrites
from ti_adstack.session.python.floats import Tracked, plain
from ti_adstack.session.python.flows import Exits, exits_of
from ti_adstack.session.python.round_trips import RoundTrips
from ti_adstack.session.python.scalars import Floats, ReturnedFloat, with_gradients
from ti_adstack.session.python.slots import Slots
from ti_adstack.session.python.usage import Usage
from ti_adstack.session.registry import Registry
from ti_adstack.session.relevance import TapeRaces
from ti_adstack.session.steps import LaunchStep
from ti_adstack.tape.steps import Step
from ti_adstack.tape.tape import Tape

_ON_PURPOSE = "If none is meant, say so with float()."


class _Findings(NamedTuple):
    """What holds for every round with the same steps."""

    races: TapeRaces
    written: dict[Any, bool]


def _written_arrays(steps: Sequence[Step]) -> dict[Any, bool]:
    """The stores of arrays with a gradient that launches write, each with whether one reads it before that."""
    read, written = set(), dict[Any, bool]()
    for step in steps:
        if isinstance(step, LaunchStep) and step.launch.arrays and not step.is_idle:
            loaded = step.launch.case.model.active_reads
            read.update([store for store, _, op in step.touches.reads if op.buffer in loaded])
            for store, _, op in step.touches.writes:
                if op.buffer.grad and op.buffer in step.launch.arrays and store.buffer.grad:
                    written.setdefault(store, store in read)
    return written


def floats_of(host_tape: Any) -> Floats:
    if "adstack_floats" not in vars(host_tape):
        host_tape.adstack_floats = floats = Floats(exits_of(host_tape))
        weakref.finalize(host_tape, floats.ledger.clear).atexit = False
    return host_tape.adstack_floats


def close_floats(host_tape: Any) -> None:
    if floats := getattr(host_tape, "adstack_floats", None):
        floats.close()


def has_tracked(host_tape: Any, values: Iterable[Any]) -> bool:
    floats = getattr(host_tape, "adstack_floats", None)
    return floats is not None and any(map(floats.ledger.holds, values))


class Follower:
    """Sees each launch and each write from Python on a Tape, and adds the steps that carry or cut gradients there.

    The commands of its steps serve later rounds too, so they find the round's own data by their position.

    Nothing in a block carries a gradient or cuts one, since its `grad_for` looks after those.
    """

    def __init__(self, tape: Tape, registry: Registry) -> None:
        self._tape, self._warn, self._slots = tape, registry.warn, Slots(registry)
        self._host_tape: Any = None
        self._findings: _Findings | None = None
        self.every_write_cuts = False  # even one of the value that is there already

    def begin(self, host_tape: Any, stores: Stores) -> None:
        if self.floats:
            vars(self._host_tape).pop("adstack_floats").ledger.clear()
        if host_tape:
            self._slots.begin()
        self._host_tape, self._stores, self.usage = host_tape, stores, Usage(self._tape)
        self.external = ExternalWrites(stores, self.usage, self._record)
        self.exits = exits_of(host_tape) if host_tape else Exits()
        self._cuts, self._round_trips = Cuts(stores), RoundTrips(self._warn, self.exits)
        self._write: Command = nothing
        self._held: list[tuple] = []  # the arguments whose memory the launches have borrowed
        self._loss: Hashable = None
        self._written: list[Written] = []

    @property
    def floats(self) -> Floats | None:
        return getattr(self._host_tape, "adstack_floats", None)

    @property
    def loss(self) -> Hashable:
        """The key of its store, if it is a field or an ndarray."""
        if self._loss is None and not hasattr(self._host_tape.loss, "data_ptr"):
            self._loss = elements.key_of(self._host_tape.loss)
        return self._loss

    # Launches

    def launch(
        self, launch: Launch, args: tuple, is_differentiated: bool, in_block: bool, carry_out: Callable[..., Any]
    ) -> Any:
        """`carry_out` puts a launch on the Tape, and gives its step."""
        values, obstacle = list[Tracked](), None
        has_results = is_differentiated and self._returns_gradients(launch, args)
        if is_differentiated and (has_results or self.floats):
            launch, values, obstacle = self._with_scalars(launch, args, has_results)
        if launch.has_external:
            self._held.append(args)
            self.external.before_launch(launch.touches(self._stores, is_differentiated), in_block, self._warn)
        is_fill = is_differentiated and launch.is_fill and not self.every_write_cuts
        is_first, old_values = self._before_fill(launch) if is_fill else (False, None)
        position, step = len(self._tape.steps), carry_out(launch, is_differentiated)
        if launch.has_external:
            self.external.after_launch(step)
        is_same = is_fill and self._after_fill(step, is_first, old_values)
        if is_differentiated and not is_same:
            self._round_trips.note_launch(step, args, position + 1)
        if values:
            floats_of(self._host_tape).note_arguments(position, launch, values)
            self._pause_at(position)
            for value in values:
                self._claim(value)
        if has_results:
            return floats_of(self._host_tape).track_results(launch, step.result, position + 1, obstacle)
        return step.result

    def stand_in(self, kernel: Any, args: tuple) -> Launch | None:
        """For a call that is new only in the values of its tracked floats: a launch that `launch` will put right."""
        floats = self.floats
        return self._slots.first_of(self._slots.key(kernel, args, floats.ledger)) if floats else None

    def _returns_gradients(self, launch: Launch, args: tuple) -> bool:
        model = launch.case.model
        returned = [buffer for buffer in model.lowered.returned if buffer.type.is_float]
        if not returned or self._host_tape.grad_checker:  # whose check runs the calls again with the same numbers
            return False
        if model.foreign or any(source.grad for buffer in returned for source in model.influence.get(buffer, ())):
            return True
        return has_tracked(self._host_tape, launch.scalars_among(args))

    def _with_scalars(self, launch: Launch, args: tuple, has_results: bool) -> tuple[Launch, list[Tracked], str | None]:
        """The form of the launch that gives them gradients, its tracked arguments, and what stands in the way."""
        instance, floats, given = launch.instance, self.floats, dict[Any, Any]()
        if floats and args:
            is_active = has_results or launch.case.model.writes_gradients
            for param, get in instance.trace.scalars.items() if is_active else ():
                if floats.ledger.holds(value := get(args)):
                    given[param] = value
            for value in instance.binder.templates(args) if is_active else ():
                if floats.ledger.holds(value):
                    reason = f"`{instance.name}` takes a float with a gradient as a template, which cuts the gradient."
                    self._warn(reason, calling_line(), f"Declare the argument as a float. {_ON_PURPOSE}")
        if not (given or has_results):
            return launch, [], None
        key = (
            self._slots.key(instance.kernel, args, floats.ledger)
            if floats and given and not instance.is_derived
            else None
        )
        if slot := self._slots.take(key, args):
            return slot, list(given.values()), None
        twin, obstacle = with_gradients(launch, ScalarGradients(tuple(given), has_results))
        if floats and key and not obstacle:
            self._slots.offer(key, launch, twin, args, floats.ledger)
        launch = self._slots.take(key, args) or twin
        if obstacle and given:
            self._warn(
                f"no gradient passes through a float argument here, since {obstacle}.", calling_line(), _ON_PURPOSE
            )
        return launch, [] if obstacle else list(given.values()), obstacle

    def _before_fill(self, launch: Launch) -> tuple[bool, list[np.ndarray] | None]:
        """Whether nothing has used its memory yet, and what that holds if only the values can tell."""
        usage, floats = self.usage, self.floats
        stores: list[Any] = [part[0] for part in launch.touches(self._stores, True).writes]
        if any(
            store.is_sparse or usage.is_computed(store) or (floats and store.key in floats.stored) for store in stores
        ):
            return False, None
        if not any(usage.steps_on(store) or (floats and store.key in floats.read) for store in stores):
            return True, None
        return False, [store.contents() for store in stores]

    def _after_fill(self, step: LaunchStep, is_first: bool, old_values: list[np.ndarray] | None) -> bool:
        """Whether it has changed nothing."""
        new_values = (part[0].contents() for part in step.touches.writes)  # type: ignore[attr-defined]
        is_same = old_values is not None and all(map(np.array_equal, old_values, new_values))
        if step.sets_input != (is_first or is_same):
            self._tape.revise()
            step.sets_input, step.is_idle = is_first or is_same, False
        return is_same

    # Floats

    def _claim(self, value: Tracked) -> None:
        """Notes that a tracked float flows into the last step, and makes the way down pause at its origins."""
        for node in value.ledger.claim(value.node):
            self._pause_at(node.position)
            if not isinstance(origin := node.origin, ReturnedFloat):
                floats_of(self._host_tape).used.add(origin.key)
                continue
            if origin.obstacle:
                reason = f"no gradient passes back to the float that {origin.where} got, since {origin.obstacle}."
                self._warn(reason, calling_line(), _ON_PURPOSE)
            elif isinstance(step := self._tape.steps[node.position - 1], LaunchStep) and step.is_idle:
                self._tape.revise()
                step.is_idle = False

    def _pause_at(self, position: int) -> None:
        if position and self._tape.steps[position - 1].before_adjoint is None:
            self._tape.revise()
            self._tape.steps[position - 1].before_adjoint = functools.partial(self._unwind, position)

    def _unwind(self, position: int) -> None:
        if floats := self.floats:
            floats.unwind(position)

    # Elements

    def write_element(self, element: Element, value: Any, in_block: bool, write: Command) -> None:
        key, floats = element.key, self.floats
        store, writes = self._stores.get(key), list[Part]()
        if store:
            box, cover, structure = store.element(element.indices), self.usage.touched(store), store.buffer.structure
            if structure and self.usage.steps_on(self._stores.of(structure)):
                writes = [(self._stores.of(structure), ACTIVE_CELLS, None), (store, box, None)]
            elif cover and cover.holds(box):
                writes = [(store, box, None)]
        tracked = value if floats and floats.ledger.holds(value) else None
        source = tracked is not None and tracked.ledger.shifted_origin(tracked)
        # `x[i] += c` leaves the gradient where it is.
        is_shift = source and source.position == len(self._tape.steps) and source.origin == element
        concerns_gradient = element.has_gradient and not in_block and not is_shift
        is_cut = concerns_gradient and (tracked is not None or self._is_cut(element, value))
        if element.has_gradient and not in_block and not isinstance(value, int):
            self._round_trips.note_write(key, len(self._tape.steps))
        if not (writes or is_cut):
            return write()
        position = len(self._tape.steps)
        if is_cut:
            self._cuts.by_position[position] = Cut(element, store, tracked, calling_line())
        adjoint = functools.partial(self._take, position) if is_cut else None
        self._record(writes, write, adjoint, (Cut, is_cut, *writes))
        if floats and is_cut and tracked is not None:
            floats.stored.setdefault(key, set()).add(element.indices)
            self._claim(tracked)

    def _is_cut(self, element: Element, value: Any) -> bool:
        """Of a plain number: whether the element was in use, and this is more than the value that it holds already."""
        key, floats = element.key, self.floats
        store = self._stores.get(key)
        if self.every_write_cuts or (floats and element.indices in floats.stored.get(key, ())):
            return True
        if store and self.usage.is_computed(store, store.element(element.indices)):
            return True
        cover = store and self.usage.touched(store)
        is_used: Any = store and cover and cover.holds(store.element(element.indices))
        is_used = is_used or key == self.loss or (floats and element.indices in floats.read.get(key, ()))
        return bool(is_used) and not (isinstance(value, (int, float, np.number)) and element.holds(plain(value)))

    def _take(self, position: int) -> None:
        self._cuts.take(position)

    def _record(self, writes: Sequence[Part], write: Command, adjoint: Command | None, key: Hashable) -> None:
        self._write = write
        if key is None or not self._tape.follow(key):
            self._tape.record(Step(Touches(writes=writes), lambda: self._write(), adjoint, key))
        self._write = nothing

    def has_touched(self, key: Hashable) -> bool:
        store, floats = self._stores.get(key), self.floats
        return bool((store and self.usage.steps_on(store)) or (floats and (key in floats.read or key in floats.stored)))

    # The way down

    def elements(self) -> list[Element]:
        """Those whose gradients the way down may change, since Python has read or written them."""
        origins = (node.origin for node in self.floats.ledger.nodes) if self.floats else ()
        written = (cut.element for cut in self._cuts.by_position.values())
        return [element for element in (*origins, *written) if isinstance(element, Element) and element.has_gradient]

    def before_descent(self) -> None:
        """A fill sets an input only if no launch on the whole Tape writes the same memory."""
        steps = self._tape.steps
        self.external.at_end(self._warn)
        for step in () if self._tape.is_repeat else steps:
            if isinstance(step, LaunchStep) and step.sets_input:
                step.is_idle = not any(self.usage.is_computed(part[0]) for part in step.touches.writes)
        findings = self._findings if self._tape.is_repeat else None
        findings = findings or _Findings(TapeRaces(steps, self._stores), _written_arrays(steps))
        # Only a round that can be repeated keeps them, since they hold its launches and with those its tensors.
        self._findings = findings if self._tape.is_repeat or all(step.key is not None for step in steps) else None
        loss = self._host_tape.loss if self.loss is None else self.loss
        findings.races.check(self._stores, loss, self.floats.used if self.floats else set())
        self._written = [
            Written(owner, is_state)
            for store, is_state in (findings.written.items() if loss is not None else ())
            for owner in [leaf for _, leaf in store.leaves.values()] or [store.array.owner]
        ]
        self._round_trips.at_end(steps, {self.loss, *(self.floats.used if self.floats else ())})
        self._cuts.warn_of_cut_loss(self.loss, steps, self._warn)

    def without_leftovers(self, leftovers: Leftovers) -> contextlib.AbstractContextManager:
        return leftovers.set_aside(self._written, keeps_gradients=not self._host_tape.clear_gradients)

    def end_descent(self) -> None:
        """For the floats that Python read before the first step."""
        self._unwind(0)

    def after_descent(self) -> None:
        self._cuts.give_back(self._tape.steps, self._warn)
