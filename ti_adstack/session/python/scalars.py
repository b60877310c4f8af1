"""The floats with a gradient that pass through Python on one Tape.

They come from elements and from kernels' results, and go into arguments and elements. Nothing is put on the Tape until
one flows back. The way down then pauses where it came from, and where it went.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import taichi as ti

from ti_adstack.compile.scalars import ScalarGradients
from ti_adstack.errors import AdstackError, Location, calling_line
from ti_adstack.host import kernels
from ti_adstack.host.carriers import Carriers
from ti_adstack.host.elements import Element
from ti_adstack.host.patches import Patches
from ti_adstack.ir.nodes import Buffer
from ti_adstack.launch import checks
from ti_adstack.launch.backward import Backward
from ti_adstack.launch.forward import Forward
from ti_adstack.launch.launch import Launch
from ti_adstack.session.python.floats import Ledger, Tracked
from ti_adstack.session.python.flows import Exits, Kind
from ti_adstack.session.relevance import spoiled


class ReturnedFloat(NamedTuple):
    """A float that a kernel returned."""

    launch: Launch
    position: int  # among its floats
    where: Location | None
    obstacle: str | None  # why it can have no gradient

    def add_gradient(self, gradient: float) -> None:
        if self.launch.scalars and not self.obstacle:
            self.launch.scalars.add_seed(self.position, gradient)


class Floats:
    """The tracked floats of one `ti.ad.Tape`. It lives as long as that does, so it may begin before the journal."""

    def __init__(self, exits: Exits) -> None:
        self.ledger, self._exits = Ledger(functools.partial(exits.note, Kind.ARRAY)), exits
        self.read: dict[Hashable, set[tuple[int, ...]]] = {}  # the indices, by the key of the memory
        self.stored: dict[Hashable, set[tuple[int, ...]]] = {}
        self.used: set[Hashable] = set()  # the keys of the memory from which a float has flowed back
        self.seeded: dict[Hashable, Location | None] = {}  # where one was stored in memory that has no gradient
        self._arguments: dict[int, tuple[Launch, Sequence[Tracked]]] = {}  # by the position of the step
        self._patches = Patches()
        self.carriers = Carriers(self.ledger.holds)
        self.carriers.attach(self._patches)

    def track_element(self, element: Element, value: float, position: int) -> Any:
        self.read.setdefault(element.key, set()).add(element.indices)
        return self.track(value, element, position)

    def track(self, value: float, origin: Any, position: int) -> Tracked:
        self._exits.note(Kind.FLOAT)
        return self.ledger.track(value, origin, position)

    def track_results(self, launch: Launch, result: Any, position: int, obstacle: str | None) -> Any:
        """What the kernel returned, as the user is to have it."""
        numbers, where, count = _numbers_in(result), calling_line(), 0
        for k, number in enumerate(numbers):
            if isinstance(number, float):
                numbers[k], count = (
                    self.track(number, ReturnedFloat(launch, count, where, obstacle), position),
                    count + 1,
                )
        return kernels.rebuild_return(launch.instance.kernel, numbers)

    def note_arguments(self, position: int, launch: Launch, values: Sequence[Tracked]) -> None:
        self._arguments[position] = launch, values

    def unwind(self, position: int) -> None:
        """The way down has run the adjoints of the steps from this position on."""
        if found := self._arguments.pop(position, None):
            launch, values = found
            assert launch.scalars
            for value, gradient in zip(values, launch.scalars.take(), strict=True):
                self.ledger.add_gradient(value.node, gradient)
        self.ledger.unwind(position)

    def close(self) -> None:
        """The way up is over."""
        self.ledger.is_open = False
        self._patches.undo()


def with_gradients(launch: Launch, scalars: ScalarGradients) -> tuple[Launch, str | None]:
    """The launch to put on the Tape, and what stands in the way if that gives these scalars no gradient."""
    instance, model = launch.instance, launch.case.model
    if model.is_native:
        return launch, f"`{instance.name}` uses Taichi's own adjoint"
    try:
        variant = launch.with_scalar_gradients(scalars)
        if model.writes_gradients:  # so its adjoint will run, even if nothing comes of the scalars
            checks.check_races(variant, _reaches_result)  # the Tape looks at the others
            Backward.of(variant, Forward.of(variant, is_taped=True), instance.options.budget)
    except AdstackError as error:
        return launch, f"`{instance.name}` cannot be differentiated for it: {error.reason.removesuffix('.')}"
    assert variant.scalars
    variant.scalars.clear()
    return variant, None


def _reaches_result(launch: Launch, buffer: Buffer) -> bool:
    return not all(output.is_users for output in spoiled(launch, buffer))


def _numbers_in(value: Any) -> list:
    if isinstance(value, ti.Matrix):
        return np.ravel(value.to_numpy()).tolist()
    parts = [member for _, member in value.items] if isinstance(value, ti.Struct) else value
    return [number for part in parts for number in _numbers_in(part)] if isinstance(parts, list) else [value]
