"""The adjoint of a loop whose carried values are independent reductions. It needs no stack.

The adjoint of a reduction after trip t is that of its result times the slopes of all later trips. For a sum, each
slope is one. Otherwise a first pass finds the last trip with a zero slope, before which the adjoint is zero, and the
product of the slopes since. The second pass divides that product by one slope after another. None of those is zero,
and the product is a mantissa with an exponent of its own, so it cannot underflow.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ti_adstack.ir import recipes
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Value, const, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Loop
from ti_adstack.passes.ad.reverse.state import Sweep
from ti_adstack.passes.ad.reverse.totals import Totals
from ti_adstack.passes.analysis.recurrences import Slope
from ti_adstack.passes.transforms.faults import ENDLESS


class _Later(NamedTuple):
    """The product of the slopes of later trips."""

    last_break: Value  # the last trip whose slope is zero or not finite; -1 if there is none
    before_break: Value  # the product for trips before that one: zero, or not finite
    mantissa: Value
    exponent: Value


def backward(sweep: Sweep, loop: Loop, seeds: Sequence[Value | None]) -> list[tuple[Value, Value | None]]:
    b, totals, inits = sweep.b, Totals(sweep, loop), sweep.primal.map(loop.args[1:])
    kinds = {param.index - 1: kind for param, kind in (sweep.plans[loop].reductions or {}).items()}
    probed = [k for k, kind in kinds.items() if kind > Slope.SUM and seeds[k]]
    whole = dict(zip(probed, _first_pass(sweep, loop, probed), strict=True))
    products = [k for k in probed if kinds[k] is Slope.PRODUCT]

    def seed(k: int, trip: Value, later: dict[int, _Later]) -> Value | None:
        given = seeds[k]
        if given is None or k not in later:
            return given
        return (
            _times(b, given, trip, later[k]) if k in products else b.select(b.le(later[k].last_break, trip), given, 0)
        )

    def second_pass(trip: Value, *carried: Value) -> list[Value]:
        params, rest = [trip, *carried[: len(inits)]], iter(carried[len(inits) :])
        later = dict(whole)
        for k, slope in zip(products, _slopes(sweep, loop, params, products), strict=True):
            later[k] = _without(b, whole[k]._replace(mantissa=next(rest), exponent=next(rest)), trip, slope)
        adjoints = sweep.region(loop.body, params, [seed(k, trip, later) for k in range(len(inits))])
        remaining = [value for k in products for value in later[k][2:]]
        return sweep.primal.map(loop.body.yields) + remaining + totals.plus(list(rest), adjoints)

    b.where = loop.where
    start = inits + [value for k in products for value in whole[k][2:]]
    ends = b.loop(sweep.primal[loop.args[0]], start + totals.zeros, second_pass, loop, sweep.gradients)
    if loop.guarded and loop.source and loop.source.keyword == "while" and not sweep.probing:
        b.check(b.not_(ends[0]), ENDLESS)
    return [(loop.args[k + 1], seed(k, i32(-1), whole)) for k in kinds] + totals.paired(ends[len(start) :])


def _slopes(sweep: Sweep, loop: Loop, params: Sequence[Value], wanted: Sequence[int]) -> list[Value]:
    """The derivative of the next value of each wanted reduction with respect to its last."""
    if not wanted:
        return []
    was_probing, sweep.probing = sweep.probing, True
    ones = [const(value.type, 1) if k in wanted else None for k, value in enumerate(loop.results)]
    adjoints = sweep.region(loop.body, params, ones)
    sweep.probing = was_probing
    return [adjoints.get(loop.body.params[k + 1]) or const(loop.results[k].type, 0) for k in wanted]


def _first_pass(sweep: Sweep, loop: Loop, wanted: Sequence[int]) -> list[_Later]:
    if not wanted:
        return []
    b, inits = sweep.b, sweep.primal.map(loop.args[1:])

    def grouped(carried: Sequence[Value]) -> list[_Later]:
        return [_Later(*carried[k : k + 4]) for k in range(len(inits), len(carried), 4)]

    def body(trip: Value, *carried: Value) -> list[Value]:
        slopes = _slopes(sweep, loop, [trip, *carried[: len(inits)]], wanted)
        grown = [_with(b, later, trip, slope) for later, slope in zip(grouped(carried), slopes, strict=True)]
        return sweep.primal.map(loop.body.yields) + [value for later in grown for value in later]

    empty = [_Later(i32(-1), const(inits[k].type, 1), const(sweep.wide(inits[k].type), 1), i32(0)) for k in wanted]
    start = inits + [value for later in empty for value in later]
    return grouped(b.loop(sweep.primal[loop.args[0]], start, body, loop, frozenset()))


def _with(b: Builder, later: _Later, trip: Value, slope: Value) -> _Later:
    is_regular = b.and_(b.ne(slope, 0), recipes.is_finite(b, slope))
    mantissa, exponent = _normalised(b, Operator.MUL, later, slope)
    return _Later(
        b.select(is_regular, later.last_break, trip),
        b.select(is_regular, later.before_break, slope),
        b.select(is_regular, mantissa, 1),
        b.select(is_regular, exponent, 0),
    )


def _without(b: Builder, later: _Later, trip: Value, slope: Value) -> _Later:
    counts = b.lt(later.last_break, trip)
    mantissa, exponent = _normalised(b, Operator.DIV, later, slope)
    return later._replace(
        mantissa=b.select(counts, mantissa, later.mantissa), exponent=b.select(counts, exponent, later.exponent)
    )


def _normalised(b: Builder, operation: Operator, later: _Later, slope: Value) -> tuple[Value, Value]:
    mantissa, exponent = recipes.frexp(b, b(operation, later.mantissa, b.cast(slope, later.mantissa.type)))
    return mantissa, b.add(later.exponent, exponent)


def _times(b: Builder, seed: Value, trip: Value, later: _Later) -> Value:
    product = recipes.ldexp(b, b.mul(b.cast(seed, later.mantissa.type), later.mantissa), later.exponent)
    return b.select(b.le(later.last_break, trip), b.cast(product, seed.type), b.scale(seed, later.before_break))
