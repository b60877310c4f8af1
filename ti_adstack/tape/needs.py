"""What the adjoints of the steps so far will read."""

from collections.abc import Mapping, Sequence

from ti_adstack.memory.parts import BoxSet, Part
from ti_adstack.memory.stores import Store
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.combs import Comb


class Needs:
    """Boxes, and for a store that has only been needed in combs of one period, their remainders too."""

    def __init__(self) -> None:
        self.boxes = BoxSet()
        self._periods: dict[Store, tuple[int, int] | None] = {}  # with their axes
        self._remainders = BoxSet()

    def add(self, parts: Sequence[Part], combs: Mapping[Store, Comb]) -> None:
        self.boxes.add(parts)
        for store, _, _ in parts:
            comb = combs.get(store)
            if comb and self._periods.setdefault(store, comb[:2]) == comb[:2]:
                self._remainders.add((store, box, None) for box in comb.remainders())
            else:
                self._periods[store] = None

    def take(self, store: Store, box: Box, comb: Comb | None) -> list[Box]:
        """What a write within both `box` and `comb` may destroy, which then leaves the boxes."""
        if (
            comb
            and self._periods.get(store) == comb[:2]
            and not any(self._remainders.inside(store, part) for part in comb.remainders())
        ):
            return []
        return self.boxes.take(store, box)
