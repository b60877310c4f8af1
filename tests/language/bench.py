"""Checks functions and kernels against finite differences of a twin that runs as plain Python on numpy numbers.

Most cases are their own twin: the same source is compiled by Taichi, and called from Python.
"""

from unittest import mock

import numpy as np
import taichi as ti
from differences import central_differences

N = 19  # not a multiple of any vector width
POINTS = np.random.default_rng(0).uniform(0.2, 0.95, (N, 3))
WEIGHTS = np.linspace(0.5, 1.5, N)


def close(actual, expected, tolerance=1e-6):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def filled(values, dtype=ti.f64, element_rank=0, needs_grad=True):
    """A field of `values`, whose last `element_rank` axes are those of a vector or matrix."""
    values = np.asarray(values, ti.lang.util.to_numpy_type(dtype))
    split = values.ndim - element_rank
    make = (ti.field, ti.Vector.field, ti.Matrix.field)[element_rank]
    field = make(*values.shape[split:], dtype, values.shape[:split], needs_grad=needs_grad and values.dtype.kind == "f")
    field.from_numpy(values)
    return field


def scalar(dtype=ti.f64):
    return ti.field(dtype, (), needs_grad=True)


def cases(module_names, prefix):
    """The functions of a module whose names start with `prefix`, as arguments for `parametrize`."""
    found = {name.removeprefix(prefix): case for name, case in module_names.items() if name.startswith(prefix)}
    assert found
    return {"argnames": "case", "argvalues": found.values(), "ids": found.keys()}


def _python_scope():
    return mock.patch.multiple(
        ti,
        loop_config=lambda **_: None,
        grouped=lambda indices: indices,
        select=lambda condition, then, otherwise: then if condition else otherwise,
        cast=lambda value, dtype: ti.lang.util.to_numpy_type(dtype)(value),
    )


class Bench:
    """Fields that many cases share, since each new field costs several compilations."""

    def __init__(self):
        self.points = ti.Vector.field(3, ti.f64, N, needs_grad=True)
        self.x, self.work, self.out = (ti.field(ti.f64, N, needs_grad=True) for _ in range(3))
        self.loss = scalar()
        weights, out, loss = filled(WEIGHTS, needs_grad=False), self.out, self.loss

        @ti.kernel
        def score():
            for i in out:
                loss[None] += weights[i] * ti.sin(out[i])

        self.score = score

    def differentiate(self, function, points, outer=lambda value: value, forward=True):
        """The value and gradient of `outer(function(a, b, c))` at each point."""
        count, x, out = len(points), self.points, self.out
        compiled = function if function.__name__ == "<lambda>" else ti.func(function)

        @ti.kernel
        def apply():
            for i in range(count):
                a, b, c = x[i]
                out[i] = outer(compiled(a, b, c))

        x.from_numpy(np.resize(np.array(points, np.float64), (N, 3)))
        x.grad.fill(0)
        if forward:
            apply()
        out.grad.fill(1)
        apply.grad()
        return out.to_numpy()[:count], x.grad.to_numpy()[:count]

    def check_function(self, function, twin=None, points=POINTS, tolerance=1e-6):
        """The sine makes the gradient depend on the value that the backward pass recomputes."""
        values, gradients = self.differentiate(function, points, ti.sin)

        def expected(point):
            return np.sin(float((twin or function)(*point)))

        with _python_scope():
            close(values, [expected(point) for point in points], tolerance)
            close(gradients, [central_differences(expected, point) for point in points], tolerance)

    def run(self, kernel, start):
        """The gradient of the score of `out`, after `kernel(x, work, out)` under a Tape."""
        self.x.from_numpy(np.array(start, np.float64))
        self.work.fill(0)
        self.out.fill(0)
        with ti.ad.Tape(self.loss):
            kernel(self.x, self.work, self.out)
            self.score()
        return self.x.grad.to_numpy()

    def check_kernel(self, function, twin=None, start=POINTS[:, 0]):
        function.__annotations__ = dict.fromkeys(("x", "work", "out"), ti.template())
        gradient = self.run(ti.kernel(function), start)

        def expected(x):
            out = np.zeros(N)
            (twin or function)(x.copy(), np.zeros(N), out)
            return WEIGHTS @ np.sin(out)

        with _python_scope():
            close(self.loss[None], expected(start))
            close(gradient, central_differences(expected, start))
