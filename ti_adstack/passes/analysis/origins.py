"""What the indices and the values of a kernel's writes tell about the memory that it leaves behind."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ti_adstack.ir.nodes import Buffer, Op
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import If, Load, MemoryOp, Store
from ti_adstack.passes.analysis import accesses, flow
from ti_adstack.passes.analysis.hazards import fills_its_box
from ti_adstack.passes.analysis.intervals import Intervals


class Origins(NamedTuple):
    sources: dict[Buffer, frozenset[Buffer]]  # of each written buffer, among those that the kernel finds filled
    copies: set[Buffer]  # that get nothing but loaded values
    exact_reads: set[Buffer]  # whose boxes hold no element that the indices rule out
    exact_writes: set[Buffer]


def origins(influence: Mapping[Buffer, frozenset[Buffer]], intervals: Intervals) -> Origins:
    """`intervals` are those of any one launch."""
    reads, writes = defaultdict[Buffer, list[Op]](list), defaultdict[Buffer, list[Op]](list)
    renewed = set()  # stored to before anything reads them, as working memory is
    for op in intervals.affine.around:
        if isinstance(op, MemoryOp) and op.buffer.is_users:
            if isinstance(op, Store) and op.buffer not in reads and op.buffer not in writes:
                renewed.add(op.buffer)
            (writes if op.writes else reads)[op.buffer].append(op)
    copied = {buffer: [_copied_buffer(op) for op in ops] for buffer, ops in writes.items()}
    copies = {buffer: frozenset(filter(None, found)) for buffer, found in copied.items() if all(found)}
    return Origins(
        {buffer: copies.get(buffer) or sources - renewed for buffer, sources in influence.items()},
        set(copies),
        {buffer for buffer, ops in reads.items() if all(_is_exact(op, intervals) for op in ops)},
        {buffer for buffer, ops in writes.items() if all(_is_exact(op, intervals) for op in ops)},
    )


def _copied_buffer(op: Op) -> Buffer | None:
    source = op.args[-1].op if isinstance(op, Store) else None
    while source and source.operator is Operator.CAST:
        source = source.args[0].op
    return source.buffer if isinstance(source, Load) else None


def _is_exact(op: Op, intervals: Intervals) -> bool:
    """A test of integers may pick elements as an index does. One of floats, such as `mass > 0`, lets many through."""
    access = accesses.access_of(op, intervals.affine)
    counters = [atom for terms in access.terms for atom in terms if atom in access.counters]
    tests = (flow.closure(outer.args) for outer in intervals.affine.around[op] if isinstance(outer, If))
    return (
        fills_its_box(access, intervals)
        and all(map(intervals.is_counted, counters))
        and all(any(value.type.is_float and isinstance(value.op, Load) for value in test) for test in tests)
    )
