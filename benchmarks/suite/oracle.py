"""Checks a gradient against central differences of the array program in f64. It shares no code with the kernels."""

import functools

import numpy as np

from suite import array_programs

_STEP = 1e-7  # a longer one carries a pixel of `splatting` across its threshold
_DIRECTIONS = 4


class _NumPyOps:
    xp = np

    @staticmethod
    def fold(step, state, count):
        return functools.reduce(step, range(count), state)

    @staticmethod
    def add_at(array, index, values):
        result = array.copy()
        np.add.at(result, index, values)
        return result


def oracle_error(workload, problem, gradients):
    """The worst error in a slope along a random direction, relative to the typical slope for that input."""
    program, rng = getattr(array_programs, workload), np.random.default_rng(0)

    def loss(moved, shift):
        inputs = [values.astype(np.float64) for values in problem.inputs]
        inputs[moved] += shift
        outputs = program(_NumPyOps, *inputs, **problem.constants)
        return sum((output * seed).sum() for output, seed in zip(outputs, problem.seeds, strict=True))

    errors = []
    for moved, gradient in enumerate(gradients):
        directions = rng.standard_normal((_DIRECTIONS, *gradient.shape))
        expected = np.array([(loss(moved, _STEP * d) - loss(moved, -_STEP * d)) / (2 * _STEP) for d in directions])
        found = np.array([(gradient * d).sum() for d in directions])
        errors.append(np.abs(found - expected).max() / np.abs(expected).max())
    return float(np.max(errors))
