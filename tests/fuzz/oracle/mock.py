"""As much of Taichi as the generated programs use, in plain Python."""

import itertools
import math
from types import SimpleNamespace

import numpy as np

from . import number
from .number import Discard, Number, value_of

MOST_TRIPS = 100_000


def _checked(index, shape):
    index = () if index is None else index if isinstance(index, tuple) else (index,)
    if len(index) != len(shape) or not all(0 <= i < n for i, n in zip(index, shape, strict=True)):
        raise IndexError(f"{index} is outside {shape}")
    return index


class Matrix(np.ndarray):
    """A local vector or matrix."""

    def __getitem__(self, index):
        return super().__getitem__(_checked(index, self.shape))

    def sum(self):
        return sum(self.flat)

    def dot(self, other):
        return (self * other).sum()

    def norm(self, eps):
        return number.sqrt(self.dot(self) + eps)


def matrix(entries):
    return np.array(entries, dtype=object).view(Matrix)


class Array:
    """A field or an ndarray. Its cells are keyed by index, with the component last."""

    def __init__(self, spec, values, taichi):
        self.spec, self.taichi = spec, taichi
        wrap = int if spec.ints_below else Number
        self.cells = dict(zip(np.ndindex(spec.full_shape), map(wrap, values.ravel().tolist()), strict=True))
        self.inputs = dict(self.cells)  # What `.grad` is taken with respect to.
        self.touched = set()
        self.filled, self.stored = False, False  # By Python, and by a kernel.

    def __iter__(self):
        indices = self.taichi.ndrange(*self.spec.shape)
        return (i for (i,) in indices) if len(self.spec.shape) == 1 else indices

    def __getitem__(self, index):
        index = _checked(index, self.spec.shape)
        self.touched.add(index)
        if self.spec.components:
            return matrix([self.cells[(*index, c)] for c in range(self.spec.components)])
        return self.cells[index]

    def __setitem__(self, index, value):
        index = _checked(index, self.spec.shape)
        if self.taichi.in_kernel:
            self.stored = True
            self._store(index, value)
        elif index in self.touched:
            self.cells[index] = value
        elif self.touched:
            raise Discard("ambiguous write")
        else:
            self.cells[index] = self.inputs[index] = value if self.spec.ints_below else Number(value)

    def fill(self, value):
        self.filled = True
        for index in np.ndindex(self.spec.shape):
            self._store(index, matrix([value] * self.spec.components) if self.spec.components else value)

    def _store(self, index, value):
        self.touched.add(index)
        self.taichi.writes.add((self.taichi.launches, self.spec.name, index))
        if self.spec.components:
            self.cells.update({(*index, c): entry for c, entry in enumerate(value.flat)})
        elif self.spec.grad or not isinstance(value, Number):
            self.cells[index] = value
        else:
            self.cells[index] = Number(value.value)


class Taichi:
    """Stands in for the `ti` module during one run."""

    i32, f64 = int, float
    types = SimpleNamespace(ndarray=lambda: None)
    Vector = Matrix = staticmethod(matrix)
    sin, cos, tanh = map(staticmethod, (number.sin, number.cos, number.tanh))
    exp, log, sqrt, atan2 = map(staticmethod, (number.exp, number.log, number.sqrt, number.atan2))
    min, max, abs = map(staticmethod, (number.minimum, number.maximum, number.absolute))

    def __init__(self, backwards):
        self.backwards = backwards
        self.in_kernel = False
        self.launches = self.trips = 0
        self.writes = set()

    def kernel(self, function):
        def launch(*args):
            self.in_kernel = True
            self.launches += 1
            function(*args)
            self.in_kernel = False

        return launch

    def func(self, function):
        return function

    def loop_config(self, serialize):
        """`rewrite` has already read it."""

    def ndrange(self, *bounds):
        return itertools.product(*(range(*b) if isinstance(b, tuple) else range(b) for b in bounds))

    def grouped(self, indices):
        return (i if isinstance(i, tuple) else (i,) for i in indices)

    def select(self, condition, a, b):
        return a if condition else b

    def floor(self, x):
        return float(math.floor(number.away_from_integers(x)))

    def cast(self, x, dtype):
        return int(number.away_from_integers(x)) if dtype is int else float(value_of(x))

    # The rest is called only by what `rewrite` inserts.

    def by_value(self, x):
        return x.copy() if isinstance(x, Matrix) else x

    def with_entry(self, vector, index, entry):
        vector[index] = entry
        return vector

    def parallel(self, indices):
        return reversed(list(indices)) if self.backwards else indices

    def count_trip(self):
        self.trips += 1
        if self.trips > MOST_TRIPS:
            raise Discard("endless loop")
