"""Branches that ask whether a computed value is the one that another launch stored."""

import numpy as np
import pytest
import taichi as ti

from ti_adstack.session.dispatch import dispatcher

from .bench import close, filled, scalar

pytestmark = pytest.mark.slow_on_taichi

PIXELS, LAYERS = 100, 3
POINTS = np.random.default_rng(0).uniform(0, 1, (PIXELS, LAYERS, 3))
EYE, AHEAD = [0.3, 0.2, -2.0], [0.36, 0.48, 0.8]
DEPTHS = (POINTS - EYE) @ AHEAD / 3.7
IS_NEAREST = DEPTHS.min(axis=1, keepdims=True) == DEPTHS
TESTS = {
    "equal": lambda depth, nearest: depth == nearest,
    "equal where drawn": lambda depth, nearest: depth == ti.select(nearest < 1e8, nearest, 0),
    "not behind": lambda depth, nearest: ti.select(depth > nearest, False, True),
    "not further": lambda depth, nearest: depth <= nearest,
    "within less than the rounding": lambda depth, nearest: depth <= nearest + 1e-12,
}


class ZBuffer:
    def __init__(self, wins, nearest_has_gradient=False, canvases=()):
        points = filled(POINTS, ti.f32, element_rank=1)
        self.colours = colours = filled(np.ones((PIXELS, LAYERS)), ti.f32)
        nearest = filled(np.full(PIXELS, 1e9), ti.f32, needs_grad=nearest_has_gradient)
        self.loss = loss = scalar(ti.f32)

        @ti.func
        def depth_of(i, k):
            return (points[i, k] - ti.Vector(EYE)).dot(ti.Vector(AHEAD)) / 3.7

        @ti.kernel
        def find_nearest():
            for i, k in points:
                ti.atomic_min(nearest[i], depth_of(i, k))

        @ti.kernel
        def paint():
            for i, k in points:
                if wins(depth_of(i, k), nearest[i]):
                    loss[None] += colours[i, k]
                    for canvas in ti.static(canvases):
                        canvas[i] = 1

        self.find_nearest, self.paint = find_nearest, paint

    def check(self):
        with ti.ad.Tape(self.loss):
            self.find_nearest()
            self.paint()
        close(self.loss[None], PIXELS)
        close(self.colours.grad.to_numpy(), IS_NEAREST)


def recorded_bytes():
    return sum(dispatcher.metrics.tapes[-1].statistics.saved.values())


@pytest.mark.parametrize(("test", "nearest_has_gradient"), [*((test, False) for test in TESTS), ("equal", True)])
def test_the_nearest_point_paints_each_pixel(each_backend, test, nearest_has_gradient):
    scene = ZBuffer(TESTS[test], nearest_has_gradient)
    scene.check()
    assert nearest_has_gradient or recorded_bytes() == 0


def test_painting_into_a_sparse_field(installed):
    canvas = ti.field(ti.f32)
    ti.root.pointer(ti.i, PIXELS).place(canvas)
    scene = ZBuffer(TESTS["equal"], canvases=[canvas])
    scene.check()


def test_a_bare_call_finds_the_same_ties(each_backend):
    scene = ZBuffer(TESTS["not further"])
    scene.find_nearest()
    scene.paint()
    close(scene.loss[None], PIXELS)
    scene.loss.grad[None] = 1
    scene.paint.grad()
    close(scene.colours.grad.to_numpy(), IS_NEAREST)


def test_a_tie_in_a_vast_sparse_grid(installed):
    grid, loss = ti.field(ti.f32), scalar(ti.f32)
    ti.root.pointer(ti.ijk, 16).pointer(ti.ijk, 16).dense(ti.ijk, 8).place(grid, grid.grad)
    grid[5, 6, 7] = 3

    @ti.kernel
    def score(empty: ti.f32):
        for cell in ti.grouped(grid):
            if grid[cell] / 2 != empty:
                loss[None] += grid[cell] ** 2

    with ti.ad.Tape(loss):
        score(0)
    assert grid.grad[5, 6, 7] == 6
