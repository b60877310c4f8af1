"""Lets a Tape repeat its commands although the tracked floats that its kernels take have new values.

A launch reads such an argument from memory. So each call of a round gets a launch of its own, and the same call of the
next round only puts its values there.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import taichi as ti

from ti_adstack.compile.scalars import ScalarGradients
from ti_adstack.launch.forward import Forward
from ti_adstack.launch.launch import Launch
from ti_adstack.session.python.floats import Ledger
from ti_adstack.session.registry import Registry

_CARRIERS = (ti.Matrix, ti.Struct, list, tuple)  # may hold tracked floats that the mask does not show


class _Family(NamedTuple):
    """Calls that differ only in the values of their tracked floats."""

    first: Launch
    scalars: ScalarGradients
    slots: list[Launch]


class Slots:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._families: dict[Hashable, _Family] = {}
        self._taken = Counter[Hashable]()

    def begin(self) -> None:
        """Starts a round. What the last one did not use is dropped."""
        self._families = {key: self._families[key] for key in self._taken}
        self._taken.clear()

    def key(self, kernel: Any, args: tuple, ledger: Ledger) -> Hashable:
        """That of a call's family, or None."""
        known, mask = self._registry.launches.get(kernel), tuple(map(ledger.holds, args))
        if known is None or not any(mask) or any(isinstance(x, _CARRIERS) for x in args):
            return None
        try:
            key = known, mask, known.key(tuple([1.0 if held else x for held, x in zip(mask, args, strict=True)]))
            hash(key)
        except (TypeError, IndexError):
            return None
        return key

    def first_of(self, key: Hashable) -> Launch | None:
        """It stands for any call of the family, until `take` replaces it."""
        family = self._families.get(key)
        return family.first if family else None

    def offer(self, key: Hashable, launch: Launch, twin: Launch, args: tuple, ledger: Ledger) -> None:
        """Starts a family, if its `twin` finds all the tracked floats in memory and nothing else keeps them."""
        assert twin.scalars
        model, scalars = twin.case.model, twin.scalars.scalars
        is_plain = launch.is_lasting and not (launch.has_external or model.leaves_records or model.changes_gradients)
        is_whole = len(scalars.arguments) == sum(map(ledger.holds, args))
        if is_plain and is_whole and Forward.of(twin, is_taped=True).choice.is_ours:
            self._families[key] = _Family(launch, scalars, [])

    def take(self, key: Hashable, args: tuple) -> Launch | None:
        if (family := self._families.get(key)) is None:
            return None
        first, scalars, slots = family
        if self._taken[key] == len(slots):
            slots.append(first.with_own_scalars(scalars))
        slot = slots[self._taken[key]]
        self._taken[key] += 1
        assert slot.scalars
        slot.scalars.clear()
        slot.scalars.set_arguments({param: first.instance.trace.scalars[param](args) for param in scalars.arguments})
        return slot
