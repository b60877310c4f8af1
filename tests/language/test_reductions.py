"""Long inner loops in f32, as users write them. Stock Taichi crashes on most, or is quietly wrong."""

import numpy as np
import pytest
import taichi as ti
from differences import central_differences

from .bench import close, filled, scalar


@pytest.fixture(scope="module")
def program(start_for_module):
    start_for_module()


pytestmark = [pytest.mark.usefixtures("each"), pytest.mark.slow_on_taichi]


def row_gradients(function, values):
    """Of the sum over rows of `function(x, row)`."""
    x, loss = filled(values, ti.f32), scalar(ti.f32)
    function.__annotations__ = {"x": ti.template()}
    compiled = ti.func(function)

    @ti.kernel
    def total():
        for row in range(x.shape[0]):
            loss[None] += compiled(x, row)

    with ti.ad.Tape(loss):
        total()
    return x.grad.to_numpy()


def uniform(low, high, *shape):
    return np.random.default_rng(0).uniform(low, high, shape).astype(np.float32).astype(np.float64)


def test_log_sum_exp():
    def function(x, row):
        total = 0.0
        for k in range(x.shape[1]):
            total += ti.exp(x[row, k])
        return ti.log(total)

    values = uniform(-2, 2, 3, 7)
    close(row_gradients(function, values), np.exp(values) / np.exp(values).sum(1, keepdims=True), 1e-5)


def test_length_of_a_long_row():
    def function(x, row):
        total = 0.0
        for k in range(x.shape[1]):
            total += x[row, k] ** 2
        return ti.sqrt(total)

    values = uniform(-1, 1, 5, 777)
    close(row_gradients(function, values), values / np.linalg.norm(values, axis=1, keepdims=True), 1e-5)


def test_exponential_of_a_sum_and_a_count():
    def function(x, row):
        total, count = 0.0, 0.0
        for k in range(x.shape[1]):
            total += x[row, k]
            if k % 2 == 0:
                count += 1.0
        return ti.exp(total / count) * count

    values = uniform(-1, 2, 3, 600)
    close(row_gradients(function, values), np.exp(values.sum(1, keepdims=True) / 300) * np.ones(600), 1e-5)


def test_sibling_loops():
    def function(x, row):
        first, second = 0.0, 0.0
        for _ in range(40):
            first += x[row, 0] ** 2
        for _ in range(50):
            second += ti.sin(x[row, 1])
        return first * second / 2000

    values = uniform(0.5, 1, 4, 2)
    a, b = values.T
    close(row_gradients(function, values).T, [2 * a * np.sin(b), a * a * np.cos(b)], 1e-5)


def test_a_long_unrolled_sum():
    def function(x, row):
        total = 0.0
        for k in ti.static(range(100)):
            total += x[row, k] * (k % 7)
        return ti.tanh(total)

    values, weights = uniform(-0.02, 0.02, 2, 100), np.arange(100) % 7
    close(row_gradients(function, values), np.outer(1 - np.tanh(values @ weights) ** 2, weights), 1e-5)


def test_products_with_zeros_underflow_and_overflow():
    def function(x, row):
        product = 1.0
        for k in range(x.shape[1]):
            product *= x[row, k]
        return product

    values = uniform(0.9, 1.1, 8, 70) * np.where(np.arange(70) % 9, 1, -1)
    values[1, 0] = values[2, 69] = values[3, [4, 50]] = values[4, :5] = 0
    values[5, [3, 30]] = 2.0**-90  # the product underflows, and two gradients do not
    values[6, [1, 2, 60]] = 2.0**-80, 2.0**-20, 0
    values[7, [7, 8]] = 2.0**100, 2.0**-100
    expected = np.array([[np.delete(row, k).prod() for k in range(70)] for row in values])
    np.testing.assert_allclose(row_gradients(function, values), expected, rtol=1e-4, atol=1e-37)


