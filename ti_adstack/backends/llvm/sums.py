"""The parts of an interleaved sum, added in the same order whichever loop runs across the lanes."""

from ti_adstack.backends.llvm.text import Function, Operand, constant
from ti_adstack.passes.transforms.sums import PARTS


def empty_part(element: str, lanes: int) -> Operand:
    """Adding it changes nothing, not even the sign of a zero."""
    return constant(element, -0.0, lanes)


def by_halves(f: Function, parts: Operand) -> Operand:
    """The sum of the lanes."""
    while parts.lanes > 1:
        halves = [f.shuffle(parts, parts, range(start, start + parts.lanes // 2)) for start in (0, parts.lanes // 2)]
        parts = f.add(*halves)
    return f.extract(parts, constant("i32", 0))


class Parts:
    """In memory, for a loop that runs one trip at a time. Each part is a scalar, or has a lane for each iteration."""

    def __init__(self, f: Function, element: str, lanes: int) -> None:
        self.f, self.lanes = f, lanes
        self.memory = f.allocate(element, PARTS * max(lanes, 1))
        for trip in range(PARTS):
            self.store(constant("i32", trip), empty_part(element, lanes))

    def load(self, trip: Operand) -> Operand:
        return self.f.load(self._slot(trip), self.lanes)

    def store(self, trip: Operand, part: Operand) -> None:
        self.f.store(self._slot(trip), part)

    def total(self) -> Operand:
        parts = [self.load(constant("i32", trip)) for trip in range(PARTS)]
        while half := len(parts) // 2:
            parts = [self.f.add(low, high) for low, high in zip(parts[:half], parts[half:], strict=True)]
        return parts[0]

    def _slot(self, trip: Operand) -> Operand:
        return self.f.offset(
            self.memory, self.f.binary("mul", self.f.binary("and", trip, PARTS - 1), max(self.lanes, 1))
        )
