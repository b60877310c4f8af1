"""How terms reach a gradient: with few atomics, accurately, and on request in a fixed order."""

import re

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose, assert_array_equal

from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Atomic
from ti_adstack.session.dispatch import dispatcher


def filled(values, needs_grad=True):
    field = ti.field(ti.f32 if values.dtype.kind == "f" else ti.i32, values.shape, needs_grad=needs_grad)
    field.from_numpy(values.astype(np.float32 if values.dtype.kind == "f" else np.int32))
    return field


def last_variant():
    return list(dispatcher.metrics.kernels.values())[-1].sizing.run.variant


def atomics():
    ops = last_variant().program.body.walk()
    return sorted(
        op.buffer.name for op in ops if isinstance(op, Atomic) or (isinstance(op, Accumulate) and not op.exclusive)
    )


@pytest.mark.cpu_only
def test_owned_broadcast_and_neighbouring_elements_take_no_atomic(start):
    start({"cpu_max_num_threads": 4}, backend="llvm")
    rng = np.random.default_rng(0)
    values, weights = rng.uniform(1, 2, (600, 600)), rng.uniform(1, 2, 600)
    u, w, y = filled(values), filled(weights), filled(np.zeros((598, 600)))

    @ti.kernel
    def blur():
        for i, j in y:
            y[i, j] = w[j] * (u[i, j] + u[i + 2, j])

    y.grad.fill(1)
    blur.grad()
    assert atomics() == []
    assert re.search(r"fadd <\d+ x float>", last_variant().executable.source())
    assert_allclose(w.grad.to_numpy(), (values[:-2] + values[2:]).sum(axis=0), rtol=1e-6)
    assert_allclose(u.grad.to_numpy(), np.outer(np.convolve(np.ones(598), [1, 0, 1]), weights), rtol=1e-6)


def test_a_thin_scatter_into_a_large_field_is_the_last_resort(start, backend):
    start({"cpu_max_num_threads": 4}, backend=backend)
    picks = np.random.default_rng(0).integers(0, 50, 100_000) * 80_000
    x, index, y = filled(np.ones(4_000_000)), filled(picks, needs_grad=False), filled(np.zeros(len(picks)))

    @ti.kernel
    def gather():
        for i in y:
            y[i] = 2 * x[index[i]]

    y.grad.fill(1)
    gather.grad()
    assert atomics() == ["x.grad"]
    assert_array_equal(x.grad.to_numpy(), 2 * np.bincount(picks, minlength=4_000_000))


def test_millions_of_terms_are_right_to_one_part_in_a_million(each_backend):
    values = np.random.default_rng(0).uniform(0, 1, (3, 1_000_000)).astype(np.float32)
    x, shared, by_row = filled(values, needs_grad=False), filled(np.ones(())), filled(np.ones(3))
    loss = filled(np.zeros(()))

    @ti.kernel
    def weigh():
        for i, j in x:
            loss[None] += x[i, j] * shared[None]
        for i in by_row:
            for j in range(x.shape[1]):
                loss[None] += x[i, j] * by_row[i]

    loss.grad.fill(1)
    weigh.grad()
    assert_allclose(shared.grad[None], values.sum(dtype=np.float64), rtol=1e-6)
    assert_allclose(by_row.grad.to_numpy(), values.sum(axis=1, dtype=np.float64), rtol=1e-6)


