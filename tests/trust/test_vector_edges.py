"""The edges of vector code, where a lane that should be idle could touch memory or trap."""

import numpy as np
import pytest
import taichi as ti
from guard_pages import guarded
from isolation import run_script
from llvmlite.binding import get_host_cpu_features
from numpy.testing import assert_allclose

import ti_adstack

SIZES = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129]


@pytest.fixture(params=["", "avx2", "sse2"], ids=["host", "avx2", "sse2"])
def each_cpu(request, monkeypatch):
    if request.param and not get_host_cpu_features().get(request.param):
        pytest.skip(f"this CPU has no {request.param}")
    monkeypatch.setenv("TI_ADSTACK_CPU", request.param)


@ti.kernel
def rows(x: ti.template(), w: ti.types.ndarray(), y: ti.template(), first: ti.i32):
    for i in range(first, w.shape[0]):
        total, state = 0.0, x[i, 0]
        for j in range(first, w.shape[1]):
            total += w[i, j] * x[i, j] ** 2
        for j in range(first, w.shape[1]):
            state = ti.sin(state) + w[i, j] * x[i, j]
        y[i] = total + state


@ti.kernel
def cells(x: ti.template(), w: ti.types.ndarray(), y: ti.template(), first: ti.i32):
    for i, j in ti.ndrange((first, w.shape[0]), (first, w.shape[1])):
        y[i] += w[i, j] * x[i, j] ** 2


def rows_gradient(x, w, first):
    gradient, (n, m) = np.zeros_like(x), w.shape
    block = np.s_[first:n, first:m]
    gradient[block] = 2 * w[block] * x[block]
    states = [x[first:n, 0]]
    for j in range(first, m):
        states.append(np.sin(states[-1]) + w[first:, j] * x[first:n, j])
    slope = np.ones_like(states[0])
    for j in reversed(range(first, m)):
        gradient[first:n, j] += slope * w[first:, j]
        slope = slope * np.cos(states[j - first])
    gradient[first:n, 0] += slope
    return gradient


@pytest.mark.parametrize(("dtype", "threads"), [(ti.f32, 1), (ti.f64, 7)], ids=["f32-1", "f64-7"])
@pytest.mark.cpu_only
def test_sizes_around_every_vector_width_and_empty_or_negative_ranges(start, each_cpu, dtype, threads):
    start({"default_fp": dtype, "cpu_max_num_threads": threads}, backend="llvm")
    rng, real = np.random.default_rng(0), np.float32 if dtype is ti.f32 else np.float64
    values = rng.uniform(0.2, 1, (129, 129)).astype(real)
    x, y = ti.field(dtype, (129, 129), needs_grad=True), ti.field(dtype, 129, needs_grad=True)
    x.from_numpy(values)
    shapes = [(n, m) for n, m in zip(SIZES, SIZES[::-1], strict=True)] + [(n, n) for n in SIZES]
    for shape, first in ((shape, first) for shape in shapes for first in (0, 3)):
        w = guarded(rng.uniform(0.1, 0.5, shape).astype(real))
        summed = np.zeros_like(values)
        summed[first : shape[0], first : shape[1]] = 2 * w[first:, first:] * values[first : shape[0], first : shape[1]]
        for kernel, expected in ((rows, rows_gradient(values, w, first)), (cells, summed)):
            x.grad.fill(0)
            y.grad.fill(1)
            kernel.grad(x, w, y, first)
            assert_allclose(x.grad.to_numpy(), expected, rtol=2e-5 if dtype is ti.f32 else 1e-12, atol=1e-12)


