"""Replaces each `Jacobian` by the arithmetic that computes it, innermost first.

Its region becomes a program of its own, in which only the inputs have gradients. That is differentiated like any other,
and the result is copied back. It has no stack, so it can be differentiated again in either mode.

Reverse mode serves a function with few outputs, unless it would need a stack, or would have to replay a draw or an
effect. Forward mode serves the rest.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Buffer, Const, Op, Param, Program, Region, Space, Value, const, free_values, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Custom, If, Jacobian, Load, Loop, Random
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.passes.ad.forward.decompositions import count_splits
from ti_adstack.passes.ad.forward.state import TangentDirection
from ti_adstack.passes.ad.forward.sweep import inline_with_tangents
from ti_adstack.passes.ad.plan import plan_loops
from ti_adstack.passes.ad.reverse.sweep import differentiate
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.spectral.factors import Factors, is_decomposition
from ti_adstack.passes.spectral.splitting import split_repeated_values
from ti_adstack.passes.transforms.cleanup import remove_dead_code

_POLYNOMIAL = (Operator.ADD, Operator.SUB, Operator.MUL, Operator.NEG)
_CHOICES = (Operator.SELECT, Operator.MIN, Operator.MAX)
_MOST_UNROLLED = 2000  # tangents; past this, compiling them would take longer than a loop is worth


def has_jacobians(program: Program) -> bool:
    return any(isinstance(op, Jacobian) for op in program.body.walk())


def expand_jacobians(program: Program, limit_size: Callable[[Program], Program]) -> Program:
    """Nested derivatives multiply in size, so each is shown to `limit_size`."""
    return remove_dead_code(_Expansion(program, limit_size).run(program)) if has_jacobians(program) else program


class _Expansion(Rewriter):
    def __init__(self, program: Program, limit_size: Callable[[Program], Program]) -> None:
        super().__init__()
        self.program, self.limit_size = program, limit_size

    def visit_jacobian(self, op: Jacobian) -> Sequence[Value]:
        outline = _Outline(op)
        program = Program(self.program.name, op.where or self.program.where, outline.b.finish())
        function = _Function(expand_jacobians(program, self.limit_size), outline.inputs, outline.outputs)
        given = dict(zip(function.inputs, self.map(op.args), strict=True))
        free: dict[Value, Value] = {param: self[value] for value, param in outline.free.items()}

        def copied(program: Program, seeds: Mapping[Buffer, Value]) -> dict[Buffer, Value]:
            copy = _CopyBack(self.b, {**given, **seeds}, outline.fields, function.is_spent)
            copy.values.update(free)
            copy.inline(self.limit_size(program).body)
            return copy.written

        if adjoint := function.adjoint():
            found = copied(function.program, {})
            for output, row in zip(function.outputs, function.slopes, strict=True):
                terms = copied(adjoint, {_grad(y): const(y.type, int(y is output)) for y in function.outputs})
                found.update({slope: terms[_grad(x)] for x, slope in row.items() if _grad(x) in terms})
        else:
            found = copied(function.tangents(), {})
        wanted = [*function.outputs, *(slope for row in function.slopes for slope in row.values())]
        return [found.get(buffer) or const(buffer.type, 0) for buffer in wanted]


class _Outline(Rewriter):
    """Builds a region as a program that loads each input from a buffer, and adds each output to one."""

    def __init__(self, op: Jacobian) -> None:
        super().__init__(Builder(op.where))
        b = self.b
        self.inputs, self.outputs = ([_cell(x) for x in values] for values in (op.body.params, op.body.yields))
        self.free = {value: Param(value.type, value.name or "free") for value in free_values(op)}
        self.values.update(self.free)
        # Each buffer that it reads has a twin with no gradient.
        loaded = dict.fromkeys(inner.buffer for inner in op.nested() if isinstance(inner, Load))
        self._twins = {buffer: dataclasses.replace(buffer, grad=None) for buffer in loaded}
        self.fields = {twin: buffer for buffer, twin in self._twins.items()}
        results = self.inline(op.body, [b.load(x, ()) for x in self.inputs])
        b.where = op.where
        for output, value in zip(self.outputs, results, strict=True):
            b.accumulate(output, (), value)

    def visit_load(self, op: Load) -> Sequence[Value]:
        return [self.b.load(self._twins[op.buffer], self.map(op.args), op.detached)]


class _Function:
    def __init__(self, program: Program, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        self.program, self.inputs, self.outputs = program, inputs, outputs
        self.slopes = [{x: Buffer("slope", x.type, (), Space.SCALAR) for x in inputs} for _ in outputs]
        entries = Factors(program, None).entries
        self._uses_vectors = bool(entries) and not Activity(program).values.isdisjoint(entries)
        # Vectors that are returned as they are have no derivative at repeated values. With no splits, that is a fault.
        is_split = self._uses_vectors and not any(op.writes and op.args[-1] in entries for op in program.body.ops)
        self._split = split_repeated_values(program, again=True) if is_split else program
        customs = (op for op in self._split.body.walk() if isinstance(op, Custom))
        self.is_spent = any(count_splits(op) and not op.is_smooth for op in customs)

    def adjoint(self) -> Program | None:
        """None if forward mode should serve."""
        if len(self.outputs) > 1 and 2 * len(self.outputs) > len(self.inputs):
            return None
        program = self._linearised() if self._uses_vectors else self.program
        activity = Activity(program)
        if any(isinstance(op, Random) or (op.has_effect and not op.writes) for op in activity.around):
            return None
        plans = plan_loops(activity, Intervals(Affine(program)), "auto", again=True)
        if any(plan.history for plan in plans.values()):
            return None
        adjoint = differentiate(program, activity, plans, {}, has_f64=False, again=True)
        chooses = any(isinstance(op, (If, Loop)) or op.operator in _CHOICES for op in activity.ops)
        return adjoint if chooses else _Unguarded(self.inputs).run(adjoint)

    def _linearised(self) -> Program:
        """It has the same adjoint, by way of the decompositions' tangents, which alone can be differentiated again."""
        b = Builder(self.program.where)
        moved = {x: b.load(x, ()) for x in self.inputs}
        _, [tangents] = self._with_tangents(b, [moved])
        for output, tangent in zip(self.outputs, tangents, strict=True):
            b.accumulate(output, (), tangent)
        return remove_dead_code(self.program.with_body(b.finish()))

    def tangents(self) -> Program:
        b, count = Builder(self.program.where), len(self.inputs)
        if count > 2 and count * len(Activity(self._split).values) > _MOST_UNROLLED:
            values, columns = self._in_a_loop(b)
        else:
            values, columns = self._with_tangents(b, [{x: const(x.type, 1)} for x in self.inputs])
        for k, output in enumerate(self.outputs):
            b.accumulate(output, (), values[k])
            for x, column in zip(self.inputs, columns, strict=True):
                b.accumulate(self.slopes[k][x], (), b.cast(column[k], x.type))
        return remove_dead_code(self.program.with_body(b.finish()))

    def _in_a_loop(self, b: Builder) -> tuple[list[Value], list[list[Value]]]:
        """A trip for each input. Every result is a sum with one term, so that the loop's adjoint needs no stack."""

        def body(trip: Value, *sums: Value) -> list[Value]:
            is_trip = [b.eq(trip, k) for k in range(len(self.inputs))]
            moved = {x: b.cast(hit, x.type) for x, hit in zip(self.inputs, is_trip, strict=True)}
            values, [tangents] = self._with_tangents(b, [moved])
            terms = [b.select(is_trip[0], value, 0) for value in values]
            terms += [b.select(hit, tangent, 0) for hit in is_trip for tangent in tangents]
            return list(map(b.add, sums, terms))

        size, zeros = len(self.outputs), [const(y.type, 0) for y in self.outputs] * (1 + len(self.inputs))
        sums = b.loop(i32(len(self.inputs)), zeros, body, written=frozenset())
        return sums[:size], [sums[k : k + size] for k in range(size, len(sums), size)]

    def _with_tangents(
        self, b: Builder, motions: Sequence[Mapping[Buffer, Value]]
    ) -> tuple[list[Value], list[list[Value]]]:
        """The outputs, and their tangents for each motion of the inputs."""
        ops = self._split.body.ops
        loaded = {op.buffer: op.results[0] for op in ops if op.buffer in self.inputs}
        added = {op.buffer: op.args[-1] for op in ops if op.writes}
        inner = [op for op in ops if not op.writes and op.buffer not in loaded]
        region = Region((), inner, [added[y] for y in self.outputs])
        directions = [TangentDirection({loaded[x]: t for x, t in motion.items() if x in loaded}) for motion in motions]
        held = {value: b.load(x, (), detached=True) for x, value in loaded.items()}
        return inline_with_tangents(b, region, [], directions, held, again=not self.is_spent)


