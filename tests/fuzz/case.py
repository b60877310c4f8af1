"""The format of a case of the gradient fuzzer, and the inputs that it stands for.

A case is a Python module with these names:

    SEED      picks the initial values and the initial gradients
    ARRAYS    maps each name to the keywords of an `ArraySpec`
    FROZEN    optional: "step" freezes what is inside the Tape, and "tape" the Tape as well
    program   takes the arrays by name, defines kernels, and returns `step(detour)`, which is called inside a Tape
"""

import importlib.util
import itertools
import random
from dataclasses import dataclass, field

import numpy as np

ARGUMENTS = ("ndarray", "numpy", "tensor")
SPARSE = ("pointer", "bitmasked", "pointer-bitmasked", "dynamic")
BLOCK = 4  # cells under a pointer, on each axis


@dataclass(frozen=True)
class ArraySpec:
    """Two are equal if the same memory can serve for both."""

    name: str
    shape: tuple
    components: int = 0  # of a vector element
    held: str = "field"  # or one of ARGUMENTS or SPARSE
    grad: bool = True
    ints_below: int = 0  # holds i32 in [0, ints_below), not f64
    zeros: bool = field(default=False, compare=False)  # holds some exact zeros
    seeded: bool = field(default=True, compare=False)  # its gradient starts random, not zero

    @property
    def full_shape(self):
        return self.shape + ((self.components,) if self.components else ())

    @property
    def is_sparse(self):
        return self.held in SPARSE

    def activated_by(self, index):
        """The cells that are active once this one is written."""
        if self.held == "pointer":
            return itertools.product(*(range(i - i % BLOCK, i - i % BLOCK + BLOCK) for i in index))
        if self.held == "dynamic":
            return ((*index[:-1], j) for j in range(index[-1] + 1))
        return [index]


@dataclass
class State:
    """Numpy arrays by name."""

    values: dict
    grads: dict
    active: dict = field(default_factory=dict)  # of sparse fields


def import_case(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    # Bypasses the bytecode cache, which would litter the folder of cases.
    exec(compile(path.read_text(), str(path), "exec"), module.__dict__)
    return module


def array_specs(module):
    return [ArraySpec(name, **keywords) for name, keywords in module.ARRAYS.items()]


def initial_state(module, data=0):
    """Gradients start random, not zero, so every array is an output and no kernel is spent on a loss."""
    state = State({}, {})
    for spec in array_specs(module):
        rng = random.Random(f"{module.SEED + 1000 * data}/{spec.name}")
        if spec.name == "loss":
            state.values["loss"], state.grads["loss"] = np.array(0.0), np.array(1.0)
        elif spec.ints_below:
            state.values[spec.name] = ((_uniform(rng, spec, 0) + 1) / 2 * spec.ints_below).astype(np.int32)
        else:
            state.values[spec.name] = 1.25 * _uniform(rng, spec, 0.25 if spec.zeros else 0)
            if spec.grad:
                state.grads[spec.name] = _uniform(rng, spec, 0.1 if spec.seeded else 1)
        if spec.is_sparse:
            active = state.active[spec.name] = _active_cells(rng, spec)
            state.values[spec.name][~active] = state.grads[spec.name][~active] = 0
    return state


def _uniform(rng, spec, share_of_zeros):
    count = int(np.prod(spec.full_shape))
    draws = [0.0 if rng.random() < share_of_zeros else 2 * rng.random() - 1 for _ in range(count)]
    return np.array(draws).reshape(spec.full_shape)


def _active_cells(rng, spec):
    active, share = np.zeros(spec.shape, bool), rng.choice((0, 0.3, 0.3, 0.6, 0.8))
    while active.mean() < share:
        for index in spec.activated_by(tuple(map(rng.randrange, spec.shape))):
            active[index] = True
    return active
