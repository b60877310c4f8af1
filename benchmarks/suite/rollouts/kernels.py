"""Each rollout as kernels, built from its data after `ti.init`.

Every one has a time axis and overwrites nothing, so that stock Taichi gets it right too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from suite.language import ti


class Rollout(NamedTuple):
    simulate: Callable[[], None]  # only launches kernels
    loss: Any
    inputs: list  # fields whose .grad is the result


def _field(values, vector=False, needs_grad=True):
    dtype = ti.i32 if values.dtype.kind == "i" else ti.f32
    if vector:
        field = ti.Vector.field(values.shape[-1], dtype, values.shape[:-1], needs_grad=needs_grad)
    else:
        field = ti.field(dtype, values.shape, needs_grad=needs_grad)
    field.from_numpy(values.astype(np.int32 if values.dtype.kind == "i" else np.float32))
    return field


def springs(d):
    """A small robot: 2,000 tiny launches, with gathers and scatters."""
    n, m, steps, dt = len(d["home"]), len(d["ends"]), d["steps"], d["dt"]
    x, v, force = (ti.Vector.field(2, ti.f32, (steps + 1, n), needs_grad=True) for _ in range(3))
    home, ends = _field(d["home"], vector=True, needs_grad=False), _field(d["ends"], vector=True, needs_grad=False)
    rest, loss = _field(d["rest"]), ti.field(ti.f32, (), needs_grad=True)

    @ti.kernel
    def place():
        for i in range(n):
            x[0, i] = home[i]
        for t, i in force:
            force[t, i] = [0.0, 0.0]

    @ti.kernel
    def pull(t: ti.i32):
        for s in range(m):
            span = x[t, ends[s][1]] - x[t, ends[s][0]]
            tension = 20.0 * (1.0 - rest[s] / span.norm()) * span
            force[t, ends[s][0]] += tension
            force[t, ends[s][1]] -= tension

    @ti.kernel
    def advance(t: ti.i32):
        for i in range(n):
            velocity = 0.995 * v[t, i] + dt * (force[t, i] + home[i] - x[t, i])
            v[t + 1, i] = velocity
            x[t + 1, i] = x[t, i] + dt * velocity

    @ti.kernel
    def measure():
        for i in range(n):
            loss[None] += (x[steps, i] - home[i]).norm_sqr()

    def simulate():
        place()
        for t in range(steps):
            pull(t)
            advance(t)
        measure()

    return Rollout(simulate, loss, [rest])


def policy(d):
    """A small network steers a batch of pendulums. Every launch adds to the gradient of the same weights."""
    n, width, steps, dt = len(d["start"]), len(d["w2"]), d["steps"], d["dt"]
    state = ti.Vector.field(2, ti.f32, (steps + 1, n), needs_grad=True)
    hidden = ti.field(ti.f32, (steps, n, width), needs_grad=True)
    start, w1, w2 = _field(d["start"], vector=True, needs_grad=False), _field(d["w1"], vector=True), _field(d["w2"])
    loss = ti.field(ti.f32, (), needs_grad=True)

    @ti.kernel
    def place():
        for i in range(n):
            state[0, i] = start[i]

    @ti.kernel
    def think(t: ti.i32):
        for i, h in ti.ndrange(n, width):
            angle, speed = state[t, i]
            hidden[t, i, h] = ti.tanh(w1[h].dot(ti.Vector([ti.sin(angle), ti.cos(angle), speed])))

    @ti.kernel
    def act(t: ti.i32):
        for i in range(n):
            torque = 0.0
            for h in range(width):
                torque += w2[h] * hidden[t, i, h]
            angle, speed = state[t, i]
            faster = speed + dt * (torque - 4.0 * ti.sin(angle) - speed)
            state[t + 1, i] = [angle + dt * faster, faster]
            loss[None] += dt * (angle - 0.5) ** 2 / n

    def simulate():
        place()
        for t in range(steps):
            think(t)
            act(t)

    return Rollout(simulate, loss, [w1, w2])


def wave(d):
    """Waveform inversion: a five-point stencil, bound by memory."""
    (n, m), steps = d["pulse"].shape, d["steps"]
    u = ti.field(ti.f32, (steps + 2, n, m), needs_grad=True)
    pulse, speed = _field(d["pulse"], needs_grad=False), _field(d["speed"])
    loss = ti.field(ti.f32, (), needs_grad=True)

    @ti.kernel
    def place():
        for i, j in pulse:
            u[0, i, j] = pulse[i, j]
            u[1, i, j] = pulse[i, j]

    @ti.kernel
    def advance(t: ti.i32):
        for i, j in ti.ndrange((1, n - 1), (1, m - 1)):
            curve = u[t, i - 1, j] + u[t, i + 1, j] + u[t, i, j - 1] + u[t, i, j + 1] - 4 * u[t, i, j]
            u[t + 1, i, j] = 2 * u[t, i, j] - u[t - 1, i, j] + speed[i, j] * curve

    @ti.kernel
    def measure():
        for i, j in pulse:
            loss[None] += u[steps + 1, i, j] ** 2

    def simulate():
        place()
        for t in range(1, steps + 1):
            advance(t)
        measure()

    return Rollout(simulate, loss, [speed])


def mpm(d):
    """2D MLS-MPM on an elastic block: scatters with collisions, and gathers."""
    n, cells, steps, dt = len(d["x"]), d["cells"], d["steps"], d["dt"]
    x, v = (ti.Vector.field(2, ti.f32, (steps + 1, n), needs_grad=True) for _ in range(2))
    affine, strain = (ti.Matrix.field(2, 2, ti.f32, (steps + 1, n), needs_grad=True) for _ in range(2))
    momentum, velocity = (ti.Vector.field(2, ti.f32, (steps, *cells), needs_grad=True) for _ in range(2))
    mass = ti.field(ti.f32, (steps, *cells), needs_grad=True)
    x0, v0 = _field(d["x"], vector=True, needs_grad=False), _field(d["v"], vector=True)
    loss = ti.field(ti.f32, (), needs_grad=True)

    @ti.func
    def neighbourhood(position):
        base = ti.floor(position - 0.5, ti.i32)
        f = position - base
        return base, f, ti.Matrix.rows([0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2])

    @ti.kernel
    def place():
        for p in range(n):
            x[0, p], v[0, p], strain[0, p] = x0[p], v0[p], ti.Matrix.identity(ti.f32, 2)
        for t, i, j in mass:
            momentum[t, i, j], mass[t, i, j] = ti.Vector([0.0, 0.0]), 0.0

    @ti.kernel
    def to_grid(t: ti.i32):
        for p in range(n):
            F = strain[t, p] + dt * affine[t, p] @ strain[t, p]
            strain[t + 1, p] = F
            stress = F @ F.transpose() + (ti.log(F.determinant()) - 1.0) * ti.Matrix.identity(ti.f32, 2)
            carried = affine[t, p] - 40 * dt * stress
            base, f, w = neighbourhood(x[t, p])
            for i, j in ti.static(ti.ndrange(3, 3)):
                weight = w[i, 0] * w[j, 1]
                momentum[t, base[0] + i, base[1] + j] += weight * (v[t, p] + carried @ (ti.Vector([i, j]) - f))
                mass[t, base[0] + i, base[1] + j] += weight

    @ti.kernel
    def on_grid(t: ti.i32):
        for i, j in ti.ndrange(*cells):
            velocity[t, i, j] = momentum[t, i, j] / (mass[t, i, j] + 1e-3)

    @ti.kernel
    def from_grid(t: ti.i32):
        for p in range(n):
            base, f, w = neighbourhood(x[t, p])
            mean, moment = ti.Vector.zero(ti.f32, 2), ti.Matrix.zero(ti.f32, 2, 2)
            for i, j in ti.static(ti.ndrange(3, 3)):
                share = w[i, 0] * w[j, 1] * velocity[t, base[0] + i, base[1] + j]
                mean += share
                moment += share.outer_product(ti.Vector([i, j]) - f)
            x[t + 1, p], v[t + 1, p], affine[t + 1, p] = x[t, p] + dt * mean, mean, 4 * moment

    @ti.kernel
    def measure():
        for p in range(n):
            loss[None] += (x[steps, p] - x0[p]).norm_sqr()

    def simulate():
        place()
        for t in range(steps):
            to_grid(t)
            on_grid(t)
            from_grid(t)
        measure()

    return Rollout(simulate, loss, [v0])
