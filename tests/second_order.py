"""Small programs of one input, `x`, and their derivatives by finite differences of the loss alone."""

import itertools

import numpy as np
import taichi as ti

import ti_adstack

SIZE = 4
START = np.array([0.9, 0.0, -0.6, 1.3])
VECTOR = np.array([1.0, -2.0, 0.5, 0.75])


def field(shape=()):
    return ti.field(ti.f64, shape, needs_grad=True, needs_dual=True)


def loops(x, loss):
    """A product with a zero factor, a `while` loop and a maximum over threads."""
    peak = field()

    @ti.kernel
    def run(n: ti.i32):
        peak[None] = -10.0
        for i in x:
            product, root = 1.0, 2.0
            for j in range(n):
                product *= x[j] + i
            while ti.abs(root * root - x[i] - 2) > 1e-13:
                root = 0.5 * (root + (x[i] + 2) / root)
            loss[None] += product * root
            ti.atomic_max(peak[None], x[i] ** 3)
        loss[None] += peak[None] ** 2

    return lambda: run(SIZE)


def in_place(x, loss, steps=6):
    """Overwrites, with a clamp whose adjoint reads its result back."""
    state = field(SIZE)

    @ti.kernel
    def begin():
        for i in x:
            state[i] = x[i]

    @ti.kernel
    def step():
        for i in x:
            state[i] = ti.tanh(0.9 * state[i] + 0.3 * x[(i + 1) % SIZE])

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += state[i] ** 2 * x[i]

    def run():
        begin()
        for _ in range(steps):
            step()
        measure()

    return run


def custom_rule(x, loss):
    """The function itself has no usable derivative."""

    @ti.func
    def grow(v):
        return ti.bit_cast(ti.bit_cast(ti.exp(v[0] * v[1]), ti.i64), ti.f64)

    @ti_adstack.custom_derivative(grow)
    @ti.func
    def _(v, result, gradient):
        return gradient * result * ti.Vector([v[1], v[0]])

    @ti.kernel
    def run():
        for i in x:
            loss[None] += grow(ti.Vector([x[i], x[(i + 1) % SIZE]])) ** 2

    return run


def spectral(size, offset):
    """`U f(S) V^T`. With no `offset`, the matrix is the identity at the start."""
    weights = np.random.default_rng(size).normal(size=(SIZE + 2, size, size))
    base = (np.eye(size) - np.tensordot(START, weights[:SIZE], 1) * 0.125 + offset * weights[-1]).tolist()
    weights = weights.tolist()

    def build(x, loss):
        @ti.kernel
        def run():
            for _ in range(1):
                a = ti.Matrix(base)
                for k in ti.static(range(SIZE)):
                    a += ti.Matrix(weights[k]) * x[k] * 0.125
                u, s, v = ti.svd(a, ti.f64)
                volume = s.determinant()
                for k in ti.static(range(size)):
                    s[k, k] = ti.log(s[k, k]) * volume + s[k, k] ** 3
                loss[None] += ((u @ s @ v.transpose() - ti.Matrix(weights[-2])) ** 2).sum()

        return run

    return build


def sparse(x, loss):
    grid = ti.field(ti.f64, needs_grad=True, needs_dual=True)
    blocks = ti.root.pointer(ti.i, 4)
    blocks.dense(ti.i, 2).place(grid, grid.grad, grid.dual)

    @ti.kernel
    def scatter():
        for i in x:
            grid[i + 1] += ti.sin(x[i]) * x[0]

    @ti.kernel
    def gather():
        for i in grid:
            loss[None] += (grid[i] + 1) ** 3 + grid[i] * grid[7]

    def run():
        for _ in range(2):
            blocks.deactivate_all()
            scatter()
            gather()

    return run


def blocks(x, loss):
    """One with a gradient that is written by hand, and a write from Python."""
    y = field(SIZE)

    @ti.kernel
    def forward():
        for i in x:
            y[i] = ti.sin(x[i])

    @ti.kernel
    def backward():
        for i in x:
            x.grad[i] += y.grad[i] * ti.cos(x[i])
            y.grad[i] = 0

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += y[i] ** 2 * y[(i + 1) % SIZE]

    block = ti.ad.grad_replaced(lambda: forward())
    ti.ad.grad_for(block)(lambda: backward())

    def run():
        block()
        measure()
        y[2] = 0.25
        measure()

    return run


class Problem:
    def __init__(self, build):
        self.x, self.loss = field(SIZE), field()
        self.run = build(self.x, self.loss)
        self.x.from_numpy(START)

    def value(self, point):
        self.x.from_numpy(point)
        self.loss[None] = 0
        self.run()
        value, self.loss[None] = self.loss[None], 0
        self.x.from_numpy(START)
        return value

    def slope(self):
        return (self.value(START + 1e-4 * VECTOR) - self.value(START - 1e-4 * VECTOR)) / 2e-4

    def product(self, step=1e-4):
        signs = list(itertools.product([1, -1], repeat=2))
        sums = [sum(a * b * self.value(START + step * (a * VECTOR + b * e)) for a, b in signs) for e in np.eye(SIZE)]
        return np.array(sums) / (4 * step * step)

    def by_forward_mode(self):
        with ti.ad.FwdMode(self.loss, self.x, seed=list(VECTOR)):
            self.run()
        return self.loss.dual[None]

    def by_hvp(self):
        return ti_adstack.hvp(self.run, loss=self.loss, inputs=[self.x], vectors=[VECTOR])[0]

    def by_tape_in_forward_mode(self):
        out = field(SIZE)
        with ti.ad.FwdMode(out, self.x, seed=list(VECTOR)):
            with ti.ad.Tape(self.loss):
                self.run()
            out.copy_from(self.x.grad)
        return out.dual.to_numpy()

    def by_tape_in_tape(self):
        x, along, vector = self.x, field(), ti.field(ti.f64, SIZE)
        vector.from_numpy(VECTOR)

        @ti.kernel
        def project():
            for i in x:
                along[None] += x.grad[i] * vector[i]

        with ti.ad.Tape(along):
            with ti.ad.Tape(self.loss):
                self.run()
            project()
        return x.grad.to_numpy()
