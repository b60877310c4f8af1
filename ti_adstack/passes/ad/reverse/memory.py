"""The adjoints of memory operations.

v = x[i]       ->   x.grad[i] += dv
x[i] += v      ->   dv += x.grad[i]
x[i] = v       ->   dv += x.grad[i]; x.grad[i] = 0
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ti_adstack.ir import recipes
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import FALSE, TRUE, Buffer, Container, Op, Param, Value, const, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Cell, Load, Store
from ti_adstack.ir.types import I32
from ti_adstack.passes.analysis.accesses import is_in_own_cell

# A bitmasked cell that is deactivated still reads as its old value. Taichi clears no gradient in such a cell, so one is
# left there only under a Tape, which clears it afterwards.
FOLLOWS_STALE_READS = Param(I32, "follows_stale_reads")


class Annexed(NamedTuple):
    """Where the gradient of a sparse field waits if its cell is inactive. See `host.annexes`."""

    gradient: Buffer
    is_used: Buffer


Annexes = Callable[[Buffer], Annexed | None]  # by gradient


def backward(
    b: Builder, op: Op, task: Op, args: Sequence[Value], seeds: Sequence[Value | None], again: bool, annexes: Annexes
) -> list[tuple[Value, Value]]:
    """`task` is the top-level operation that holds `op`."""
    if isinstance(op, Cell):
        _clear_cell(b, op, args, again, annexes)
        return []
    grad, index = op.buffer.grad, args[: len(op.buffer.shape)]
    _keep_bits(b, op.buffer)
    if not isinstance(op, Load):
        arrived = _consume(b, grad, index, again) if isinstance(op, Store) else b.load(grad, index)
        is_masked = grad.container and grad.container.gate.kind == "bitmasked" and op.buffer.shares_cells_with_grad
        if op.buffer.is_apart_from_grad and (annexed := annexes(grad)):
            arrived = b.add(arrived, _waiting(b, annexed, index, isinstance(op, Store)))
        elif is_masked and not (again or is_in_own_cell(op, task, grad.container)) and (annexed := annexes(grad)):
            arrived = b.add(arrived, _of_stale_reads(b, op.buffer, annexed, index, isinstance(op, Store)))
        return [(op.args[-1], arrived)]
    [seed] = seeds
    assert seed
    may_be_inactive = grad.container and not is_in_own_cell(op, task, grad.container)
    if may_be_inactive and (annexed := annexes(grad)):
        _add_or_annex(b, grad, annexed, index, seed)
    else:
        is_guarded = may_be_inactive and op.buffer.shares_cells_with_grad
        b.when(_has_cell(b, grad.container, index) if is_guarded else TRUE, lambda: b.accumulate(grad, index, seed))
    return []


def _keep_bits(b: Builder, field: Buffer) -> None:
    """A gradient must not activate a cell: the adjoint of an earlier loop over active cells would visit it."""
    cells = field.grad and field.grad.container
    for node in cells.path if cells and field.shares_cells_with_grad else ():
        if node.kind == "bitmasked":
            recipes.no_activate(b, node)


def _add_or_annex(b: Builder, grad: Buffer, annexed: Annexed, index: Sequence[Value], seed: Value) -> None:
    """A stale cell keeps its gradient, for the write that filled it. The annex then only notes the cell."""
    assert grad.container
    for node in grad.container.path:
        if node.kind != "dense":
            recipes.no_activate(b, node)
    is_active, has_cell = recipes.is_active(b, grad.container, index), _has_cell(b, grad.container, index)
    b.when(has_cell, lambda: b.accumulate(grad, index, seed))

    def annex() -> None:
        b.accumulate(annexed.gradient, index, b.select(has_cell, const(seed.type, 0), seed))
        b.store(annexed.is_used, [], i32(1))

    # Stencils read past the edge of a sparse grid, and find zeros. A write there would do harm.
    is_due = b.select(b.or_(is_active, b.eq(seed, 0)), FALSE, TRUE)
    b.when(is_due, lambda: b.when(recipes.in_bounds(b, grad, index), annex))


def _waiting(b: Builder, annexed: Annexed, index: Sequence[Value], consumes: bool) -> Value:
    """What the annex holds for an element."""
    return _consume(b, annexed.gradient, index, False) if consumes else b.load(annexed.gradient, index)


def _of_stale_reads(b: Builder, field: Buffer, annexed: Annexed, index: Sequence[Value], consumes: bool) -> Value:
    """Outside a Tape, what a written cell was given after its bit was cleared waits in the annex."""
    assert field.container
    container, zero = field.container, const(annexed.gradient.type, 0)

    def if_inactive() -> list[Value]:
        is_fresh = recipes.is_active(b, container, index)
        if any(node.kind in ("pointer", "dynamic") for node in container.path):  # which may have freed it since
            is_fresh = b.or_(is_fresh, b.eq(b.load(field, index), 0))
        return list(b.branch(is_fresh, lambda: [zero], lambda: [_waiting(b, annexed, index, consumes)]))

    may_wait = b.and_(b.eq(FOLLOWS_STALE_READS, 0), b.ne(b.load(annexed.is_used, []), 0))
    return b.branch(may_wait, if_inactive, lambda: [zero])[0]


def _has_cell(b: Builder, container: Container, index: Sequence[Value]) -> Value:
    is_active = recipes.is_active(b, container, index)
    if container.gate.kind != "bitmasked":
        return is_active
    owner = next((node for node in container.path if node.kind in ("pointer", "dynamic")), None)
    has_memory = recipes.is_active(b, owner, index, container) if owner else TRUE
    return b.or_(is_active, b.and_(has_memory, b.ne(FOLLOWS_STALE_READS, 0)))


def _consume(b: Builder, grad: Buffer, index: Sequence[Value], again: bool) -> Value:
    """If several threads stored to one element, only one of them gets its gradient."""
    zero = const(grad.type, 0)
    is_set: Value = TRUE
    if grad.container:  # a gradient that is zero may yet have a tangent
        is_set = _has_cell(b, grad.container, index) if again else b.ne(b.load(grad, index), zero)
    return b.branch(is_set, lambda: [b.atomic(Operator.EXCHANGE, grad, index, zero)], lambda: [zero])[0]


def _clear_cell(b: Builder, op: Cell, index: Sequence[Value], again: bool, annexes: Annexes) -> None:
    """Deactivating a cell stores zero in every element below it."""

    def clear(fields: Sequence[Buffer], grads: Sequence[Buffer]) -> None:
        recipes.each_below(b, op, index, fields[0], grads[0], lambda at: [_consume(b, g, at, again) for g in grads])

    alike: dict[tuple, list[Buffer]] = defaultdict(list)
    for field in op.cleared:
        if field.grad:
            alike[field.container, field.grad.container].append(field)
    for fields in alike.values():
        grads = [field.grad for field in fields if field.grad]
        _keep_bits(b, fields[0])
        clear(fields, grads)
        if annexed := [found for grad in grads if grad.container and (found := annexes(grad))]:
            is_used = b.ne(b.load(annexed[0].is_used, []), 0)
            b.when(is_used, functools.partial(clear, fields, [found.gradient for found in annexed]))
