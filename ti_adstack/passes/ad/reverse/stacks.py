"""The adjoint of a loop that runs its trips last to first.

    loop t carry c: c = f(c)   ->   loop t: stack[t] = c; c = f(c)
                                    loop t reversed: c = stack[t]; replay f, sweep f

With checkpoints, the stack holds the state at the start of each block of trips, and each block is a loop of its own.
"""

import dataclasses
from collections.abc import Callable, Sequence

from ti_adstack.ir import recipes
from ti_adstack.ir.nodes import TRUE, Buffer, Const, Param, Space, Value, const, i32
from ti_adstack.ir.ops import Fault, Loop
from ti_adstack.ir.types import I32
from ti_adstack.passes.ad.reverse.state import Sweep
from ti_adstack.passes.ad.reverse.totals import Totals
from ti_adstack.passes.transforms.faults import ENDLESS
from ti_adstack.passes.transforms.replay import copy_counting

_OUTGROWN = Fault("limit", "this loop ran more trips in the backward pass than were counted for it.")


@dataclasses.dataclass(frozen=True)
class Stack:
    """`levels` stacks of `capacity` entries serve `capacity ** levels` trips."""

    capacity: Param
    levels: int = 1


def new_capacity() -> Param:
    return Param(I32, "capacity")


class StackedLoop:
    def __init__(self, sweep: Sweep, loop: Loop, stack: Stack | None) -> None:
        self.sweep, self.b, self.loop, self.stack = sweep, sweep.b, loop, stack
        self.inits = sweep.primal.map(loop.args[1:])
        self.active = [
            k for k, param in enumerate(loop.body.params[1:]) if {param, loop.results[k]} & sweep.activity.values
        ]
        self.totals = Totals(sweep, loop)
        self.count: Value = i32(0)
        self.buffers: list[Buffer] = []

    def forward(self) -> list[Value]:
        b, primal, trips = self.b, self.sweep.primal, self.sweep.primal[self.loop.args[0]]
        if not self.stack or self.stack.levels > 1:
            results, self.count = copy_counting(primal, self.loop, trips)
            if self.stack and self.loop.guarded and self.loop.source and self.loop.source.keyword == "while":
                b.check(b.not_(results[0]), ENDLESS)  # its trips may never have been counted
            return results
        # A constant count is its own capacity. Any other was measured, and is not taken on trust.
        is_fixed = isinstance(self.loop.args[0], Const) and not self.loop.guarded
        allowed = trips if is_fixed else b.min(trips, self.stack.capacity)
        self.buffers = self._new_buffers()
        results, self.count = copy_counting(
            primal, self.loop, allowed, lambda t, state: self._push(self.buffers, t, state)
        )
        stopped = b.not_(results[0]) if self.loop.guarded else b.le(trips, 0)
        b.check(b.or_(b.le(trips, self.count), stopped), _OUTGROWN)
        return results

    def backward(self, seeds: Sequence[Value | None]) -> list[tuple[Value, Value | None]]:
        carried = [seeds[k] or const(self.inits[k].type, 0) for k in self.active] + self.totals.zeros
        if self.stack and self.stack.levels > 1:
            carried = self._blocks(self.stack.levels, i32(0), self._clamped_count(self.stack), self.inits, carried)
        else:
            carried = self._reverse(i32(0), self.count, self.buffers, carried)
        inits = [(self.loop.args[k + 1], adjoint) for k, adjoint in zip(self.active, carried, strict=False)]
        return [*inits, *self.totals.paired(carried[len(self.active) :])]

    def _reverse(self, start: Value, count: Value, buffers: list[Buffer], carried: Sequence[Value]) -> list[Value]:
        def trip(step: Value, *carried: Value) -> list[Value]:
            seeds = dict(zip(self.active, carried, strict=False))
            state = self._pop(buffers, step) if buffers else self.inits
            params = [self.b.add(step, start), *self._running(state)]
            adjoints = self.sweep.region(self.loop.body, params, [seeds.get(k) for k in range(len(state))])
            earlier = [adjoints.get(self.loop.body.params[k + 1]) or const(seed.type, 0) for k, seed in seeds.items()]
            return earlier + self.totals.plus(carried[len(seeds) :], adjoints)

        return self._loop(count, carried, trip, reverse=True)

    def _blocks(
        self, level: int, start: Value, count: Value, state: Sequence[Value], carried: Sequence[Value]
    ) -> list[Value]:
        b, buffers, size = self.b, self._new_buffers(), self._block_size(level)
        blocks = recipes.ceil_div(b, count, size) if level > 1 else count

        def save(block: Value, *state: Value) -> list[Value]:
            self._push(buffers, block, state)
            first = b.add(start, b.mul(block, size))
            if level == 1:
                return self._advance(first, state)
            trips = b.select(b.lt(b.add(block, 1), blocks), size, 0)
            return self._loop(trips, state, lambda step, *inner: self._advance(b.add(step, first), inner))

        def restore(block: Value, *carried: Value) -> list[Value]:
            done = b.mul(block, size)
            trips = b.min(size, b.sub(count, done))
            return self._blocks(level - 1, b.add(start, done), trips, self._pop(buffers, block), carried)

        self._loop(blocks, state, save)
        return (
            self._reverse(start, count, buffers, carried) if level == 1 else self._loop(blocks, carried, restore, True)
        )

    def _block_size(self, level: int) -> Value:
        assert self.stack
        return recipes.power(self.b, self.stack.capacity, i32(level - 1))

    def _clamped_count(self, stack: Stack) -> Value:
        b = self.b
        fits = b.le(recipes.ceil_div(b, self.count, self._block_size(stack.levels)), stack.capacity)
        b.check(fits, _OUTGROWN)
        return b.select(fits, self.count, 0)

    def _advance(self, trip: Value, state: Sequence[Value]) -> list[Value]:
        return self.sweep.primal.inline(self.loop.body, [trip, *self._running(state)])

    def _running(self, state: Sequence[Value]) -> Sequence[Value]:
        return [TRUE, *state[1:]] if self.loop.guarded else state

    def _loop(
        self, trips: Value, inits: Sequence[Value], body: Callable[..., list[Value]], reverse: bool = False
    ) -> list[Value]:
        self.b.where = self.loop.where
        return self.b.loop(trips, inits, body, Loop(self.loop.source, reverse=reverse), self.sweep.gradients)

    def _new_buffers(self) -> list[Buffer]:
        """One for every carried value. Those that are never read go with the dead code."""
        assert self.stack
        shape = (self.stack.capacity,)
        return [
            Buffer(f"{p.name or 'local'}.stack", p.type, shape, Space.STACK, handle=self.loop)
            for p in self.loop.body.params[1:]
        ]

    def _push(self, buffers: Sequence[Buffer], position: Value, state: Sequence[Value]) -> None:
        for buffer, value in zip(buffers, state, strict=True):
            self.b.store(buffer, [position], value)

    def _pop(self, buffers: Sequence[Buffer], position: Value) -> list[Value]:
        return [self.b.load(buffer, [position]) for buffer in buffers]
