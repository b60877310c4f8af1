"""Launches whose trip counts all differ, and which still share schedules."""

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose
from simulations import field

from ti_adstack.compile.schedules import Schedules
from ti_adstack.passes.transforms.schedule import Scheduler

SIZE = 600


@pytest.fixture
def schedules(monkeypatch):
    made, original = [], Scheduler.schedule
    monkeypatch.setattr(Scheduler, "schedule", lambda *args: made.append(original(*args)) or made[-1])
    return made


@pytest.mark.parametrize("deterministic", [False, True])
def test_growing_prefixes_share_unless_their_bits_must_repeat(in_f64, schedules, deterministic):
    in_f64(deterministic=deterministic)
    values = np.linspace(0, 1, SIZE)
    x, weight, loss = field(values), field(0.3), field(0.0)

    @ti.kernel
    def fit(count: int):
        for i in range(count):
            loss[None] += (weight[None] - x[i]) ** 2

    with ti.ad.Tape(loss):
        for count in range(1, SIZE + 1):
            fit(count)
    slopes = 2 * (values - 0.3) * np.arange(SIZE, 0, -1)
    assert_allclose(x.grad.to_numpy(), slopes, atol=1e-9)
    assert_allclose(weight.grad[None], -slopes.sum())
    assert len(schedules) >= 2 * SIZE if deterministic else len(schedules) < SIZE


def test_copies_of_a_growing_array_are_not_shared(in_f64, schedules):
    """Every element gets many terms, so each launch sums into a copy as long as its own array."""
    in_f64()
    x, loss = field(np.ones(100)), field(0.0)

    @ti.kernel
    def spread(bins: ti.types.ndarray()):
        for i, k in ti.ndrange(100, bins.shape[0]):
            bins[k] += x[i]
            loss[None] += x[i] ** 2

    memory = np.zeros(100)
    with ti.ad.Tape(loss):
        for length in range(64, 80):
            spread(memory[:length])
    assert_allclose(memory, 100 * np.clip(79 - np.arange(100), 0, 16))
    assert_allclose(x.grad.to_numpy(), 2 * sum(range(64, 80)))
    extents = {n for schedule in schedules for param, n in schedule.numbers.items() if param.name == "extent0"}
    assert extents >= set(range(64, 80))


def test_a_copy_stays_inside_its_array_when_a_difference_sets_its_length(in_f64, schedules):
    in_f64()
    x, loss, bins = field(np.ones(128)), field(0.0), field(np.zeros(7))

    @ti.kernel
    def spread(first: int, low: int, high: int):
        for j, i in ti.ndrange(128, high - low):
            bins[first + i] += x[j]
            loss[None] += x[j]

    bounds = [(low, low + length) for length in (7, 6, 5, 3) for low in range(38, 40)]
    with ti.ad.Tape(loss):
        for low, high in bounds:
            spread(0, low, high)
    assert_allclose(bins.to_numpy(), 128 * np.array([8, 8, 8, 6, 6, 4, 2]))
    extents = {n for schedule in schedules for param, n in schedule.numbers.items() if param.name == "extent0"}
    assert extents == {3, 5, 6, 7}


@pytest.mark.cpu_only
def test_a_short_loop_in_order_keeps_one_worker_after_longer_ones(start, monkeypatch):
    monkeypatch.setattr("ti_adstack.passes.transforms.schedule._OPERATIONS_PER_WORKER", 1)
    start({"cpu_max_num_threads": 4}, forward="always")
    x = ti.field(ti.f32, 632)

    @ti.kernel
    def count_up(first: int):
        for i in range(first, 632):
            x[i] = x[i - 1] + 1

    workers, original = [], Schedules.at
    monkeypatch.setattr(Schedules, "at", lambda *args: workers.append(original(*args)) or workers[-1])
    for first in range(112, 160):
        count_up(first)
    assert [max(schedule.numbers.values()) for schedule in workers[-48:]] == [4] * 8 + [1] * 40


def test_rows_that_meet_in_only_some_launches_of_a_range(in_f64):
    in_f64()
    values = np.linspace(0.5, 1, 200)
    x, loss = field(values), field(0.0)

    @ti.kernel
    def couple(count: int):
        for i in range(count):
            loss[None] += x[i] * x[i + 72]

    expected = np.zeros(200)
    with ti.ad.Tape(loss):
        for count in range(64, 80):
            couple(count)
            expected[:count] += values[72 : 72 + count]
            expected[72 : 72 + count] += values[:count]
    assert_allclose(x.grad.to_numpy(), expected)
