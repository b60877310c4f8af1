"""Fields, arrays, vectors and matrices, in plain Python."""

import functools
from types import SimpleNamespace

import numpy as np

from ..case import BLOCK, State
from . import number
from .number import Discard, Number


def _checked(index, shape):
    if type(index) is int and len(shape) == 1 and 0 <= index < shape[0]:
        return (index,)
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
    """A dense field or an array of any kind. Its cells are keyed by index, with the component last."""

    def __init__(self, spec, start, taichi):
        self.spec, self.taichi = spec, taichi
        values = map(int if spec.ints_below else Number, start.values[spec.name].ravel().tolist())
        self.cells = dict(zip(np.ndindex(spec.full_shape), values, strict=True))
        self.inputs = dict(self.cells)  # What `.grad` is taken with respect to.
        self.touched = set()
        self.computed = set()  # The elements that a kernel has written.
        self.possible_inputs = []  # Floats that Python stored in other elements, each with its index.
        self.filled = False

    @property
    def data(self):
        """Of a tensor."""
        return self

    @functools.cached_property
    def grad(self):
        """The working storage of derivatives inside the Tape."""
        grad = Array(self.spec, State({self.spec.name: np.zeros(self.spec.full_shape)}, {}), self.taichi)
        grad.cells = dict.fromkeys(grad.cells, 0.0)
        return grad

    def indices(self):
        return np.ndindex(self.spec.shape)

    def __iter__(self):
        return (index if len(index) > 1 else index[0] for index in self.indices())

    def __getitem__(self, index):
        index = _checked(index, self.spec.shape)
        self.touched.add(index)
        if self.spec.components:
            return matrix([self._read((*index, c)) for c in range(self.spec.components)])
        return self._read(index)

    def _read(self, index):
        """Python cannot tell that a kernel stored a constant."""
        cell = self.cells[index]
        return cell if self.taichi.in_kernel or isinstance(cell, Number) else Number(cell)

    def __setitem__(self, index, value):
        index = _checked(index, self.spec.shape)
        if self.taichi.in_kernel:
            self.computed.add(index)
            self._store(index, value)
        elif isinstance(value, Number) and self.spec.grad:
            self.cells[index] = number.copy(value)
            self.touched.add(index)
            if index not in self.computed:
                self.possible_inputs.append((index, self.cells[index]))
        elif index in self.touched or not self.spec.grad:
            self.touched.add(index)
            self.cells[index] = value
        elif self.touched:
            raise Discard("ambiguous write")
        else:
            self.cells[index] = self.inputs[index] = Number(value)

    def fill(self, value):
        self.filled = True
        for index in self.indices():
            self._store(index, matrix([value] * self.spec.components) if self.spec.components else value)

    def to_numpy(self):
        """Programs only log it."""

    def _store(self, index, value):
        self.touched.add(index)
        self.taichi.writes.add((self.taichi.launches, self.spec.name, index))
        if self.spec.components:
            self.cells.update({(*index, c): entry for c, entry in enumerate(value.flat)})
        elif self.spec.grad or not isinstance(value, Number):
            self.cells[index] = value
        else:
            self.cells[index] = Number(value.value)


class SparseArray(Array):
    def __init__(self, spec, start, taichi):
        super().__init__(spec, start, taichi)
        self.active, self.woken = start.active[spec.name].copy(), np.zeros(spec.shape, bool)
        self._is_looped_over = self.was_emptied = False

    def indices(self):
        self._is_looped_over = True
        yield from map(tuple, np.argwhere(self.active).tolist())
        self._is_looped_over = False

    def __getitem__(self, index):
        if self.spec.held == "dynamic" and len(self.spec.shape) == 2 and isinstance(index, int):
            length = int(self.active[index].sum())
            return SimpleNamespace(length=lambda: length, append=lambda x: self.__setitem__((index, length), x))
        return super().__getitem__(index)

    def __setitem__(self, index, value):
        super().__setitem__(index, value)
        index = _checked(index, self.spec.shape)
        if not self.active[index]:
            if self._is_looped_over and self.spec.held != "pointer":
                raise Discard("a loop may visit a cell that it activates")
            for cell in self.spec.activated_by(index):
                self.active[cell] = self.woken[cell] = True

    def parent(self, levels):
        return self

    def deactivate_all(self):
        """It is a loop over active blocks, so the others are left as they are."""
        if self.spec.held != "bitmasked":
            blocks = {tuple(i // BLOCK for i in index) for index in np.argwhere(self.active).tolist()}
            for index in self.cells:
                if self.spec.held == "dynamic" or tuple(i // BLOCK for i in index[: self.active.ndim]) in blocks:
                    self.cells[index] = 0.0
        self.active[...], self.was_emptied = False, True
