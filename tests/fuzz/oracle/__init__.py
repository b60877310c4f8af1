"""Runs a case as plain Python, for its final values and gradients."""

import re
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from ..case import State, array_specs, initial_state
from .arrays import Array, SparseArray
from .mock import Taichi
from .number import Discard, backpropagate, value_of
from .rewrite import as_python

__all__ = ["Discard", "Expected", "evaluate"]


@dataclass
class Expected:
    start: State
    end: State
    largest_adjoint: float  # Rounding errors in the gradients grow with it.
    elements_written: int  # Summed over the launches.
    also_right: list  # (name, index, value), where the rules allow another `.grad`, or with None any
    is_nested: bool
    has_bare_calls: bool


def evaluate(source, start=None, detour=False, backwards=False):
    """Raises `Discard` near a kink or on a blow-up. `backwards` reverses the parallel loops, to expose a race."""
    taichi = Taichi(backwards, differentiated=re.findall(r"(\w+)\.grad\(", source))
    names = {"ti": taichi}
    exec(as_python(source), names)
    module = SimpleNamespace(**names)
    start = start or initial_state(module)
    arrays = taichi.arrays = {
        spec.name: (SparseArray if spec.is_sparse else Array)(spec, start, taichi) for spec in array_specs(module)
    }
    try:
        module.program(**arrays)(detour)
        if any(a.spec.grad and a.filled and not (a.computed or a.spec.is_sparse) for a in arrays.values()):
            raise Discard("a fill that may set an input")
        seeds = []
        for name, grad in start.grads.items():
            seeds += zip(arrays[name].cells.values(), grad.ravel().tolist(), strict=True)
        adjoints = backpropagate(seeds)
    except (OverflowError, ZeroDivisionError):
        raise Discard("blow-up") from None

    end, also_right = State({}, {}), []
    for name, array in arrays.items():
        shape = array.spec.full_shape
        end.values[name] = np.reshape([value_of(cell) for cell in array.cells.values()], shape)
        if name in start.grads:
            end.grads[name] = np.reshape([adjoints.get(cell, 0.0) for cell in array.inputs.values()], shape)
        if name in start.active:
            end.active[name] = array.active
            # If the step deactivates, a cell that it activates or leaves inactive may lose its starting gradient.
            changed = array.was_emptied & ((array.woken & ~start.active[name]) | ~array.active)
            also_right += [(name, tuple(at), None) for at in np.argwhere(changed)]
        # A write sets an input unless a launch may have used the element, which the data cannot tell.
        for at, cell in array.possible_inputs:
            also_right += [] if end.grads[name][at] else [(name, at, adjoints.get(cell, 0.0))]
    largest = max(map(abs, adjoints.values()), default=0.0)
    return Expected(start, end, largest, len(taichi.writes), also_right, taichi.is_nested, bool(taichi.differentiated))
