"""Runs a case as plain Python, for its final values and gradients."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from ..case import State, array_specs, initial_state
from .mock import Array, Taichi
from .number import Discard, backpropagate, value_of
from .rewrite import as_python

__all__ = ["Discard", "Expected", "evaluate"]


@dataclass
class Expected:
    start: State
    end: State
    largest_adjoint: float  # Rounding errors in the gradients grow with it.
    elements_written: int  # Summed over the launches.


def evaluate(source, start=None, backwards=False):
    """Raises `Discard` near a kink or on a blow-up. `backwards` reverses the parallel loops, to expose a race."""
    taichi = Taichi(backwards)
    names = {"ti": taichi}
    exec(as_python(source), names)
    module = SimpleNamespace(**names)
    start = start or initial_state(module)
    arrays = {spec.name: Array(spec, start.values[spec.name], taichi) for spec in array_specs(module)}
    try:
        module.program(**arrays)
    except OverflowError:
        raise Discard("blow-up") from None

    if any(array.spec.grad and array.filled and not array.stored for array in arrays.values()):
        raise Discard("a fill that may set an input")

    seeds = []
    for name, grad in start.grads.items():
        seeds += zip(arrays[name].cells.values(), grad.ravel().tolist(), strict=False)
    adjoints = backpropagate(seeds)

    end = State({}, {})
    for name, array in arrays.items():
        shape = array.spec.full_shape
        end.values[name] = np.reshape([value_of(cell) for cell in array.cells.values()], shape)
        if name in start.grads:
            end.grads[name] = np.reshape([adjoints.get(cell, 0.0) for cell in array.inputs.values()], shape)
    return Expected(start, end, max(map(abs, adjoints.values()), default=0.0), len(taichi.writes))
