"""A Tape with `kernel.grad()` or another Tape inside it.

From the first of those on, each gradient that is touched has two twins. The inner one takes its place for kernels, as
a field like any other, and the outer one is that field's gradient. So `.grad` is free for the Tape's own backward pass.
Until then Python is shown the inner values in it.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import taichi as ti

from ti_adstack.compile.derived import Home, Layer, Recipe, Role
from ti_adstack.compile.instance import Instance
from ti_adstack.errors import AdstackError, UnsupportedError, calling_line
from ti_adstack.executor.commands import Command, chained, run_each
from ti_adstack.host import elements, forward_mode, twins
from ti_adstack.host.elements import Element
from ti_adstack.host.stores import HostStore
from ti_adstack.ir.nodes import Buffer, Space
from ti_adstack.launch import checks
from ti_adstack.launch.backward import Backward
from ti_adstack.launch.derived import derive, returns_from, store_at
from ti_adstack.launch.forward import Forward
from ti_adstack.launch.launch import Launch
from ti_adstack.launch.records import NOTHING, Recorded
from ti_adstack.memory.parts import BoxSet, Covers, Touches
from ti_adstack.memory.snapshots import Snapshot
from ti_adstack.session.journal import Journal
from ti_adstack.session.modes.inner import InnerLaunch, InnerResources, InnerStep, Rerun
from ti_adstack.session.modes.mode import Mode, floats_among, require_plain, too_deep
from ti_adstack.session.modes.refusals import USE_A_TAPE, can_nest, cannot_nest, gradients_in, refusal, require_constant
from ti_adstack.session.session import Session
from ti_adstack.tape.steps import Step

_MOST_DERIVATIVES = 32_768


class _NestedGradient(NamedTuple):
    shown: HostStore  # the user's `.grad`
    inner: HostStore
    outer: HostStore


class _InnerDerivative(NamedTuple):
    touches: Touches
    gradients: list[_NestedGradient]
    run: Command
    tangents: Rerun | None


@dataclasses.dataclass
class _InnerTape:
    """A Tape that is open inside another.

    Its launches run once for Python's sake, and are undone. Then they run with their adjoints, as one step.
    """

    tape: Any
    in_block: bool
    before: Snapshot
    launches: list[InnerLaunch] = dataclasses.field(default_factory=list)
    touched: Covers = dataclasses.field(default_factory=Covers)


class NestedMode(Mode):
    """The mode of a Tape from its first inner derivative on."""

    def __init__(self, session: Session) -> None:
        super().__init__(session.registry)
        self._session = session
        self._derivatives: dict[Hashable, _InnerDerivative] = {}
        self._resources: InnerResources | None = None
        self.begin(None)

    def begin(self, tape: Any) -> None:
        self.tape = tape
        self.inner: _InnerTape | None = None
        self._adopted: dict[HostStore, _NestedGradient] = {}
        self._used: set[_NestedGradient] = set()  # by an inner derivative
        self._unshown: set[_NestedGradient] = set()

    def end(self, has_failed: bool) -> None:
        """Ends the outer Tape's way up. A gradient that no inner derivative used is still a seed, as on any Tape."""
        if not has_failed:
            self._unshown -= self._used
            run_each(twins.clearing(gradient.shown) for gradient in self._used)
            run_each(twins.clearing(gradient.outer) for gradient in self._adopted.values())
        self.before_read()
        self.begin(None)

    def outer_gradients(self) -> list[HostStore]:
        """The outer twins in use, which must be zero when the Tape's backward pass begins."""
        return [gradient.outer for gradient in self._adopted.values()]

    # Launches

    def route(self, launch: Launch, args: tuple) -> Launch | Command:
        if self.inner:
            require_plain([self.tape, self.inner.tape], floats_among(launch, args))
            return self._collect(self.inner, launch)
        known = launch.derived.get(self)
        if known is None:
            known = self._redirected(launch)
            if not launch.arrays:  # any of which may turn out to be a gradient
                launch.derived[self] = known
        routed, gradients, written = known
        self._adopt(gradients, launch.instance)
        self._unshown.update(written)
        return routed

    def route_all(self, launches: list[Launch], untaped: Callable[[], Command]) -> tuple[list[Launch], Callable]:
        routed: list[Any] = [self.route(launch, ()) for launch in launches]
        if not self.inner:
            return routed, untaped
        commands = [self._session.untaped_command(x) if isinstance(x, Launch) else x for x in routed]
        return launches, lambda: chained(commands)

    def route_unknown(self, instance: Instance, args: tuple, error: AdstackError) -> Command | None:
        if self.inner or (self._adopted and instance.may_touch_gradients):
            raise error
        return None

    def _redirected(self, launch: Launch) -> tuple[Launch, list[_NestedGradient], list[_NestedGradient]]:
        model = launch.case.model
        found = {b: gradient for b in gradients_in(launch, self.registry) if (gradient := self._gradient(launch, b))}
        if not found:
            return launch, [], []
        buffers = frozenset(found)

        def role(buffer: Buffer) -> Role | None:
            return Role(Home(buffer, Layer.INNER), Home(buffer, Layer.OUTER)) if buffer in buffers else None

        routed = derive(launch, self.instance(launch.instance, buffers, lambda: Recipe("nested", role)))
        return routed, list(found.values()), [found[buffer] for buffer in found if buffer in model.written]

    # Gradients

    def _gradient(self, launch: Launch, buffer: Buffer) -> _NestedGradient | None:
        """A gradient with its two twins. None if it cannot have any."""
        if not can_nest(launch, buffer):
            return None
        homes = [Home(buffer, layer) for layer in (None, Layer.INNER, Layer.OUTER)]
        if buffer.space is Space.FIELD:
            self.views.twins.make_fields(homes[1:])
        return _NestedGradient(*(store_at(launch, home, self.views, self.registry.stores) for home in homes))

    def _adopt(self, gradients: Iterable[_NestedGradient], instance: Instance) -> None:
        """Copies each gradient into its inner twin when it is first met, as a step of the Tape."""
        for gradient in gradients:
            if gradient.shown not in self._adopted:
                journal, (shown, inner, _) = self._journal(instance), gradient
                self._adopted[shown] = gradient
                if not journal.tape.follow(gradient):
                    require_constant(journal, shown)
                    touches = Touches(writes=[(inner, inner.whole, None)])
                    journal.tape.record(Step(touches, twins.copying(shown, inner), key=gradient))

    def _journal(self, instance: Instance | None) -> Journal:
        journal: Any = self._session.journal_of(self.tape, instance)  # None only until the first launch
        return journal

    # Python between launches

    def before_read(self) -> None:
        """Copies the inner twins that have changed into `.grad`, where Python looks."""
        while self._unshown:
            shown, inner, _ = self._unshown.pop()
            twins.copying(inner, shown)()

    def stand_in(self, memory: Any) -> Callable[[tuple[int, ...]], Element] | None:
        """Points Python's reads of a gradient at its inner twin, so that the Tape follows them."""
        gradient = self._adopted.get(self.registry.stores.get(elements.key_of(memory)))  # type: ignore[arg-type]
        if gradient is None:
            return None
        shown, inner, outer = gradient
        if inner.array and outer.array:
            return functools.partial(Element, twins.ArrayPair(inner.array.owner.arr, outer.array.owner))
        twin = dataclasses.replace(inner.buffer, grad=outer.buffer)
        return lambda index: Element(twin, (*(start for start, _ in shown.element(index)), *index[len(shown.whole) :]))

    def before_write(self, element: Element, value: Any, write: Command) -> None:
        store, in_block = self.registry.stores.get(element.key), self.registry.runtime.grad_replaced
        if self.inner or store in self._adopted:
            require_plain([self.tape, self.inner and self.inner.tape], [value])
        if store is None:
            return
        box, journal = store.element(element.indices), self._journal(None)
        if self.inner:
            in_block = self.inner.in_block
            if self.inner.touched.holds(store, box):
                reason = "Python writes to an element that a launch has used, on a Tape that is inside another."
                raise UnsupportedError(reason, calling_line(), "Make the write in a kernel.")
            self._session.journal_of(self.inner.tape, None)
            if journal:
                journal.write_element(element, value, in_block, write)
        if gradient := self._adopted.get(store):
            self._write = functools.partial(twins.write_element, gradient.inner, box, value)
            cut = None if in_block else functools.partial(twins.write_element, gradient.outer, box, 0.0)
            key, touches = (gradient, box, in_block), Touches(writes=[(gradient.inner, box, None)])
            journal.put(key, lambda: Step(touches, lambda: self._write(), cut, key), in_block)

    # `kernel.grad()`

    def run_adjoint(self, launch: Launch, args: tuple) -> None:
        if self.inner:
            raise too_deep()
        model, registry = launch.case.model, self.registry
        require_plain([self.tape], floats_among(launch, args))
        if launch.case.resolution.overlaps:
            checks.check_overwrites(
                launch, functools.partial(registry.events.still_overwritten, launch, args), USE_A_TAPE
            )
        registry.overwrites.check(launch, lambda *_: True)
        if error := refusal(launch, registry, is_bare=True):
            raise error
        seeds = registry.pending.take(launch)[1].seeds if model.leaves_records else {}
        self._put([InnerLaunch(launch, True, seeds)], True, registry.runtime.grad_replaced)

    # An inner Tape

    def open_inner(self, tape: Any, enter: Callable[[], Any]) -> Any:
        if self.inner:
            raise too_deep()
        if tape.validation or tape.grad_checker or not isinstance(tape.loss, (ti.Field, ti.Ndarray)):
            reason = "a Tape inside another takes a field or an ndarray for its loss, and makes no checks."
            raise UnsupportedError(reason, calling_line(), "Check the inner Tape by itself, with ti_adstack.gradcheck.")
        entered = enter()  # which clears, on the outer Tape
        tape.adstack_is_inner = True
        self.inner = _InnerTape(tape, self.registry.runtime.grad_replaced, Snapshot(self._resources_for(None).heap))
        return entered

    def close_inner(self, has_failed: bool) -> None:
        inner, self.inner = self.inner, None
        assert inner
        self.registry.runtime.target_tape = self.tape
        try:
            if not has_failed:
                if not inner.tape.eval_on_exit:
                    raise UnsupportedError("a Tape inside another cannot put off its gradient.", calling_line())
                run_each(inner.before.restoring())
                with self._session.unscripted():
                    for array in _written_arrays(inner.launches) if inner.tape.clear_gradients else ():
                        array.grad.fill(0.0)
                    inner.tape.loss.grad.fill(1.0)
                if inner.launches:
                    self._put(inner.launches, False, inner.in_block)
                inner.tape.gradient_evaluated = True
        finally:
            if not inner.tape.gradient_evaluated and (journal := self._journal(None)):
                reason = "a Tape inside this one failed, so this one has no gradient."
                journal.failure = journal.failure or AdstackError(reason, calling_line())

    def _collect(self, inner: _InnerTape, launch: Launch) -> Launch | Command:
        in_block = self.registry.runtime.grad_replaced and not inner.in_block
        if in_block and not forward_mode.is_in_no_grad():
            reason = "this block has a gradient of its own, on a Tape that is inside another."
            raise UnsupportedError(reason, calling_line(), "Give the function in it a ti_adstack.custom_derivative.")
        if not in_block and returns_from(launch.case.model, lambda buffer: bool(buffer.grad)):
            raise cannot_nest(
                f"`{launch.instance.name}` returns a float", calling_line(), "Leave the result in a field."
            )
        routed = launch.derived.get((self, "inner")) or self._into_inner(launch)
        reads, writes, *_ = launch.touches(self.registry.stores, with_needs=False)
        inner.touched.add([*reads, *writes])
        for store, box, _ in writes:
            inner.before.save(store, box)
        seeds = self.registry.seeds.next() if launch.case.model.draws else {}
        inner.launches.append(InnerLaunch(launch, not in_block, seeds))
        if not seeds:
            return routed
        forward = Forward(routed, is_taped=False, keeps_records=False)
        return lambda: (forward.recorder(routed, (), None)[0](seeds, True, None), forward.result)[1]

    # Both

    def _into_inner(self, launch: Launch) -> Launch:
        """The form of a launch whose adjoint goes to the inner twins."""
        if error := refusal(launch, self.registry, is_bare=False):
            raise error

        def role(buffer: Buffer) -> Role | None:
            return Role(Home(buffer), Home(buffer.grad, Layer.INNER)) if buffer.grad else None

        routed = derive(launch, self.instance(launch.instance, "inner", lambda: Recipe("inner", role)))
        launch.derived[self, "inner"] = routed
        return routed

    def _with_tangents(self, launch: Launch, is_bare: bool) -> Launch:
        def role(buffer: Buffer) -> Role | None:
            if (grad := buffer.grad) is None:
                return None
            return Role(Home(buffer), Home(grad), Home(grad, Layer.OUTER), Home(grad, Layer.INNER))

        recipe = functools.partial(Recipe, "second derivative", role, only_tangents=is_bare)
        return derive(launch, self.instance(launch.instance, ("tangent", is_bare), recipe))

    def _put(self, launches: list[InnerLaunch], is_bare: bool, in_block: bool) -> None:
        """Puts the derivative of these launches on the outer Tape, as one step."""
        is_lasting = all(launch.is_lasting and not seeds for launch, _, seeds in launches)
        key = (is_bare, in_block, *(repeat[:2] for repeat in launches)) if is_lasting else None
        derivative = self._derivatives.get(key) or self._derivative(launches, is_bare, in_block)
        if key and len(self._derivatives) < _MOST_DERIVATIVES:
            self._derivatives[key] = derivative
        touches, gradients, run, tangents = derivative
        instance = launches[0].launch.instance
        journal, heap = self._journal(instance), self._resources_for(instance).heap
        self._adopt(gradients, instance)
        self._used.update(gradients)
        self._unshown.update(gradients)
        journal.keep_arrays([repeat.launch for repeat in launches])
        journal.put(key, lambda: InnerStep(touches, run, tangents, heap, key, calling_line()), in_block)

    def _derivative(self, launches: list[InnerLaunch], is_bare: bool, in_block: bool) -> _InnerDerivative:
        resources = self._resources_for(launches[0].launch.instance)
        inner = [repeat._replace(launch=self._into_inner(repeat.launch)) for repeat in launches]
        reads, writes, gradients = BoxSet(), BoxSet(), dict[Any, _NestedGradient]()
        for launch, is_differentiated, _ in launches:
            touches, footprint = launch.touches(self.registry.stores, with_needs=False), launch.case.footprint
            reads.add(touches.reads)
            writes.add(() if is_bare else touches.writes)
            active = {op.buffer for op in launch.case.model.activity.ops} if is_differentiated else ()
            for buffer, box, _ in (*footprint.reads, *footprint.writes):
                if buffer in active and buffer.grad and (gradient := self._gradient(launch, buffer.grad)):
                    gradients[gradient.shown] = gradient
                    for parts in (reads, writes):
                        parts.add([(gradient.inner, box, None)])
        moved = [
            repeat._replace(launch=self._with_tangents(repeat.launch, is_bare)) if repeat.is_differentiated else plain
            for repeat, plain in zip(launches, inner, strict=True)
            if not in_block
        ]
        run = self._adjoint(inner[0]) if is_bare else Rerun(inner, resources)
        tangents = Rerun(moved, resources) if moved else None
        return _InnerDerivative(Touches(reads.parts(), writes.parts()), list(gradients.values()), run, tangents)

    def _adjoint(self, repeat: InnerLaunch) -> Command:
        launch, _, seeds = repeat
        backward = Backward.of(launch, Forward.of(launch, is_taped=False), self._resources_for(launch.instance).budget)
        backward.compile()
        return backward.command(
            Recorded(seeds, {}, {}) if seeds else NOTHING, False, self._session.metrics.note_adjoint
        )

    def _resources_for(self, instance: Instance | None) -> InnerResources:
        if self._resources is None:
            options = instance.options if instance else self._session.options_for(None)
            self._resources = InnerResources(self.registry, self._session.metrics, options)
        return self._resources


def _written_arrays(launches: list[InnerLaunch]) -> list[Any]:
    """The written arrays that have a gradient, which Taichi does not clear."""
    pairs = (
        pair for launch, _, _ in launches for pair in launch.arrays.items() if pair[0] in launch.case.model.written
    )
    return list({array.key: array.owner for buffer, array in pairs if buffer.grad}.values())
