"""Turns the statements of a trace into SSA.

`break` and `continue` become flags: what follows one runs under `if in_trip`, and a loop that can break is guarded.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

from ti_adstack import limits
from ti_adstack.capture import trace
from ti_adstack.capture.expressions import Expressions, Scalars, SharedLocalError
from ti_adstack.errors import LimitError, UnsupportedError
from ti_adstack.ir import recipes
from ti_adstack.ir.nodes import TRUE, Buffer, LoopSource, Program, Space, Value, const, i32
from ti_adstack.ir.ops import Custom, Fault, Jacobian, Loop, Parallel, Print
from ti_adstack.ir.types import BOOL


@dataclasses.dataclass
class Lowered:
    program: Program
    returned: list[Buffer]
    # A parallel loop hands out the old values of an outer local, so only a launch in our own order can be replayed.
    fixes_order: bool
    aliased: tuple[Buffer, ...]  # the arrays that were given for several parameters


def lower(source: trace.Trace, aliases: Mapping[Buffer, Buffer] | None = None) -> Lowered:
    """`aliases` replaces arrays that are one and the same in this launch."""
    lowering = _Lowering(source, aliases or {})
    lowering.b.where = source.where
    for container in source.never_activated:
        recipes.no_activate(lowering.b, container)
    lowering.body(source.body)
    program = Program(source.name, source.where, lowering.b.finish(), source.fast_math)
    return Lowered(program, lowering.returned, lowering.fixes_order, tuple((aliases or {}).values()))


class _Lowering(Expressions):
    def __init__(self, source: trace.Trace, aliases: Mapping[Buffer, Buffer]) -> None:
        super().__init__(source, aliases)
        self.loops: list[trace.Repeat] = []
        self.returned: list[Buffer] = []
        self.fixes_order = False
        self.top_level = True

    def body(self, body: trace.Body, statements: Sequence[trace.Node] | None = None) -> None:
        outer, self.stopped = self.stopped, self.stopped | body.stopped
        self.statements(body.statements if statements is None else statements)
        self.stopped = outer

    def statements(self, statements: Sequence[trace.Node]) -> None:
        in_trip = self.loops[-1].in_trip if self.loops else None
        for position, node in enumerate(statements):
            if in_trip and (flag := self.locals[in_trip].values[0]) is not TRUE:
                self.rest_of_trip(flag, in_trip, statements[position:])
                return
            if self.b.depth > limits.MAX_NESTING or len(self.loops) > limits.MAX_LOOP_NESTING:
                raise LimitError(
                    f"this is nested more than {limits.MAX_LOOP_NESTING} loops or {limits.MAX_NESTING} branches deep.",
                    node.where,
                    "Flatten the nest, for instance with ti.ndrange or ti.select.",
                )
            self.evaluated, self.b.where = {}, node.where
            self.statement(node)

    def rest_of_trip(self, flag: Value, in_trip: trace.Variable, statements: Sequence[trace.Node]) -> None:
        def rest() -> None:
            self.locals[in_trip] = Scalars((), [TRUE])
            self.statements(statements)

        self.branch(flag, [in_trip, *self.loops[-1].body.assigned], rest, lambda: None)

    def statement(self, node: trace.Node) -> None:
        b = self.b
        match node:
            case trace.Assign():
                self.assign(node)
            case trace.If():
                condition, assigned = (
                    b.cast(self.scalar(node.condition), BOOL),
                    node.then.assigned | node.otherwise.assigned,
                )
                b.where = node.where
                self.branch(condition, assigned, lambda: self.body(node.then), lambda: self.body(node.otherwise))
            case trace.For():
                self.for_loop(node)
            case trace.While():
                self.while_loop(node)
            case trace.Svd():
                entries = [b.cast(value, node.type) for value in self.evaluate(node.matrix).values]
                for output, value in zip(node.outputs, b.svd(entries, node.sweeps), strict=True):
                    self.define(output, Scalars((), [value]))
            case trace.Custom():
                self.custom(node)
            case trace.Jacobian():
                self.jacobian(node)
            case trace.Print():
                contents = [piece if isinstance(piece, str) else self.evaluate(piece) for piece in node.pieces]
                pieces = [piece if isinstance(piece, str) else piece.shape for piece in contents]
                values = [value for piece in contents if not isinstance(piece, str) for value in piece.values]
                b.op(Print(tuple(zip(pieces, node.formats, strict=True))), values)
            case trace.Assert():
                if self.source.debug:
                    holds, values = b.cast(self.scalar(node.condition), BOOL), self.flat(node.values)
                    b.where = node.where
                    b.check(holds, Fault("assertion", node.message), *values)
            case trace.Return():
                for value in self.flat(node.values):
                    self.returned.append(Buffer("returned", value.type, (), Space.RESULT))
                    b.store(self.returned[-1], (), value)
            case _:
                self.evaluate(node)

    # The locals that cross the boundary of a region

    def outer(self, assigned: Iterable[trace.Variable]) -> list[trace.Variable]:
        return [variable for variable in dict.fromkeys(assigned) if variable in self.locals]

    def pack(self, variables: Sequence[trace.Variable]) -> list[Value]:
        return [value for variable in variables for value in self.locals[variable].values]

    def unpack(self, variables: Sequence[trace.Variable], values: Sequence[Value]) -> None:
        remaining = iter(values)
        for variable in variables:
            shape, old = self.locals[variable]
            self.define(variable, Scalars(shape, [next(remaining) for _ in old]))

    def scoped(
        self, variables: Sequence[trace.Variable], values: Sequence[Value], run: Callable[[], None]
    ) -> list[Value]:
        """What `variables` hold after `run`, which starts with `values` in them. Its own locals end with it."""
        count, top_level, self.top_level = len(self.locals), self.top_level, False
        self.unpack(variables, values)
        try:
            run()
            return self.pack(variables)
        finally:
            self.top_level = top_level
            while len(self.locals) > count:
                self.locals.popitem()

    def branch(
        self,
        condition: Value,
        assigned: Iterable[trace.Variable],
        then: Callable[[], None],
        otherwise: Callable[[], None],
    ) -> None:
        variables = self.outer(assigned)
        before = self.pack(variables)
        after = self.b.branch(
            condition, lambda: self.scoped(variables, before, then), lambda: self.scoped(variables, before, otherwise)
        )
        self.unpack(variables, after)

    # Loops

    def trip(self, node: trace.Repeat, statements: Sequence[trace.Node]) -> None:
        self.locals[node.running] = self.locals[node.in_trip] = Scalars((), [TRUE])
        self.loops.append(node)
        try:
            self.body(node.body, statements)
        finally:
            self.loops.pop()

    def for_loop(self, node: trace.For) -> None:
        b = self.b
        bounds = [self.indices(pair) for pair in node.bounds]
        b.where = node.where
        extents = [recipes.trips_between(b, start, end) for start, end in bounds]

        def iteration(index: Sequence[Value]) -> None:
            for variable, (start, _), i in zip(node.indices, bounds, index, strict=True):
                self.define(variable, Scalars((), [b.add(i, start)]))
            self.trip(node, node.body.statements)

        if self.top_level and not node.serial:
            if self.parallel_loop(node, extents, iteration):
                return
            handed_out = (n.target for n in self.source.unrepeatable if isinstance(n, trace.Atomic) and n.result_used)
            self.fixes_order |= node.has_unknown_order or any(
                getattr(target, "root", target) in self.locals for target in handed_out
            )
        breaks = node.running in node.body.assigned
        if breaks:
            self.locals[node.running] = Scalars((), [TRUE])
        variables = self.outer([node.running, *node.body.assigned])

        def body(index: Sequence[Value], carried: Sequence[Value]) -> Sequence[Value]:
            return self.scoped(variables, carried, lambda: iteration(index))

        like = Loop(_source(node, "for", self), guarded=breaks)
        visits = recipes.cells_to_visit(b, node.cells, trace.may_change_its_cells(node))
        self.unpack(variables, recipes.loop_nest(b, extents, self.pack(variables), body, like, visits))
        self.locals.pop(node.running, None)

    def parallel_loop(
        self, node: trace.For, extents: Sequence[Value], iteration: Callable[[Sequence[Value]], None]
    ) -> bool:
        """False if the loop shares a local in a way that needs one order. Serial order is then as valid as any."""
        variables = self.outer(node.body.assigned)
        before, stopped = self.pack(variables), self.stopped
        zeros = [const(value.type, 0) for value in before]
        self.summed = set(variables)
        try:
            sums = self.b.parallel(
                extents, lambda *index: self.scoped(variables, zeros, lambda: iteration(index)), Parallel(node.cells)
            )
        except SharedLocalError:
            self.unpack(variables, before)
            return False
        finally:
            self.summed, self.stopped = set(), stopped
        self.unpack(variables, [self.b.add(start, total) for start, total in zip(before, sums, strict=True)])
        return True

    def while_loop(self, node: trace.While) -> None:
        """The test moves to before the loop and to the end of each trip, so that the trips are the user's."""
        b, statements = self.b, node.body.statements
        position, test = next(
            (k, s) for k, s in enumerate(statements) if isinstance(s, trace.If) and node.running in s.otherwise.assigned
        )

        def evaluate_test() -> None:
            loops, self.loops = self.loops, []
            top_level, self.top_level = self.top_level, False
            self.body(node.body, statements[:position])
            self.evaluated, self.loops, self.top_level = {}, loops, top_level
            self.locals[node.running] = Scalars((), [b.cast(self.scalar(test.condition), BOOL)])

        def trip() -> None:
            self.trip(node, statements[position + 1 :])
            self.branch(self.locals[node.running].values[0], variables, evaluate_test, lambda: None)

        evaluate_test()
        variables = self.outer([node.running, *node.body.assigned])
        b.where = node.where
        like = Loop(_source(node, "while", self), guarded=True)
        results = b.loop(
            i32(limits.MAX_TRIPS), self.pack(variables), lambda _, *c: self.scoped(variables, c, trip), like
        )
        self.unpack(variables, results)
        del self.locals[node.running]

    def custom(self, node: trace.Custom) -> None:
        b, contents = self.b, [self.evaluate(source) for source in node.inputs]
        inputs, outputs = [value for content in contents for value in content.values], self.pack(node.outputs)

        def adjoints(*params: Value) -> list[Value]:
            # The rule reads its inputs and outputs from their variables, and only the seeds from `params`.
            found: list[Value] = []

            def run() -> None:
                loops, self.loops = self.loops, []
                self.body(node.body)
                self.evaluated, self.loops = {}, loops
                found.extend(self.flat(node.adjoints))

            self.scoped(node.seeds, params[len(inputs) + len(outputs) :], run)
            if len(found) != len(inputs):
                raise UnsupportedError(
                    f"the custom derivative returns {len(found)} numbers for {len(inputs)} floating-point inputs.",
                    node.where,
                    "Return one gradient for each floating-point argument, in its shape.",
                )
            return [b.cast(adjoint, value.type) for adjoint, value in zip(found, inputs, strict=True)]

        types = [value.type for value in outputs]
        regions = [] if node.rule else [b.region([value.type for value in inputs] + types * 2, adjoints)]
        b.where = node.where
        self.unpack(node.outputs, b.op(Custom(node.rule), inputs + outputs, types, regions))

    def jacobian(self, node: trace.Jacobian) -> None:
        b, before = self.b, self.pack(node.inputs)
        inputs = [value for value in before if value.type.is_float]
        returned: dict[trace.Variable, Scalars] = {}
        # The outputs are there already if this is the test of a `while` loop.
        if changed := [variable for variable in self.outer(node.body.assigned) if variable not in node.outputs]:
            name = f"`{changed[0].name}`" if changed[0].name else "an argument"
            reason = f"the function that is differentiated here changes {name}, which is passed by reference."
            raise UnsupportedError(reason, node.where, "Take ti.template() off that parameter.")

        def run() -> None:
            loops, self.loops = self.loops, []
            try:
                self.body(node.body)
            finally:
                self.loops = loops
            returned.update({output: self.locals[output] for output in node.outputs})

        def function(*params: Value) -> list[Value]:
            remaining = iter(params)
            self.scoped(node.inputs, [next(remaining) if value.type.is_float else value for value in before], run)
            return [value for content in returned.values() for value in content.values if value.type.is_float]

        region = b.region([value.type for value in inputs], function)
        self.unpack(node.inputs, before)
        if write := next((op for op in region.walk() if op.writes), None):
            reason = f"this writes to `{write.buffer.name}`, in a function that is differentiated at {node.where}."
            raise UnsupportedError(reason, write.where, "Return the value, and let the caller write it.")
        b.where, count = node.where, len(region.yields)
        types = [value.type for value in (*region.yields, *inputs * count)]
        results = b.op(Jacobian(), inputs, types, [region])
        values, slopes = iter(results[:count]), iter(results[count:])
        for (output, (shape, components)), blocks in zip(returned.items(), node.slopes, strict=True):
            if not components[0].type.is_float:
                continue  # its slopes are zero already, and only a float is handed back as a value
            self.define(output, Scalars(shape, [next(values) for _ in components]))
            moved = [
                (x, block) for x, block in zip(node.inputs, blocks, strict=True) if self.pack([x])[0].type.is_float
            ]
            rows = [[[next(slopes) for _ in self.pack([x])] for x, _ in moved] for _ in components]
            self.unpack([block for _, block in moved], [v for k in range(len(moved)) for row in rows for v in row[k]])


def _source(node: trace.Repeat, keyword: str, lowering: _Lowering) -> LoopSource:
    counts: dict[str, int] = {}
    for variable, count in node.body.assigned.items():
        if variable.name:
            counts[variable.name] = max(count, counts.get(variable.name, 0))
    outer = {variable.name for variable in lowering.outer(node.body.assigned)}
    return LoopSource(node.where, keyword, counts, frozenset(counts.keys() - outer), node.body)
