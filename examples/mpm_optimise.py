"""Finds the throw that lands a bouncing elastic block on a target, by gradient descent through 2D MLS-MPM.

The simulation is written as if there were no gradients: every step overwrites the particles and the grid,
and no field has a time axis. The Tape saves or replays what the backward pass needs.
"""

import argparse
import sys

import numpy as np
import taichi as ti

import ti_adstack

GRAVITY, SHEAR, LAME = 9.8, 20.0, 20.0
FLOOR_DRAG = 20.0
WALL = 3  # cells
SIDE = 0.25
START, TARGET = (0.35, 0.42), (0.62, 0.38)  # of the block's centre
TOLERANCE = 1e-4


@ti.data_oriented
class Block:
    """The scene and its physics. `throw` is the unknown: the first velocity, and the speed of the spin at the edge."""

    def __init__(self, cells, particles_per_side, steps):
        self.cells, self.count, self.steps = cells, particles_per_side**2, steps
        self.particles_per_side = particles_per_side
        self.dt = 0.05 / cells
        self.throw = ti.field(float, 3, needs_grad=True)
        self.loss = ti.field(float, (), needs_grad=True)
        self.allocate(self.count, (cells, cells))

    def allocate(self, particles, nodes):
        self.x = ti.Vector.field(2, float, particles, needs_grad=True)
        self.v = ti.Vector.field(2, float, particles, needs_grad=True)
        self.affine = ti.Matrix.field(2, 2, float, particles, needs_grad=True)
        self.deformation = ti.Matrix.field(2, 2, float, particles, needs_grad=True)
        self.grid_v = ti.Vector.field(2, float, nodes, needs_grad=True)  # momentum, until `update_grid`
        self.grid_mass = ti.field(float, nodes, needs_grad=True)

    @ti.func
    def from_centre(self, p):
        side = self.particles_per_side
        return SIDE * ((ti.Vector([p // side, p % side]) + 0.5) / side - 0.5)

    @ti.func
    def first_velocity(self, p):
        arm = self.from_centre(p) / (SIDE / 2)
        return ti.Vector([self.throw[0] - self.throw[2] * arm.y, self.throw[1] + self.throw[2] * arm.x])

    @ti.func
    def neighbourhood(self, position):
        """The first of the 3x3 nodes around a position, the position from there in cells, and the weights by axis."""
        base = ti.floor(position * self.cells - 0.5, int)
        local = position * self.cells - base
        return (
            base,
            local,
            ti.Matrix.rows([0.5 * (1.5 - local) ** 2, 0.75 - (local - 1) ** 2, 0.5 * (local - 0.5) ** 2]),
        )

    @ti.func
    def elastic_impulse(self, deformation):
        volume, identity = deformation.determinant(), ti.Matrix.identity(float, 2)
        stress = SHEAR * (deformation @ deformation.transpose() - identity) + LAME * volume * (volume - 1) * identity
        return -4 * self.dt * self.cells**2 * stress

    @ti.func
    def node_velocity(self, i, j, momentum, mass):
        v = momentum / (mass + 1e-6) - ti.Vector([0.0, self.dt * GRAVITY])
        if j < WALL:
            v = ti.Vector([v.x * (1 - self.dt * FLOOR_DRAG), ti.max(v.y, 0.0)])
        if j >= self.cells - WALL:
            v.y = ti.min(v.y, 0.0)
        if i < WALL:
            v.x = ti.max(v.x, 0.0)
        if i >= self.cells - WALL:
            v.x = ti.min(v.x, 0.0)
        return v

    @ti.func
    def miss(self, p, position):
        return (position - ti.Vector(TARGET) - self.from_centre(p)).norm_sqr() / self.count

    @ti.kernel
    def reset(self):
        for p in range(self.count):
            self.x[p] = ti.Vector(START) + self.from_centre(p)
            self.v[p] = self.first_velocity(p)
            self.affine[p] = ti.Matrix.zero(float, 2, 2)
            self.deformation[p] = ti.Matrix.identity(float, 2)

    @ti.kernel
    def clear_grid(self):
        for i, j in self.grid_mass:
            self.grid_v[i, j] = [0.0, 0.0]
            self.grid_mass[i, j] = 0.0

    @ti.kernel
    def to_grid(self):
        for p in self.x:
            self.deformation[p] += self.dt * self.affine[p] @ self.deformation[p]
            carried = self.affine[p] + self.elastic_impulse(self.deformation[p])
            base, local, weights = self.neighbourhood(self.x[p])
            for i, j in ti.static(ti.ndrange(3, 3)):
                offset, weight = ti.Vector([i, j]), weights[i, 0] * weights[j, 1]
                self.grid_v[base + offset] += weight * (self.v[p] + carried @ (offset - local) / self.cells)
                self.grid_mass[base + offset] += weight

    @ti.kernel
    def update_grid(self):
        for i, j in self.grid_mass:
            self.grid_v[i, j] = self.node_velocity(i, j, self.grid_v[i, j], self.grid_mass[i, j])

    @ti.kernel
    def from_grid(self):
        for p in self.x:
            base, local, weights = self.neighbourhood(self.x[p])
            v, affine = ti.Vector.zero(float, 2), ti.Matrix.zero(float, 2, 2)
            for i, j in ti.static(ti.ndrange(3, 3)):
                offset = ti.Vector([i, j])
                share = weights[i, 0] * weights[j, 1] * self.grid_v[base + offset]
                v += share
                affine += 4 * self.cells * share.outer_product(offset - local)
            self.v[p] = v
            self.affine[p] = affine
            self.x[p] += self.dt * v

    @ti.kernel
    def measure(self):
        for p in self.x:
            self.loss[None] += self.miss(p, self.x[p])

    def simulate(self):
        self.reset()
        for _ in range(self.steps):
            self.clear_grid()
            self.to_grid()
            self.update_grid()
            self.from_grid()
        self.measure()

    def loss_at(self, throw):
        self.throw.from_numpy(throw)
        self.loss[None] = 0.0
        self.simulate()
        return self.loss[None]

    def loss_and_gradient(self, throw):
        self.throw.from_numpy(throw)
        with ti.ad.Tape(self.loss):
            self.simulate()
        return self.loss[None], self.throw.grad.to_numpy()


def check_gradient(block, throw, step=1e-6):
    _, gradient = block.loss_and_gradient(throw)
    expected = [
        (block.loss_at(throw + shift) - block.loss_at(throw - shift)) / (2 * step) for shift in step * np.eye(3)
    ]
    error = np.abs(gradient - expected).max() / np.abs(expected).max()
    print(f"gradient error against finite differences: {error:.2e}")
    if not error < TOLERANCE:
        sys.exit(f"The gradient is {gradient}, and finite differences give {np.array(expected)}.")


def optimise(block, throw, iterations):
    # In free flight the loss is a parabola in the velocity, with a curvature of twice the duration squared.
    rate = 0.35 / (block.steps * block.dt) ** 2
    losses = []
    for iteration in range(iterations):
        loss, gradient = block.loss_and_gradient(throw)
        print(f"iteration {iteration}: loss {loss:.3e}, throw {np.round(throw, 3)}")
        losses.append(loss)
        throw = throw - rate * gradient
    if not losses[-1] < losses[0] / 2:
        sys.exit("The loss did not halve.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a coarse grid and few iterations")
    parser.add_argument("--check", action="store_true", help="run in f64 and compare with finite differences first")
    parser.add_argument("--memory-budget", help="the most that saved values may take, such as 64MB")
    options = parser.parse_args()

    ti_adstack.install(**({"memory_budget": options.memory_budget} if options.memory_budget else {}))
    ti.init(arch=ti.cpu, default_fp=ti.f64 if options.check else ti.f32)
    cells, iterations = (16, 8) if options.small else (64, 16)
    block = Block(cells, particles_per_side=cells // 2, steps=8 * cells)
    throw = np.array([0.0, -0.5, 0.2], dtype=np.float64 if options.check else np.float32)
    if options.check:
        check_gradient(block, throw)
    optimise(block, throw, iterations)


if __name__ == "__main__":
    main()
