"""Each rollout in JAX. A twin returns its loss as a function, the inputs to differentiate, and its other arrays.

Those arrays are arguments too: as constants, XLA would do part of the work at compile time.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np


def _scan(step, state, steps):
    return jax.lax.scan(lambda state, _: (step(*state), None), state, length=steps)[0]


def springs(d):
    def loss(inputs, home, ends):
        [rest], (a, b), dt = inputs, ends.T, d["dt"]

        def step(x, v):
            span = x[b] - x[a]
            tension = (20.0 * (1.0 - rest / jnp.sqrt((span * span).sum(axis=1))))[:, None] * span
            v = 0.995 * v + dt * (jnp.zeros_like(x).at[a].add(tension).at[b].add(-tension) + home - x)
            return x + dt * v, v

        return ((_scan(step, (home, jnp.zeros_like(home)), d["steps"])[0] - home) ** 2).sum()

    return loss, [d["rest"]], [d["home"], d["ends"]]


def policy(d):
    def loss(inputs, start):
        (w1, w2), dt = inputs, d["dt"]

        def step(angle, speed, total):
            torque = jnp.tanh(jnp.stack([jnp.sin(angle), jnp.cos(angle), speed], axis=1) @ w1.T) @ w2
            faster = speed + dt * (torque - 4.0 * jnp.sin(angle) - speed)
            return angle + dt * faster, faster, total + dt * ((angle - 0.5) ** 2).mean()

        return _scan(step, (*start.T, jnp.float32(0)), d["steps"])[2]

    return loss, [d["w1"], d["w2"]], [d["start"]]


def wave(d):
    def loss(inputs, pulse):
        speed = inputs[0][1:-1, 1:-1]

        def step(before, u):
            centre = u[1:-1, 1:-1]
            curve = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * centre
            return u, jnp.pad(2 * centre - before[1:-1, 1:-1] + speed * curve, 1)

        return (_scan(step, (pulse, pulse), d["steps"])[1] ** 2).sum()

    return loss, [d["speed"]], [d["pulse"]]


def mpm(d):
    (rows, columns), dt = d["cells"], d["dt"]
    offsets = np.array(list(itertools.product(range(3), repeat=2)))

    def times(a, b):
        """A matrix product, which XLA fuses where it would call a library for `@`."""
        return (a[..., :, :, None] * b[..., None, :, :]).sum(axis=-2)

    def step(x, v, affine, strain):
        strain = strain + dt * times(affine, strain)
        volume = strain[:, 0, 0] * strain[:, 1, 1] - strain[:, 0, 1] * strain[:, 1, 0]
        stress = times(strain, strain.swapaxes(1, 2)) + (jnp.log(volume) - 1.0)[:, None, None] * jnp.eye(2)
        base = jnp.floor(x - 0.5).astype(int)
        f = x - base
        w = jnp.stack([0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2], axis=1)
        weight = (w[:, :, None, 0] * w[:, None, :, 1]).reshape(-1, 9, 1)
        index, reach = (base[:, :1] + offsets[:, 0]) * columns + base[:, 1:] + offsets[:, 1], offsets - f[:, None]
        carried = v[:, None] + times(reach, (affine - 40 * dt * stress).swapaxes(1, 2))
        momentum = jnp.zeros((rows * columns, 2)).at[index].add(weight * carried)
        mass = jnp.zeros((rows * columns, 1)).at[index].add(weight)
        share = weight * (momentum / (mass + 1e-3))[index]
        v = share.sum(axis=1)
        return x + dt * v, v, 4 * times(share.swapaxes(1, 2), reach), strain

    def loss(inputs, start):
        identity = jnp.broadcast_to(jnp.eye(2), (len(start), 2, 2))
        return ((_scan(step, (start, inputs[0], jnp.zeros_like(identity), identity), d["steps"])[0] - start) ** 2).sum()

    return loss, [d["v"]], [d["x"]]
