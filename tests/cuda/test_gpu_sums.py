"""How the threads of a GPU add to one gradient."""

import math
import re

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose, assert_array_equal

import ti_adstack
from ti_adstack.session.dispatch import dispatcher


def filled(values, needs_grad=True):
    values = np.asarray(values)
    dtype = {"float32": ti.f32, "float64": ti.f64, "int32": ti.i32}[values.dtype.name]
    made = ti.field(dtype, values.shape, needs_grad=needs_grad)
    made.from_numpy(values)
    return made


@pytest.mark.parametrize(("columns", "has_copies"), [(1001, False), (50_001, True)])
def test_a_warp_sums_what_its_threads_add_to_one_element_under_branches_too(start_gpu, columns, has_copies):
    start_gpu()
    values = np.random.default_rng(0).uniform(0, 1, (3, columns)).astype(np.float32)
    x, y = filled(values, needs_grad=False), filled(values)
    always, nested, by_row, by_column = (filled(np.ones(n, np.float32)) for n in (1, 2, 2, columns))

    @ti.kernel
    def weigh():
        for i, j in x:
            total = x[i, j] * (always[0] + by_column[j])
            if x[i, j] > 0.5:
                if x[i, j] > 0.75:
                    total += x[i, j] * nested[1]
            elif i < 2:  # which keeps the index in bounds
                total += x[i, j] * by_row[i]
            y[i, j] = total

    y.grad.fill(1)
    weigh.grad()
    values = values.astype(np.float64)
    assert_allclose(always.grad.to_numpy(), values.sum(), rtol=1e-5)
    assert_allclose(nested.grad.to_numpy(), [0, values[values > 0.75].sum()], rtol=1e-5)
    assert_allclose(by_row.grad.to_numpy(), (values * (values <= 0.5)).sum(axis=1)[:2], rtol=1e-5)
    source = ti_adstack.report().adjoint("weigh")
    assert re.findall(r"^( +).*warp_sum\(", source, re.MULTILINE) == [" " * 8] * 3  # in no branch
    assert ("scratch_f64" in source) == has_copies


def test_a_long_sum_is_accurate_without_f64(start_gpu):
    start_gpu()
    x, y = filled(np.ones(2, np.float32)), filled(np.zeros(2, np.float32))
    weights = filled(np.float32([[0.1] * 100_000, [0.1] * 99_990 + [np.inf] + [0.1] * 9]), needs_grad=False)

    @ti.kernel
    def weigh():
        for i in x:
            v, total = x[i], 0.0
            for k in range(100_000):
                total += v * weights[i, k]
            y[i] = total

    y.grad.fill(1)
    weigh.grad()
    assert_allclose(x.grad.to_numpy(), [10_000, np.inf], rtol=2e-7)
    assert "f64" not in ti_adstack.report().adjoint("weigh")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_deterministic_scatter_has_every_thread_and_is_exact(start_gpu, dtype):
    device, draw = start_gpu(deterministic=True), np.random.default_rng(1)
    cells = draw.integers(0, 900, 4000, np.int32)
    terms = (draw.normal(size=4000) * 10.0 ** draw.integers(-6, 6, 4000)).astype(dtype)
    terms[7] = np.inf
    x, y, cell = filled(np.ones(900, dtype)), filled(terms), filled(cells, needs_grad=False)

    @ti.kernel
    def gather():
        for p in y:
            y[p] = x[cell[p]]

    gradients = []
    for order in (np.arange(4000), draw.permutation(4000)):
        cell.from_numpy(cells[order])
        y.grad.from_numpy(terms[order])
        x.grad.fill(0)
        gather.grad()
        gradients.append(x.grad.to_numpy())
    assert_array_equal(*gradients)
    assert_allclose(gradients[0], [math.fsum(terms[cells == k]) for k in range(900)], rtol=4 * np.finfo(dtype).eps)
    run = list(dispatcher.metrics.kernels.values())[-1].sizing.run
    assert [run.numbers[workers] for workers in run.variant.runnable.scheduler.workers.values()] == [
        min(4000, device.threads)
    ]
