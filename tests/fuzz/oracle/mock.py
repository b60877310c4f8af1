"""As much of Taichi as the generated programs use, in plain Python."""

import contextlib
import itertools
import math
from types import SimpleNamespace

from . import number
from .arrays import Matrix, matrix
from .number import Discard, backpropagate, value_of

MOST_TRIPS = 100_000


class Taichi:
    """Stands in for the `ti` module during one run."""

    i32, f64 = int, float
    types = SimpleNamespace(ndarray=lambda *element: None, vector=lambda *_: None)
    template = staticmethod(lambda: None)
    Vector = Matrix = staticmethod(matrix)
    sin, cos, tanh = map(staticmethod, (number.sin, number.cos, number.tanh))
    exp, log, sqrt, atan2 = map(staticmethod, (number.exp, number.log, number.sqrt, number.atan2))
    min, max, abs = map(staticmethod, (number.minimum, number.maximum, number.absolute))

    def __init__(self, backwards, differentiated):
        """`differentiated` names the kernels whose `grad` is called."""
        self.backwards, self.differentiated = backwards, differentiated
        self.ad = SimpleNamespace(Tape=self._inner_tape)
        self.in_kernel = self.is_nested = False
        self.launches = self.trips = 0
        self.arrays, self.writes = {}, set()

    def kernel(self, function):
        def launch(*args):
            if function.__name__ in self.differentiated:
                finish = self._begin_derivative()
                launch.grad = lambda *_: finish()
            self.in_kernel = True
            self.launches += 1
            result = function(*args)
            self.in_kernel = False
            return result

        return launch

    @contextlib.contextmanager
    def _inner_tape(self, loss, clear_gradients):
        assert not clear_gradients
        loss.cells[()] = 0.0
        finish = self._begin_derivative()
        yield
        loss.grad.cells[()] = 1.0
        finish()

    def _begin_derivative(self):
        """What it returns takes each `.grad` as a seed, and leaves there the gradient for the value of now."""
        self.is_nested = True
        arrays = [array for array in self.arrays.values() if array.spec.grad and array.spec.name != "loss"]
        for array in arrays:
            array.cells = {index: number.copy(cell) for index, cell in array.cells.items()}
        inputs, since = [dict(array.cells) for array in arrays], number.now()

        def finish():
            seeds = [(cell, array.grad.cells[index]) for array in arrays for index, cell in array.cells.items()]
            adjoints = backpropagate(seeds, since)
            for array, cells in zip(arrays, inputs, strict=True):
                array.grad.cells = {index: adjoints.get(cell, 0.0) for index, cell in cells.items()}

        return finish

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
