"""Fits a signed distance field to points on a curve, with no distances given.

A small network is made to vanish at the points, and to have a gradient of length 1 everywhere: the eikonal loss.
`func.grad` takes that gradient inside the kernel, and the Tape differentiates it for the weights. Saves
start.png and fitted.png in --out.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import taichi as ti

import ti_adstack
from ti_adstack import func

EXTENT = 1.0  # the field covers [-EXTENT, EXTENT] on each axis
SOFTNESS = 0.03  # of the network's corners


@ti.data_oriented
class DistanceField:
    """A sum of rounded cones and ridges. Each has a centre, a 2x2 matrix that shapes it, and a height."""

    def __init__(self, units, curve, samples, pixels):
        self.units = ti.Vector.field(7, float, units, needs_grad=True)
        self.offset, self.loss = (ti.field(float, (), needs_grad=True) for _ in range(2))
        self.curve, self.samples = ti.Vector.field(2, float, len(curve)), ti.Vector.field(2, float, samples)
        self.picture = ti.field(float, (pixels, pixels))
        self.curve.from_numpy(np.float32(curve))

    @ti.func
    def distance(self, p):
        total = self.offset[None]
        for k in range(self.units.shape[0]):
            unit = self.units[k]
            shape = ti.Matrix([[unit[2], unit[3]], [unit[4], unit[5]]])
            total += unit[6] * (shape @ (p - unit[0:2])).norm(SOFTNESS**2)
        return total

    @ti.kernel
    def score(self):
        for i in self.curve:
            self.loss[None] += 30 * self.distance(self.curve[i]) ** 2 / self.curve.shape[0]
        for i in self.samples:
            slope = func.grad(self.distance)(self.samples[i])
            self.loss[None] += 0.3 * abs(slope.norm(1e-8) - 1) / self.samples.shape[0]

    @ti.kernel
    def draw(self):
        for pixel in ti.grouped(self.picture):
            self.picture[pixel] = self.distance(((pixel + 0.5) / self.picture.shape[0] * 2 - 1) * EXTENT)

    def save(self, path):
        """Blue inside and orange outside, with a band for each 0.05 of distance, and the points in black."""
        self.draw()
        d = self.picture.to_numpy()[..., None]
        colour = np.where(d < 0, (0.4, 0.65, 0.95), (0.95, 0.65, 0.35)) * (0.85 + 0.15 * np.cos(2 * np.pi * d / 0.05))
        colour += (1 - colour) * np.exp(-((d / 0.012) ** 2))
        colour[tuple(((self.curve.to_numpy() / EXTENT + 1) / 2 * len(d)).astype(int).T)] = 0
        ti.tools.imwrite(colour, str(path))


def radius_at(angle):
    return 0.55 + 0.14 * np.cos(3 * angle) + 0.04 * np.sin(2 * angle)


def flower(count):
    angle = np.linspace(0, 2 * np.pi, count, endpoint=False)
    return radius_at(angle)[:, None] * np.stack([np.cos(angle), np.sin(angle)], -1)


def true_distances(pixels):
    axis = ((np.arange(pixels) + 0.5) / pixels * 2 - 1) * EXTENT
    x, y = np.meshgrid(axis, axis, indexing="ij")
    nearest = np.full(x.shape, np.inf)
    for point in flower(500):
        nearest = np.minimum(nearest, np.hypot(x - point[0], y - point[1]))
    return np.where(np.hypot(x, y) < radius_at(np.arctan2(y, x)), -nearest, nearest)


def start_as_a_circle(field, rng):
    count = field.units.shape[0]
    units = np.hstack([rng.uniform(-0.8, 0.8, (count, 2)), rng.normal(0, 0.7, (count, 4)), np.zeros((count, 1))])
    units[0] = 0, 0, 1, 0, 0, 1, 1
    field.units.from_numpy(np.float32(units))
    field.offset[None] = -0.55


def fit(field, iterations, rng):
    """Adam, with new samples for each iteration."""
    moments = dict.fromkeys((field.units, field.offset), (0.0, 0.0))
    for iteration in range(1, iterations + 1):
        field.samples.from_numpy(np.float32(rng.uniform(-EXTENT, EXTENT, (field.samples.shape[0], 2))))
        with ti.ad.Tape(field.loss):
            field.score()
        if iteration == 1 or iteration % (iterations // 10) == 0:
            print(f"iteration {iteration}: loss {field.loss[None]:.3e}")
        rate = 0.01 * min(1, iteration / 50) * (1 - iteration / iterations)
        for weights, (mean, square) in moments.items():
            gradient = weights.grad.to_numpy()
            mean, square = moments[weights] = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
            change = rate * mean / (np.sqrt(square / (1 - 0.99**iteration)) + 1e-12)
            weights.from_numpy(np.asarray(weights.to_numpy() - change, np.float32))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a small network and small pictures")
    parser.add_argument("--out", type=Path, default=Path("distance_field"), help="the folder for the pictures")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    ti_adstack.install()
    ti.init(arch=ti.cpu)
    units, samples, pixels, iterations = (24, 256, 64, 400) if options.small else (64, 2048, 400, 2000)
    field, rng = DistanceField(units, flower(120), samples, pixels), np.random.default_rng(0)
    truth = true_distances(pixels)

    start_as_a_circle(field, rng)
    field.save(options.out / "start.png")
    before = np.abs(field.picture.to_numpy() - truth).mean()
    fit(field, iterations, rng)
    field.save(options.out / "fitted.png")
    after = np.abs(field.picture.to_numpy() - truth).mean()

    print(f"mean error of the distance at the start: {before:.2e}, and when fitted: {after:.2e}")
    if not after < before / 3:
        sys.exit("The distance field was not fitted.")


if __name__ == "__main__":
    main()
