"""Warns where values with a gradient leave a Tape, and come back without it."""

from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import taichi as ti

from ti_adstack.compile.derived import DerivedInstance
from ti_adstack.compile.notices import Warner
from ti_adstack.errors import Location, calling_line
from ti_adstack.host.stores import HostStore
from ti_adstack.ir.nodes import Buffer
from ti_adstack.launch.launch import Launch
from ti_adstack.session.python.external import external_parts
from ti_adstack.session.python.flows import Exit, Exits, Kind, Parameters
from ti_adstack.session.steps import LaunchStep
from ti_adstack.tape.steps import Step

_FIX = "Do that step in a kernel, or in a ti.ad.grad_replaced function. If no gradient is meant, use ti.ad.no_grad."
_FLOAT_FIX = "Use operators, or numpy's functions of one number. If no gradient is meant, say so with float()."


class _Refill(NamedTuple):
    """Memory that has a gradient was given values that had lost theirs."""

    position: int
    where: Location | None
    exit: Exit


def warn_of_round_trip(warn: Warner, exit: Exit, where: Location | None) -> None:
    left_at = exit.site[0].where
    if exit.kind is Kind.FLOAT:
        reason = f"this was made from the float that {left_at} got, by `math` or in an array, which cuts its gradient."
        warn(reason, where, _FLOAT_FIX)
    else:
        warn(f"this was made from the values that left Taichi at {left_at}, so their derivative is lost.", where, _FIX)


def parameters_of(launch: Launch, args: tuple, arrays: Iterable[Buffer], with_floats: bool) -> Parameters:
    """Those that were given these arrays. The arguments of one of Taichi's own kernels are not the user's."""
    if launch.instance.is_taichis_own:
        return None
    getters = launch.instance.trace.arrays
    homes = launch.instance.views.homes if isinstance(launch.instance, DerivedInstance) else {}
    own = (homes[buffer].buffer if buffer in homes else buffer for buffer in arrays)
    given = {id(getters[buffer](args)) for buffer in own if buffer in getters}
    named = enumerate(zip(reversed(launch.instance.kernel.arguments), reversed(args), strict=False))
    floats = (float, np.floating, ti.Matrix, ti.Struct, list, tuple) if with_floats else ()
    return tuple([(x.name, place) for place, (x, arg) in named if id(arg) in given or isinstance(arg, floats)])


class RoundTrips:
    """The places where values left one round, and came back. It is shown differentiated launches only."""

    def __init__(self, warn: Warner, exits: Exits) -> None:
        self._warn, self.exits = warn, exits
        self._copies: dict[HostStore, Location | None] = {}  # that `to_numpy` or `to_torch` made
        self._written: dict[Any, Location | None] = {}  # tensors, by their address and by their node in torch's graph
        self._versions: dict[Hashable, int | None] = {}  # of the tensors with a gradient that kernels wrote
        self._entries: dict[Hashable, _Refill] = {}  # the first for the key of each store
        self._searched: set[Any] = set()
        self._told: set[Location | None] = set()

    def note_launch(self, step: LaunchStep, args: tuple, position: int) -> None:
        launch, model = step.launch, step.launch.case.model
        if self.exits and args and model.writes_gradients:
            self._note_entry(step, args, position)
        if not launch.has_external:
            return
        for store, _, op in external_parts(step.touches.reads):
            if store in self._copies and model.activity.ops:
                self._report(f"`{op.buffer.name}` is a copy that was taken", self._copies[store], calling_line())
            if self._written and model.activity.ops and (array := launch.arrays.get(op.buffer)):
                self._search_graph(array.owner, op.buffer.name)
        for store, _, op in external_parts(step.touches.writes):
            if op.buffer.type.is_float and any(source.grad for source in model.influence.get(op.buffer, ())):
                where, array = calling_line(), launch.array_of(op.buffer)
                assert array
                if launch.instance.is_taichis_own:
                    self._copies[store] = where
                if has_gradient := bool(op.buffer.grad and not launch.instance.is_taichis_own):
                    self._versions[array.start] = array.version
                if args and (parameters := parameters_of(launch, args, [op.buffer], with_floats=False)) != ():
                    self.exits.note(Kind.TENSOR if has_gradient else Kind.ARRAY, parameters)
                if hasattr(array.owner, "grad_fn"):
                    self._written[array.owner.grad_fn or array.owner.data_ptr()] = where

    def note_write(self, key: Hashable, position: int) -> None:
        """Of a float, to an element that has a gradient."""
        if self.exits and key not in self._entries and (exit := self.exits.cut_here()):
            self._entries[key] = _Refill(position, calling_line(), exit)

    def at_end(self, steps: Sequence[Step], wanted: Container[Hashable]) -> None:
        """Gradients that no launch takes are lost only for the memory with these keys."""
        for key, (position, where, exit) in self._entries.items():
            if where not in self._told and (key in wanted or any(_takes_gradient(x, key) for x in steps[position:])):
                warn_of_round_trip(self._warn, exit, where)

    def _note_entry(self, step: LaunchStep, args: tuple, position: int) -> None:
        launch, influence = step.launch, step.launch.case.model.influence
        written: list[Any] = [part for part in step.touches.writes if part[2] and part[2].buffer.grad]
        arrays = [
            buffer
            for buffer, array in launch.arrays.items()
            if array.is_external and buffer.type.is_float and self._versions.get(array.start, -1) != array.version
            if any(buffer in influence.get(op.buffer, ()) for _, _, op in written)
        ]
        parameters = parameters_of(launch, args, arrays, with_floats=True)
        if parameters != () and (exit := self.exits.cut_here(parameters, launch.is_fill and launch.has_external)):
            for store, _, _ in written:
                self._entries.setdefault(store.key, _Refill(position, calling_line(), exit))

    def _search_graph(self, tensor: Any, name: str) -> None:
        """Torch's own graph tells what a tensor was made from."""
        for source in self._sources(getattr(tensor, "grad_fn", None)):
            if source in self._written:
                self._report(
                    f"torch made `{name}` from a tensor that a kernel wrote", self._written[source], calling_line()
                )

    def _sources(self, node: Any) -> Iterator[Any]:
        pending = [node] if node is not None and node not in self._searched else []
        while pending:
            for source, _ in pending.pop().next_functions:
                if source is not None:
                    yield source.variable.data_ptr() if hasattr(source, "variable") else source
                    pending += [] if source in self._searched else [source]
                    self._searched.add(source)

    def _report(self, what: str, left_at: Location | None, where: Location | None) -> None:
        self._told.add(where)
        self._warn(f"{what} at {left_at}, and no gradient passes back through it.", where, _FIX)


def _takes_gradient(step: Step, key: Hashable) -> bool:
    if not (isinstance(step, LaunchStep) and step.is_differentiated and not step.is_idle):
        return False
    loaded = step.launch.case.model.active_reads
    return any(getattr(read, "key", None) == key and op.buffer in loaded for read, _, op in step.touches.reads)
