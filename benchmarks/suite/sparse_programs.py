"""Simulations on sparse fields. Each gives its input, its loss and the function that runs it.

Each takes a scale, and a decorator for what stock Taichi refuses to have on a Tape.
"""

import numpy as np

from suite.language import ti


def _loss():
    return ti.field(ti.f32, (), needs_grad=True)


def _random(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def _mpm(dimensions, particles, cells, block, steps, aside):
    """A fluid on a grid of pointers, which is emptied at each step."""
    x, v = (ti.Vector.field(dimensions, ti.f32, (steps + 1, particles), needs_grad=True) for _ in range(2))
    volume = ti.field(ti.f32, (steps + 1, particles), needs_grad=True)
    start, loss = ti.Vector.field(dimensions, ti.f32, particles, needs_grad=True), _loss()
    momentum, velocity = (ti.Vector.field(dimensions, ti.f32) for _ in range(2))
    mass, axes, dt = ti.field(ti.f32), ti.axes(*range(dimensions)), 0.05 / cells
    blocks = ti.root.pointer(axes, cells // block)
    blocks.dense(axes, block).place(momentum, mass, velocity, momentum.grad, mass.grad, velocity.grad)
    side = (particles / 4) ** (1 / dimensions) / cells
    spots = ti.Vector.field(dimensions, ti.f32, particles)
    spots.from_numpy(0.3 + side * _random(particles, dimensions))
    start.from_numpy(1 + 0.2 * _random(particles, dimensions))

    @ti.func
    def stencil(position):
        base = ti.cast(position * cells - 0.5, ti.i32)
        f = position * cells - base
        return base, f, [0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2]

    @ti.kernel
    def begin():
        for p in start:
            x[0, p], v[0, p], volume[0, p] = spots[p], start[p], 1

    @ti.kernel
    def to_grid(t: ti.i32):
        for p in range(particles):
            base, f, w = stencil(x[t, p])
            for offset in ti.static(ti.grouped(ti.ndrange(*[3] * dimensions))):
                weight = 1.0
                for axis in ti.static(range(dimensions)):
                    weight *= w[offset[axis]][axis]
                momentum[base + offset] += weight * (v[t, p] + (1 - volume[t, p]) * (offset - f))
                mass[base + offset] += weight

    @ti.kernel
    def update():
        for cell in ti.grouped(mass):
            velocity[cell] = momentum[cell] / (mass[cell] + 1e-3) - dt

    @ti.kernel
    def to_particles(t: ti.i32):
        for p in range(particles):
            base, f, w = stencil(x[t, p])
            new, spread = ti.Vector.zero(ti.f32, dimensions), 0.0
            for offset in ti.static(ti.grouped(ti.ndrange(*[3] * dimensions))):
                weight = 1.0
                for axis in ti.static(range(dimensions)):
                    weight *= w[offset[axis]][axis]
                new += weight * velocity[base + offset]
                spread += 4 * cells * weight * velocity[base + offset].dot(offset - f)
            x[t + 1, p], v[t + 1, p], volume[t + 1, p] = x[t, p] + dt * new, new, volume[t, p] * (1 + dt * spread)

    @ti.kernel
    def measure():
        for p in range(particles):
            loss[None] += v[steps, p].norm_sqr() / particles

    def simulate():
        begin()
        for t in range(steps):
            aside(blocks.deactivate_all)()
            to_grid(t)
            update()
            to_particles(t)
        measure()

    return start, loss, simulate


def mpm_2d(scale, aside):
    return _mpm(2, 8192 * scale or 64, 1024, 8, 16 if scale else 2, aside)


def mpm_3d(scale, aside):
    return _mpm(3, 8192 * scale or 64, 256, 4, 8 if scale else 2, aside)


def few_cells(scale, aside):
    """64 cells of a vast grid are updated in place."""
    grid, x, loss = ti.field(ti.f32), ti.field(ti.f32, 64, needs_grad=True), _loss()
    ti.root.pointer(ti.ij, (256 * max(scale, 1), 256)).bitmasked(ti.ij, 16).place(grid, grid.grad)

    @ti.kernel
    def scatter():
        for p in x:
            grid[37 * p, 41 * p] += x[p] + 1

    @ti.kernel
    def measure():
        for i, j in grid:
            loss[None] += grid[i, j] ** 2

    def simulate():
        aside(grid.fill)(0)
        for _ in range(10):
            scatter()
            measure()

    return x, loss, simulate


def small_edits(scale, aside):
    """Many launches each read and change 64 scattered cells, among a great many that are active."""
    side = 512 * scale or 64
    grid, x, loss = ti.field(ti.f32), ti.field(ti.f32, 64, needs_grad=True), _loss()
    ti.root.pointer(ti.ij, (side // 8, 64)).dense(ti.ij, 8).place(grid, grid.grad)
    spots = ti.Vector.field(2, ti.i32, (200, 64))
    spots.from_numpy((_random(200, 64, 2) * (side, 512)).astype(np.int32))

    @ti.kernel
    def begin():
        for i, j in ti.ndrange(side, 512):
            grid[i, j] = 1

    @ti.kernel
    def edit(t: ti.i32):
        for p in x:
            grid[spots[t, p]] += x[p]

    @ti.kernel
    def measure(t: ti.i32):
        for p in x:
            loss[None] += grid[spots[t, p]] ** 2

    def simulate():
        begin()
        for t in range(200):
            edit(t)
            measure(t)

    return x, loss, simulate


def neighbour_lists(scale, aside):
    """Particles repel those in the same cell, whose lists are built anew at each step."""
    count, steps = 16384 * scale or 64, 8
    cells, loss = count // 8, _loss()
    x, start = ti.field(ti.f32, (steps + 1, count), needs_grad=True), ti.field(ti.f32, count, needs_grad=True)
    members, cell = ti.field(ti.i32), ti.field(ti.i32, (steps, count))
    lists = ti.root.dense(ti.i, cells).dynamic(ti.j, 1024, chunk_size=16)
    lists.place(members)
    start.from_numpy(_random(count))
    cell.from_numpy((_random(steps, count) * cells).astype(np.int32) % cells)

    @ti.kernel
    def begin():
        for p in start:
            x[0, p] = start[p]

    @ti.kernel
    def enlist(t: ti.i32):
        for p in range(count):
            members[cell[t, p]].append(p)

    @ti.kernel
    def repel(t: ti.i32):
        for p in range(count):
            push = 0.0
            for k in range(members[cell[t, p]].length()):
                push += ti.sin(x[t, p] - x[t, members[cell[t, p], k]])
            x[t + 1, p] = x[t, p] + 0.01 * push

    @ti.kernel
    def measure():
        for p in range(count):
            loss[None] += x[steps, p] ** 2 / count

    def simulate():
        begin()
        for t in range(steps):
            aside(lists.deactivate_all)()
            aside(enlist)(t)
            repel(t)
        measure()

    return start, loss, simulate


ALL = {program.__name__: program for program in (mpm_2d, mpm_3d, few_cells, small_edits, neighbour_lists)}
