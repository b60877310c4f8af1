"""The MPM example as stock Taichi needs it: the same physics, with a time axis on every field."""

import taichi as ti
from mpm_optimise import START, Block


@ti.data_oriented
class TimeAxisBlock(Block):
    def allocate(self, particles, nodes):
        super().allocate((self.steps + 1, particles), (self.steps, *nodes))
        self.grid_momentum = ti.Vector.field(2, float, (self.steps, *nodes), needs_grad=True)

    @ti.kernel
    def reset(self):
        for p in range(self.count):
            self.x[0, p] = ti.Vector(START) + self.from_centre(p)
            self.v[0, p] = self.first_velocity(p)
            self.affine[0, p] = ti.Matrix.zero(float, 2, 2)
            self.deformation[0, p] = ti.Matrix.identity(float, 2)

    @ti.kernel
    def clear_grid(self):
        for node in ti.grouped(self.grid_mass):
            self.grid_momentum[node] = [0.0, 0.0]
            self.grid_mass[node] = 0.0

    @ti.kernel
    def to_grid(self, t: int):
        for p in range(self.count):
            deformation = self.deformation[t, p] + self.dt * self.affine[t, p] @ self.deformation[t, p]
            self.deformation[t + 1, p] = deformation
            carried = self.affine[t, p] + self.elastic_impulse(deformation)
            base, local, weights = self.neighbourhood(self.x[t, p])
            for i, j in ti.static(ti.ndrange(3, 3)):
                offset, weight = ti.Vector([i, j]), weights[i, 0] * weights[j, 1]
                self.grid_momentum[t, base + offset] += weight * (
                    self.v[t, p] + carried @ (offset - local) / self.cells
                )
                self.grid_mass[t, base + offset] += weight

    @ti.kernel
    def update_grid(self, t: int):
        for i, j in ti.ndrange(self.cells, self.cells):
            self.grid_v[t, i, j] = self.node_velocity(i, j, self.grid_momentum[t, i, j], self.grid_mass[t, i, j])

    @ti.kernel
    def from_grid(self, t: int):
        for p in range(self.count):
            base, local, weights = self.neighbourhood(self.x[t, p])
            v, affine = ti.Vector.zero(float, 2), ti.Matrix.zero(float, 2, 2)
            for i, j in ti.static(ti.ndrange(3, 3)):
                offset = ti.Vector([i, j])
                share = weights[i, 0] * weights[j, 1] * self.grid_v[t, base + offset]
                v += share
                affine += 4 * self.cells * share.outer_product(offset - local)
            self.v[t + 1, p] = v
            self.affine[t + 1, p] = affine
            self.x[t + 1, p] = self.x[t, p] + self.dt * v

    @ti.kernel
    def measure(self):
        for p in range(self.count):
            self.loss[None] += self.miss(p, self.x[self.steps, p])

    def loss_at(self, throw):
        self.clear_grid()
        return super().loss_at(throw)

    def loss_and_gradient(self, throw):
        self.clear_grid()  # every step's grid at once, outside the Tape
        return super().loss_and_gradient(throw)

    def simulate(self):
        self.reset()
        for t in range(self.steps):
            self.to_grid(t)
            self.update_grid(t)
            self.from_grid(t)
        self.measure()
