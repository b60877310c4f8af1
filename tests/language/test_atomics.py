"""Atomic minima, maxima and products, and the values that atomics return."""

import numpy as np
import pytest
import taichi as ti

from .bench import N, close, filled, scalar

pytestmark = pytest.mark.usefixtures("each")


def test_extrema_of_many_threads(bench):
    def function(x, work, out):
        for i in range(N):
            ti.atomic_max(work[i % 3], x[i] ** 2)
            ti.atomic_min(out[i % 2], -x[i] * x[0])
        for k in range(3):
            out[5 + k] = work[k] * x[k]

    def twin(x, work, out):
        out[:2] = [-x[k::2].max() * x[0] for k in range(2)]
        out[5:8] = [x[k::3].max() ** 2 * x[k] for k in range(3)]

    bench.check_kernel(function, twin)


def test_the_old_value_can_win(bench):
    def function(x, work, out):
        for k in range(4):
            out[k] = 1.3 * x[k]
        for i in range(4, N):
            for k in range(2):
                ti.atomic_max(out[(i + k) % 4], x[i] * (1 - 0.3 * k))

    def twin(x, work, out):
        out[:4] = 1.3 * x[:4]
        for i, k in np.ndindex(N - 4, 2):
            out[(i + k) % 4] = max(out[(i + k) % 4], x[i + 4] * (1 - 0.3 * k))

    bench.check_kernel(function, twin)


def test_extrema_in_a_local_of_the_kernel(bench):
    def function(x, work, out):
        peak = 0.0
        for i in range(N):
            ti.atomic_max(peak, x[i])
        for i in range(N):
            out[i] = ti.exp(x[i] - peak)

    def twin(x, work, out):
        out[:] = np.exp(x - x.max())

    bench.check_kernel(function, twin)


@pytest.mark.parametrize("zeros", [0, 1, 2])
def test_products_of_many_threads(bench, zeros):
    def function(x, work, out):
        out[0] = x[0]
        for i in range(1, N):
            ti.atomic_mul(out[0], x[i])

    def twin(x, work, out):
        out[0] = x.prod()

    start = np.linspace(0.8, 1.2, N)
    start[[3, 11][:zeros]] = 0
    bench.check_kernel(function, twin, start)


@pytest.mark.parametrize("atomic", [ti.atomic_max, ti.atomic_min], ids=["max", "min"])
def test_one_of_the_tied_threads_gets_the_whole_gradient(atomic):
    sign = 1 if atomic is ti.atomic_max else -1
    values = sign * np.random.default_rng(0).integers(1, 9, 5000).astype(float)
    x, best = filled(values), scalar()

    @ti.kernel
    def contest():
        for i in x:
            atomic(best[None], x[i])

    with ti.ad.Tape(best):
        contest()
    [winner] = np.flatnonzero(x.grad.to_numpy())
    assert (values[winner], x.grad[winner]) == (8 * sign, 1)


def test_extrema_of_vectors_with_a_bare_grad():
    values = np.random.default_rng(0).normal(size=(50, 3))
    x, high = filled(values, element_rank=1), filled([0.0, 9.0, 0.0], element_rank=1)

    @ti.kernel
    def contest():
        for i in x:
            ti.atomic_max(high[None], x[i])

    contest()
    high.grad[None] = [1, 2, 3]
    contest.grad()
    close(x.grad.to_numpy(), (values == values.max(0)) * [1, 0, 3])
    close(high.grad.to_numpy(), [0, 2, 0])


@pytest.mark.parametrize("taped", [True, False], ids=["tape", "bare"])
@pytest.mark.parametrize("counter_is_local", [False, True], ids=["field", "local"])
def test_slots_from_an_atomic_counter(taped, counter_is_local):
    values = np.random.default_rng(0).uniform(-1, 1, 3000)
    x, packed, loss = filled(values), filled(np.zeros(3000)), scalar()
    count, slots = filled(0, ti.i32), filled(np.zeros(3000), ti.i32)

    @ti.kernel
    def compact():
        local_count = 0
        for i in x:
            if x[i] > 0:
                slot = 0
                if ti.static(counter_is_local):
                    slot += ti.atomic_add(local_count, 1)
                else:
                    slot += ti.atomic_add(count[None], 1)
                packed[slot], slots[i] = x[i] ** 2, slot
        for k in packed:
            loss[None] += k * packed[k]

    if taped:
        with ti.ad.Tape(loss):
            compact()
    else:
        compact()
        loss.grad[None] = 1
        compact.grad()
    assert sorted(slots.to_numpy()[values > 0]) == list(range((values > 0).sum()))
    assert count[None] == (0 if counter_is_local else (values > 0).sum())
    close(x.grad.to_numpy(), 2 * values * slots.to_numpy() * (values > 0))


def test_the_old_value_of_a_float_sum_has_a_gradient(bench):
    def function(x, work, out):
        for i in range(N):
            out[0] += 0.05 * x[i] * ti.atomic_add(work[0], x[i])

    def twin(x, work, out):
        out[0] = 0.05 * (x.sum() ** 2 - x @ x) / 2  # every pair once, in whatever order

    bench.check_kernel(function, twin)


def test_old_values_of_a_threads_own_element(bench):
    def function(x, work, out):
        for i in range(N):
            work[i] = x[i]
            first = ti.atomic_sub(work[i], x[0] ** 2)
            second = ti.atomic_max(work[i], 0.3 * x[1])
            out[i] = first * second + work[i] ** 2 * x[2]

    def twin(x, work, out):
        peak = np.maximum(x - x[0] ** 2, 0.3 * x[1])
        out[:] = x * (x - x[0] ** 2) + peak * peak * x[2]

    bench.check_kernel(function, twin)


def test_bitwise_atomics_pick_one_thread_for_each_bit():
    x, loss, seen = filled(np.ones(600)), scalar(), filled(0, ti.u32)

    @ti.kernel
    def first_comers():
        for i in x:
            bit = ti.u32(1) << (i % 20)
            if not ti.atomic_or(seen[None], bit) & bit:
                loss[None] += x[i]

    with ti.ad.Tape(loss):
        first_comers()
    close(x.grad.to_numpy().reshape(30, 20).sum(0), np.ones(20))
