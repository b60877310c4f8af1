"""The adjoints of the values that a loop reads from outside, which collect a term from every trip."""

from collections.abc import Mapping, Sequence

from ti_adstack.ir import recipes
from ti_adstack.ir.nodes import Const, Op, Value, const
from ti_adstack.ir.types import F32
from ti_adstack.passes.ad.reverse.state import Sweep

# So few terms lose no more than a unit in the sixth digit when they are added in f32.
_FEW_TRIPS = 16


class Totals:
    def __init__(self, sweep: Sweep, loop: Op) -> None:
        self.b, self.free = sweep.b, sweep.free(loop)
        trips = loop.args[0]
        is_short = isinstance(trips, Const) and trips.value <= _FEW_TRIPS
        self._compensated = [value for value in self.free if sweep.compensates and value.type is F32 and not is_short]
        types = [v.type if is_short or v in self._compensated else sweep.wide(v.type) for v in self.free]
        # The totals, and then the rounding errors of those that are compensated.
        self.zeros: list[Value] = [const(type, 0) for type in [*types, *[F32] * len(self._compensated)]]

    def plus(self, carried: Sequence[Value], adjoints: Mapping[Value, Value]) -> list[Value]:
        b, totals = self.b, dict(zip(self.free, carried, strict=False))
        errors = dict(zip(self._compensated, carried[len(totals) :], strict=True))
        for value in filter(adjoints.__contains__, self.free):
            before, term = totals[value], b.cast(adjoints[value], totals[value].type)
            term = b.sub(term, errors[value]) if value in errors else term
            totals[value] = b.add(before, term)
            if value in errors:  # Kahan's method. An infinite total must not turn into a NaN.
                error = b.sub(b.sub(totals[value], before), term)
                errors[value] = b.select(recipes.is_finite(b, error), error, 0)
        return [*totals.values(), *errors.values()]

    def paired(self, carried: Sequence[Value]) -> list[tuple[Value, Value | None]]:
        return list(zip(self.free, carried, strict=False))