@pytest.mark.parametrize("cells", [7, 3_000_000])
def test_deterministic_gives_the_same_bits_for_every_thread_count(start, backend, cells):
    rng = np.random.default_rng(0)
    picks, weights = rng.integers(0, 7, 60_000) * (cells // 7), rng.normal(0, 1, 60_000).astype(np.float32)
    outcomes = []
    for threads in (1, 2, 5):
        start({"cpu_max_num_threads": threads}, backend=backend, deterministic=True)
        x, index, w = filled(np.full(cells, 0.5)), filled(picks, needs_grad=False), filled(weights, needs_grad=False)
        outcomes.append(squared_sum_and_gradient(x, index, w))
    for loss, gradient in outcomes[1:]:
        assert loss == outcomes[0][0]
        assert_array_equal(gradient, outcomes[0][1])
    total = np.sin(0.5) * weights.sum(dtype=np.float64)
    assert_allclose(outcomes[0][1], 2 * total * np.cos(0.5) * np.bincount(picks, weights, cells), rtol=1e-3)


def squared_sum_and_gradient(x, index, w):
    total, loss = filled(np.zeros(())), filled(np.zeros(()))

    @ti.kernel
    def score():
        for i in index:
            total[None] += w[i] * ti.sin(x[index[i]])
        loss[None] = total[None] ** 2

    with ti.ad.Tape(loss):
        score()
    return loss[None], x.grad.to_numpy()


def shared_factors(rows, columns, dtype):
    """A kernel whose threads add to one gradient in every way that a warp can, and the closed forms."""
    values = np.random.default_rng(0).uniform(0.5, 1, (rows, columns))
    x = ti.field(dtype, values.shape)
    x.from_numpy(values.astype(np.float32 if dtype == ti.f32 else np.float64))
    values, j = x.to_numpy().astype(np.float64), np.arange(columns)
    by_row, by_trip, by_column, in_branch = factors = [ti.field(dtype, n, needs_grad=True) for n in (rows, 4, 2, 1)]
    y = ti.field(dtype, values.shape, needs_grad=True)

    @ti.kernel
    def weigh():
        for i, j in x:
            total = x[i, j] * (by_row[i] + by_column[j % 2])
            for k in range(2 + j % 3):
                total += x[i, j] * by_trip[k]
            if x[i, j] > 0.75:
                total += x[i, j] * in_branch[0]
            y[i, j] = total

    y.grad.fill(1)
    expected = [
        values.sum(axis=1),
        [values[:, k < 2 + j % 3].sum() for k in range(4)],
        [values[:, j % 2 == k].sum() for k in range(2)],
        [values[values > 0.75].sum()],
    ]
    return weigh, factors, expected


@pytest.mark.parametrize(("dtype", "tolerance"), [(ti.f32, 1e-6), (ti.f64, 1e-13)], ids=["f32", "f64"])
@pytest.mark.parametrize("shape", [(3, 1001), (40, 96)])
def test_shared_factors_are_right_in_whole_and_partial_warps(each_backend, shape, dtype, tolerance):
    weigh, factors, expected = shared_factors(*shape, dtype)
    weigh.grad()
    for factor, gradient in zip(factors, expected, strict=True):
        assert_allclose(factor.grad.to_numpy(), gradient, rtol=tolerance)


def test_a_gradient_in_growing_lists_is_touched_only_by_atomics(start):
    """Taichi crashes on a plain load from a list that another thread is lengthening."""
    start({"cpu_max_num_threads": 4}, backend="taichi")
    rows, n = 5, 16
    items = ti.field(ti.f32, needs_grad=True)
    for field in (items, items.grad):
        ti.root.dense(ti.i, rows).dynamic(ti.j, n, chunk_size=4).place(field)
    x, y = filled(np.ones((rows, n))), filled(np.zeros((rows, n)))

    @ti.kernel
    def update():
        for k, row in ti.ndrange(n, rows):
            y[row, k] = 2 * items[row, k]
            if k % 2:
                items[row, k] += 3 * x[row, k]
            else:
                items[row, k] = 5 * x[row, k]

    items.from_numpy(np.ones((rows, n), np.float32))
    y.grad.fill(1)
    for row in range(rows):
        items.grad[row, 0] = items.grad[row, 1] = 1
    update.grad()
    touches = [op for op in last_variant().program.body.walk() if op.buffer and op.buffer.name == "items.grad"]
    assert {op.operation for op in touches if isinstance(op, Atomic)} == {Operator.ADD, Operator.EXCHANGE}
    assert {(type(op), op.exclusive) for op in touches if not isinstance(op, Atomic)} == {(Accumulate, False)}
    assert re.search(r"atomic_add\(items_grad\[ti\.abs", last_variant().executable.source())  # or Taichi undoes it
    assert_array_equal(x.grad.to_numpy(), [[5, 3] + [0] * (n - 2)] * rows)
    assert_array_equal(items.grad.to_numpy(), [[2, 3] + [2] * (n - 2)] * rows)


def test_indices_of_64_bits_take_no_atomic_either(start, backend):
    start({"cpu_max_num_threads": 4, "default_ip": ti.i64}, backend=backend)
    x, y = filled(np.ones((601, 600))), filled(np.zeros((600, 600)))

    @ti.kernel
    def shift():
        for i, j in ti.ndrange(600, 600):
            y[i, j] = 2 * x[i + 1, j]

    y.grad.fill(1)
    shift.grad()
    assert atomics() == []
    assert_array_equal(x.grad.to_numpy(), np.pad(np.full((600, 600), 2), ((1, 0), (0, 0))))
