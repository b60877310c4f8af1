"""The function that a block computes, and the loop that writes out its derivative.

The loop makes one trip for each group of columns that share no row. So its code is no larger than one tangent, however
many inputs the block has.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Buffer, Const, Op, Param, Program, Region, Space, Value, const, free_values, i32
from ti_adstack.ir.ops import Custom, Jacobian, Load
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.types import F32, F64
from ti_adstack.passes.ad.blocks.regions import DenseBlock
from ti_adstack.passes.ad.forward.decompositions import count_splits
from ti_adstack.passes.ad.forward.state import TangentDirection
from ti_adstack.passes.ad.forward.sweep import inline_with_tangents
from ti_adstack.passes.ad.jacobians import expand_jacobians
from ti_adstack.passes.analysis import flow
from ti_adstack.passes.analysis.activity import differentiable_sources
from ti_adstack.passes.spectral.factors import is_decomposition
from ti_adstack.passes.spectral.splitting import split_repeated_values
from ti_adstack.passes.transforms.cleanup import simplify


class BlockFunction:
    """Some values as functions of a block's inputs. `mask` tells which entries of the derivative may not be zero."""

    def __init__(self, region: Region, free: Mapping[Value, Value], weights: Sequence[Value] = ()) -> None:
        """`free` has the value of the kernel that each free value of the region stands for, `weights` apart."""
        self.region, self._free, self._weights = region, free, weights
        self.type = F64 if any(value.type is F64 for value in (*region.params, *region.yields)) else F32
        inputs = set(region.params)
        reached = (
            flow.closure([value], lambda v: () if v in inputs else differentiable_sources(v)) for value in region.yields
        )
        self.mask = np.array([[x in found for x in region.params] for found in reached], bool)
        self.rows = np.flatnonzero(self.mask.any(axis=1))
        self.groups = _grouped(self.mask)  # of each column; -1 for an empty one
        self.shape = int(self.groups.max()) + 1, len(self.rows)  # of what one run writes out

    @property
    def entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row and the column of each, and its flat position among what one run writes out."""
        rows, columns = np.nonzero(self.mask)
        return rows, columns, self.groups[columns] * len(self.rows) + np.searchsorted(self.rows, rows)

    def write_derivative(
        self,
        kernel: Rewriter,
        inputs: Sequence[Value],
        weights: Sequence[Value],
        store: Callable[[Value, Value, Value], None],
    ) -> None:
        """`store(group, row, value)` is to write an entry."""
        b, free = kernel.b, {param: kernel[value] for param, value in self._free.items()}
        free.update(zip(self._weights, weights, strict=True))

        def trip(group: Value) -> list[Value]:
            seeds = {
                x: b.select(b.eq(group, int(own)), const(x.type, 1), const(x.type, 0))
                for x, own in zip(self.region.params, self.groups, strict=True)
                if own >= 0
            }
            _, [tangents] = inline_with_tangents(b, self.region, inputs, [TangentDirection(seeds)], free)
            for position, row in enumerate(self.rows):
                store(group, i32(position), b.cast(tangents[row], self.type))
            return []

        if self.shape[0] == 1:
            trip(i32(0))
        elif self.shape[0]:
            b.loop(i32(self.shape[0]), [], trip)


def outputs_of(block: DenseBlock) -> BlockFunction:
    """Its derivative is the block's Jacobian."""
    region = Region(block.inputs, block.ops, [output.value for output in block.outputs])
    return BlockFunction(region, {value: value for value in _free_values(block)})


def gradient_of(block: DenseBlock, like: Program) -> BlockFunction:
    """The gradient of a weighted sum of the outputs. Its derivative is the block's Hessian."""
    values = [output.value for output in block.outputs]
    type = F64 if any(value.type is F64 for value in values) else F32
    free = {value: Param(value.type, value.name or "free") for value in _free_values(block)}
    weights = [Param(type, "weight") for _ in values]
    inputs, slopes = ([_cell(x) for x in block.inputs] for _ in range(2))
    copy = _WithoutSplits(b := Builder(like.where))
    copy.values.update(free)

    def total(*params: Value) -> list[Value]:
        results = copy.inline(Region(block.inputs, block.ops, values), params)
        return [b.sum([b.scale(weight, b.cast(y, type)) for weight, y in zip(weights, results, strict=True)])]

    types = [x.type for x in block.inputs]
    loaded = [b.load(cell, ()) for cell in inputs]
    _, *gradient = b.op(Jacobian(), loaded, [type, *types], [b.region(types, total)])
    for cell, value in zip(slopes, gradient, strict=True):
        b.accumulate(cell, (), value)
    program = expand_jacobians(Program(like.name, like.where, b.finish()), lambda program: program)
    ops = split_repeated_values(simplify(program)).body.ops
    read = {op.buffer: op.results[0] for op in ops if isinstance(op, Load) and op.buffer in inputs}
    added = {op.buffer: op.args[-1] for op in ops if op.buffer in slopes}
    region = Region(
        [read.get(cell) or Value(cell.type) for cell in inputs],
        [op for op in ops if op.buffer not in read and op.buffer not in added],
        [added.get(cell) or const(cell.type, 0) for cell in slopes],
    )
    return BlockFunction(region, {param: value for value, param in free.items()}, weights)


class _WithoutSplits(Rewriter):
    """The kernel's splits serve first derivatives only. They are zero, and new ones are added to the gradient."""

    def visit_custom(self, op: Custom) -> Sequence[Value]:
        count = count_splits(op) if is_decomposition(op) else 0
        if not count:
            return self.copy(op)
        args, types = self.map(op.args), [result.type for result in op.results]
        return [*self.b.op(dataclasses.replace(op, is_followed=True), args[:-count], types[:-count]), *args[-count:]]

    def written_in(self, op: Op) -> frozenset:
        return frozenset()


def _free_values(block: DenseBlock) -> list[Value]:
    own = {*block.inputs, *(result for op in block.ops for result in op.results)}
    used = (value for op in block.ops for value in (*op.args, *free_values(op)))
    return [value for value in dict.fromkeys(used) if value not in own and not isinstance(value, Const)]


def _cell(like: Value) -> Buffer:
    return Buffer("value", like.type, (), Space.SCALAR, Buffer("value.grad", like.type, (), Space.SCALAR))


def _grouped(mask: np.ndarray) -> np.ndarray:
    groups, taken = np.full(mask.shape[1], -1), list[np.ndarray]()
    for column in np.flatnonzero(mask.any(axis=0)):
        rows = mask[:, column]
        groups[column] = group = next((k for k, used in enumerate(taken) if not (used & rows).any()), len(taken))
        taken[group : group + 1] = [rows | taken[group] if group < len(taken) else rows]
    return groups
