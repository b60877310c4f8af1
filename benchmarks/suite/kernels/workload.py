"""What a workload's builder returns, and the fields that it is made from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from suite.language import ti


@dataclass
class Workload:
    launches: list  # (kernel, *arguments), in forward order
    by_hand: Callable[[], None]  # accumulates the same gradient as the launches' `.grad` in reverse
    inputs: list  # fields whose .grad is the result
    outputs: list  # fields whose .grad is seeded
    intermediates: Sequence = ()  # fields whose .grad starts at zero


def zeros(shape, element=(), needs_grad=True):
    """An f32 field of scalars, vectors or matrices, by the length of `element`."""
    make = (ti.field, ti.Vector.field, ti.Matrix.field)[len(element)]
    return make(*element, ti.f32, shape=shape, needs_grad=needs_grad)


def filled(values, element_rank=0, needs_grad=True):
    rank = values.ndim - element_rank
    field = zeros(values.shape[:rank], values.shape[rank:], needs_grad)
    field.from_numpy(values)
    return field
