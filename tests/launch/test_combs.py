"""Launches that touch elements at regular intervals save only if they meet."""

import random

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose
from simulations import complex_step, field, last_tape

ROWS, SIZE = 5, 100
START = np.linspace(0.1, 1, SIZE)


def test_a_time_axis_inside_a_flat_index_saves_nothing(start):
    start({"default_fp": ti.f64})
    x, loss = field(START), field(0.0)

    @ti.kernel
    def advance(t: ti.i32):
        for i in range(ROWS):
            x[i * 20 + t + 1] = ti.sin(x[i * 20 + t] + 1)
            loss[None] += x[i * 20 + t]

    def twin(x):
        values, total = x[::20], 0
        for _ in range(19):
            values, total = np.sin(values + 1), total + values.sum()
        return total

    with ti.ad.Tape(loss):
        for t in range(19):
            advance(t)
    assert_allclose(x.grad.to_numpy(), complex_step(twin, START))
    assert last_tape()["saved_bytes"] == 0


@pytest.mark.parametrize(("budget", "length", "count"), [(None, 4, 300), (7000, 300, 3)])
def test_random_reads_and_writes(start, budget, length, count):
    start({"default_fp": ti.f64}, memory_budget=budget)
    x, gain, loss = field(START), field(0.7), field(0.0)

    @ti.kernel
    def read(period: ti.template(), width: ti.template(), first: ti.i32):
        for i, k in ti.ndrange(ROWS, width):
            loss[None] += ti.sin(gain[None] * x[first + i * period + k])

    @ti.kernel
    def write(period: ti.template(), width: ti.template(), first: ti.i32):
        for i, k in ti.ndrange(ROWS, width):
            x[first + i * period + k] += ti.cos(gain[None] * i)

    def twin(launches, gain):
        x, total = START + 0j, 0
        for kernel, period, width, first in launches:
            for i in range(ROWS):
                elements = x[first + i * period :][:width]
                if kernel is read:
                    total += np.sin(gain * elements).sum()
                else:
                    elements += np.cos(gain * i)
        return total

    rng, shapes = random.Random(0), [(7, 1), (7, 1), (7, 3), (7, 3), (-7, 2), (5, 1), (1, 1)]
    for _ in range(count):
        launches = [(rng.choice([read, write]), *rng.choice(shapes), rng.randrange(28, 50)) for _ in range(length)]
        x.from_numpy(START)
        with ti.ad.Tape(loss):
            for kernel, *arguments in launches:
                kernel(*arguments)
        assert_allclose(gain.grad[None], twin(launches, 0.7 + 1e-30j).imag * 1e30, atol=1e-11)
    assert not budget or last_tape()["checkpoints"]
