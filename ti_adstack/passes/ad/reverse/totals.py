"""The adjoints of the values that a loop reads from outside, which collect a term from every trip."""

from collections.abc import Mapping, Sequence

from ti_adstack.ir.nodes import Const, Op, Value, const
from ti_adstack.passes.ad.reverse.state import Sweep

# So few terms lose no more than a unit in the sixth digit when they are added in f32.
_FEW_TRIPS = 16


class Totals:
    def __init__(self, sweep: Sweep, loop: Op) -> None:
        self.b, self.free = sweep.b, sweep.free(loop)
        trips = loop.args[0]
        is_short = isinstance(trips, Const) and trips.value <= _FEW_TRIPS
        self.zeros: list[Value] = [const(value.type if is_short else sweep.wide(value.type), 0) for value in self.free]

    def plus(self, totals: Sequence[Value], adjoints: Mapping[Value, Value]) -> list[Value]:
        return [
            self.b.add(total, self.b.cast(adjoints[value], total.type)) if value in adjoints else total
            for value, total in zip(self.free, totals, strict=True)
        ]

    def paired(self, totals: Sequence[Value]) -> list[tuple[Value, Value | None]]:
        return list(zip(self.free, totals, strict=True))
