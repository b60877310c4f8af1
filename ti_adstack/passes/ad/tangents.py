"""Copies a program, and computes beside some of its values their tangents along a few directions.

y = f(x)               ->   y = f(x); dy = dx * f'(x)
if c: ... yield y      ->   if c: ... yield y, dy
loop carry v: ...      ->   loop carry v, dv: ...

Tangents stay in registers.
"""

from collections.abc import Hashable, Mapping, Sequence

from ti_adstack.ir.formulas import Formula
from ti_adstack.ir.nodes import Region, Value, const
from ti_adstack.ir.ops import Custom, If, KnownRule, Loop, Scalar
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.passes.ad import rules

Slots = list[tuple[int, Hashable]]  # positions among some values, each with a direction


class Tangents(Rewriter):
    """A subclass puts the seeds into `tangents`, as it visits the operations that define them."""

    def __init__(self, moving: Mapping[Hashable, set[Value]], differential: type[Formula]) -> None:
        """`moving` has the values that get a tangent along each direction. `differential` multiplies by slopes."""
        super().__init__()
        self.moving, self.differential = moving, differential
        self.tangents: dict[tuple[Value, Hashable], Value] = {}

    def tangent(self, value: Value, direction: Hashable) -> Value:
        return self.tangents.get((value, direction)) or const(value.type, 0)

    def slots(self, values: Sequence[Value]) -> Slots:
        return [(k, way) for k, value in enumerate(values) for way, moving in self.moving.items() if value in moving]

    def operand(self, value: Value) -> Value:
        """What the slopes are computed from."""
        return value

    def visit_scalar(self, op: Scalar) -> Sequence[Value]:
        b, [result], copies = self.b, op.results, self.copy(op)
        for _, direction in self.slots(op.results):
            values = [self.operand(value) for value in (*self.map(op.args), *copies)]
            terms = [
                b.cast(rules.apply(op, position, self.differential(b, tangent), values), result.type)
                for position, operand in rules.differentiable_operands(op)
                if (tangent := self.tangents.get((operand, direction)))
            ]
            self.tangents[result, direction] = b.sum(terms or [const(result.type, 0)])
        return copies

    def visit_custom(self, op: Custom) -> Sequence[Value]:
        if op.rule is KnownRule.IDENTITY:
            for _, direction in self.slots(op.results):
                self.tangents[op.results[0], direction] = self.tangent(op.args[0], direction)
        return self.copy(op)

    def visit_if(self, op: If) -> Sequence[Value]:
        slots, (then, otherwise) = self.slots(op.results), op.regions
        results = self.b.branch(self[op.args[0]], lambda: self._run(then, slots), lambda: self._run(otherwise, slots))
        return self._unpack(op.results, slots, results)

    def visit_loop(self, op: Loop) -> Sequence[Value]:
        params = op.body.params[1:]
        slots = list(dict.fromkeys(self.slots(params) + self.slots(op.results)))

        def body(trip: Value, *carried: Value) -> list[Value]:
            return self._run(op.body, slots, [trip, *self._unpack(params, slots, carried)])

        results = self.b.loop(self[op.args[0]], self._pack(op.args[1:], slots), body, op)
        return self._unpack(op.results, slots, results)

    def _run(self, region: Region, slots: Slots, params: Sequence[Value] = ()) -> list[Value]:
        self.inline(region, params)
        return self._pack(region.yields, slots)

    def _pack(self, values: Sequence[Value], slots: Slots) -> list[Value]:
        return [*self.map(values), *(self.tangent(values[k], direction) for k, direction in slots)]

    def _unpack(self, values: Sequence[Value], slots: Slots, packed: Sequence[Value]) -> Sequence[Value]:
        for (k, direction), tangent in zip(slots, packed[len(values) :], strict=True):
            self.tangents[values[k], direction] = tangent
        return packed[: len(values)]
