"""The backward pass sees the draws of the forward pass, and the draws are good ones."""

import numpy as np
import pytest
import taichi as ti

from .bench import close, filled, scalar

COUNT = 2**16


@pytest.mark.parametrize("draw", [ti.random, ti.randn], ids=["random", "randn"])
def test_draws_at_every_depth(bench, draw):
    x, drawn, loss = bench.x, filled(np.zeros((3, 19, 40)), needs_grad=False), bench.loss
    x.fill(0.7)

    @ti.kernel
    def walk(step: ti.i32):
        gain = 1 + ti.random()
        drawn[step, 0, 0] = gain
        for i in range(1, 19):
            v, k = x[i], 0
            while k < 40:
                noise = draw(ti.f64)
                drawn[step, i, k] = noise
                v = ti.sin(v) + 0.1 * noise
                k += 1
            loss[None] += gain * v

    def expected(draws):
        v, slope = 0.7, 1
        for noise in draws[1:].T:
            v, slope = np.sin(v) + 0.1 * noise, slope * np.cos(v)
        return np.r_[0, draws[0, 0] * slope]

    with ti.ad.Tape(loss):
        walk(0)
        walk(1)
    close(x.grad.to_numpy(), sum(map(expected, drawn.to_numpy()[:2])))

    x.grad.fill(0)
    walk(2)
    walk.grad(2)
    close(x.grad.to_numpy(), expected(drawn.to_numpy()[2]))
    assert len(np.unique(drawn.to_numpy()[:, 1:])) == 3 * 18 * 40


def test_draws_that_decide_trips_and_indices(bench):
    x, loss = bench.x, bench.loss
    x.fill(1)

    @ti.kernel
    def roulette():
        for _ in range(500):
            v = 1.0
            while ti.random() < 0.8:
                v *= x[ti.random(ti.u32) % 19]
                loss[None] += x[ti.cast(ti.random() * 19, ti.i32)]
            for _trip in range(ti.random(ti.u32) % 50):
                v = ti.sin(v * x[0])
            bench.work[0] += v

    for _ in range(2):
        with ti.ad.Tape(loss):
            roulette()
        assert 1500 < loss[None] < 2500
        assert x.grad.to_numpy().sum() == loss[None]


def test_one_draw_is_one_value_however_often_it_is_used(bench):
    x, out, loss = bench.x, bench.out, bench.loss
    x.fill(1)

    @ti.func
    def twice(r):
        return r - r

    @ti.kernel
    def energy():
        for i in x:
            v = ti.Vector([1.0, 1.0]) * ti.random()
            w = ti.Vector([ti.random() for _ in range(2)])
            out[i] = ti.random() ** 2 + (w.x - w.y) ** 2
            loss[None] += x[i] * (v.x - v.y + twice(ti.random()) + (w.x != w.y) + out[i])

    with ti.ad.Tape(loss):
        energy()
    close(x.grad.to_numpy(), 1 + out.to_numpy())


def draws_of(draw, shape=(COUNT // 8, 8)):
    """As the gradient of a sum, so that they are those of a kernel whose draws are kept."""
    x, loss = filled(np.ones(shape)), scalar()

    @ti.kernel
    def energy():
        for i in range(shape[0]):
            for k in range(shape[1]):
                loss[None] += x[i, k] * draw()

    launches = []
    for _ in range(2):
        with ti.ad.Tape(loss):
            energy()
        launches.append(x.grad.to_numpy())
    return np.array(launches)


UNIFORM = {
    "f32": lambda: ti.random(ti.f32),
    "f64": lambda: ti.random(ti.f64),
    "i32": lambda: ti.random(ti.i32) / 2.0**32 + 0.5,
    "u64": lambda: ti.random(ti.u64) / 2.0**64,
    "low bits": lambda: ti.random(ti.u32) % 1024 / 1024,
}


@pytest.mark.parametrize("name", UNIFORM)
def test_draws_are_uniform_and_independent(each, name):
    draws = draws_of(UNIFORM[name])
    assert 0 <= draws.min() < 0.001 and 0.999 < draws.max() < 1
    # Neighbours in launch, iteration and trip fill a 16 x 16 grid evenly. Chi-squared has mean 255 and deviation 23.
    for axis in range(3):
        pairs = (np.moveaxis(draws, axis, 0) * 16).astype(int)
        counts = np.bincount((pairs[::2] * 16 + pairs[1::2]).ravel(), minlength=256)
        assert 150 < ((counts - counts.mean()) ** 2).sum() / counts.mean() < 370


def test_normal_draws_have_the_right_moments(each):
    draws = draws_of(ti.randn)
    np.testing.assert_allclose([(draws**k).mean() for k in (1, 2, 3, 4)], [0, 1, 0, 3], atol=0.02, rtol=0.03)