@pytest.mark.cpu_only
def test_idle_lanes_with_wild_indices_and_zero_divisors(start, each_cpu):
    start(backend="llvm")
    n = 37
    divisors = np.resize([0, 3, -1, 0, 2], n).astype(np.int32)
    picks = np.where(divisors > 0, np.arange(n), np.resize([2**31 - 1, -(2**31), 10**9], n)).astype(np.int32)
    x, y = (ti.field(ti.f32, n, needs_grad=True) for _ in range(2))
    x.fill(2)

    @ti.kernel
    def masked(pick: ti.types.ndarray(), divisor: ti.types.ndarray()):
        for i in y:
            if divisor[i] > 0:
                y[i] = x[pick[i] // divisor[i]] ** 2 / divisor[i]
            for _ in range(divisor[i]):
                y[i] += x[pick[i]]
            y[i] += x[pick[i] % divisor[i]] if divisor[i] > 0 else 0

    y.grad.fill(1)
    masked.grad(picks, divisors)
    expected = np.zeros(n)
    for pick, divisor in zip(picks[divisors > 0], divisors[divisors > 0], strict=True):
        np.add.at(expected, [pick // divisor, pick, pick % divisor], [4 / divisor, divisor, 1])
    assert_allclose(x.grad.to_numpy(), expected, rtol=1e-6)


def test_the_same_array_twice(each_backend):
    values = np.linspace(1, 2, 21, dtype=np.float32)
    a, loss = ti.ndarray(ti.f32, 21, needs_grad=True), ti.ndarray(ti.f32, 1, needs_grad=True)
    a.from_numpy(values)

    @ti.kernel
    def multiply(
        left: ti.types.ndarray(), right: ti.types.ndarray(), out: ti.types.ndarray(), loss: ti.types.ndarray()
    ):
        for i in out:
            out[i] = left[i] * right[i]
            loss[0] += left[i] ** 2

    with ti.ad.Tape(loss):
        multiply(a, a, a, loss)
    assert_allclose(a.grad.to_numpy(), 4 * values**3, rtol=1e-6)


def test_arrays_that_partly_overlap_are_refused(installed):
    x, memory = ti.field(ti.f32, 4, needs_grad=True), np.ones(5, np.float32)

    @ti.kernel
    def shift(source: ti.types.ndarray(), target: ti.types.ndarray()):
        for i in x:
            x[i] *= source[i]
            target[i] = 2

    with pytest.raises(ti_adstack.AdstackError, match="`source` and `target` share memory"):
        shift.grad(memory[:4], memory[1:])


def test_debug_mode_catches_an_adjoint_out_of_bounds(start, backend):
    start({"debug": True}, backend=backend)
    x, y = (ti.field(ti.f32, 20, needs_grad=True) for _ in range(2))

    @ti.kernel
    def shifted(by: ti.i32):
        for i in y:
            y[i] = x[i + by] ** 2

    shifted.grad(0)
    with pytest.raises(ti.TaichiAssertionError, match=r"(?s)`x.*out of bounds.*x\[i \+ by\]") as failure:
        shifted.grad(1)
    assert isinstance(failure.value, ti_adstack.AdstackError)


@pytest.mark.slow
def test_arrays_and_fields_over_two_gigabytes(tmp_path):
    run_script(
        tmp_path,
        """
        for backend in ("llvm", "taichi"):
            ti_adstack.install(backend=backend)
            ti.init(arch=ti.cpu, offline_cache=False)
            n = 2**29 + 40  # pages that are never touched take no memory
            x, y = ti.field(ti.f32, 40, needs_grad=True), ti.field(ti.f32, 40, needs_grad=True)
            wide = ti.field(ti.f64, (2**14 + 1, 2**14))
            w = np.zeros(n, np.float32)
            w[-40:], wide[2**14, 7] = np.arange(40), 100

            @ti.kernel
            def weigh(w: ti.types.ndarray()):
                for i in x:
                    y[i] = x[i] * (w[w.shape[0] - 40 + i] + w[w.shape[0] - 1 - i * i % 40] + ti.f32(wide[2**14, i]))

            y.grad.fill(1)
            weigh.grad(w)
            i = np.arange(40)
            assert (x.grad.to_numpy() == i + 39 - i * i % 40 + 100 * (i == 7)).all()
        """,
    )
