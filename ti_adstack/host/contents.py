"""Reads and moves the whole contents of fields and ndarrays, on any device, where no Tape sees it."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import taichi as ti
from taichi import _kernels

from ti_adstack.host import arrays, state, storage


def export(memory: Any, values: np.ndarray) -> None:
    """Copies a scalar field, or any ndarray, into a numpy array."""
    if isinstance(memory, ti.Field):
        _unobserved("tensor_to_ext_arr")(memory, values)
    elif not memory.element_shape:
        _unobserved("ndarray_to_ext_arr")(memory, values)
    else:
        _unobserved("ndarray_matrix_to_ext_arr")(memory, values, 1, len(memory.element_shape) == 1)
    ti.sync()


@functools.cache
def _unobserved(name: str) -> Any:
    return storage.launcher(inspect.unwrap(getattr(_kernels, name)))


def take_out(array: Any) -> Callable[[], None]:
    """Leaves an ndarray zero, and gives what adds its old values to whatever it then holds."""
    with arrays.allocating(math.prod(array.arr.total_shape()) * state.ir_type(array.dtype).size):
        element = array.element_shape
        make = [ti.ndarray, ti.Vector.ndarray, ti.Matrix.ndarray][len(element)]
        aside = make(*element, array.dtype, array.shape)
    _move(array, aside)
    return lambda: _move(aside, array)


@storage.launcher
def _move(source: storage.Array, target: storage.Array):  # type: ignore[no-untyped-def]
    for index in ti.grouped(source):
        target[index] += source[index]
        source[index] = 0
