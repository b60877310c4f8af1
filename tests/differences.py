"""Gradients that owe nothing to ti_adstack or Taichi. Any test can `from differences import central_differences`."""

import numpy as np


def central_differences(function, point, step=1e-6):
    """The gradient of the scalar `function` at the array `point`, in f64."""
    point = np.array(point, np.float64)
    gradient = np.zeros_like(point)
    for index in np.ndindex(point.shape):
        offset = np.zeros_like(point)
        offset[index] = step
        gradient[index] = (function(point + offset) - function(point - offset)) / (2 * step)
    return gradient
