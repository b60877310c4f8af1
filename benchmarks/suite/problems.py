"""The data of each workload, in NumPy, so that every peer starts from the same numbers.

`scale` multiplies the work. `TINY` gives small, odd sizes for checking values.
"""

from dataclasses import dataclass, field

import numpy as np

TINY = 0


@dataclass
class Problem:
    inputs: list  # differentiated
    seeds: list  # the gradient of each output
    constants: dict = field(default_factory=dict)
    ad_stack_size: int = 32  # what a user of stock Taichi has to set by hand


def _uniform(rng, *shape, low=0.0, high=1.0):
    values = rng.random(shape, dtype=np.float32)
    values *= high - low
    values += low
    return values


def _seed(rng, *shape):
    # Not all ones, which would hide an adjoint that forgets the seed or reads the wrong element of it.
    return _uniform(rng, *shape, low=0.5, high=1.5)


def _stack_for(trips):
    return trips + 8  # a variable is also pushed a few times outside its loop


def row_reduce(rng, scale):
    n, m = (8192 * scale, 512) if scale else (37, 45)
    return Problem([_uniform(rng, n, m, high=2 / m)], [_seed(rng, n)], ad_stack_size=_stack_for(m))


def pairwise(rng, scale):
    n, m = (2048 * scale, 2048) if scale else (37, 45)
    inputs = [_uniform(rng, n, 2), _uniform(rng, m, 2, low=0.5, high=2.0)]
    return Problem(inputs, [_seed(rng, n)], ad_stack_size=_stack_for(m))


def oscillator(rng, scale):
    n, steps = (4096 * scale, 500) if scale else (37, 45)
    inputs = [_uniform(rng, n), _uniform(rng, n, low=1.0, high=2.0)]
    return Problem(inputs, [_seed(rng, n)], {"steps": steps, "dt": 0.01}, _stack_for(steps))


def composite(rng, scale):
    n, m = (8192 * scale, 256) if scale else (37, 45)
    return Problem([_uniform(rng, n, m, high=0.02), _uniform(rng, n, m)], [_seed(rng, n)], ad_stack_size=_stack_for(m))


def bias(rng, scale):
    b, c, h = (2 * scale, 32, 220) if scale else (2, 3, 19)
    return Problem([_uniform(rng, b, c, h, h), _uniform(rng, c)], [_seed(rng, b, c, h, h)])


def mpm3d(rng, scale):
    n, cells = (16384 * scale, (16 * scale, 16, 16)) if scale else (37, (3, 2, 2))
    x = 0.6 + _uniform(rng, n, 3) * np.float32(cells)  # in cells
    v, affine = _uniform(rng, n, 3, low=-1.0), _uniform(rng, n, 3, 3, low=-0.3, high=0.3)
    deformation = np.eye(3, dtype=np.float32) + _uniform(rng, n, 3, 3, low=-0.1, high=0.1)
    inputs = [x, v, affine, deformation]
    constants = {"grid": tuple(side + 3 for side in cells), "dt": 0.1, "mu": 1.0, "lame": 2.0, "mass_floor": 1e-3}
    return Problem(inputs, [_seed(rng, *values.shape) for values in inputs], constants, _stack_for(27))


def ray_march(rng, scale):
    rows, columns, side = (128 * scale, 128, 64) if scale else (5, 7, 12)
    pixels = np.stack(np.meshgrid(np.linspace(0, 1, rows), np.linspace(0, 1, columns), indexing="ij"), axis=-1)
    pixels = pixels.reshape(-1, 2).astype(np.float32)
    # The rays fan out from the middle of the first slice to nearly all of the last. About half way they turn opaque.
    constants = {"origin": (0.25 + 0.5 * pixels) * (side - 1), "slope": 0.45 * (pixels - 0.5), "opaque": 0.01}
    inputs = [_uniform(rng, side, side, side, high=18 / side), _uniform(rng, side, side, side)]
    return Problem(inputs, [_seed(rng, len(pixels))], constants, _stack_for(side))


def splatting(rng, scale):
    (count, size), tile = (4096 * scale, (256 * scale, 256)) if scale else (37, (16, 32)), 16
    centre, spread = _uniform(rng, count, 2) * np.float32(size), _uniform(rng, count, 2, low=2.0, high=6.0)
    skew = _uniform(rng, count, low=-0.5, high=0.5)
    conic = np.stack([spread[:, 0] ** -2, skew / spread.prod(axis=1), spread[:, 1] ** -2], axis=1)
    # A Gaussian's number is its depth. It is listed for the tiles within three deviations.
    corners = np.stack(np.meshgrid(*(np.arange(0, side, tile) for side in size), indexing="ij"), axis=-1)
    reach = 3 * spread + tile / 2
    lists = [np.flatnonzero((abs(centre - (at + tile / 2)) < reach).all(axis=1)) for at in corners.reshape(-1, 2)]
    constants = {
        "size": size,
        "tile": tile,
        "starts": np.int32(np.cumsum([0, *map(len, lists)])),
        "listed": np.int32(np.concatenate(lists)),
        "longest": max(map(len, lists)),
        "faint": 1 / 255,
        "opaque": 1e-3,
    }
    inputs = [centre, conic, _uniform(rng, count, low=0.2, high=0.9), _uniform(rng, count, 3)]
    return Problem(inputs, [_seed(rng, *size, 3)], constants, _stack_for(constants["longest"]))


def stencil(rng, scale):
    n, m = (1024 * scale, 1024) if scale else (19, 37)
    return Problem([_uniform(rng, n + 2, m + 2), _uniform(rng, n, m, high=0.25)], [_seed(rng, n, m)])


def mass_spring(rng, scale):
    """Here `scale` multiplies the steps, since the launches are the cost."""
    side, steps = (4, 1000 * scale) if scale else (3, 12)
    home = np.float32([(i, j) for i in range(side) for j in range(side)])
    neighbours = [(a, b) for a in range(len(home)) for b in range(a) if np.linalg.norm(home[a] - home[b]) < 1.5]
    ends = np.int32(neighbours)
    lengths = np.linalg.norm(home[ends[:, 0]] - home[ends[:, 1]], axis=1)
    inputs = [lengths * _uniform(rng, len(ends), low=0.8, high=1.2), _uniform(rng, len(ends), low=1.0, high=2.0)]
    constants = {"home": home, "ends": ends, "steps": steps, "dt": 0.1, "damping": 0.98}
    return Problem(inputs, [_seed(rng, len(home), 2)], constants)


HEADLINE = ("row_reduce", "pairwise", "oscillator", "composite", "bias")  # what the geometric means cover
ALL = {
    problem.__name__: problem
    for problem in (
        row_reduce,
        pairwise,
        oscillator,
        composite,
        bias,
        mpm3d,
        ray_march,
        splatting,
        stencil,
        mass_spring,
    )
}


def make(workload, scale):
    return ALL[workload](np.random.default_rng(0), scale)