@pytest.mark.parametrize("latest_wins", [True, False])
def test_extrema_give_a_tie_to_their_second_operand(latest_wins):
    def function(x, row):
        low, high = 9.0, -9.0
        for k in range(x.shape[1]):
            if ti.static(latest_wins):
                low, high = ti.min(low, x[row, k]), ti.max(high, x[row, k])
            else:
                low, high = ti.min(x[row, k], low), ti.max(x[row, k], high)
        return high - 2 * low

    values, expected = uniform(-1, 1, 3, 200), np.zeros((3, 200))
    for row, (peaks, dips) in enumerate([([5], [199]), ([0, 64, 150], [3, 4]), ([198, 199], [0, 130])]):
        values[row, peaks], values[row, dips] = 2, -2
        expected[row, peaks[-latest_wins]], expected[row, dips[-latest_wins]] = 1, -2
    close(row_gradients(function, values), expected)


def test_loops_bounded_by_outer_indices():
    def function(x, row):
        total = 0.0
        for j in range(row):
            for k in range(j, row):
                total += x[j, 0] * ti.cos(x[k, 0])
        return total

    def twin(x):
        return sum(x[j, 0] * np.cos(x[k, 0]) for row in range(11) for j in range(row) for k in range(j, row))

    values = uniform(0, 1, 11, 1)
    close(row_gradients(function, values), central_differences(twin, values), 1e-4)


@pytest.mark.parametrize("bound", ["constant", "argument", "shape", "outer index", "field"])
def test_a_recurrence_is_sized_anew_at_each_launch(bound):
    start = uniform(0.2, 1.2, 5)
    x, counts, loss = filled(start, ti.f32), filled(np.zeros(5), ti.i32), scalar(ti.f32)

    @ti.kernel
    def relax(rounds: ti.i32, n: ti.i32, sized: ti.types.ndarray()):
        for i in x:
            v = x[i]
            for _round in range(rounds):
                for _ in range(ti.static(_BOUNDS[bound])(n, sized.shape[0], i, counts[i])):
                    v -= 0.001 * ti.sin(v)
            loss[None] += v

    for rounds, n in [(1, 2), (6, 150), (0, 9), (2, 40)]:
        counts.from_numpy(np.arange(5, dtype=np.int32) * n)
        with ti.ad.Tape(loss):
            relax(rounds, n, np.zeros(n + 1, np.int32))
        expected = np.ones(5)
        for i, v in enumerate(start):
            for _ in range(rounds * _BOUNDS[bound](n, n + 1, i, i * n)):
                expected[i] *= 1 - 0.001 * np.cos(v)
                v -= 0.001 * np.sin(v)
        close(x.grad.to_numpy(), expected, 1e-4)


_BOUNDS = {
    "constant": lambda n, length, i, count: 100,
    "argument": lambda n, length, i, count: n,
    "shape": lambda n, length, i, count: length,
    "outer index": lambda n, length, i, count: 20 * i,
    "field": lambda n, length, i, count: count,
}


def test_every_repeat_of_a_gathered_index_counts():
    picks = np.random.default_rng(0).integers(0, 5, 50_000)
    table, index, loss = filled(np.ones(6), ti.f32), filled(picks, ti.i32), scalar(ti.f32)

    @ti.kernel
    def gather():
        for i in index:
            loss[None] += table[index[i]]

    with ti.ad.Tape(loss):
        gather()
    np.testing.assert_array_equal(table.grad.to_numpy(), np.bincount(picks, minlength=6))


def test_many_terms_on_one_gradient_lose_no_digits():
    shape = (2, 8, 200, 250)
    x, out = filled(np.full(shape, 0.3), ti.f32, needs_grad=False), ti.field(ti.f32, shape, needs_grad=True)
    gain = filled(np.ones(8), ti.f32)

    @ti.kernel
    def amplify():
        for n, channel, i, j in x:
            out[n, channel, i, j] = gain[channel] * x[n, channel, i, j]

    amplify()
    out.grad.fill(1)
    amplify.grad()
    np.testing.assert_allclose(gain.grad.to_numpy(), 100_000 * float(np.float32(0.3)), rtol=1e-6)


def test_a_loop_that_touches_no_field():
    x = filled([1.0], ti.f32)

    @ti.kernel
    def idle():
        for _ in range(8):
            count = 0.0
            for _trip in range(900):
                count += 1.0

    x.grad[0] = 3
    idle()
    idle.grad()
    assert x.grad[0] == 3
