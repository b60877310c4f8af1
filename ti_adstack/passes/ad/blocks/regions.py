"""Finds the blocks of a program, with their inputs and outputs."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ti_adstack.errors import UnsupportedError
from ti_adstack.ir.nodes import Buffer, Const, Op, Program, Region, Value, i32, written_buffers
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Atomic, Cell, Custom, Load, Loop, Parallel, Store, Write
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.passes.analysis import flow
from ti_adstack.passes.analysis.activity import differentiable_sources
from ti_adstack.passes.transforms.cleanup import remove_dead_code

# A short loop is unrolled, so that `for k in range(3)` over the corners of an element leaves it one block.
_MOST_UNROLLED_TRIPS, _MOST_UNROLLED_OPERATIONS = 8, 2000


class Output(NamedTuple):
    value: Value
    added_by: Op | Value | None = None  # the addition, or the result of a parallel loop, of which it is a term


@dataclasses.dataclass(eq=False)
class DenseBlock:
    outputs: list[Output]
    inputs: list[Value]
    ops: list[Op]  # that compute the outputs from the inputs, here or in the regions around
    owner: Op | None  # of the region


class Blocks:
    def __init__(self, program: Program, moving: frozenset[Buffer], followed: frozenset[Buffer]) -> None:
        """`moving` buffers hold variables already. Those that are `followed` do once one is written to them."""
        self.program = program = remove_dead_code(_Unroller().run(program))
        self._positions = {op: position for position, op in enumerate(program.body.walk())}
        self._written = written_buffers(program.body)
        writes = [op for op in self._positions if isinstance(op, Write)]
        while True:
            self.buffers, self.values = moving, self._moving_values(moving, followed)
            moving |= {op.buffer for op in writes if op.buffer in followed and op.args[-1] in self.values}
            if moving == self.buffers:
                break
        self.by_region: dict[Region, DenseBlock] = {}
        self.opened: set[Op] = set()  # loops and branches whose regions have blocks of their own
        self._visit(program.body, None)

    def is_input(self, value: Value) -> bool:
        """Of a moving value: whether it is a variable of its own, and not computed inside a block."""
        return isinstance(value.op, Load) or value.op in self.opened

    def _moving_values(self, moving: frozenset[Buffer], followed: frozenset[Buffer]) -> set[Value]:
        ends = (op.args[-1] for op in self._positions if isinstance(op, Write) and op.buffer in followed | moving)
        useful, users = flow.closure(ends, differentiable_sources), defaultdict(list)
        for value in useful:
            for source in differentiable_sources(value):
                users[source].append(value)

        def is_read(value: Value) -> bool:
            op = value.op
            return (isinstance(op, Atomic) or (isinstance(op, Load) and not op.detached)) and op.buffer in moving

        return flow.closure(filter(is_read, useful), users.__getitem__)

    def _visit(self, region: Region, owner: Op | None) -> None:
        for op in region.ops:
            self._check(op)
            if op.regions and not isinstance(op, Custom) and self._must_open(op):
                self.opened.add(op)
                for inner in op.regions:
                    self._visit(inner, op)
        if outputs := list(dict.fromkeys(self._outputs(region, owner))):
            needed = flow.closure((output.value for output in outputs), self._computed_from)
            inputs = sorted(filter(self.is_input, needed), key=self._place)
            inside = {value.op for value in needed if value.op and not self.is_input(value)}
            inside -= {inner for op in inside for inner in op.nested()}
            self.by_region[region] = DenseBlock(outputs, inputs, sorted(inside, key=self._positions.__getitem__), owner)

    def _place(self, value: Value) -> tuple[int, bool, int]:
        assert value.op
        return self._positions[value.op], value.is_param, value.index

    def _computed_from(self, value: Value) -> Sequence[Value]:
        return [] if self.is_input(value) else [v for v in differentiable_sources(value) if v in self.values]

    def _must_open(self, op: Op) -> bool:
        """A block can take in a loop or a branch only if that could as well run later, and loads no variable."""
        return isinstance(op, Parallel) or any(
            (inner.has_effect and not isinstance(inner, Custom))
            or inner.buffer in self._written
            or (inner.buffer in self.buffers and not self.values.isdisjoint(inner.results))
            for inner in op.nested()
        )

    def _outputs(self, region: Region, owner: Op | None) -> Iterator[Output]:
        handed_on: list[Value] = []
        for op in region.ops:
            if isinstance(op, Store) and op.buffer in self.buffers:
                handed_on.append(op.args[-1])
            elif isinstance(op, Write) and op.buffer in self.buffers and op.args[-1] in self.values:
                yield Output(op.args[-1], op)
            elif isinstance(op, Loop) and op in self.opened:
                handed_on += op.args[1:]
        if isinstance(owner, Parallel):
            pairs = zip(region.yields, owner.results, strict=True)
            yield from (Output(term, total) for term, total in pairs if total in self.values)
        else:
            handed_on += region.yields
        yield from (Output(value) for value in handed_on if value in self.values and not self.is_input(value))

    def _check(self, op: Op) -> None:
        if isinstance(op, Cell) and not self.buffers.isdisjoint(op.cleared):
            construct = "deactivating a cell"
        elif op.buffer not in self.buffers or isinstance(op, (Load, Store, Accumulate)):
            return
        elif isinstance(op, Atomic) and op.operation is Operator.ADD:
            if self.values.isdisjoint(op.results):
                return
            construct = "the old value that an atomic addition returns"
        else:
            construct = "an atomic operation other than a sum"
        reason = f"a sparse Jacobian or Hessian cannot be taken through {construct}."
        raise UnsupportedError(reason, op.where, "Do that in a kernel outside the function, or use ti_adstack.hvp.")


class _Unroller(Rewriter):
    def visit_loop(self, op: Loop) -> Sequence[Value]:
        trips, *carried = self.map(op.args)
        is_short = isinstance(trips, Const) and trips.value <= _MOST_UNROLLED_TRIPS
        if not (is_short and carried and not op.guarded and not op.reverse):
            return self.copy(op)
        assert isinstance(trips, Const)
        if trips.value * sum(1 for _ in op.nested()) > _MOST_UNROLLED_OPERATIONS:
            return self.copy(op)
        for trip in range(trips.value):
            carried = self.inline(op.body, [i32(trip), *carried])
        return carried
