"""Finds the kernels whose forward pass Taichi's optimiser gets wrong, so that loss and gradient would disagree.

    for step in range(100):
        x[i] += v[i] * dt
        if x[i].y < 0: ...

`cache_loop_invariant_global_vars` gives `x[i]` and `x[i].y` a register each, and the second never sees the update.
"""

from ti_adstack.capture import trace


def caches_an_element_twice(source: trace.Trace) -> bool:
    """Whether a serial loop writes a vector or matrix field, and uses its elements both whole and in part."""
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
