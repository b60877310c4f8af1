"""Chooses which loop counter runs across the lanes of a vector, and how many lanes there are."""

import functools
import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from ti_adstack.backends.llvm import bundles
from ti_adstack.backends.llvm.addressing import is_large
from ti_adstack.backends.llvm.bundles import Bundle
from ti_adstack.ir import semantics
from ti_adstack.ir.nodes import Const, Op, Space, Value
from ti_adstack.ir.ops import Accumulate, Atomic, Load, Loop, Parallel, Print, Store, Svd
from ti_adstack.ir.types import F64
from ti_adstack.passes.analysis import dependence, flow
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.transforms.sums import PARTS, plain_sums

CACHE_LINE = 64  # bytes
WIDEST_STRIDE = 8  # that is loaded as one wide vector and shuffled
_WIDEST_OVERLAP = 5  # neighbours along a row of a stencil, whose additions are made as one
_MOST_LANES = 64
# Below each of these numbers of operations the width doubles, in a body with no loop and in one with loops.
_FLAT_BODIES, _NESTED_BODIES = (30, 80), (160, 500)
_LIGHT_BODY, _LONG_STREAM = 200, 1024  # operations, and iterations
_ONCE_A_VECTOR_PAYS_FOR = 70  # operations of a body that more lanes make longer to compile
_USUAL_TRIPS = 64
_FAR_APART = 256  # bytes

# For one element, in units of one vector operation.
_GATHER_COST, _TILE_COST = 1.5, 0.45


class Lanes(NamedTuple):
    counter: Value
    width: int
    is_long: bool  # a launch may run the body very often, and through much memory
    is_light: bool  # the body does little but move elements
    bundles: dict[Op, Bundle]


