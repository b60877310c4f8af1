"""The three programs that write out a kernel's blocks. Each makes only those writes that the kernel itself reads.

    counting     how often each block runs
    slopes       for each run, the numbers of its inputs and its Jacobian
    curvatures   for each run, the Hessian of the sum of its outputs, with the weights that it is given

A parallel loop is cut into chunks of consecutive iterations. Each chunk has a cursor for each block, which starts where
the counts put it. So a run has the same slot every time, and a branch that is not taken costs no memory.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ti_adstack.ir import recipes
from ti_adstack.ir.nodes import Buffer, Op, Param, Program, Region, Space, Value, const, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Cell, If, Load, Loop, Parallel, Store, Write
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.types import I32, Type
from ti_adstack.passes.ad.blocks import functions
from ti_adstack.passes.ad.blocks.functions import BlockFunction
from ti_adstack.passes.ad.blocks.regions import Blocks, DenseBlock, Output
from ti_adstack.passes.transforms.cleanup import remove_dead_code, simplify

CHUNKS = 1024
NO_VARIABLE = -1  # the number of a constant

# The number of the variable that each element holds. An access out of bounds reads cell 0, and writes cell 1.
HOLDERS = Buffer("holders", I32, (Param(I32, "holders"),), Space.ARRAY)
FIRST_SUM = Param(I32, "first_sum")  # from here on, the holders have a cell for each sum of a parallel loop


class Window(NamedTuple):
    """Where the holders of a box of a buffer lie, in row-major order."""

    first: Param
    starts: list[Param]
    extents: list[Param]


class Table:
    """What is written out for one block: a row for each run, and a spare one."""

    def __init__(self, block: DenseBlock, program: Program) -> None:
        self.block, self._program = block, program
        self.rows, self.first_variable = Param(I32, "rows"), Param(I32, "first_variable")
        self.outputs = functions.outputs_of(block)
        self.terms = [k for k, output in enumerate(block.outputs) if output.added_by]
        self.inputs = self._buffer("inputs", I32, len(block.inputs))
        self.earlier = self._buffer("earlier", I32, len(self.terms))  # the sums that the terms were added to
        self.slopes = self._buffer("slopes", self.outputs.type, *self.outputs.shape)
        is_wide = any(output.value.type.bits == 64 for output in block.outputs)
        self.weights = self._buffer("weights", functions.F64 if is_wide else functions.F32, len(block.outputs))

    @functools.cached_property
    def gradient(self) -> BlockFunction:
        return functions.gradient_of(self.block, self._program)

    @functools.cached_property
    def curvatures(self) -> Buffer:
        return self._buffer("curvatures", self.gradient.type, *self.gradient.shape)

    def _buffer(self, name: str, type: Type, *shape: int) -> Buffer:
        return Buffer(name, type, (self.rows, *map(i32, shape)), Space.RECORD, handle=self.block.owner)


class BlockPrograms:
    def __init__(self, blocks: Blocks) -> None:
        self.blocks, program = blocks, blocks.program
        self.tables = {region: Table(block, program) for region, block in blocks.by_region.items()}
        self.cursors = Buffer("cursors", I32, (i32(len(self.tables)), i32(CHUNKS)), Space.RECORD)
        self.windows = {
            buffer: Window(
                Param(I32, "first"), *([Param(I32, name) for _ in buffer.shape] for name in ("at", "extent"))
            )
            for buffer in program.buffers()
            if buffer in blocks.buffers
        }
        tasks = (op for op in program.body.ops if isinstance(op, Parallel))
        self.sums = [total for task in tasks for total in task.results if total in blocks.values]
        self.read = {op.buffer for op in program.body.walk() if op.buffer and not isinstance(op, (Store, Accumulate))}

    def counting(self) -> Program:
        return self._written_by(_Counting)

    def slopes(self) -> Program:
        return self._written_by(_SlopeWriter)

    def slopes_in_order(self) -> Program:
        """For a back end that has no atomic exchange."""
        return self._written_by(_SlopesInOrder)

    def curvatures(self) -> Program:
        return self._written_by(_Curvatures)

    def _written_by(self, writer: type["_Counting"]) -> Program:
        return simplify(_WithoutRules().run(remove_dead_code(writer(self).run(self.blocks.program))))


class _WithoutRules(Rewriter):
    def visit_custom(self, op: Op) -> Sequence[Value]:
        return self.map(op.args[-len(op.results) :])

    visit_keep = visit_custom


class _Counting(_WithoutRules):
    def __init__(self, programs: BlockPrograms) -> None:
        super().__init__()
        self.programs, self.blocks = programs, programs.blocks
        self.chunk: Value = i32(0)
        self.runs: list[tuple[Table, Value] | None] = []  # with its slot, for each region that is being copied

    def inline(self, region: Region, params: Sequence[Value] = ()) -> list[Value]:
        b, table = self.b, self.programs.tables.get(region)
        run = (table, self.take_slot(region, table)) if table else None
        self.runs.append(run)
        where, yields = b.where, super().inline(region, params)
        b.where = where
        if run:
            self.write_out(*run)
        yields = self.handed_on(region, yields)
        self.runs.pop()
        return yields

    def take_slot(self, region: Region, table: Table) -> Value:
        b, cursors = self.b, self.programs.cursors
        index = [i32(list(self.programs.tables).index(region)), self.chunk]
        cursor = b.load(cursors, index)
        b.store(cursors, index, b.add(cursor, 1))
        return b.min(cursor, b.sub(table.rows, 1))

    def write_out(self, table: Table, slot: Value) -> None:
        pass

    def handed_on(self, region: Region, yields: list[Value]) -> list[Value]:
        return yields

    def visit(self, op: Op) -> Sequence[Value]:
        read = self.programs.read
        matters = isinstance(op, Cell) or (
            isinstance(op, Write) and not read.isdisjoint((op.buffer, op.buffer.structure))
        )
        if op.has_effect and not matters:
            return ()
        return super().visit(op)

    def visit_parallel(self, op: Parallel) -> Sequence[Value]:
        b, extents = self.b, [self.b.max(extent, 0) for extent in self.map(op.args)]
        zeros = [const(result.type, 0) for result in op.results]
        count = functools.reduce(b.mul, [i32(1), *extents])
        size = recipes.ceil_div(b, count, i32(CHUNKS))

        def chunk(number: Value) -> list[Value]:
            self.chunk, first = number, b.mul(number, size)

            def iteration(trip: Value, *sums: Value) -> list[Value]:
                flat, index = b.add(first, trip), list[Value]()
                for extent in extents[:0:-1]:
                    flat, index = b.floordiv(flat, extent), [b.mod(flat, extent), *index]
                index = [flat, *index][: len(extents)]
                is_live = recipes.is_active(b, op.cells, index) if op.cells else b.all([])
                terms = b.branch(is_live, lambda: self.inline(op.body, index), lambda: zeros)
                return [b.add(total, term) for total, term in zip(sums, terms, strict=True)]

            return b.loop(b.min(size, b.sub(count, first)), zeros, iteration)

        results = self.each_chunk(op, chunk)
        self.chunk = i32(0)
        return results

    def each_chunk(self, op: Parallel, chunk: Callable[[Value], list[Value]]) -> list[Value]:
        return self.b.parallel([i32(CHUNKS)], chunk, dataclasses.replace(op, cells=None))

    def written_in(self, op: Op) -> None:
        return None


class _Curvatures(_Counting):
    def write_out(self, table: Table, slot: Value) -> None:
        b, block = self.b, table.block
        weights = [b.load(table.weights, [slot, i32(k)]) for k in range(len(block.outputs))]
        table.gradient.write_derivative(
            self, self.map(block.inputs), weights, lambda g, row, x: b.store(table.curvatures, [slot, g, row], x)
        )


class _SlopeWriter(_Counting):
    def __init__(self, programs: BlockPrograms) -> None:
        super().__init__(programs)
        self.numbers: dict[Value, Value] = {}  # of the inputs of blocks
        self.carried: dict[Region, list[int]] = {}  # the positions of the yields that hand on their numbers

    def write_out(self, table: Table, slot: Value) -> None:
        b, block = self.b, table.block
        for k, value in enumerate(block.inputs):
            b.store(table.inputs, [slot, i32(k)], self.numbers[value])
        for output in block.outputs:
            if isinstance(output.added_by, Value):
                self.add_term(output, self.sum_cell(output.added_by))
        table.outputs.write_derivative(
            self, self.map(block.inputs), (), lambda g, row, x: b.store(table.slopes, [slot, g, row], x)
        )

    def number(self, value: Value) -> Value:
        if value not in self.blocks.values:
            return i32(NO_VARIABLE)
        return self.numbers[value] if self.blocks.is_input(value) else self.output_number(Output(value))

    def output_number(self, output: Output) -> Value:
        assert self.runs[-1]
        b, (table, slot) = self.b, self.runs[-1]
        outputs = table.block.outputs
        return b.add(b.add(table.first_variable, b.mul(slot, len(outputs))), outputs.index(output))

    def add_term(self, output: Output, cell: Value) -> None:
        """The sum so far and this term make a new variable, which the element then holds."""
        assert self.runs[-1]
        b, (table, slot) = self.b, self.runs[-1]
        earlier = self.exchange(cell, self.output_number(output))
        b.store(table.earlier, [slot, i32(table.terms.index(table.block.outputs.index(output)))], earlier)

    def exchange(self, cell: Value, number: Value) -> Value:
        return self.b.atomic(Operator.EXCHANGE, HOLDERS, [cell], number)

    def sum_cell(self, total: Value) -> Value:
        return self.b.add(FIRST_SUM, self.programs.sums.index(total))

    def cell(self, op: Op) -> Value:
        b, window = self.b, self.programs.windows[op.buffer]
        index = [b.sub(i, start) for i, start in zip(self.map(op.indices), window.starts, strict=True)]
        is_inside = b.all([recipes.within(b, i, extent) for i, extent in zip(index, window.extents, strict=True)])
        return b.select(is_inside, b.add(window.first, recipes.flat_index(b, index, window.extents)), int(op.writes))

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op.buffer in self.programs.windows:
            if isinstance(op, Load):
                self.numbers[op.results[0]] = b.load(HOLDERS, [self.cell(op)])
            elif isinstance(op, Store):
                b.op(Store(HOLDERS), [self.cell(op), self.number(op.args[-1])])
            elif op.args[-1] in self.blocks.values:
                self.add_term(Output(op.args[-1], op), self.cell(op))
        return super().visit(op)

    def handed_on(self, region: Region, yields: list[Value]) -> list[Value]:
        return [*yields, *(self.number(region.yields[k]) for k in self.carried.get(region, ()))]

    def with_numbers(self, values: Sequence[Value], positions: Sequence[int], given: Sequence[Value]) -> list[Value]:
        self.numbers.update(zip([values[k] for k in positions], given[len(values) :], strict=True))
        return list(given[: len(values)])

    def visit_if(self, op: If) -> Sequence[Value]:
        if op not in self.blocks.opened:
            return self.copy(op)
        positions = [k for k, result in enumerate(op.results) if result in self.blocks.values]
        self.carried.update(dict.fromkeys(op.regions, positions))
        return self.with_numbers(op.results, positions, self.copy(op))

    def visit_loop(self, op: Loop) -> Sequence[Value]:
        if op not in self.blocks.opened:
            return self.copy(op)
        params, moving = op.body.params[1:], self.blocks.values
        positions = self.carried[op.body] = [k for k, x in enumerate(params) if {x, op.results[k]} & moving]
        inits = [*self.map(op.args[1:]), *(self.number(op.args[k + 1]) for k in positions)]

        def body(trip: Value, *carried: Value) -> list[Value]:
            return self.inline(op.body, [trip, *self.with_numbers(params, positions, carried)])

        like = dataclasses.replace(op, interleaved=False)
        return self.with_numbers(op.results, positions, self.b.loop(self[op.args[0]], inits, body, like))

    def visit_parallel(self, op: Parallel) -> Sequence[Value]:
        results = super().visit_parallel(op)
        for total in op.results:
            if total in self.blocks.values:
                self.numbers[total] = self.b.load(HOLDERS, [self.sum_cell(total)])
        return results


class _SlopesInOrder(_SlopeWriter):
    def each_chunk(self, op: Parallel, chunk: Callable[[Value], list[Value]]) -> list[Value]:
        def body(number: Value, *sums: Value) -> list[Value]:
            return [self.b.add(total, term) for total, term in zip(sums, chunk(number), strict=True)]

        return self.b.loop(i32(CHUNKS), [const(result.type, 0) for result in op.results], body)

    def exchange(self, cell: Value, number: Value) -> Value:
        earlier = self.b.load(HOLDERS, [cell])
        self.b.op(Store(HOLDERS), [cell, number])
        return earlier
