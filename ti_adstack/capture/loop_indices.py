"""Where the indices that Taichi gives a loop are not simply its bounds, counted in row-major order."""

from collections.abc import Sequence

from ti_adstack.capture import trace
from ti_adstack.ir.nodes import Digit, i32


def follow_memory(
    loop: trace.For, layout: Sequence[Digit], shape: Sequence[int], offsets: Sequence[int]
) -> list[tuple[trace.Variable, trace.Node]]:
    """A struct loop on one thread visits a dense field's elements in the order of their addresses.

    This gives `loop` a counter for each digit of the address. The result is what to assign to the user's indices.
    """
    digits = sorted(layout, key=lambda digit: -digit.stride)
    if all(digit.divisor == 1 for digit in digits) and digits == sorted(digits):
        return []

    def located(node: trace.Node) -> trace.Node:
        node.where = loop.where
        return node

    def literal(number: int) -> trace.Node:
        return located(trace.Known(i32(number)))

    targets, loop.indices = loop.indices, [trace.Variable() for _ in digits]
    loop.bounds = [(literal(0), literal(digit.modulus or shape[digit.axis] // digit.divisor)) for digit in digits]
    indices = [literal(offset) for offset in offsets]
    for digit, counter in zip(digits, loop.indices, strict=True):
        term = located(trace.Apply("mul", [counter, literal(digit.divisor)]))
        indices[digit.axis] = located(trace.Apply("add", [term, indices[digit.axis]]))
    return list(zip(targets, indices, strict=True))


def moves_its_bounds(ndrange: trace.For) -> bool:
    """Taichi works out every bound of an `ndrange` again on each trip, but for the end of the first axis."""
    bounds = [bound for pair in ndrange.bounds for bound in pair]
    read = list(trace.walk(bounds[:1] + bounds[2:]))
    buffers = {buffer for node in read if isinstance(node, trace.Global) for buffer in node.buffers}
    return any(node in ndrange.body.assigned for node in read) or any(
        not buffers.isdisjoint(trace.written_by(node))
        for node in trace.walk(ndrange.body.statements if buffers else ())
    )
