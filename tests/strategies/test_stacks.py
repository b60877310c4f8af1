"""What each strategy stores, and how the budget chooses between them."""

import re

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose

import ti_adstack

F64 = {"default_fp": ti.f64}


@ti.data_oriented
class Orbits:
    """A recurrence whose derivative the twin carries forwards."""

    def __init__(self, count):
        self.start = np.linspace(0.2, 1.2, count)
        self.x, self.y = (ti.field(ti.f64, count, needs_grad=True) for _ in range(2))
        self.trips = ti.field(ti.i32, count)
        self.x.from_numpy(self.start)

    @ti.kernel
    def by_argument(self, trips: ti.i32):
        for i in self.x:
            v = self.x[i]
            for _ in range(trips):
                v += 1e-3 * ti.sin(v)
            self.y[i] = v

    @ti.kernel
    def by_data(self):
        for i in self.x:
            v = self.x[i]
            for _ in range(self.trips[i]):
                v += 1e-3 * ti.sin(v)
            self.y[i] = v

    def differentiate(self, kernel, *args):
        self.x.grad.fill(0)
        self.y.grad.fill(1)
        kernel.grad(*args)
        return ti_adstack.report().to_dict()["kernels"][-1]

    def check(self, trips):
        v, slope = self.start, np.ones_like(self.start)
        for trip in range(np.max(trips)):
            step = 1e-3 * (trip < np.asarray(trips))
            v, slope = v + step * np.sin(v), slope * (1 + step * np.cos(v))
        assert_allclose(self.x.grad.to_numpy(), slope, rtol=1e-9)


def test_sums_extremes_products_and_inductions_take_no_stack(each_backend):
    x, y = ti.field(ti.f64, (3, 50), needs_grad=True), ti.field(ti.f64, 3, needs_grad=True)
    values = np.random.default_rng(0).uniform(0.9, 1.1, (3, 50))
    x.from_numpy(values)

    @ti.kernel
    def reduce():
        for i in y:
            total, largest, product, position, k = ti.f64(0.0), ti.f64(0.0), ti.f64(1.0), x[i, 0], 49
            for j in range(50):
                total += x[i, k] * position
                largest = ti.max(largest, x[i, j])
                product *= x[i, j]
                position += 0.5
                k -= 1
            y[i] = total + largest + product

    y.grad.fill(1)
    reduce.grad()
    expected = (values[:, :1] + 0.5 * np.arange(50)[::-1]) + values.prod(axis=1, keepdims=True) / values
    expected += values == values.max(axis=1, keepdims=True)
    expected[:, 0] += values.sum(axis=1)
    assert_allclose(x.grad.to_numpy(), expected)
    [kernel] = ti_adstack.report().to_dict()["kernels"]
    assert (kernel["stack_bytes"], kernel["loops"][0]["strategy"]) == (0, "recompute")


@pytest.mark.cpu_only
def test_a_stack_follows_the_trips_of_each_launch_and_not_the_iterations(start, backend):
    start(F64 | {"cpu_max_num_threads": 2}, backend=backend)
    few, many = Orbits(1000), Orbits(4000)
    sizes = []
    for orbits, trips in ((few, 100), (few, 300), (many, 300)):
        sizes.append(orbits.differentiate(orbits.by_argument, trips)["stack_bytes"])
        orbits.check(trips)
    assert 0 < 3 * sizes[0] == pytest.approx(sizes[1], rel=0.1)
    assert sizes[1] == sizes[2] < 1000 * 300 * 8 / 4


def test_a_bound_that_is_read_from_a_field_is_counted_at_each_launch(start, backend):
    start(F64, backend=backend)
    orbits = Orbits(9)
    for longest in (3, 2000):
        trips = np.linspace(-2, longest, 9).astype(np.int32)
        orbits.trips.from_numpy(trips)
        kernel = orbits.differentiate(orbits.by_data)
        orbits.check(trips)
        assert kernel["loops"][0]["trips"] == longest
        assert 0 < kernel["stack_bytes"] < 64 * 8 * (longest + 64)


