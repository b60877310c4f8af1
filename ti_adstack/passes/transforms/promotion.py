"""Keeps an element that a loop reads and writes in a carried value, so that its history is a stack like any other.

    loop: x[i] = f(x[i])   ->   v = x[i]; loop: v = f(v); x[i] = v

Left in memory, its value on every trip would have to be recorded for every iteration at once.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

from ti_adstack.ir import recipes
from ti_adstack.ir.nodes import Buffer, Op, Program, Region, Space, Value, const
from ti_adstack.ir.ops import Accumulate, Custom, If, Load, Loop, Parallel, Store
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.passes.analysis import accesses, dependence
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.transforms.cleanup import simplify

Element = tuple[Buffer, tuple[Value, ...]]

_MOST_ELEMENTS = 16  # of one buffer, which are compared in pairs


def promote_elements(program: Program) -> Program:
    if not any(isinstance(op, Loop) for op in program.body.walk()):
        return program
    intervals = Intervals(Affine(program))
    found = {
        op: elements
        for op in intervals.affine.around
        if isinstance(op, Loop) and (elements := _elements(op, intervals))
    }
    return simplify(_Promotion(found).run(program)) if found else program


def _elements(loop: Op, intervals: Intervals) -> list[Element]:
    affine, by_buffer = intervals.affine, defaultdict[Buffer, list[Op]](list)
    for op in loop.nested():
        if op.buffer in affine.written[loop]:
            by_buffer[op.buffer].append(op)
    found: list[Element] = []
    for buffer, ops in by_buffer.items():
        one_each = {tuple(op.indices): accesses.access_of(op, affine) for op in ops}
        is_fixed = all(value.depth < loop.body.params[0].depth for index in one_each for value in index)
        if is_fixed and len(one_each) <= _MOST_ELEMENTS and _is_plain_state(ops, affine):
            pairs, outer = itertools.combinations(one_each.values(), 2), affine.counters_around(loop)
            are_apart = not any(dependence.distance(a, b, None, outer, intervals) for a, b in pairs)
            if are_apart and not _is_shared(list(one_each.values()), affine.around[ops[0]][0], intervals):
                found += [(buffer, index) for index in one_each]
    return found


def _is_plain_state(ops: Sequence[Op], affine: Affine) -> bool:
    buffer = ops[0].buffer
    is_dense = buffer.space is Space.ARRAY or buffer.layout is not None
    is_plain = all(isinstance(op, (Store, Accumulate)) or (isinstance(op, Load) and not op.detached) for op in ops)
    in_rule = any(isinstance(outer, Custom) for op in ops for outer in affine.around[op])
    return is_dense and is_plain and not in_rule and not buffer.is_gradient and any(isinstance(op, Load) for op in ops)


def _is_shared(elements: Sequence[accesses.Access], task: Op, intervals: Intervals) -> bool:
    if not isinstance(task, Parallel):
        return False
    others = accesses.grouped(
        (op for op in task.nested() if op.buffer is elements[0].buffer), intervals.affine, intervals
    )
    return any(dependence.meet_across(a, b, task.body.params, intervals) for a in elements for b in others)


class _Promotion(Rewriter):
    def __init__(self, found: dict[Loop, list[Element]]) -> None:
        super().__init__()
        self.found = found
        self.held: dict[Element, Value] = {}

    def visit(self, op: Op) -> Sequence[Value]:
        element = op.buffer and (op.buffer, tuple(op.indices))
        if element not in self.held:
            return super().visit(op)
        if isinstance(op, Load):
            return [self.held[element]]
        value = self[op.args[-1]]
        if op.buffer.type.is_float and op.buffer.grad is None:
            value = self.b.detach(value)
        self.held[element] = value if isinstance(op, Store) else self.b.add(self.held[element], value)
        return ()

    def visit_if(self, op: If) -> Sequence[Value]:
        before = list(self.held.values())
        then, otherwise = (self.carrying(region, before) for region in op.regions)
        return self.without_held(self.b.branch(self[op.args[0]], then, otherwise))

    def visit_loop(self, op: Loop) -> Sequence[Value]:
        """The loop might not have run, so the load and the store around it check their bounds."""
        b, new = self.b, [element for element in self.found.get(op, ()) if element not in self.held]
        if not new and not self.held:
            return self.copy(op)
        for element in new:
            self.held[element] = self.in_bounds(element, b.load)
        trips, *inits = self.map(op.args)

        def body(trip: Value, *carried: Value) -> Sequence[Value]:
            for (buffer, _), value in zip(self.held, carried[len(inits) :], strict=True):
                value.name = buffer.name
            return self.carrying(op.body, carried[len(inits) :], [trip, *carried[: len(inits)]])()

        results = self.without_held(b.loop(trips, [*inits, *self.held.values()], body, op))
        for element in new:
            last = self.held.pop(element)
            self.in_bounds(element, lambda buffer, index, last=last: b.store(buffer, index, last))
        return results

    def carrying(
        self, region: Region, held: Sequence[Value], params: Sequence[Value] = ()
    ) -> Callable[[], list[Value]]:
        def run() -> list[Value]:
            self.held = dict(zip(self.held, held, strict=True))
            return [*self.inline(region, params), *self.held.values()]

        return run

    def without_held(self, results: Sequence[Value]) -> Sequence[Value]:
        count = len(results) - len(self.held)
        self.held = dict(zip(self.held, results[count:], strict=True))
        return results[:count]

    def in_bounds(self, element: Element, act: Callable[..., Value | None]) -> Value:
        buffer, index, zero = element[0], self.map(element[1]), const(element[0].type, 0)
        return self.b.branch(
            recipes.in_bounds(self.b, buffer, index), lambda: [act(buffer, index) or zero], lambda: [zero]
        )[0]
