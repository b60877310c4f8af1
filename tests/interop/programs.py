"""Kernels and a simulation, each with a twin that takes torch or jax.numpy as `xp`."""

import taichi as ti

F64 = {"default_fp": ti.f64}
Array = ti.types.ndarray()


@ti.kernel
def multiply(a: Array, b: Array, out: Array, gain: float):
    for index in ti.grouped(out):
        out[index] = gain * a[index] * ti.sin(b[index])


@ti.kernel
def iterate_in_place(x: Array, trips: Array, total: Array, count: ti.types.ndarray(ti.i32)):
    for i in x:
        for _ in range(trips[i]):
            x[i] = ti.sin(x[i]) + 0.5 * x[i] ** 2
        total[None] += x[i] ** 2
        count[0] += trips[i]


@ti.kernel
def dropout(x: Array, out: Array):
    for i in x:
        out[i] = x[i] * ti.random()


@ti.kernel
def energy(x: Array, stiffness: float, offset: ti.types.vector(2, ti.f64), power: int) -> float:
    total = 0.0
    for i in x:
        total += stiffness**2 * (x[i] - offset[0] * offset[1]) ** power
    return total


def energy_twin(x, stiffness, offset, power):
    return (stiffness**2 * (x - offset[0] * offset[1]) ** power).sum()


@ti.data_oriented
class Pendulums:
    """In place, with a velocity that is no input and a constant that Python sets."""

    def __init__(self, count=3):
        self.x = ti.Vector.field(2, float, count, needs_grad=True)
        self.v = ti.Vector.field(2, float, count, needs_grad=True)
        self.k = ti.field(float, (), needs_grad=True)
        self.dt = ti.field(float, ())
        self.dt[None] = 0.1
        self.ports = {"inputs": [self.x, self.k], "outputs": [self.x]}

    @ti.kernel
    def step(self):
        for i in self.x:
            self.v[i] -= self.dt[None] * self.k[None] * ti.sin(self.x[i])
            self.x[i] += self.dt[None] * self.v[i]

    def carry_on(self, steps):
        for _ in range(steps):
            self.step()

    def simulate(self, steps):
        self.v.fill(0)
        self.carry_on(steps)


def pendulums_twin(xp, x, k, steps, dt=0.1, v=0):
    for _ in range(steps):
        v = v - dt * k * xp.sin(x)
        x = x + dt * v
    return x