@pytest.mark.parametrize("kernel", ["by_argument", "by_data"])
def test_checkpoints_are_chosen_to_meet_the_least_budget_that_a_refusal_names(start, backend, kernel):
    start(F64, backend=backend, memory_budget=40)
    orbits, trips = Orbits(5), 3001
    orbits.trips.fill(trips)
    args = (trips,) * (kernel == "by_argument")
    with pytest.raises(ti_adstack.AdstackError, match=r"(?s)test_stacks\.py.*for _ in range") as refusal:
        orbits.differentiate(getattr(orbits, kernel), *args)
    assert_allclose(orbits.y.grad.to_numpy(), 1)
    assert not orbits.x.grad.to_numpy().any()

    least = int(re.search(r"(\d+) bytes", str(refusal.value))[1])
    ti_adstack.install(backend=backend, memory_budget=least - 1)
    with pytest.raises(ti_adstack.AdstackError, match="least budget"):
        orbits.differentiate(getattr(orbits, kernel), *args)
    ti_adstack.install(backend=backend, memory_budget=least)
    reported = orbits.differentiate(getattr(orbits, kernel), *args)
    orbits.check(trips)
    assert (reported["stack_bytes"], reported["loops"][0]["strategy"]) == (least, "checkpoint")


def test_a_late_refusal_under_a_tape_leaves_the_gradients_alone(start):
    start(F64, memory_budget=40)
    orbits, loss = Orbits(5), ti.field(ti.f64, (), needs_grad=True)
    orbits.trips.fill(3000)

    @ti.kernel
    def score():
        for i in orbits.y:
            loss[None] += orbits.y[i] * orbits.x[i]

    with pytest.raises(ti_adstack.AdstackError, match="least budget"), ti.ad.Tape(loss):
        orbits.by_data()
        score()
    assert not any(field.grad.to_numpy().any() for field in (orbits.x, orbits.y, loss))


def test_64_threads_of_five_million_trips_run_in_16_mb(start):
    start(F64, memory_budget="16MB")
    x, y = (ti.field(ti.f64, 64, needs_grad=True) for _ in range(2))
    first, trips, rate = np.linspace(0.5, 1.5, 64), 5_000_000, 2e-7
    x.from_numpy(first)

    @ti.kernel
    def decay():
        for i in x:
            v = x[i]
            for _ in range(trips):
                v /= 1 + rate * v  # adds `rate` to 1 / v
            y[i] = v

    y.grad.fill(1)
    decay.grad()
    assert_allclose(x.grad.to_numpy(), (1 + trips * rate * first) ** -2, rtol=1e-7)
    [kernel] = ti_adstack.report().to_dict()["kernels"]
    assert kernel["loops"][0]["strategy"] == "checkpoint"
    assert 0 < kernel["stack_bytes"] <= 16e6


def test_an_element_that_a_long_loop_updates_in_place_is_checkpointed_like_a_local(start, backend):
    start(F64, backend=backend, memory_budget="1MB")
    x, loss = ti.field(ti.f64, 64, needs_grad=True), ti.field(ti.f64, (), needs_grad=True)
    first, trips, rate = np.linspace(0.5, 1.5, 64), 100_000, 1e-5
    x.from_numpy(first)

    @ti.kernel
    def decay():
        for i in x:
            for _ in range(trips):
                x[i] /= 1 + rate * x[i]
            loss[None] += x[i]

    with ti.ad.Tape(loss):
        decay()
    assert_allclose(x.grad.to_numpy(), (1 + trips * rate * first) ** -2, rtol=1e-8)
    assert ti_adstack.report().to_dict()["tapes"][-1]["saved_bytes"] == 64 * 8


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"strategy": "recompute"}, "`v` is a recurrence"),
        ({"strategy": "stack", "memory_budget": "1KB"}, "plain stack"),
    ],
)
def test_a_forced_strategy_that_cannot_serve_a_loop_says_why(start, options, reason):
    start(F64, **options)
    orbits = Orbits(3)
    with pytest.raises(ti_adstack.AdstackError, match=reason):
        orbits.differentiate(orbits.by_argument, 1000)
