"""The adjoints of memory operations.

v = x[i]       ->   x.grad[i] += dv
x[i] += v      ->   dv += x.grad[i]
x[i] = v       ->   dv += x.grad[i]; x.grad[i] = 0
"""

from collections.abc import Sequence

from ti_adstack.ir import recipes
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import TRUE, Buffer, Op, Value, const, i32


def backward(b: Builder, op: Op, args: Sequence[Value], seeds: Sequence[Value | None]) -> list[tuple[Value, Value]]:
    if op.kind == "cell":
        _clear_cell(b, op, args)
        return []
    grad, index = op.buffer.grad, args[: len(op.buffer.shape)]
    if op.kind == "load":
        [seed] = seeds
        assert seed
        # A gradient must not activate a cell: the adjoint of an earlier loop over active cells would visit it.
        shares_cells = grad.container and grad.structure is op.buffer.structure
        b.when(
            recipes.is_active(b, grad.container, index) if shares_cells else TRUE,
            lambda: b.accumulate(grad, index, seed),
        )
        return []
    return [(op.args[-1], _consume(b, grad, index) if op.kind == "store" else b.load(grad, index))]


def _consume(b: Builder, grad: Buffer, index: Sequence[Value]) -> Value:
    """If several threads stored to one element, only one of them gets its gradient."""
    zero = const(grad.type, 0)
    is_set = b("ne", b.load(grad, index), zero) if grad.container else TRUE
    return b.branch(is_set, lambda: [b.atomic("exchange", grad, index, zero)], lambda: [zero])[0]


def _clear_cell(b: Builder, op: Op, index: Sequence[Value]) -> None:
    """Deactivating a cell stores zero in every element below it."""
    coarse = op.attr.container.shape[: len(index)]
    for grad in (field.grad for field in op.attr.cleared if field.grad):
        spans = [b("floordiv", fine, coarse[k] if k < len(coarse) else 1) for k, fine in enumerate(grad.shape)]
        corner = [b("mul", index[k], span) if k < len(coarse) else i32(0) for k, span in enumerate(spans)]

        def clear(
            offsets: Sequence[Value], _: object, grad: Buffer = grad, corner: list[Value] = corner
        ) -> list[Value]:
            _consume(b, grad, [b("add", start, offset) for start, offset in zip(corner, offsets, strict=True)])
            return []

        recipes.loop_nest(b, spans, [], clear)
