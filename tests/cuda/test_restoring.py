"""On a GPU an adjoint puts back what its forward pass overwrote, and Taichi's C++ makes a Tape's launches."""

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose, assert_array_equal
from simulations import complex_step, field

import ti_adstack
from ti_adstack.host import copies, generated

STEPS, START = 6, np.linspace(0.2, 1.1, 12)


@pytest.fixture
def from_python(monkeypatch):
    """The launches that Python makes: True for one that puts a box back, and False for any other."""
    launches, call = [], generated.GeneratedKernel.__call__
    monkeypatch.setattr(generated.GeneratedKernel, "__call__", lambda *args: launches.append(False) or call(*args))
    for name in ("_copy_field", "_copy_ndarray"):
        copy = getattr(copies, name)
        monkeypatch.setattr(copies, name, lambda *args, copy=copy: launches.append(args[-1]) or copy(*args))
    return launches


def own_elements(loss):
    """The adjoint reads `x` as the launch found it, and `v` as the launch left it."""
    x, v = field(START), field(START / 2)

    @ti.kernel
    def step():
        for i in x:
            v[i] -= 0.3 * ti.sin(x[i])
            x[i] += 0.2 * v[i]
            loss[None] += v[i] ** 2

    def twin(x, v=START / 2, total=0):
        for _ in range(STEPS):
            v = v - 0.3 * np.sin(x)
            x, total = x + 0.2 * v, total + (v**2).sum()
        return total, x

    return x, step, twin, [x, v]


def neighbours(loss):
    """Two loops, each of which reads what other iterations of the other one write."""
    x, force = field(START.reshape(3, 4)), field(np.zeros((3, 4)))

    @ti.kernel
    def step():
        for i, j in ti.ndrange(3, (1, 4)):
            force[i, j] = x[i, j - 1] * x[2 - i, j]
        for i, j in ti.ndrange(3, 3):
            x[i, j] = ti.sin(force[i, j + 1])
            loss[None] += force[2 - i, j + 1] ** 2

    def twin(x, total=0):
        for _ in range(STEPS):
            force = x[:, :-1] * x[::-1, 1:]
            x, total = np.hstack([np.sin(force), x[:, 3:]]), total + (force**2).sum()
        return total, x

    return x, step, twin, [x, force]


def vectors(loss):
    x = ti.Vector.ndarray(2, ti.f64, 6)
    x._set_grad(ti.Vector.ndarray(2, ti.f64, 6))
    x.from_numpy(START.reshape(6, 2))

    @ti.kernel
    def turn(x: ti.types.ndarray(), gain: ti.f64):
        for i in range(6):
            a, b = x[i]
            x[i] = [ti.cos(a * b), gain * a * a]
            loss[None] += a * b

    def twin(x, total=0):
        for _ in range(STEPS):
            a, b = x.T
            x, total = np.stack([np.cos(a * b), 0.7 * a * a], 1), total + (a * b).sum()
        return total, x

    return x, lambda: turn(x, 0.7), twin, [x, x]


def scalar(loss):
    x = field(0.8)

    @ti.kernel
    def step():
        loss[None] += x[None]
        x[None] = ti.cos(x[None])

    def twin(x, total=0):
        for _ in range(STEPS):
            x, total = np.cos(x), total + x
        return total, x

    return x, step, twin, [x]


@pytest.mark.parametrize("program", [own_elements, neighbours, vectors, scalar])
def test_only_the_end_of_a_tape_takes_launches_to_put_values_back(start_gpu, from_python, program):
    start_gpu({"default_fp": ti.f64})
    loss = field(0.0)
    x, step, twin, saved = program(loss)
    starts = [memory.to_numpy() for memory in saved]
    simulate = ti_adstack.freeze(lambda: [step() for _ in range(STEPS)] and None)
    for scale in (1, 0.9, 0.8, 0.7, 0.6):
        for memory, start in zip(saved, starts, strict=True):
            memory.from_numpy(np.array(start * (scale if memory is x else 1)))
        x.grad.fill(0)
        from_python.clear()
        with ti.ad.Tape(loss):
            simulate()
        assert_allclose(x.grad.to_numpy(), complex_step(lambda x: twin(x)[0], starts[0] * scale), atol=1e-12)
        assert_allclose(x.to_numpy(), twin(starts[0] * scale)[1])
        assert 1 <= sum(from_python) <= len(saved)
    assert len(from_python) == 2 * sum(from_python)  # the final values, saved and put back


def test_a_long_list_of_small_launches_becomes_few_calls(start_gpu, monkeypatch):
    start_gpu({"default_fp": ti.f64})
    x, phase, loss, calls = field(START), field(0.0), field(0.0), []
    graph = generated.KernelGraph.__init__
    monkeypatch.setattr(generated.KernelGraph, "__init__", lambda *args: calls.append(len(args[1])) or graph(*args))

    @ti.kernel
    def bend(rate: ti.f64):
        for i in x:
            x[i] += rate * ti.sin(x[i] + phase[None])

    @ti.kernel
    def measure(i: ti.i32):
        phase[None] = x[i]
        loss[None] += x[i]

    def twin(x, phase=0, total=0):
        for t in range(37):
            x = x + t / 100 * np.sin(x + phase)
            phase, total = x[t % 12], total + x[t % 12]
        return total

    for scale in (1, 0.9, 0.8):
        x.from_numpy(START * scale)
        phase[None] = 0
        with ti.ad.Tape(loss):
            for t in range(37):
                bend(t / 100)
                measure(t % 12)
        assert_allclose(x.grad.to_numpy(), complex_step(twin, START * scale))
    assert 0 < sum(calls) <= 74 // 8 + 8


def test_a_window_that_the_adjoint_does_not_reach_gets_a_launch(start_gpu, from_python):
    start_gpu({"default_fp": ti.f64})
    x, weights, loss = field(START[:2]), field(np.ones(100), needs_grad=False), field(0.0)

    @ti.kernel
    def reweigh(weight: ti.f64, count: ti.i32):
        for i in weights:
            weights[i] = weight
        for i in range(count):
            loss[None] += x[i]

    @ti.kernel
    def total():
        for i in weights:
            loss[None] += weights[i] * x[i % 2]

    with ti.ad.Tape(loss):
        for weight, count in [(2, 2), (3, 0), (5, 2)]:
            reweigh(weight, count)
            total()
    assert_array_equal(x.grad.to_numpy(), [502, 502])
    assert sum(from_python) == 3


def test_a_list_of_launches_passes_numbers_of_every_type(start_gpu, from_python):
    start_gpu(forward="always")
    out = ti.field(ti.f64, (2, 7))

    @ti.kernel
    def put(row: ti.i32, a: ti.i8, b: ti.u16, c: ti.u32, d: ti.i64, e: ti.f32, f: ti.f64, g: ti.u1):
        for k, value in ti.static(enumerate([a, b, c, d, e, f, g])):
            out[row, k] = ti.f64(value)

    rows = [(-100, 60_000, 2**32 - 1, -(2**40), 0.0, 0.1, 1), (1, 1, 1, 1, -0.0, 1, 0)]
    both = ti_adstack.freeze(lambda: put(0, *rows[0]) or put(1, *rows[1]))
    for _ in range(4):
        out.fill(9)
        from_python.clear()
        both()
        by_python = len(from_python)
        assert out.to_numpy().tobytes() == np.array(rows, np.float64).tobytes()
    assert by_python == 0
