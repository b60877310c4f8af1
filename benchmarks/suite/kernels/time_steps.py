"""Time stepping: inside one kernel, and as thousands of tiny launches."""

import functools

from suite.kernels.workload import Workload, filled, zeros
from suite.language import ti


def oscillator(x0, k, *, steps, dt):
    """A damped Duffing oscillator per thread: a true recurrence, which needs its history."""
    n = len(x0)
    x0, k, y = filled(x0), filled(k), zeros(n)
    step_major = ti.cfg.arch == ti.cuda

    @functools.cache
    def scratch():  # made on first use, so that it counts only towards the hand-written adjoint's memory
        return ti.field(ti.f32, (steps, n) if step_major else (n, steps))

    @ti.kernel
    def kernel():
        for i in range(n):
            x, v = x0[i], 0.0
            for _ in range(steps):
                v = 0.999 * v - dt * k[i] * (x + x * x * x)
                x = x + dt * v
            y[i] = x

    @ti.func
    def slot(i, t):
        return ti.Vector([t, i]) if ti.static(step_major) else ti.Vector([i, t])

    @ti.kernel
    def by_hand(history: ti.template()):
        for i in range(n):
            x, v, ki = x0[i], 0.0, k[i]
            for t in range(steps):
                history[slot(i, t)] = x
                v = 0.999 * v - dt * ki * (x + x * x * x)
                x = x + dt * v
            gx, gv, gk = y.grad[i], 0.0, 0.0
            for back in range(steps):
                x = history[slot(i, steps - 1 - back)]
                gv += dt * gx
                gk -= gv * dt * (x + x * x * x)
                gx -= gv * dt * ki * (1 + 3 * x * x)
                gv *= 0.999
            x0.grad[i] += gx
            k.grad[i] += gk

    return Workload([(kernel,)], lambda: by_hand(scratch()), [x0, k], [y])


def mass_spring(rest, stiffness, *, home, ends, steps, dt, damping):
    """A small lattice of springs with a time axis, each mass tethered to its home. Two launches a step."""
    masses, springs = len(home), len(ends)
    x, v, force = (zeros((steps + 1, masses), (2,)) for _ in range(3))
    rest, stiffness, y = filled(rest), filled(stiffness), zeros(masses, (2,))
    home, end = filled(home, 1, needs_grad=False), ti.field(ti.i32, ends.shape)
    end.from_numpy(ends)

    @ti.kernel
    def place():
        for i in range(masses):
            x[0, i] = home[i]

    @ti.kernel
    def pull(t: ti.i32):
        for s in range(springs):
            a, b = end[s, 0], end[s, 1]
            span = x[t, b] - x[t, a]
            tension = stiffness[s] * (1.0 - rest[s] / span.norm()) * span
            force[t, a] += tension
            force[t, b] -= tension

    @ti.kernel
    def advance(t: ti.i32):
        for i in range(masses):
            velocity = damping * v[t, i] + dt * (force[t, i] + home[i] - x[t, i])
            v[t + 1, i] = velocity
            x[t + 1, i] = x[t, i] + dt * velocity

    @ti.kernel
    def observe():
        for i in range(masses):
            y[i] = x[steps, i]

    @ti.kernel
    def observe_by_hand():
        for i in range(masses):
            x.grad[steps, i] = y.grad[i]

    @ti.kernel
    def advance_by_hand(t: ti.i32):
        for i in range(masses):
            g = v.grad[t + 1, i] + dt * x.grad[t + 1, i]
            v.grad[t, i] = damping * g
            force.grad[t, i] = dt * g
            x.grad[t, i] = x.grad[t + 1, i] - dt * g

    @ti.kernel
    def pull_by_hand(t: ti.i32):
        for s in range(springs):
            a, b = end[s, 0], end[s, 1]
            span, g = x[t, b] - x[t, a], force.grad[t, a] - force.grad[t, b]
            length, along = span.norm(), g.dot(span)
            strain = 1.0 - rest[s] / length
            stiffness.grad[s] = stiffness.grad[s] + along * strain
            rest.grad[s] = rest.grad[s] - along * stiffness[s] / length
            g_span = stiffness[s] * (strain * g + along * rest[s] / length**3 * span)
            x.grad[t, b] += g_span
            x.grad[t, a] -= g_span

    def by_hand():
        observe_by_hand()
        for t in reversed(range(steps)):
            advance_by_hand(t)
            pull_by_hand(t)

    launches = [(place,), *((kernel, t) for t in range(steps) for kernel in (pull, advance)), (observe,)]
    return Workload(launches, by_hand, [rest, stiffness], [y], [x, v, force])