class _Unguarded(Rewriter):
    """Turns `scale` into a plain product where the slope is a polynomial in the inputs.

    That is finite unless an input is not, and only a function that chooses between values can ignore such an input.
    """

    def __init__(self, inputs: Sequence[Buffer]) -> None:
        super().__init__()
        self.inputs, self.polynomials = inputs, set[Value]()

    def visit(self, op: Op) -> Sequence[Value]:
        are_known = [arg in self.polynomials or isinstance(arg, Const) for arg in op.args]
        if op.buffer in self.inputs or (op.operator in _POLYNOMIAL and all(are_known)):
            self.polynomials.update(op.results)
        elif op.operator is Operator.SCALE and op.args[1] in self.polynomials:
            return [self.b.mul(*self.map(op.args))]
        return self.copy(op)


class _CopyBack(Rewriter):
    def __init__(
        self, b: Builder, given: Mapping[Buffer, Value], fields: Mapping[Buffer, Buffer], is_spent: bool
    ) -> None:
        super().__init__(b)
        self.given, self.fields, self.is_spent = given, fields, is_spent
        self.written: dict[Buffer, Value] = {}

    def visit_load(self, op: Load) -> Sequence[Value]:
        return [self.given.get(op.buffer) or self.b.load(self.fields[op.buffer], self.map(op.args), op.detached)]

    def visit_accumulate(self, op: Accumulate) -> Sequence[Value]:
        self.written[op.buffer] = self[op.args[-1]]
        return ()

    def visit_custom(self, op: Custom) -> Sequence[Value]:
        """Splits are zero. Whoever differentiates next adds new ones."""
        if not is_decomposition(op):
            return self.copy(op)
        own, args = len(op.results) - count_splits(op), self.map(op.args)
        end, is_spent = len(args) - count_splits(op), op.is_spent or self.is_spent
        like = dataclasses.replace(op, is_followed=not is_spent, is_spent=is_spent)
        return [*self.b.op(like, args[:end], [result.type for result in op.results[:own]]), *args[end:]]

    def written_in(self, op: Op) -> frozenset:
        return frozenset()


def _cell(value: Value) -> Buffer:
    name = value.name or "value"
    return Buffer(name, value.type, (), Space.SCALAR, Buffer(f"{name}.grad", value.type, (), Space.SCALAR))


def _grad(buffer: Buffer) -> Buffer:
    assert buffer.grad
    return buffer.grad
