"""Copies the computation of a program without its effects, which is how the adjoint gets the forward values back."""

import dataclasses
from collections.abc import Callable, Sequence

from ti_adstack.ir.nodes import Op, Space, Value, const, i32
from ti_adstack.ir.ops import Custom, KnownRule, Load, Loop, result_of
from ti_adstack.ir.rewriter import Rewriter


class Replay(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if isinstance(op, Custom) and op.rule is KnownRule.READ_BACK:
            self.values.update(dict.fromkeys(op.args[:-1], self[op.args[-1]]))
        # Whatever the adjoint needs of an effect's result was recorded, so these zeros reach only dead code.
        return [const(result.type, 0) for result in op.results] if op.has_effect else super().visit(op)

    def visit_custom(self, op: Custom) -> Sequence[Value]:
        return self.map(op.args[-len(op.results) :])

    def written_in(self, op: Op) -> frozenset:
        return frozenset()


class DifferentiableReplay(Replay):
    """Its values have the derivatives of the originals, as well as their bits."""

    def visit(self, op: Op) -> Sequence[Value]:
        if isinstance(op, Custom) and op.rule is KnownRule.READ_BACK:
            load = result_of(self[op.args[-1]], Load)
            assert load
            self.values[op.args[-1]] = self.b.load(load.buffer, load.args)  # no longer detached
        return super().visit(op)

    def visit_custom(self, op: Custom) -> Sequence[Value]:
        load = result_of(op.args[-1], Load)
        if op.rule is KnownRule.IDENTITY and load and load.buffer.space is Space.RECORD:
            return super().visit_custom(op)  # the element that it was recorded from has changed since
        # The splits of a decomposition reach the values of the forward pass, but not those of the adjoint.
        like, types = dataclasses.replace(op, is_followed=False), [result.type for result in op.results]
        plain = Rewriter(self.b)
        plain.values = self.values
        return self.b.op(like, self.map(op.args), types, plain.copy_regions(op))


def copy_counting(
    rewriter: Rewriter, loop: Loop, trips: Value, before_trip: Callable[[Value, Sequence[Value]], None] | None = None
) -> tuple[list[Value], Value]:
    """A copy of `loop` that runs at most `trips` times: its results, and how often it did run."""
    b = rewriter.b

    def body(trip: Value, *carried: Value) -> list[Value]:
        if before_trip:
            before_trip(trip, carried[:-1])
        return [*rewriter.inline(loop.body, [trip, *carried[:-1]]), b.add(trip, 1)]

    like = Loop(loop.source, loop.guarded, interleaved=loop.interleaved)
    *results, count = b.loop(trips, [*rewriter.map(loop.args[1:]), i32(0)], body, like, rewriter.written_in(loop))
    return results, count if loop.guarded else b.max(trips, 0)
