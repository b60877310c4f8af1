"""Finds the kernels whose forward pass Taichi gets wrong, so that loss and gradient would disagree."""

from ti_adstack.capture import trace
from ti_adstack.ir.nodes import Const


def miscompiled_construct(source: trace.Trace) -> str | None:
    """The name, in the plural, of such a construct in the kernel."""
    if _caches_an_element_twice(source):
        return "loops that use a vector both whole and by component"
    if any(_forgets_to_activate(node) for node in source.unrepeatable):
        return "atomics on a run-time component of a sparse field"
    return None


def _forgets_to_activate(node: trace.Node) -> bool:
    """On an inactive cell, `v[i][k] += 1` goes to the one element that all inactive cells read."""
    target = node.target if isinstance(node, trace.Atomic) else None
    if not (isinstance(target, trace.Subscript) and isinstance(target.base, trace.Subscript)):
        return False
    is_fixed = all(isinstance(k, trace.Known) and isinstance(k.value, Const) for group in target.groups for k in group)
    return isinstance(target.root, trace.Global) and bool(target.root.buffers[0].container) and not is_fixed


def _caches_an_element_twice(source: trace.Trace) -> bool:
    """Whether a serial loop writes a vector or matrix field, and uses its elements both whole and in part.

        for step in range(100):
            x[i] += v[i] * dt
            if x[i].y < 0: ...

    `cache_loop_invariant_global_vars` gives `x[i]` and `x[i].y` a register each, and the second never sees the update.
    """
    statements = source.body.statements
    parallel = {node for node in statements if isinstance(node, trace.For) and not node.serial}
    loops = [node for node in trace.walk(statements) if isinstance(node, trace.Repeat) and node not in parallel]
    nodes = list(trace.walk([loop.body for loop in loops]))
    uses = [node for node in nodes if isinstance(node, trace.Subscript) and isinstance(node.root, trace.Global)]
    taken_apart = {use.base for use in uses if isinstance(use.base, trace.Subscript)}
    whole = {use.base for use in uses if isinstance(use.base, trace.Global) and use not in taken_apart}
    written = {buffer for node in nodes for buffer in trace.written_by(node)}
    in_part = {element.root for element in taken_apart}
    return any(field in in_part and not written.isdisjoint(field.buffers) for field in whole)