class LaneChooser:
    def __init__(self, intervals: Intervals, vector_bits: int) -> None:
        self.intervals, self.affine, self.vector_bits = intervals, intervals.affine, vector_bits
        self._groups = functools.cache(lambda region: list(bundles.find_groups(region, self.affine)))

    def choose(self, task: Op) -> dict[Op, Lanes]:
        """By loop: the parallel one itself, or the innermost ones that are maps and sums."""
        loops = [op for op in (task, *task.nested()) if isinstance(op, Loop)]
        options: list[dict[Op, Lanes]] = [
            {loop: lanes for loop in loops if self._is_map_or_sum(loop) and (lanes := self._lanes(loop, 0)).width > 1}
        ]
        if isinstance(task, Parallel) and not task.in_order:
            options += [{task: self._lanes(task, axis)} for axis in range(len(task.args))]
        return min(reversed(options), key=lambda option: self._cost(task, option))

    def can_tile(self, op: Op, counter: Value) -> bool:
        """Whether each lane walks along a row of its own, so that blocks of rows can be moved and transposed."""
        loop = next((outer for outer in reversed(self.affine.around[op]) if isinstance(outer, Loop)), None)
        if loop is None or not op.buffer.type.is_float or op.buffer.space is Space.STACK or op.args[0].type.bits != 32:
            return False
        trip, offset = loop.body.params[0], op.args[0]
        if self.affine.stride(offset, trip) != 1 or self.intervals.most_trips(trip) < 8:
            return False
        if any(atom is not trip and atom.depth >= trip.depth for atom in self.affine[offset].terms):
            return False
        across = self.affine.stride(offset, counter)
        if across is not None and 0 <= across <= WIDEST_STRIDE:
            return False
        if isinstance(op, Load):
            return op.buffer not in self.affine.written[loop]
        is_alone = all(isinstance(other, Accumulate) for other in loop.nested() if other.buffer is op.buffer)
        return isinstance(op, Accumulate) and op.exclusive and is_alone

    def is_scalar_stream(self, task: Op, vectorised: Collection[Op]) -> bool:
        """Whether a long loop with no lanes goes through much memory."""
        return any(
            op.buffer
            and is_large(op.buffer)
            and not any(outer in vectorised for outer in self.affine.around[op])
            and any(
                isinstance(c.op, Loop) and self.intervals.most_trips(c) >= _LONG_STREAM
                for c in self.affine.changes_with(op.args[0])
            )
            for op in task.nested()
            if op.writes
        )

    def operations(self, task: Op) -> int:
        """About how many one iteration runs."""
        counters = (self.affine.counters_around(op)[len(task.args) :] for op in task.nested())
        return max(sum(math.prod(map(self._trips, inner)) for inner in counters), 1)

    def likely_stride(self, op: Op, counter: Value) -> int | None:
        return 1 if op.buffer.space is Space.STACK else self.affine.likely_stride(op.args[0], counter)

    def _lanes(self, op: Op, axis: int) -> Lanes:
        ops, counter = list(op.nested()), op.body.params[axis]
        floats = Counter(
            inner.results[0].type is F64 for inner in ops if inner.results and inner.results[0].type.is_float
        )
        native = self.vector_bits // (64 if floats[True] > floats[False] else 32)
        narrow = Lanes(counter, native, False, False, self._bundles(op, counter, native))
        size = sum(self._weight(inner, narrow) for inner in ops)
        runs = math.prod(map(self.intervals.most_trips, (*self.affine.counters_around(op), *flow.indices_of(op))))
        is_long = runs >= _LONG_STREAM and any(inner.buffer and is_large(inner.buffer) for inner in ops)
        is_flat = not any(isinstance(inner, Loop) for inner in ops)
        # Several vectors at once hide the latency of what a loop carries, or its overhead, but cost compile time.
        limits = _NESTED_BODIES if not is_flat else _FLAT_BODIES if is_long else ()
        if is_flat and runs >= _LONG_STREAM and (once := sum(self._is_once_a_vector(inner, counter) for inner in ops)):
            largest = min(max(once * _ONCE_A_VECTOR_PAYS_FOR, _LIGHT_BODY), _NESTED_BODIES[1])
            limits = (_FLAT_BODIES[1], _LIGHT_BODY) if self.vector_bits >= 512 else (largest, largest)
        wanted = native * 2 ** sum(size < limit for limit in limits)
        if is_flat and is_long and size < _LIGHT_BODY:
            # Many streams evict each other, so each uses a whole cache line while it has it.
            wanted = max(wanted, native * 8 * CACHE_LINE // self.vector_bits)
        in_columns = sum(self._weight(inner, narrow) for inner in ops if self._goes_down_a_column(inner, counter))
        # Those move one lane at a time, so more lanes would only make more code.
        width = self._width(op, counter, native, native if is_flat and 2 * in_columns > size else wanted)
        found = narrow.bundles if width >= native else self._bundles(op, counter, width)
        return Lanes(counter, width, is_long, size < (_LIGHT_BODY if is_flat else _NESTED_BODIES[0]), found)

    def _is_once_a_vector(self, op: Op, counter: Value) -> bool:
        """Whether it is costly, and no more so for more lanes."""
        if op.operator in semantics.TRANSCENDENTAL:
            return counter not in self.affine.changes_with(op.results[0])
        return isinstance(op, (Accumulate, Atomic)) and self.likely_stride(op, counter) == 0

    def _width(self, op: Op, counter: Value, native: int, wanted: int) -> int:
        if _sums_floats(op):
            return PARTS
        ops, most, width = list(op.nested()), self.intervals.most_trips(counter), min(wanted, _MOST_LANES)
        if isinstance(op, Parallel) and any(inner.buffer and self.can_tile(inner, counter) for inner in ops):
            width = native  # more rows at once would compete for the same sets of the cache
        if self.vector_bits < 256 or (isinstance(op, Loop) and not isinstance(op.args[0], Const)):
            width = native  # masks would be expanded lane by lane, or mostly empty
        if any(inner.buffer and inner.buffer.space is Space.SCRATCH and not inner.writes for inner in ops):
            width = native  # it merges copies, in few trips
        for block in (self.affine.block_size(inner, counter) for inner in ops):
            width = math.gcd(width, block) if block % 8 == 0 else width  # a vector is to lie within one block
        while width > 1 and (width >= 2 * most or (width > native and most % width and most < 4 * width)):
            width //= 2
        return width

    def _bundles(self, loop: Op, counter: Value, width: int) -> dict[Op, Bundle]:
        found: dict[Op, Bundle] = {}
        for region in (region for op in (loop, *loop.nested()) for region in op.regions):
            for group in self._groups(region):
                first = next(iter(group))
                stride = self.likely_stride(first, counter)
                reach = _WIDEST_OVERLAP if stride == 1 and isinstance(first, Accumulate) else abs(stride or width)
                span = min(width, self.vector_bits // first.buffer.type.bits, reach)
                for bundle in bundles.split(group, span, lambda op: self.can_tile(op, counter)):
                    found.update(dict.fromkeys(bundle.positions, bundle))
        return found

    def _weight(self, op: Op, lanes: Lanes) -> float:
        """What one operation adds to the code."""
        if op.buffer:
            return self._access_cost(op, lanes)
        return 10 if op.operator in semantics.TRANSCENDENTAL else 500 if isinstance(op, Svd) else 1

    def _cost(self, task: Op, option: dict[Op, Lanes]) -> float:
        @functools.cache
        def runs(around: tuple[Op, ...]) -> tuple[Lanes | None, int]:
            lanes = next((option[outer] for outer in around if outer in option), None)
            trips = {index: self._trips(index) for outer in around for index in flow.indices_of(outer)}
            if lanes:
                trips[lanes.counter] = -(-trips[lanes.counter] // lanes.width)
            return lanes, math.prod(trips.values())

        total = 0.0
        for op in task.nested():
            lanes, count = runs(self.affine.around[op])
            cost = 10.0 if op.operator in semantics.TRANSCENDENTAL else 1.0
            if lanes:
                vectors = max(lanes.width * 32 / self.vector_bits, 1)
                cost = self._access_cost(op, lanes) if op.buffer else cost * vectors
            elif op in option:
                cost = 4 + 12 * len(op.results)  # summing the lanes
            total += cost * count
        return total

    def _access_cost(self, op: Op, lanes: Lanes) -> float:
        """Its share of its bundle's."""
        width, stride = lanes.width, self.likely_stride(op, lanes.counter)
        count = len(lanes.bundles[op].positions) if op in lanes.bundles else 1
        vectors = max(width * max(op.buffer.type.bits, 32) / self.vector_bits, 1)
        if stride == 0:
            return vectors + 2 + 8 / count if isinstance(op, (Accumulate, Atomic)) else 1
        if stride is not None and 0 < stride <= WIDEST_STRIDE and _is_plain(op):
            return vectors * (stride / count + stride - 1) * (2 if isinstance(op, Accumulate) else 1)
        if self.can_tile(op, lanes.counter):
            return width * _TILE_COST
        is_far = self._goes_down_a_column(op, lanes.counter)
        return width * _GATHER_COST * (1 + is_far) / count + vectors * math.log2(count)

    def _goes_down_a_column(self, op: Op, counter: Value) -> bool:
        """Whether each lane takes a cache line of its own, often in the same few sets."""
        return bool(op.buffer) and abs(self.likely_stride(op, counter) or 0) * op.buffer.type.size > _FAR_APART

    def _trips(self, counter: Value) -> int:
        most = self.intervals.most_trips(counter)
        is_parallel = isinstance(counter.op, Parallel)
        return most if most < 2**30 else _USUAL_TRIPS * (16 if is_parallel else 1)

    def _is_map_or_sum(self, loop: Loop) -> bool:
        ops = list(loop.nested())
        if loop.guarded or any(
            isinstance(op, (Loop, Atomic, Print)) or (op.buffer and op.buffer.space is Space.STACK) for op in ops
        ):
            return False
        if len(plain_sums(loop)) < len(loop.results) or (_sums_floats(loop) and not loop.interleaved):
            return False
        return loop.independent or dependence.trips_are_independent(loop, self.intervals)


def _is_plain(op: Op) -> bool:
    return isinstance(op, (Load, Store)) or (isinstance(op, Accumulate) and op.exclusive)


def _sums_floats(op: Op) -> bool:
    return any(result.type.is_float for result in op.results)
