"""Which buffers the values that a kernel writes are computed from."""

from collections.abc import Iterable, Mapping

from ti_adstack.ir.nodes import Buffer, Op, Value
from ti_adstack.ir.ops import Store
from ti_adstack.passes.analysis import flow


def influence(around: Mapping[Op, tuple[Op, ...]]) -> dict[Buffer, frozenset[Buffer]]:
    """For each written buffer: those whose contents decide its new values, their indices, or whether they are written.

    A buffer that is updated, or read to make its own values, is among its own. So is whatever reaches it by way of
    another that the kernel writes.
    """
    starts: dict[Buffer, list[Value]] = {}
    found: dict[Buffer, set[Buffer]] = {}
    for op, outer in around.items():
        if op.writes and op.buffer:
            starts.setdefault(op.buffer, []).extend([*op.args, *(x for o in outer for x in flow.controls(o))])
            found.setdefault(op.buffer, set()).update(() if isinstance(op, Store) else [op.buffer])
    for buffer, values in starts.items():
        found[buffer].update(value.op.buffer for value in flow.closure(values) if value.op and value.op.buffer)
    return {buffer: _reached(sources, found) for buffer, sources in found.items()}


def _reached(start: Iterable[Buffer], sources: Mapping[Buffer, set[Buffer]]) -> frozenset[Buffer]:
    found, pending = set(start), list(start)
    while pending:
        new = sources.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return frozenset(found)
