"""The tangents of memory operations.

v = x[i]            ->   dv = dx[i]
x[i] += v           ->   dx[i] += dv
x[i] = v            ->   dx[i] = dv
atomic_max(x[i], v) ->   once the loop has ended, and in a second one: if v == x[i]: dx[i] = dv
"""

import functools
from collections.abc import Sequence

from ti_adstack.errors import UnsupportedError
from ti_adstack.ir import recipes
from ti_adstack.ir.nodes import Buffer, Op, Value, const
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Atomic, Cell, Keep, Load, Scalar
from ti_adstack.passes.ad import rules
from ti_adstack.passes.ad.forward.state import ForwardSweep


def load(forward: ForwardSweep, op: Load) -> None:
    for k in forward.moves(op):
        if op.results[0] in forward.directions[k].values:
            continue
        if op.buffer not in forward.memories[k]:
            reason = "the derivative needs the tangent of a value that this kernel overwrites, and it was not recorded."
            raise UnsupportedError(reason, op.where, "Write the result to another field.")
        forward.tangents[op.results[0], k] = forward.b.load(forward.memories[k][op.buffer], forward.map(op.args))


def write(forward: ForwardSweep, op: Op) -> None:
    """A store, an addition or an exchange."""
    b, index, value = forward.b, forward.map(op.indices), op.args[-1]
    operation = op.operation if isinstance(op, Atomic) else Operator.ADD if isinstance(op, Accumulate) else None
    for k, buffer in forward.tangents_of(op.buffer):
        tangent = forward.tangent(value, k)
        if operation is None:
            b.store(buffer, index, tangent)
        elif operation is Operator.EXCHANGE:
            forward.tangents[op.results[0], k] = b.atomic(operation, buffer, index, tangent)
        elif value in forward.moving[k]:
            b.accumulate(buffer, index, tangent, isinstance(op, Accumulate) and op.exclusive)


def needs_order(forward: ForwardSweep, op: Op) -> bool:
    """Whether the tangent of an atomic operation depends on the old value, or is that of the old value."""
    if not isinstance(op, Atomic) or not forward.tangents_of(op.buffer) or op.operation is Operator.EXCHANGE:
        return False
    return op.operation is not Operator.ADD or bool(forward.moves(op))


def in_order(forward: ForwardSweep, op: Atomic) -> Sequence[Value]:
    """For one that no other thread can disturb."""
    b, (*index, operand) = forward.b, forward.map(op.args)

    def old_value(buffer: Buffer) -> Value:
        return b.op(Keep(), [b.load(buffer, index)], [buffer.type])[0]

    old = old_value(op.buffer)
    new = b(op.operation, old, operand)
    b.store(op.buffer, index, new)
    for k, buffer in forward.tangents_of(op.buffer):
        forward.tangents[op.results[0], k] = before = old_value(buffer)
        pairs = enumerate([before, forward.tangent(op.args[-1], k)])
        terms = [rules.apply(Scalar(op.operation), j, rules.Differential(b, t), [old, operand, new]) for j, t in pairs]
        b.store(buffer, index, b.sum(terms))
    return [old]


def award(forward: ForwardSweep, op: Atomic) -> None:
    """For a minimum or maximum that has been settled. Of those that tie, any one gives its tangent."""
    b, (*index, operand) = forward.b, forward.map(op.args)

    def store() -> None:
        for k, buffer in forward.tangents_of(op.buffer):
            b.store(buffer, index, forward.tangent(op.args[-1], k))

    b.when(b.eq(operand, b.load(op.buffer, index, detached=True)), store)


def clear_cell(forward: ForwardSweep, op: Cell) -> None:
    """Tangents that lie outside the cell do not go with it."""
    b = forward.b

    def clear(buffer: Buffer, index: Sequence[Value]) -> None:
        b.store(buffer, index, const(buffer.type, 0))

    for primal, buffer in [(field, buffer) for field in op.cleared for _, buffer in forward.tangents_of(field)]:
        if not any(field.handle is buffer.handle for field in op.cleared):
            recipes.each_below(b, op, forward.map(op.args), primal, buffer, functools.partial(clear, buffer))
