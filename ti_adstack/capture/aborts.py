"""Finds the constructs on which Taichi's compiler ends the process. It does so even where they can never run."""

from collections import defaultdict
from collections.abc import Sequence

from ti_adstack.capture import trace
from ti_adstack.ir.nodes import Const

_LARGEST_MULTIPLIED_POWER = 32  # by Taichi's optimiser


def aborting_construct(source: trace.Trace) -> str | None:
    """The name, in the plural, of such a construct in the kernel."""
    nodes = list(trace.walk([source.body]))
    if any(isinstance(node, trace.Atomic) and node.operation == "mul" for node in nodes):
        return "atomic products"
    return "powers of powers" if _uses_an_untyped_power(nodes, source.advanced_optimization) else None


def _uses_an_untyped_power(nodes: Sequence[trace.Node], is_optimised: bool) -> bool:
    """Taichi turns a whole power into a loop, whose result has no type yet when the next power or shift asks for it."""
    operations = [node for node in nodes if isinstance(node, trace.Apply)]
    loops = {node for node in operations if node.operation == "pow" and _may_loop(node.operands[1], is_optimised)}
    if not loops:
        return False
    # Taichi sees through variables, casts and identities, and from a store to a load.
    assigned = defaultdict(list)
    for node in nodes:
        if isinstance(node, trace.Assign):
            assigned[_place(node.target)].append(node.value)
    sources = [node.operands[0] for node in operations if node in loops or node.operation == "bit_shr"]
    while sources:
        reached = list(trace.walk(sources))
        if not loops.isdisjoint(reached):
            return True
        sources = [value for node in reached for value in assigned.pop(_place(node), ())]
    return False


def _place(node: trace.Node) -> object:
    root = node.root if isinstance(node, trace.Subscript) else node
    return root.buffers[0] if isinstance(root, trace.Global) else root


def _may_loop(exponent: trace.Node, is_optimised: bool) -> bool:
    if not (isinstance(exponent, trace.Known) and isinstance(exponent.value, Const)):
        return True
    is_multiplied = is_optimised and abs(exponent.value.value) <= _LARGEST_MULTIPLIED_POWER
    return not (exponent.value.type.is_float or is_multiplied)
