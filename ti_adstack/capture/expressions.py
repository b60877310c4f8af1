"""Evaluates the expressions of a trace, turning every vector and matrix into its scalars."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ti_adstack.capture import debugging, trace
from ti_adstack.capture.arithmetic import Arithmetic
from ti_adstack.ir import recipes, types
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import FALSE, Buffer, Const, Space, Value, const, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Cell, CellAction, Foreign, Random
from ti_adstack.ir.types import BOOL, I32


class Scalars(NamedTuple):
    shape: trace.Shape
    values: Sequence[Value]


class Reference(NamedTuple):
    """Components of a local, or of one element of a field or array. `positions` are row-major and may vary."""

    root: trace.Variable | trace.Global
    element: Sequence[Value]
    shape: trace.Shape
    positions: Sequence[Value]


class SharedLocalError(Exception):
    """A parallel loop does more to an outer local than add to it."""


class Expressions:
    def __init__(self, source: trace.Trace, aliases: Mapping[Buffer, Buffer]) -> None:
        self.source, self.aliases = source, aliases
        self.b = Builder(source.where)
        self.arithmetic = Arithmetic(self.b, source)
        self.cast = self.arithmetic.cast
        self.locals: dict[trace.Variable, Scalars] = {}
        self.summed: set[trace.Variable] = set()  # outer locals, inside a parallel loop
        self.stopped: frozenset[Buffer] = frozenset()
        self.evaluated: dict[trace.Node, Scalars] = {}  # within the current statement

    def scalar(self, node: trace.Node) -> Value:
        return self.evaluate(node).values[0]

    def flat(self, nodes: Sequence[trace.Node]) -> list[Value]:
        return [value for node in nodes for value in self.evaluate(node).values]

    def indices(self, nodes: Sequence[trace.Node]) -> list[Value]:
        return [recipes.as_index(self.b, value) for value in self.flat(nodes)]

    def evaluate(self, node: trace.Node) -> Scalars:
        if node not in self.evaluated:
            self.evaluated[node] = self._evaluate(node)
        return self.evaluated[node]

    def _evaluate(self, node: trace.Node) -> Scalars:
        b = self.b
        match node:
            case trace.Known():
                return Scalars((), [node.value])
            case trace.Variable():
                if node in self.summed:
                    raise SharedLocalError
                return self.locals[node]
            case trace.Apply():
                return self._apply(node)
            case trace.Tensor():
                return Scalars(node.shape, [self.cast(value, node.type) for value in self.flat(node.elements)])
            case trace.Subscript():
                reference = self.reference(node)
                if reference.root in self.summed:
                    raise SharedLocalError
                return Scalars(reference.shape, [self._read(reference, position) for position in reference.positions])
            case trace.Atomic():
                return self._atomic(node)
            case trace.Random():
                return Scalars((), b.op(Random(), [], [node.type]))
            case trace.CellCall():
                return Scalars((), [self._cell_call(node)])
        assert isinstance(node, trace.Foreign)
        b.where = node.where
        return Scalars(node.shape, b.op(Foreign(node.construct), [], [node.type] * math.prod(node.shape)))

    def _apply(self, node: trace.Apply) -> Scalars:
        if node.operation == "ifte":
            condition, then, otherwise = node.operands
            return self._lazily(self.b.cast(self.scalar(condition), BOOL), then, otherwise)
        if node.operation in ("logical_and", "logical_or") and not (left := self.evaluate(node.operands[0])).shape:
            arms = node.operands[::-1] if node.operation == "logical_and" else node.operands
            first, second = arms
            return self._lazily(self.b.cast(left.values[0], BOOL), first, second, node.operation == "logical_and")
        operands = [self.evaluate(operand) for operand in node.operands]
        shape = max(operand.shape for operand in operands)
        self.b.where = node.where
        rows = zip(*(_broadcast(operand, shape) for operand in operands), strict=True)
        return Scalars(shape, [self.arithmetic.apply(node, row, not shape) for row in rows])

    def _lazily(self, condition: Value, then: trace.Node, otherwise: trace.Node, is_swapped: bool = False) -> Scalars:
        """Only the chosen operand is evaluated. The other may index out of bounds.

        `is_swapped` says that `otherwise` was written first, which bears on the common type.
        """
        b, known = self.b, self.evaluated
        outcomes: list[Scalars] = []

        def arm(node: trace.Node) -> Sequence[Value]:
            self.evaluated = dict(known)
            outcomes.append(self.evaluate(node))
            return outcomes[-1].values

        arms = [b.region((), functools.partial(arm, node)) for node in (then, otherwise)]
        self.evaluated = known
        shape = max(outcome.shape for outcome in outcomes)
        type = types.promote(*(outcome.values[0].type for outcome in outcomes[:: -1 if is_swapped else 1]))
        # Each arm gives its own value and a filler for the other's, since the common type is known only now.
        first, second = (_broadcast(outcome, shape) for outcome in outcomes)
        if first[0].type is second[0].type:
            arms[0].yields, arms[1].yields = list(first), list(second)
            return Scalars(shape, b.join(condition, *arms))
        arms[0].yields = [*first, *(const(value.type, 0) for value in second)]
        arms[1].yields = [*(const(value.type, 0) for value in first), *second]
        both = [b.cast(value, type) for value in b.join(condition, *arms)]
        pairs = zip(both[: len(first)], both[len(first) :], strict=True)
        return Scalars(shape, [b.select(condition, x, y) for x, y in pairs])

    def _cell_call(self, node: trace.CellCall) -> Value:
        b, index = self.b, self.indices(node.indices)
        values = [b.cast(value, field.type) for value, field in zip(self.flat(node.values), node.fields, strict=False)]
        cell = Cell(CellAction(node.action), node.container, len(index), () if values else tuple(node.fields))
        [answer] = b.op(cell, [*index, *values], [I32])
        # Storing again what `append` stored gives its values a path for the gradient.
        for field, value in zip(node.fields, values, strict=False):
            fits = b.lt(answer, node.container.shape[-1])
            b.when(fits, functools.partial(b.store, field, [*index, answer], value))
        return b.cast(answer, BOOL) if node.action == "is_active" else answer

    # References

    def reference(self, node: trace.Node) -> Reference:
        b = self.b
        if not isinstance(node, trace.Subscript):
            if not isinstance(node, trace.Variable):
                held = trace.Variable()
                self.locals[held] = self.evaluate(node)
                node = held
            return _whole(node, (), self.locals[node].shape)
        groups = [self.indices(group) for group in node.groups]
        if isinstance(node.base, trace.Global):
            root, [index] = node.base, groups
            b.where = node.where
            index = [b.sub(i, offset) for i, offset in zip(index, root.offsets or [0] * len(index), strict=True)]
            if root.clamped:
                axes = zip(index, self._buffer(root, 0).shape, strict=False)
                index = [b.min(b.max(i, 0), b.sub(extent, 1)) for i, extent in axes]
            return _whole(root, index, root.element_shape)
        outer = self.reference(node.base)
        extents = [i32(extent) for extent in outer.shape]
        picked = [recipes.flat_index(b, group, extents) for group in groups]
        b.where = node.where
        if self.source.debug and not (isinstance(outer.root, trace.Global) and outer.root.clamped):
            for position in picked:
                debugging.check_component(b, position, outer.shape, len(outer.positions))
        if len(outer.positions) != self._size(outer.root) or not all(
            p is i32(k) for k, p in enumerate(outer.positions)
        ):
            picked = [recipes.choose(b, position, outer.positions) for position in picked]
        elif isinstance(outer.root, trace.Global) and outer.root.clamped:
            picked = [b.min(b.max(position, 0), len(outer.positions) - 1) for position in picked]
        return Reference(outer.root, outer.element, node.shape, picked)

    def _size(self, root: trace.Variable | trace.Global) -> int:
        return math.prod(root.element_shape if isinstance(root, trace.Global) else self.locals[root].shape)

    def _buffer(self, root: trace.Global, component: int) -> Buffer:
        buffer = root.buffers[component]
        return self.aliases.get(buffer, buffer)

    def _in_memory(
        self, reference: Reference, position: Value, act: Callable[[Buffer, Sequence[Value]], Value]
    ) -> Value:
        """Apply `act` to the memory of one component."""
        b, root = self.b, reference.root
        assert isinstance(root, trace.Global)
        if root.buffers[0].space is Space.ARRAY:
            shape = root.element_shape
            trailing = [b.floordiv(position, shape[1]), b.mod(position, shape[1])] if len(shape) == 2 else [position]
            return act(self._buffer(root, 0), [*reference.element, *trailing[: len(shape)]])

        def among(low: int, high: int) -> Sequence[Value]:
            if high - low == 1:
                return [act(self._buffer(root, low), reference.element)]
            middle = (low + high) // 2
            return b.branch(b.lt(position, middle), lambda: among(low, middle), lambda: among(middle, high))

        return among(0, len(root.buffers))[0]

    def _read(self, reference: Reference, position: Value) -> Value:
        if isinstance(reference.root, trace.Variable):
            values = self.locals[reference.root].values
            if isinstance(position, Const) and 0 <= position.value < len(values):
                return values[position.value]
            return recipes.choose(self.b, position, values)
        detached = reference.root.buffers[0] in self.stopped
        return self._in_memory(reference, position, lambda buffer, index: self.b.load(buffer, index, detached))

    def _write(self, reference: Reference, position: Value, value: Value) -> None:
        b, root = self.b, reference.root
        if isinstance(root, trace.Variable):
            shape, old = self.locals[root]
            value = self.cast(value, old[0].type)
            self.define(root, Scalars(shape, [b.select(b.eq(position, k), value, x) for k, x in enumerate(old)]))
            return

        def store(buffer: Buffer, index: Sequence[Value]) -> Value:
            b.store(buffer, index, self.cast(value, buffer.type))
            return i32(0)

        self._in_memory(reference, position, store)

    def define(self, variable: trace.Variable, content: Scalars) -> None:
        self.locals[variable] = content
        if variable.name:
            suffixes = itertools.product(*map(range, content.shape))
            for value, suffix in zip(content.values, suffixes, strict=True):
                if value.name is None and not isinstance(value, Const):
                    value.name = variable.name + (str(list(suffix)) if suffix else "")

    def assign(self, node: trace.Assign) -> None:
        b, target, content = self.b, node.target, self.evaluate(node.value)
        if (target.root if isinstance(target, trace.Subscript) else target) in self.summed:
            raise SharedLocalError
        if isinstance(target, trace.Variable):
            if old := self.locals.get(target):
                content = Scalars(old.shape, [self.cast(x, old.values[0].type) for x in _broadcast(content, old.shape)])
            self.define(target, content)
            return
        reference = self.reference(target)
        b.where = node.where
        for position, value in zip(reference.positions, _broadcast(content, reference.shape), strict=True):
            self._write(reference, position, value)

    def _atomic(self, node: trace.Atomic) -> Scalars:
        b, operands, reference = self.b, self.evaluate(node.operand), self.reference(node.target)
        operation = Operator.ADD if node.operation == "sub" else Operator(node.operation)
        if reference.root in self.summed and (operation is not Operator.ADD or node.result_used):
            raise SharedLocalError
        b.where = node.where

        def update(position: Value, operand: Value) -> Value:
            def converted(type: types.Type) -> Value:
                return b.neg(self.cast(operand, type)) if node.operation == "sub" else self.cast(operand, type)

            def in_memory(buffer: Buffer, index: Sequence[Value]) -> Value:
                if operation is Operator.ADD and not node.result_used:
                    b.accumulate(buffer, index, converted(buffer.type))
                    return const(buffer.type, 0)
                return b.atomic(operation, buffer, index, converted(buffer.type))

            if isinstance(reference.root, trace.Global):
                return self._in_memory(reference, position, in_memory)
            # Each component is updated from its own old value, so that a sum stays a sum under a run-time index.
            old, (shape, values) = self._read(reference, position), self.locals[reference.root]
            chosen, term = [b.eq(position, k) for k in range(len(values))], converted(old.type)
            if (
                node.quotation
                and not old.type.is_float
                and node.operation != "sub"
                and reference.root not in self.summed
            ):
                debugging.report_overflow(b, operation, old, term, node.quotation)
            new = [
                x if hit is FALSE else b.select(hit, self.arithmetic.binary(operation, x, term), x)
                for hit, x in zip(chosen, values, strict=True)
            ]
            self.define(reference.root, Scalars(shape, new))
            return old

        pairs = zip(reference.positions, _broadcast(operands, reference.shape), strict=True)
        return Scalars(reference.shape, [update(position, operand) for position, operand in pairs])


def _whole(root: trace.Variable | trace.Global, index: Sequence[Value], shape: trace.Shape) -> Reference:
    return Reference(root, index, shape, [i32(k) for k in range(math.prod(shape))])


def _broadcast(content: Scalars, shape: trace.Shape) -> Sequence[Value]:
    return content.values if content.shape else list(content.values) * math.prod(shape)
