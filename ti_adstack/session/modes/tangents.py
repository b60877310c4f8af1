"""Forward mode: every launch moves the tangents of its buffers along with their values.

A Tape inside it records those launches like any others. The adjoint of a tangent is the ordinary gradient, and the
adjoint of a value is the tangent of that gradient. So the first is kept in `.grad`, and the second in its twin.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ti_adstack.compile.derived import Home, Layer, Recipe, Role, twin_of_array
from ti_adstack.compile.instance import Instance
from ti_adstack.errors import AdstackError, UnsupportedError, calling_line
from ti_adstack.executor.commands import Command, chained
from ti_adstack.host import fields, forward_mode, twins
from ti_adstack.host.elements import Element
from ti_adstack.host.hidden_fields import stored_factors
from ti_adstack.host.movers import Movers
from ti_adstack.host.stores import HostStore, Stores
from ti_adstack.ir.nodes import Buffer, Space
from ti_adstack.launch.derived import derive, flows, returns_from
from ti_adstack.launch.launch import Launch
from ti_adstack.memory.parts import Covers, Touches
from ti_adstack.memory.stores import restore
from ti_adstack.passes.spectral.factors import is_decomposition
from ti_adstack.session import bare
from ti_adstack.session.modes.mode import Mode, floats_among, require_plain, too_deep
from ti_adstack.session.python.flows import Kind, exits_of
from ti_adstack.session.python.follower import floats_of, has_tracked
from ti_adstack.session.python.round_trips import parameters_of, warn_of_round_trip
from ti_adstack.session.session import Session
from ti_adstack.tape.steps import Step

_IN_A_BLOCK = "Give every field on the way needs_grad=True, and keep the values out of Python."


class Keeper(Protocol):
    """Is shown memory before forward mode uses it, so that it can save values and clear tangents."""

    def before_launch(self, launch: Launch) -> None:
        """Of launches that take no array, it may be shown only one for each model."""

    def before_write(self, element: Element) -> None: ...


class _Moving(NamedTuple):
    """The origin of a float that Python read."""

    tangent: float


class TangentMode(Mode):
    """The mode of `ti.ad.FwdMode`, and of `hvp`."""

    def __init__(self, session: Session, uses_duals: bool) -> None:
        """Without `uses_duals`, all tangents are in twins, and every kernel is ours."""
        super().__init__(session.registry)
        self._session, self.uses_duals = session, uses_duals
        self._batches: dict[tuple, tuple] = {}
        self.movers = Movers()
        self.begin(None, None)

    def begin(self, manager: Any, keeper: Keeper | None) -> None:
        """Starts a stretch under a `ti.ad.FwdMode` or a keeper. With neither, it lets go of the last stretch."""
        self._manager, self._keeper = manager, keeper
        self.stores = Stores(self.registry.device, self.registry.stores)
        self._unfolded: dict[Launch, None] = {}  # those that have run, and are not yet in the covers
        self._touched, self._written = Covers(), Covers()
        self._versions: dict[Hashable, int | None] = {}
        self.registry.twins.forget_external_arrays()

    # Memory

    def home(self, buffer: Buffer) -> Home | None:
        """Where a buffer's tangent lives: in Taichi's dual or in a twin. None if it has no tangent."""
        if buffer.space is Space.FIELD and self.uses_duals and (dual := self.registry.twins.dual_of(buffer)):
            return Home(dual)
        return Home(buffer, Layer.TANGENT) if buffer.grad or buffer.is_gradient else None

    def tangent_store(self, store: HostStore) -> HostStore | None:
        """The store of a store's tangent. It is made if the store is a gradient, or has one."""
        if not store.array:
            home = self.home(store.buffer)
            return home and self.stores.of(self.views.memory(home))
        if not (store.buffer.grad or store.is_gradient or self._has_twin(store.array.key)):
            return None
        twin = self.registry.twins.array(store.array, Layer.TANGENT)
        tangent = self.stores.of(twin_of_array(Home(store.buffer, Layer.TANGENT)), twin)
        tangent.is_gradient |= store.is_gradient
        return tangent

    def scratch(self, gradient: Buffer) -> Home:
        """Where launches find a gradient: in a twin if the user's is to be left alone, or else in place."""
        is_spared = not self.uses_duals and gradient.is_gradient and gradient.layout is not None
        return Home(gradient, Layer.SCRATCH if is_spared else None)

    def twins_of(self, store: HostStore) -> list[HostStore]:
        """A store's tangent, and for a gradient also the twin that takes its place."""
        home, tangent = self.scratch(store.buffer), self.tangent_store(store)
        return ([tangent] if tangent else []) + ([self.stores.of(self.views.memory(home))] if home.layer else [])

    def clear_twins(self) -> None:
        known = self.registry.twins
        for (buffer, layer), twin in known.fields.items():
            if layer is Layer.TANGENT and not buffer.handle.tree.destroyed:
                self.movers.clear(self.stores.of(twin))
        for (_, layer), array in list(known.arrays.items()):
            if layer is Layer.TANGENT:
                twins.clear_array(array)

    def before_clearing(self, places: Sequence[Any]) -> None:
        for buffer in filter(None, (fields.known_buffer(place.snode()) for place in places)):
            for twin in filter(
                None, (self.registry.twins.fields.get((buffer, x)) for x in (Layer.TANGENT, Layer.SCRATCH))
            ):
                self.movers.clear(self.stores.of(twin))

    def before_tape(self) -> None:
        """Clears the tangents of gradients that an earlier Tape left in arrays, since those seed nothing."""
        for key in self.registry.leftovers:
            if twin := self.registry.twins.arrays.get((key, Layer.TANGENT)):
                twins.clear_array(twin)

    def _has_twin(self, key: Hashable) -> bool:
        return (key, Layer.TANGENT) in self.registry.twins.arrays

    # Launches

    def route(self, launch: Launch, args: tuple) -> Launch | Command:
        runtime, base, model = self.registry.runtime, launch.instance, launch.case.model
        is_constant = runtime.grad_replaced and forward_mode.is_in_no_grad() and not model.changes_gradients
        is_input = launch.is_fill and runtime.target_tape is not None and self._sets_input(launch)
        key = (self, self._is_second_order(), self._is_in_block())
        routed = launch if is_constant or is_input else launch.derived.get(key)
        if routed is None:
            if (self._manager and (model.is_native or not base.is_ours)) or model.foreign:
                reason = f"`{base.name}` is left to Taichi's own autodiff, which has no second derivatives."
                return self._in_stock_mode(base, args, UnsupportedError(reason, (model.foreign or base).where))
            routed = self._routed(launch)
        if launch.takes_floats and routed is not launch:
            require_plain([runtime.target_tape, self._manager], floats_among(launch, args))
        if self._manager and args and not (is_constant or runtime.target_tape):
            self._look_for_round_trip(launch, args)
        if routed not in self._unfolded:
            self._unfolded[routed] = None
            if self._keeper:
                self._keeper.before_launch(routed)
        is_plain = not model.lowered.returned or is_constant or runtime.target_tape is not None or not self._manager
        if is_plain or not returns_from(model, lambda buffer: bool(self.home(buffer))):
            return routed
        command = self._session.untaped_command(routed)
        return lambda: floats_of(self._manager).track_results(routed, command(), 0, None)

    def _look_for_round_trip(self, launch: Launch, args: tuple) -> None:
        exits, model = exits_of(self._manager), launch.case.model
        if not (launch.has_external or (exits and (launch.takes_floats or launch.is_fill))):
            return
        plain = [buffer for buffer, array in launch.arrays.items() if array.is_external and not buffer.grad]
        moving = [sources for buffer, sources in model.influence.items() if buffer.is_users and self.home(buffer)]
        parameters = parameters_of(launch, args, [x for x in plain if any(x in sources for sources in moving)], True)
        if moving and parameters != () and (exit := exits.cut_here(parameters, parameters is None and bool(plain))):
            warn_of_round_trip(self.registry.warn, exit, calling_line())
        for buffer in plain:
            sources = model.influence.get(buffer, ()) if buffer.type.is_float else ()
            if any(source.is_users and self.home(source) for source in sources):
                exits.note(Kind.ARRAY, parameters_of(launch, args, [buffer], with_floats=False))

    def route_all(self, launches: list[Launch], untaped: Callable[[], Command]) -> tuple[list[Launch], Callable]:
        in_block = self._is_in_block()
        key = (id(launches), self._is_second_order(), in_block, in_block and forward_mode.is_in_no_grad())
        if key not in self._batches:
            if len(self._batches) >= 1024:
                self._batches.clear()
            routed: list[Any] = [self.route(launch, ()) for launch in launches]
            samples = {launch if launch.arrays else launch.case.model: launch for launch in routed}
            command = functools.cache(lambda: chained(map(self._session.untaped_command, routed)))
            self._batches[key] = launches, routed, dict.fromkeys(routed), list(samples.values()), command
        _, routed, distinct, shown, command = self._batches[key]
        self._unfolded |= distinct
        for launch in shown if self._keeper else ():
            assert self._keeper
            self._keeper.before_launch(launch)
        return routed, command

    def route_unknown(self, instance: Instance, args: tuple, error: AdstackError) -> Command | None:
        if self._manager and self.registry.runtime.grad_replaced and forward_mode.is_in_no_grad():
            return None
        return self._in_stock_mode(instance, args, error)

    def run_adjoint(self, launch: Launch, args: tuple) -> None:
        if self.registry.runtime.target_tape is not None:
            raise too_deep()
        if launch.case.model.is_native or (self._manager and not launch.instance.is_ours):
            reason = f"`{launch.instance.name}` is left to Taichi's own autodiff, which has no second derivatives."
            raise UnsupportedError(reason, calling_line(), "Call this after the `with` block.")
        routed = self._derived(launch, again=True)
        if self._keeper:
            self._keeper.before_launch(routed)
        bare.run_adjoint(routed, args, self.registry, self._session.metrics, self._is_descending())

    def _routed(self, launch: Launch) -> Launch:
        model, again, in_block = launch.case.model, self._is_second_order(), self._is_in_block()
        extra = self._arrays_with_tangents(launch)

        def moves(buffer: Buffer) -> bool:
            return buffer.space in (Space.FIELD, Space.ARRAY) and (buffer in extra or bool(self.home(buffer)))

        for op, sources in flows(model) if in_block else ():
            if not moves(op.buffer) and any(map(moves, sources)):
                reason = (
                    "a value with a tangent leaves for memory that has none, in a block with a gradient of its own."
                )
                raise UnsupportedError(reason, forward_mode.users_line(launch.instance.kernel, op.where), _IN_A_BLOCK)
        is_still = launch.instance.is_ours and not any(map(moves, model.written))
        routed = launch if is_still else self._derived(launch, again)
        # An array with no gradient may gain a tangent later.
        if all(buffer.grad or buffer in extra or not buffer.type.is_float for buffer in launch.arrays):
            launch.derived[self, again, in_block] = routed
        for buffer in extra:
            self.tangent_store(self.stores.of(buffer, launch.arrays[buffer]))
        self._require_unchanged(launch)
        return routed

    def _sets_input(self, fill: Launch) -> bool:
        """Whether a fill sets an input: no launch has written the memory, and none has used other values."""
        self._fold()
        stores: list[Any] = [store for store, _, _ in fill.touches(self.stores, with_needs=False).writes]
        if any(store in self._written or store.is_sparse for store in stores):
            return False
        if not any(store in self._touched for store in stores):
            return True
        before, saved = [store.contents() for store in stores], [store.save(store.whole) for store in stores]
        self._session.untaped_command(fill)()
        is_same = all(np.array_equal(old, store.contents()) for old, store in zip(before, stores, strict=True))
        restore(saved)
        return is_same

    def _derived(self, launch: Launch, again: bool) -> Launch:
        base, model, extra = launch.instance, launch.case.model, self._arrays_with_tangents(launch)
        # Only decompositions tell the two apart, and `kernel.grad()` should find the records of either.
        again = again or not (len(stored_factors()) or any(map(is_decomposition, model.activity.around)))
        role = functools.partial(self._role, extra)
        return derive(launch, self.instance(base, (again, extra), lambda: Recipe("tangent", role, again)))

    def _role(self, extra: frozenset[Buffer], buffer: Buffer) -> Role | None:
        tangent = Home(buffer, Layer.TANGENT) if buffer in extra else self.home(buffer)
        if tangent is None:
            return None
        if buffer.grad is None:
            return Role(self.scratch(buffer), tangent=tangent)
        return Role(Home(buffer), Home(buffer.grad, Layer.TANGENT), tangent, self.scratch(buffer.grad))

    def _arrays_with_tangents(self, launch: Launch) -> frozenset[Buffer]:
        """The array arguments that have no gradient, and yet have a tangent."""
        plain = ((buffer, array.key) for buffer, array in launch.arrays.items() if not buffer.grad)
        return frozenset(buffer for buffer, key in plain if buffer.type.is_float and self._has_twin(key))

    def _in_stock_mode(self, instance: Instance, args: tuple, error: AdstackError) -> Command:
        if self._manager is None or self._is_second_order():
            raise error
        return functools.partial(forward_mode.call_in_stock_mode, self._manager, instance.kernel, args)

    def _is_second_order(self) -> bool:
        return self.registry.runtime.target_tape is not None or self._session.journal is not None

    def _is_descending(self) -> bool:
        return bool(self._session.journal and self._session.journal.is_descending)

    def _is_in_block(self) -> bool:
        """Whether a block, or its `grad_for` function, is running."""
        return self.registry.runtime.grad_replaced or self._is_descending()

    # Python between launches

    def before_read(self) -> None:
        if self._is_in_block() and self._is_second_order() and not forward_mode.is_in_no_grad():
            reason = "Python reads a value in a block with a gradient of its own, so its second derivative is lost."
            raise UnsupportedError(reason, calling_line(), _IN_A_BLOCK)

    def track(self, element: Element, value: Any) -> Any:
        """Marks a float whose tangent is not zero. Stored, it brings that along. Given to a kernel, it is refused."""
        store = self._store_of(element)
        tangent = store and self._manager and not forward_mode.is_in_no_grad() and self.tangent_store(store)
        if store and tangent and (speed := twins.read_element(tangent, store.element(element.indices))):
            return floats_of(self._manager).track(value, _Moving(speed), 0)
        return value

    def _store_of(self, element: Element) -> HostStore | None:
        return self.stores.of(element.memory) if isinstance(element.memory, Buffer) else self.stores.get(element.key)

    def _carries_tangent(self, element: Element, value: Any) -> bool:
        """Writes that of a marked float, if it is known and the element has room for it."""
        if self._is_second_order() or not has_tracked(self._manager, [value]) or not (store := self._store_of(element)):
            return False
        speed, tangent, box = value.ledger.tangent_of(value), self.tangent_store(store), store.element(element.indices)
        if speed is None or tangent is None:
            return False
        if not forward_mode.is_in_no_grad():
            twins.write_element(tangent, box, speed)
            self._written.add([(store, box, None)])
        return True

    def stand_in(self, memory: Any) -> Callable[[tuple[int, ...]], Element] | None:
        return functools.partial(Element, memory) if self.registry.runtime.target_tape is None else None

    def before_write(self, element: Element, value: Any, write: Command) -> None:
        """Clears the element's tangent, unless the write sets an input because no launch has touched it yet."""
        if self._manager and not (self._is_second_order() or forward_mode.is_in_no_grad()):
            exits, store = exits_of(self._manager), self._store_of(element)
            if exits and store and self.tangent_store(store) and (exit := exits.cut_here()):
                warn_of_round_trip(self.registry.warn, exit, calling_line())
        if self._carries_tangent(element, value):
            return
        require_plain([self.registry.runtime.target_tape, self._manager], [value])
        if self._keeper:
            self._keeper.before_write(element)
        self._fold()
        store = self.stores.get(element.key)
        tangent = store and self.tangent_store(store)
        if store is None or tangent is None:
            return
        box, runtime = store.element(element.indices), self.registry.runtime
        is_overwritten = self._written.holds(store, box) or (
            self._touched.holds(store, box) and not element.holds(value)
        )
        if not (is_overwritten or store.is_gradient) or (runtime.grad_replaced and forward_mode.is_in_no_grad()):
            return
        if (home := self.scratch(store.buffer)).layer:
            twins.write_element(self.stores.of(self.views.memory(home)), box, value)
        clear, journal = functools.partial(twins.write_element, tangent, box, 0.0), self._session.journal
        if journal is None or journal.host_tape is not runtime.target_tape:
            if journal:
                journal.before_write_by_call(tangent.array.key if tangent.array else tangent.buffer)
            return clear()
        cut = None if runtime.grad_replaced or store.is_gradient else self._cut(store, box)
        key = (tangent, box, cut is None)
        journal.put(key, lambda: Step(Touches(writes=[(tangent, box, None)]), clear, cut, key), runtime.grad_replaced)

    def _cut(self, store: HostStore, box: Any) -> Command | None:
        gradient = self.stores.gradient_of(store)
        if gradient is None:
            return None
        return chained(functools.partial(twins.write_element, twin, box, 0.0) for twin in self.twins_of(gradient))

    def _fold(self) -> None:
        """Adds the launches that have run to the sets of touched and written parts."""
        for launch in self._unfolded:
            reads, writes, *_ = launch.touches(self.stores, with_needs=False)
            if not launch.is_fill:
                self._touched.add([*reads, *writes])
                self._written.add(writes)
        self._unfolded = {}

    def _require_unchanged(self, launch: Launch) -> None:
        """Refuses a tensor that torch has changed or that is a view, since no tangent follows that."""
        for buffer, array in launch.arrays.items():
            if buffer.grad and array.base and array.base.key != array.key:
                reason = f"`{buffer.name}` is a view of a tensor, whose other views would not share its tangent."
                raise UnsupportedError(reason, calling_line(), "Pass the whole tensor, or a clone.")
            if (
                buffer.grad
                and array.is_external
                and self._versions.setdefault(array.key, array.version) != array.version
            ):
                reason = f"torch has changed `{buffer.name}` since an earlier launch, and its tangent cannot follow."
                raise UnsupportedError(reason, calling_line(), "Make the change in a kernel.")
