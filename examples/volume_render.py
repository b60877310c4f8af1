"""Recovers a 3D density from pictures of it, through a renderer whose rays `break` once they are opaque.

Stock Taichi refuses to differentiate a loop with a `break`. Saves the views side by side in --out:
target.png, start.png and recovered.png.
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np
import taichi as ti

import ti_adstack

OPAQUE = 0.02  # a ray stops when less of its light than this is left
RADIUS = 0.49  # of the ball that rays cross, inside the unit cube


@ti.data_oriented
class Renderer:
    """Orthographic views from around the volume. Colour is a known function of position."""

    def __init__(self, voxels, pixels, views):
        self.voxels, self.pixels, self.views = voxels, pixels, views
        self.step = 1 / voxels
        self.density = ti.field(float, (voxels,) * 3, needs_grad=True)
        self.image = ti.Vector.field(3, float, (views, pixels, pixels), needs_grad=True)
        self.target = ti.Vector.field(3, float, self.image.shape)
        self.stopped_early = ti.field(int, self.image.shape)
        self.loss = ti.field(float, (), needs_grad=True)

    @ti.func
    def ray(self, view, i, j):
        """Where a pixel's ray enters the ball, its direction, and how far it has to go."""
        turn, tilt = 2 * math.pi * view / self.views, 0.6 * (view % 3 - 1)
        forward = ti.Vector([ti.cos(turn) * ti.cos(tilt), ti.sin(tilt), ti.sin(turn) * ti.cos(tilt)])
        right = ti.Vector([-ti.sin(turn), 0.0, ti.cos(turn)])
        across = ((i + 0.5) / self.pixels - 0.5) * right + ((j + 0.5) / self.pixels - 0.5) * right.cross(forward)
        half = ti.sqrt(ti.max(RADIUS**2 - across.norm_sqr(), 0.0))
        return 0.5 + across - half * forward, forward, 2 * half

    @ti.func
    def sample(self, point):
        position = point * (self.voxels - 1)
        base = ti.floor(position, int)
        total = 0.0
        for corner in ti.static(ti.grouped(ti.ndrange(2, 2, 2))):
            weight = 1 - ti.abs(position - base - corner)
            total += weight.x * weight.y * weight.z * self.density[base + corner]
        return total

    @ti.kernel
    def render(self):
        for view, i, j in self.image:
            entry, direction, length = self.ray(view, i, j)
            light, colour = 1.0, ti.Vector([0.0, 0.0, 0.0])
            for k in range(int(length / self.step)):
                point = entry + (k + 0.5) * self.step * direction
                alpha = 1 - ti.exp(-self.step * self.sample(point))
                colour += light * alpha * (0.55 + 0.45 * ti.sin(7 * point))
                light *= 1 - alpha
                if light < OPAQUE:
                    break
            self.image[view, i, j] = colour
            self.stopped_early[view, i, j] = int(light < OPAQUE)

    @ti.kernel
    def compare(self):
        for pixel in ti.grouped(self.image):
            self.loss[None] += (self.image[pixel] - self.target[pixel]).norm_sqr() / (self.views * self.pixels**2)

    def save(self, path):
        ti.tools.imwrite(self.image.to_numpy().reshape(-1, self.pixels, 3), str(path))


def ring_and_ball(voxels):
    x, y, z = np.meshgrid(*[np.linspace(-0.5, 0.5, voxels)] * 3, indexing="ij")
    to_ring, to_ball = np.hypot(np.hypot(x, z) - 0.28, y + 0.3 * x), np.sqrt(x**2 + (y - 0.2) ** 2 + z**2)
    return np.float32(20 * (np.exp(-((to_ring / 0.09) ** 4)) + np.exp(-((to_ball / 0.13) ** 4))))


def recover(renderer, iterations, rate=1.0):
    """Adam on the density, kept non-negative. Returns the loss at each iteration."""
    losses, mean, square = [], 0.0, 0.0
    for iteration in range(1, iterations + 1):
        with ti.ad.Tape(renderer.loss):
            renderer.render()
            renderer.compare()
        losses.append(renderer.loss[None])
        if iteration == 1 or iteration % 10 == 0:
            print(f"iteration {iteration}: loss {losses[-1]:.3e}")
        gradient = renderer.density.grad.to_numpy()
        mean, square = 0.8 * mean + 0.2 * gradient, 0.9 * square + 0.1 * gradient**2
        change = rate * mean / (1 - 0.8**iteration) / (np.sqrt(square / (1 - 0.9**iteration)) + 1e-12)
        renderer.density.from_numpy(np.maximum(renderer.density.to_numpy() - change, 0))
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a coarse volume and small pictures")
    parser.add_argument("--out", type=Path, default=Path("volume_render"), help="the folder for the pictures")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    ti_adstack.install()
    ti.init(arch=ti.cpu)
    voxels, pixels, views, iterations = (16, 24, 7, 60) if options.small else (32, 64, 13, 80)
    renderer, truth = Renderer(voxels, pixels, views), ring_and_ball(voxels)

    renderer.density.from_numpy(truth)
    renderer.render()
    renderer.target.copy_from(renderer.image)
    renderer.save(options.out / "target.png")

    renderer.density.fill(0.3)
    renderer.render()
    renderer.save(options.out / "start.png")

    losses = recover(renderer, iterations)
    renderer.render()
    renderer.save(options.out / "recovered.png")

    error = np.linalg.norm(renderer.density.to_numpy() - truth) / np.linalg.norm(truth)
    print(f"rays that stopped early: {renderer.stopped_early.to_numpy().sum()}")
    print(f"relative error of the density: {error:.2e}")
    if not (losses[-1] < losses[0] / 50 and error < 0.4):
        sys.exit("The density was not recovered.")


if __name__ == "__main__":
    main()
