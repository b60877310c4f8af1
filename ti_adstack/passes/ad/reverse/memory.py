"""The adjoints of memory operations.

v = x[i]       ->   x.grad[i] += dv
x[i] += v      ->   dv += x.grad[i]
x[i] = v       ->   dv += x.grad[i]; x.grad[i] = 0
"""

import functools
from collections.abc import Sequence

from ti_adstack.ir import recipes
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import TRUE, Buffer, Container, Op, Param, Value, const
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Cell, Load, Store
from ti_adstack.ir.types import I32

# A bitmasked cell that is deactivated still reads as its old value. Taichi clears no gradient in such a cell, so one is
# left there only under a Tape, which clears it afterwards.
FOLLOWS_STALE_READS = Param(I32, "follows_stale_reads")


def backward(
    b: Builder, op: Op, args: Sequence[Value], seeds: Sequence[Value | None], again: bool
) -> list[tuple[Value, Value]]:
    if isinstance(op, Cell):
        _clear_cell(b, op, args, again)
        return []
    grad, index = op.buffer.grad, args[: len(op.buffer.shape)]
    # A gradient must not activate a cell: the adjoint of an earlier loop over active cells would visit it.
    shared = grad.container if op.buffer.shares_cells_with_grad else None
    for node in shared.path if shared else ():
        if node.kind == "bitmasked":
            recipes.no_activate(b, node)
    if isinstance(op, Load):
        [seed] = seeds
        assert seed
        b.when(_has_cell(b, shared, index) if shared else TRUE, lambda: b.accumulate(grad, index, seed))
        return []
    return [(op.args[-1], _consume(b, grad, index, again) if isinstance(op, Store) else b.load(grad, index))]


def _has_cell(b: Builder, container: Container, index: Sequence[Value]) -> Value:
    is_active = recipes.is_active(b, container, index)
    if container.gate.kind != "bitmasked":
        return is_active
    owner = next((node for node in container.path if node.kind in ("pointer", "dynamic")), None)
    has_memory = recipes.is_active(b, owner, index, container.shape) if owner else TRUE
    return b.or_(is_active, b.and_(has_memory, b.ne(FOLLOWS_STALE_READS, 0)))


def _consume(b: Builder, grad: Buffer, index: Sequence[Value], again: bool) -> Value:
    """If several threads stored to one element, only one of them gets its gradient."""
    zero = const(grad.type, 0)
    is_set: Value = TRUE
    if grad.container:  # a gradient that is zero may yet have a tangent
        is_set = _has_cell(b, grad.container, index) if again else b.ne(b.load(grad, index), zero)
    return b.branch(is_set, lambda: [b.atomic(Operator.EXCHANGE, grad, index, zero)], lambda: [zero])[0]


def _clear_cell(b: Builder, op: Cell, index: Sequence[Value], again: bool) -> None:
    """Deactivating a cell stores zero in every element below it."""
    for grad in (field.grad for field in op.cleared if field.grad):
        recipes.each_below(b, op, index, grad, functools.partial(_consume, b, grad, again=again))
