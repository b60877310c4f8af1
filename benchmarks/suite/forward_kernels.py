"""Kernels of every type, for programs that ask for no gradient. Call a builder after `ti.init`.

A builder takes the number of elements, and returns a function that launches, and the array that holds the result.
"""

import math

import numpy as np

from suite.language import ti


def _random(shape, *element):
    field = (ti.field, ti.Vector.field, ti.Matrix.field)[len(element)](*element, ti.f32, shape)
    field.from_numpy(np.random.default_rng(0).random((*field.shape, *element), np.float32))
    return field


def streaming(n):
    x, y = _random(4 * n), _random(4 * n)

    @ti.kernel
    def run():
        for i in x:
            y[i] = 2.0 * x[i] + 0.5 * y[i]

    return run, y


def particles(n):
    """Streaming through vectors and matrices, whose components lie side by side."""
    x, v, turn = _random(n // 2, 3), _random(n // 2, 3), _random(n // 2, 3, 3)

    @ti.kernel
    def run():
        for i in x:
            v[i] = 0.5 * v[i] + 0.01 * turn[i] @ x[i]
            x[i] += 0.01 * v[i]

    return run, x


def stencil(n):
    side = math.isqrt(2 * n)
    u, y = _random((side, side)), _random((side, side))

    @ti.kernel
    def run():
        for i, j in ti.ndrange((1, side - 1), (1, side - 1)):
            y[i, j] = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - 4 * u[i, j]

    return run, y


def clamped_stencil(n):
    side = math.isqrt(n)
    u, y = _random((side, side), 2), _random((side, side))

    @ti.func
    def at(i, j):
        return u[ti.max(0, ti.min(side - 1, i)), ti.max(0, ti.min(side - 1, j))]

    @ti.kernel
    def run():
        for i, j in y:
            y[i, j] = at(i + 1, j)[0] - at(i - 1, j)[0] + at(i, j + 1)[1] - at(i, j - 1)[1]

    return run, y


def total(n):
    x, y = _random(4 * n), _random(())

    @ti.kernel
    def run():
        y[None] = 0.0
        for i in x:
            y[None] += x[i] * x[i]

    return run, y


def maximum(n):
    x, y = _random(4 * n), _random(())

    @ti.kernel
    def run():
        y[None] = 0.0
        for i in x:
            ti.atomic_max(y[None], x[i])

    return run, y


def row_sums(n):
    x, y = _random((n // 64, 256)), _random(n // 64)

    @ti.kernel
    def run():
        for i in y:
            s = 0.0
            for j in range(256):
                s += x[i, j]
            y[i] = s

    return run, y


def matrix_product(n):
    side = round((16 * n) ** (1 / 3))
    a, b, y = (_random((side, side)) for _ in range(3))

    @ti.kernel
    def run():
        for i, j in y:
            s = 0.0
            for k in range(side):
                s += a[i, k] * b[k, j]
            y[i, j] = s

    return run, y


def gather(n):
    x, where, y = _random(n), _random(n), _random(n)

    @ti.kernel
    def run():
        for i in y:
            y[i] = x[int(where[i] * (n - 1))]

    return run, y


def scatter(n):
    x, grid = _random(n // 8, 2), _random((130, 130), 2)

    @ti.kernel
    def run():
        for i, j in grid:
            grid[i, j] = [0.0, 0.0]
        for p in x:
            base = int(x[p] * 127)
            for offset in ti.static(ti.grouped(ti.ndrange(3, 3))):
                grid[base + offset] += x[p] * 127 - base + offset

    return run, grid


def histogram(n):
    x, counts = _random(n), ti.field(ti.i32, 256)

    @ti.kernel
    def run():
        for k in counts:
            counts[k] = 0
        for i in x:
            counts[int(x[i] * 255)] += 1

    return run, counts


def compaction(n):
    """An atomic whose result is used. The order of the list is the threads', so its length is the result."""
    x, kept, length = _random(n), ti.field(ti.i32, n), ti.field(ti.i32, ())

    @ti.kernel
    def run():
        length[None] = 0
        for i in x:
            if x[i] < 0.25:
                kept[ti.atomic_add(length[None], 1)] = i

    return run, length


def while_loop(n):
    steps = ti.field(ti.i32, n // 32)

    @ti.kernel
    def run():
        for i in steps:
            value, count = i + 1, 0
            while value != 1:
                value = value // 2 if value % 2 == 0 else 3 * value + 1
                count += 1
            steps[i] = count

    return run, steps


def serial_loop(n):
    x, y = _random(n), _random(n)

    @ti.kernel
    def run():
        ti.loop_config(serialize=True)
        for i in range(1, n):
            y[i] = 0.9 * y[i - 1] + x[i]

    return run, y


def transcendental(n):
    x, y = _random(n // 2), _random(n // 2)

    @ti.kernel
    def run():
        for i in x:
            y[i] = ti.exp(ti.sin(x[i])) * ti.log(1.0 + x[i])

    return run, y


def svd(n):
    a, y = _random(n // 64, 3, 3), _random(n // 64)

    @ti.kernel
    def run():
        for i in a:
            y[i] = ti.svd(a[i])[1][0, 0]

    return run, y


def small_launches(n):
    x = _random(64)

    @ti.kernel
    def step(rate: ti.f32):
        for i in x:
            x[i] += rate * (1.0 - x[i])

    def run():
        for _ in range(100):
            step(1e-4)

    return run, x


def sparse(n):
    blocks = max(math.isqrt(n) // 8, 2)
    y, x = _random(()), ti.field(ti.f32)
    ti.root.pointer(ti.ij, blocks).dense(ti.ij, 8).place(x)

    @ti.kernel
    def run():
        for i, j in ti.ndrange(8 * blocks, 4 * blocks):
            x[i, j] = 1e-3 * (i + j)
        y[None] = 0.0
        for i, j in x:
            y[None] += x[i, j]

    return run, y


def ndarrays(n):
    side = math.isqrt(n)
    x, y = (ti.ndarray(ti.math.vec3, (side, side)) for _ in range(2))
    x.from_numpy(np.random.default_rng(0).random((side, side, 3), np.float32))

    @ti.kernel
    def run(x: ti.types.ndarray(), y: ti.types.ndarray()):
        for i, j in x:
            y[i, j] = x[i, j] / (1.0 + x[i, j].norm())

    return lambda: run(x, y), y


ALL = {
    builder.__name__: builder
    for builder in (
        *(streaming, particles, stencil, clamped_stencil, total, maximum, row_sums, matrix_product, gather, scatter),
        *(histogram, compaction, while_loop, serial_loop, transcendental, svd, small_launches, sparse, ndarrays),
    )
}
