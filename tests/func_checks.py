"""Compares `ti_adstack.func`, and a Tape through it, with differences of a twin that runs as plain Python."""

import numpy as np
import taichi as ti

VECTORS = ti.types.ndarray(dtype=ti.f64, ndim=2, needs_grad=True)


def derivative(function, point, order):
    """Of that order, by Richardson's rule on central differences. The new axes come last."""
    point = np.array(point, np.float64)
    if order == 0:
        return np.asarray(function(point), np.float64)

    def slope(offset):
        ahead, behind = (derivative(function, point + sign * offset, order - 1) for sign in (1, -1))
        return (ahead - behind) / (2 * np.abs(offset).sum())

    columns = [(4 * slope(offset) - slope(2 * offset)) / 3 for offset in 2e-3 * np.eye(point.size)]
    return np.stack(columns, -1)


def run(function, points, size):
    """What `function` gives for each vector, flattened, with weights for that and the gradient of the weighted sum."""
    points = np.array(points, np.float64)
    count, width = points.shape
    x, y = ti.ndarray(ti.f64, points.shape, needs_grad=True), ti.ndarray(ti.f64, (count, size), needs_grad=True)

    @ti.kernel
    def apply(x: VECTORS, y: VECTORS):
        for i in range(count):
            result = function(ti.Vector([x[i, k] for k in ti.static(range(width))]))
            for k in ti.static(range(width)):
                if ti.static(len(result.get_shape()) == 1):
                    y[i, k] = result[k]
                else:
                    for row in ti.static(range(size // width)):
                        y[i, row * width + k] = result[row, k]

    x.from_numpy(points)
    apply(x, y)
    weights = np.random.default_rng(0).normal(size=(count, size))

    def backward():
        y.grad.from_numpy(weights)
        apply.grad(x, y)
        return x.grad.to_numpy()

    return y.to_numpy(), weights, backward


def check(function, twin, order, points, tolerance=1e-6, and_next=True):
    """`function` is the derivative of `twin` of that order. Its own gradient must be the next one."""
    expected = [derivative(twin, point, order).ravel() for point in points]
    values, weights, backward = run(function, points, len(expected[0]))
    np.testing.assert_allclose(values, expected, rtol=tolerance, atol=tolerance)
    if and_next:
        following = [
            w @ derivative(twin, p, order + 1).reshape(len(w), -1) for w, p in zip(weights, points, strict=True)
        ]
        np.testing.assert_allclose(backward(), following, rtol=10 * tolerance, atol=10 * tolerance)
    return backward
