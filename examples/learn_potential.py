"""Learns a potential from the paths of particles that move in it.

The potential is a cubic spline on a grid. Each step takes its forces from `func.grad` of the potential, and the Tape
differentiates whole paths for the spline's heights. Saves true.png, start.png and learned.png in --out: the potential,
with some of the paths that it gives.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import taichi as ti

import ti_adstack
from ti_adstack import func

DT = 0.02
EXTENT = 1.5  # the grid covers [-EXTENT, EXTENT] on each axis
SEEN = 1.0  # particles start within this, on each axis


@ti.func
def three_wells(p):
    energy = 0.4 * p.norm_sqr()
    for x, y, depth in ti.static([(-0.5, -0.35, 0.7), (0.55, -0.25, 0.5), (0.0, 0.55, 0.6)]):
        energy -= depth * ti.exp(-(p - ti.Vector([x, y])).norm_sqr() / 0.15)
    return energy


@ti.data_oriented
class Experiment:
    def __init__(self, knots, particles, steps, pixels):
        self.heights = ti.field(float, (knots, knots), needs_grad=True)
        self.start = ti.Vector.field(4, float, particles)
        self.paths = ti.Vector.field(2, float, (steps, particles), needs_grad=True)
        self.observed = ti.Vector.field(2, float, self.paths.shape)
        self.loss = ti.field(float, (), needs_grad=True)
        self.picture = ti.field(float, (pixels, pixels))

    @ti.func
    def spline(self, p):
        position = (ti.math.clamp(p / EXTENT, -0.999, 0.999) + 1) / 2 * (self.heights.shape[0] - 3)
        cell = ti.floor(position, int)
        t = position - cell
        weights = [(1 - t) ** 3, 4 + t * t * (3 * t - 6), 1 + 3 * t * (1 + t - t * t), t**3]
        energy = 0.0
        for i, j in ti.static(ti.ndrange(4, 4)):
            energy += weights[i].x * weights[j].y * self.heights[cell.x + i, cell.y + j]
        return energy / 36

    @ti.kernel
    def simulate(self, potential: ti.template()):
        for i in self.start:
            x, v = self.start[i].xy, self.start[i].zw
            for step in range(self.paths.shape[0]):
                v -= DT * func.grad(potential)(x)
                x += DT * v
                self.paths[step, i] = x

    @ti.kernel
    def compare(self):
        for index in ti.grouped(self.paths):
            miss = self.paths[index] - self.observed[index]
            self.loss[None] += miss.norm_sqr() / (self.paths.shape[0] * self.paths.shape[1])

    @ti.kernel
    def draw(self, potential: ti.template()):
        for pixel in ti.grouped(self.picture):
            self.picture[pixel] = potential(((pixel + 0.5) / self.picture.shape[0] * 2 - 1) * SEEN)

    def save(self, potential, path):
        """It returns the potential less its mean, which no path can tell."""
        self.draw(potential)
        self.simulate(potential)
        energy = self.picture.to_numpy()
        energy -= energy.mean()
        level = np.clip(np.floor(energy * 12) / 12 + 0.6, 0, 1.2)[..., None]
        colour = np.clip((0.1, 0.15, 0.45) + level * (0.75, 0.6, 0.1), 0, 1)
        dots = ((self.paths.to_numpy()[:, :24].reshape(-1, 2) / SEEN + 1) / 2 * len(energy)).astype(int)
        for corner in np.ndindex(2, 2):
            colour[tuple((dots + corner)[((dots >= 0) & (dots < len(energy) - 1)).all(axis=1)].T)] = 1
        ti.tools.imwrite(colour, str(path))
        return energy


def learn(experiment, iterations, rate=0.03):
    """Adam on the heights."""
    mean, square = 0.0, 0.0
    for iteration in range(1, iterations + 1):
        with ti.ad.Tape(experiment.loss):
            experiment.simulate(experiment.spline)
            experiment.compare()
        if iteration == 1 or iteration % (iterations // 10) == 0:
            print(f"iteration {iteration}: loss {experiment.loss[None]:.3e}")
        gradient = experiment.heights.grad.to_numpy()
        mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        change = rate * (1 - iteration / iterations) * mean / (np.sqrt(square / (1 - 0.99**iteration)) + 1e-9)
        experiment.heights.from_numpy(experiment.heights.to_numpy() - change)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="few particles and small pictures")
    parser.add_argument("--out", type=Path, default=Path("learn_potential"), help="the folder for the pictures")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    ti_adstack.install()
    ti.init(arch=ti.cpu)
    knots, particles, steps, pixels, iterations = (15, 256, 25, 48, 150) if options.small else (21, 1024, 40, 400, 400)
    experiment = Experiment(knots, particles, steps, pixels)
    start = np.random.default_rng(0).uniform(-1, 1, (particles, 4)) * (SEEN, SEEN, 0.5, 0.5)
    experiment.start.from_numpy(np.float32(start))

    truth = experiment.save(three_wells, options.out / "true.png")
    experiment.observed.copy_from(experiment.paths)
    experiment.save(experiment.spline, options.out / "start.png")
    learn(experiment, iterations)
    learned = experiment.save(experiment.spline, options.out / "learned.png")

    error = np.linalg.norm(learned - truth) / np.linalg.norm(truth)
    print(f"relative error of the potential: {error:.2e}")
    if not error < 0.1:
        sys.exit("The potential was not learned.")


if __name__ == "__main__":
    main()
