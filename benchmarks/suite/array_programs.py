"""Each workload as a whole-array program. JAX differentiates these; in NumPy and f64 they are the oracle.

`ops` has `xp` (the array module), `fold(step, state, count)` and `add_at(array, index, values)`.
Each program returns a list of outputs.
"""

import itertools

import numpy as np


def row_reduce(ops, x):
    return [ops.xp.exp(x.sum(axis=1))]


def pairwise(ops, p, q):
    dx, dy = p[:, :1] - q[:, 0], p[:, 1:] - q[:, 1]
    return [(1.0 / ops.xp.sqrt(dx * dx + dy * dy + 0.1)).sum(axis=1)]


def oscillator(ops, x0, k, *, steps, dt):
    def step(state, _):
        x, v = state
        v = 0.999 * v - dt * k * (x + x * x * x)
        return x + dt * v, v

    return [ops.fold(step, (x0, ops.xp.zeros_like(x0)), steps)[0]]


def composite(ops, density, colour):
    light = ops.xp.exp(density - density.cumsum(axis=1))
    return [(light * (1.0 - ops.xp.exp(-density)) * colour).sum(axis=1)]


def bias(ops, x, w):
    return [x * w[:, None, None]]


def mpm3d(ops, x, v, affine, deformation, *, grid, dt, mu, lame, mass_floor):
    xp, identity = ops.xp, ops.xp.eye(3)
    offsets = np.array(list(itertools.product(range(3), repeat=3)))
    nodes = xp.floor(x - 0.5).astype(int)[:, None] + offsets
    index = (nodes[..., 0] * grid[1] + nodes[..., 1]) * grid[2] + nodes[..., 2]
    reach = nodes - x[:, None]
    spline = xp.where(offsets == 1, 0.75 - reach**2, 0.5 * (reach - 1.5 * (offsets - 1)) ** 2)
    weight = (spline[..., 0] * spline[..., 1] * spline[..., 2])[..., None]

    deformed = (identity + dt * affine) @ deformation
    log_volume = xp.log(xp.linalg.det(deformed))[:, None, None]
    stress = mu * (deformed @ deformed.swapaxes(1, 2) - identity) + lame * log_volume * identity
    carried = v[:, None] + reach @ (affine - 4 * dt * stress).swapaxes(1, 2)
    momentum = ops.add_at(xp.zeros((np.prod(grid), 3)), index, weight * carried)
    mass = ops.add_at(xp.zeros((np.prod(grid), 1)), index, weight)

    gathered = weight * (momentum / (mass + mass_floor))[index]
    new_v = gathered.sum(axis=1)
    return [x + dt * new_v, new_v, 4 * gathered.swapaxes(1, 2) @ reach, deformed]


def ray_march(ops, density, colour, *, origin, slope, opaque):
    xp = ops.xp

    def sample(volume, z):
        point = origin + z * slope
        corner = xp.floor(point).astype(int)
        (i, j), (s, t) = corner.T, (point - corner).T
        plane = volume[z]
        near, far = (1 - t) * plane[i, j] + t * plane[i, j + 1], (1 - t) * plane[i + 1, j] + t * plane[i + 1, j + 1]
        return (1 - s) * near + s * far

    def step(state, z):
        light, seen = state
        alpha = xp.where(light < opaque, 0.0, 1.0 - xp.exp(-sample(density, z)))  # JAX cannot reverse an early exit
        return light * (1.0 - alpha), seen + light * alpha * sample(colour, z)

    return [ops.fold(step, (xp.ones(len(origin)), xp.zeros(len(origin))), len(density))[1]]


def splatting(ops, centre, conic, opacity, colour, *, size, tile, starts, listed, longest, faint, opaque):
    xp, (i, j) = ops.xp, np.indices(size)
    own = i // tile * (size[1] // tile) + j // tile

    def step(state, k):
        light, seen = state
        g = listed[xp.minimum(starts[own] + k, len(listed) - 1)]
        dx, dy, (a, b, c) = i + 0.5 - centre[g, 0], j + 0.5 - centre[g, 1], xp.moveaxis(conic[g], -1, 0)
        alpha = opacity[g] * xp.exp(-0.5 * (a * dx * dx + c * dy * dy) - b * dx * dy)
        alpha = xp.where((starts[own] + k < starts[own + 1]) & (alpha >= faint) & (light >= opaque), alpha, 0.0)
        return light * (1.0 - alpha), seen + (light * alpha)[..., None] * colour[g]

    return [ops.fold(step, (xp.ones(size), xp.zeros((*size, 3))), longest)[1]]


def stencil(ops, u, rate):
    centre = u[1:-1, 1:-1]
    return [centre + rate * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * centre)]


def mass_spring(ops, rest, stiffness, *, home, ends, steps, dt, damping):
    xp, (a, b) = ops.xp, ends.T

    def step(state, _):
        x, v = state
        span = x[b] - x[a]
        pull = (stiffness * (1.0 - rest / xp.sqrt((span * span).sum(axis=1))))[:, None] * span
        v = damping * v + dt * ops.add_at(ops.add_at(home - x, a, pull), b, -pull)
        return x + dt * v, v

    start = xp.asarray(home, dtype=rest.dtype)
    return [ops.fold(step, (start, xp.zeros_like(start)), steps)[0]]
