"""Reads and moves the whole contents of fields and ndarrays, on any device, where no Tape sees it."""

import functools
import inspect
from typing import Any

import numpy as np
import taichi as ti
from taichi import _kernels

from ti_adstack.host import storage


def export(memory: Any, values: np.ndarray) -> None:
    """From a scalar field, or any ndarray."""
    if isinstance(memory, ti.Field):
        _unobserved("tensor_to_ext_arr")(memory, values)
    elif isinstance(memory, ti.ScalarNdarray):
        _unobserved("ndarray_to_ext_arr")(memory, values)
    else:
        _unobserved("ndarray_matrix_to_ext_arr")(memory, values, 1, len(memory.element_shape) == 1)
    ti.sync()


@functools.cache
def _unobserved(name: str) -> Any:
    return storage.launcher(inspect.unwrap(getattr(_kernels, name)))
