"""Small programs that overwrite their state, each with a numpy twin."""

import numpy as np
import taichi as ti

import ti_adstack


def field(values, needs_grad=True):
    values = np.asarray(values)
    result = ti.field(ti.i32 if values.dtype.kind == "i" else ti.f64, values.shape, needs_grad=needs_grad)
    result.from_numpy(values.astype(np.int32) if values.dtype.kind == "i" else values)
    return result


def last_tape():
    return ti_adstack.report().to_dict()["tapes"][-1]


def complex_step(function, x):
    """The gradient of an analytic function, exact to rounding."""
    return np.array([function(x + 1e-30j * unit.reshape(x.shape)).imag * 1e30 for unit in np.eye(x.size)]).reshape(
        x.shape
    )


@ti.data_oriented
class Pendulums:
    """Independent pendulums, stepped in place."""

    dt = 0.01

    def __init__(self, count):
        self.start = np.linspace(0.1, 1.5, count)
        self.angle, self.speed, self.loss = field(self.start), field(np.zeros(count)), field(0.0)

    @ti.kernel
    def step(self):
        for i in self.angle:
            self.speed[i] -= self.dt * ti.sin(self.angle[i])
            self.angle[i] += self.dt * self.speed[i]

    @ti.kernel
    def score(self):
        for i in self.angle:
            self.loss[None] += self.angle[i] ** 2

    def run(self, steps):
        with ti.ad.Tape(self.loss):
            for _ in range(steps):
                self.step()
            self.score()

    def check(self, steps):
        angle, speed = self.start + 1e-30j, 0.0
        for _ in range(steps):
            speed = speed - self.dt * np.sin(angle)
            angle = angle + self.dt * speed
        np.testing.assert_allclose(self.angle.to_numpy(), angle.real, rtol=1e-9, atol=1e-12)
        np.testing.assert_allclose(self.speed.to_numpy(), speed.real, rtol=1e-9, atol=1e-12)
        np.testing.assert_allclose(self.angle.grad.to_numpy(), (angle**2).imag * 1e30, rtol=1e-8, atol=1e-11)
