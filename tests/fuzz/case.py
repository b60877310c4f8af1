"""The format of a case, and the inputs that it stands for.

A case is a Python module with three names:

    SEED      picks the initial values and the initial gradients
    ARRAYS    maps each name to the keywords of an `ArraySpec`
    program   takes the arrays by name, defines kernels and launches them; it is called inside a Tape
"""

import importlib.util
import random
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ArraySpec:
    name: str
    shape: tuple
    components: int = 0  # of a vector field
    ndarray: bool = False
    grad: bool = True
    zeros: bool = False  # holds some exact zeros
    ints_below: int = 0  # holds i32 in [0, ints_below), not f64

    @property
    def full_shape(self):
        return self.shape + ((self.components,) if self.components else ())


@dataclass
class State:
    """Numpy arrays by name."""

    values: dict
    grads: dict


def import_case(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    # Bypasses the bytecode cache, which would litter the folder of cases.
    exec(compile(path.read_text(), str(path), "exec"), module.__dict__)
    return module


def array_specs(module):
    return [ArraySpec(name, **keywords) for name, keywords in module.ARRAYS.items()]


def initial_state(module):
    """Gradients start random, not zero, so every array is an output and no kernel is spent on a loss."""
    state = State({}, {})
    for spec in array_specs(module):
        rng = random.Random(f"{module.SEED}/{spec.name}")
        if spec.name == "loss":
            state.values["loss"], state.grads["loss"] = np.array(0.0), np.array(1.0)
        elif spec.ints_below:
            state.values[spec.name] = ((_uniform(rng, spec, 0) + 1) / 2 * spec.ints_below).astype(np.int32)
        else:
            state.values[spec.name] = 1.25 * _uniform(rng, spec, 0.25 if spec.zeros else 0)
            if spec.grad:
                state.grads[spec.name] = _uniform(rng, spec, 0.1)
    return state


def _uniform(rng, spec, share_of_zeros):
    count = int(np.prod(spec.full_shape))
    draws = [0.0 if rng.random() < share_of_zeros else 2 * rng.random() - 1 for _ in range(count)]
    return np.array(draws).reshape(spec.full_shape)
