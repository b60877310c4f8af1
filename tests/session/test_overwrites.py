"""Kernels that overwrite what an adjoint needs, under a Tape."""

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose, assert_array_equal
from simulations import Pendulums, complex_step, field, last_tape

X = np.linspace(0.6, 1.9, 19)
W = np.linspace(1.7, 0.4, 19)


@ti.kernel
def add_squares(x: ti.template(), loss: ti.template()):
    for i in ti.grouped(x):
        loss[None] += x[i] ** 2


def test_in_place_updates_of_every_kind(in_f64):
    in_f64()
    x, w, loss = field(X), field(W), field(0.0)

    @ti.kernel
    def update(kind: ti.template()):
        for i in x:
            if ti.static(kind == "multiply"):
                x[i] *= w[i]
            elif ti.static(kind == "divide"):
                x[i] /= 1 + w[i]
            elif ti.static(kind == "power"):
                x[i] **= w[i]
            elif ti.static(kind == "clamp"):
                x[i] = ti.math.clamp(x[i], 0.3, 0.65)
            else:
                x[i] = ti.math.mix(x[i], w[i], x[i])

    def twin(x, w):
        x = (x * w / (1 + w)) ** w
        x = np.where(x.real < 0.3, 0.3, np.where(x.real > 0.65, 0.65, x))
        return x * (1 - x) + w * x

    with ti.ad.Tape(loss):
        for kind in ("multiply", "divide", "power", "clamp", "blend"):
            update(kind)
        add_squares(x, loss)
    assert_allclose(x.to_numpy(), twin(X, W))
    assert_allclose(x.grad.to_numpy(), complex_step(lambda x: (twin(x, W) ** 2).sum(), X))
    assert_allclose(w.grad.to_numpy(), complex_step(lambda w: (twin(X, w) ** 2).sum(), W))


def test_ping_pong_through_a_scratch_grid_with_changing_integer_data(in_f64):
    in_f64()
    n = len(X)
    a, b, grid, loss = field(X), field(np.zeros(n)), field(np.zeros(5)), field(0.0)
    cell, gain = field(np.arange(n) % 5, needs_grad=False), field(W, needs_grad=False)

    @ti.kernel
    def step(source: ti.template(), target: ti.template()):
        for c in grid:
            grid[c] = 0
        for i in source:
            grid[cell[i]] += gain[i] * ti.sin(source[i])
        for i in source:
            target[i] = ti.cos(grid[cell[i]]) * source[i]

    @ti.kernel
    def shuffle():
        for i in cell:
            cell[i] = (cell[i] * 2 + i) % 5
            gain[i] *= 0.9

    def twin(x):
        cells, gains = np.arange(n) % 5, W
        for _ in range(6):
            sums = np.zeros(5, x.dtype)
            np.add.at(sums, cells, gains * np.sin(x))
            x, cells, gains = np.cos(sums[cells]) * x, (cells * 2 + np.arange(n)) % 5, gains * 0.9
        return (x**2).sum()

    with ti.ad.Tape(loss):
        for pair in [(a, b), (b, a)] * 3:
            step(*pair)
            shuffle()
        add_squares(a, loss)
        left = [f.to_numpy() for f in (a, b, grid, cell, gain)]
    assert_allclose(a.grad.to_numpy(), complex_step(twin, X), atol=1e-13)
    for f, values in zip((a, b, grid, cell, gain), left, strict=True):
        assert_array_equal(f.to_numpy(), values)


def test_one_thread_updates_an_element_for_as_long_as_the_data_says(in_f64):
    in_f64()
    x, w, loss = field(X), field(W), field(0.0)

    @ti.kernel
    def decay():
        for i in x:
            while x[i] > 0.05:
                x[i] = 0.9 * ti.sin(x[i] * w[i]) / w[i]

    def twin(x, w):
        while x.real > 0.05:
            x = 0.9 * np.sin(x * w) / w
        return x**2

    with ti.ad.Tape(loss):
        decay()
        add_squares(x, loss)
    assert_allclose(x.grad.to_numpy(), [twin(x + 1e-30j, w).imag * 1e30 for x, w in zip(X, W, strict=True)])
    assert_allclose(w.grad.to_numpy(), [twin(x, w + 1e-30j).imag * 1e30 for x, w in zip(X, W, strict=True)])


def test_a_serial_loop_carries_state_through_one_element(in_f64):
    in_f64()
    x, state, loss = field(X), field(0.5), field(0.0)

    @ti.kernel
    def scan():
        ti.loop_config(serialize=True)
        for i in range(x.shape[0]):
            state[None] = ti.sin(state[None] * x[i]) + 0.3
        loss[None] = state[None] ** 2

    def twin(x, state=0.5):
        for value in x:
            state = np.sin(state * value) + 0.3
        return state**2

    with ti.ad.Tape(loss):
        scan()
    assert_allclose(x.grad.to_numpy(), complex_step(twin, X), atol=1e-15)
    assert_allclose(state.grad[None], twin(X, 0.5 + 1e-30j).imag * 1e30, atol=1e-15)


def test_a_time_axis_saves_nothing(in_f64):
    in_f64()
    steps = 30
    x, loss = field(np.vstack([X, np.zeros((steps, len(X)))])), field(0.0)

    @ti.kernel
    def step(t: ti.i32):
        for i in range(x.shape[1]):
            x[t + 1, i] += ti.sin(x[t, i])

    with ti.ad.Tape(loss):
        for t in range(steps):
            step(t)
        add_squares(x, loss)
    tape = last_tape()
    assert (tape["launches"], tape["saved_bytes"], tape["peak_bytes"], tape["replays"]) == (steps + 1, 0, 0, 0)


def test_only_the_needed_part_of_the_overwritten_region_is_saved(in_f64):
    in_f64()
    x, linear, loss = field(np.linspace(0, 1, 1000)), field(np.ones(1000)), field(0.0)

    @ti.kernel
    def use():
        for i in range(100, 300):
            loss[None] += ti.sin(x[i]) + 3 * linear[i]

    @ti.kernel
    def overwrite():
        for i in range(250, 900):
            x[i] = 7
            linear[i] = 7

    with ti.ad.Tape(loss):
        use()
        overwrite()
        overwrite()
    [saved] = last_tape()["saved"]
    assert (saved["field"], saved["bytes"]) == ("x", 50 * 8)
    assert_allclose(x.grad.to_numpy()[100:300], np.cos(np.linspace(0, 1, 1000))[100:300])


def test_fields_are_put_back_when_the_backward_pass_raises(in_f64):
    in_f64()
    pendulums = Pendulums(9)

    @ti.ad.grad_replaced
    def block():
        pass

    @ti.ad.grad_for(block)
    def _():
        raise KeyError("from the user's gradient")

    with pytest.raises(KeyError), ti.ad.Tape(pendulums.loss):
        for step in range(10):
            block() if step == 3 else pendulums.step()
        pendulums.score()
        left = pendulums.angle.to_numpy()
    assert_array_equal(pendulums.angle.to_numpy(), left)


@pytest.mark.parametrize("kind", ["ndarray", "tensor"])
def test_arrays_updated_in_place(in_f64, kind):
    in_f64()
    if kind == "tensor":
        torch = pytest.importorskip("torch")
        x, loss = torch.tensor(X, requires_grad=True), torch.zeros(1, dtype=torch.float64, requires_grad=True)
    else:
        x, loss = ti.ndarray(ti.f64, len(X), needs_grad=True), ti.ndarray(ti.f64, 1, needs_grad=True)
        x.from_numpy(X)

    @ti.kernel
    def bend(x: ti.types.ndarray(), loss: ti.types.ndarray()):
        for i in x:
            x[i] = ti.sin(x[i])
            loss[0] += x[i] ** 2

    with ti.ad.Tape(loss):
        bend(x, loss)
        bend(x, loss)
    values, gradient = (x.detach().numpy(), x.grad.numpy()) if kind == "tensor" else (x.to_numpy(), x.grad.to_numpy())
    assert_allclose(values, np.sin(np.sin(X)))
    assert_allclose(gradient, complex_step(lambda x: (np.sin(x) ** 2 + np.sin(np.sin(x)) ** 2).sum(), X))


@pytest.mark.parametrize("budget", [None, 3000])
@pytest.mark.parametrize("node", ["pointer", "bitmasked"])
def test_a_sparse_grid_that_is_emptied_at_each_step(start, node, budget):
    start({"default_fp": ti.f64}, memory_budget=budget)
    n, steps = 6, 40
    x, loss = field(X[:n]), field(0.0)
    grid = ti.field(ti.f64, needs_grad=True)
    blocks = getattr(ti.root, node)(ti.i, 8)
    blocks.dense(ti.i, 2).place(grid, grid.grad)

    @ti.kernel
    def clear():
        for c in grid:
            grid[c] = 0

    @ti.kernel
    def scatter(t: ti.i32):
        for i in x:
            grid[(i // 2 * 3 + t) % 16] += x[i]

    @ti.kernel
    def bend():
        for c in grid:
            grid[c] = ti.sin(grid[c])

    @ti.kernel
    def gather(t: ti.i32):
        for i in x:
            x[i] += 0.1 * grid[(i // 2 * 3 + t) % 16] * x[i]

    def twin(x):
        for _ in range(steps):
            x = x + 0.1 * np.repeat(np.sin(x.reshape(-1, 2).sum(axis=1)), 2) * x
        return (x**2).sum()

    with ti.ad.Tape(loss):
        for t in range(steps):
            clear()
            blocks.deactivate_all()
            scatter(t)
            bend()
            gather(t)
        add_squares(x, loss)
        left = grid.to_numpy()
    assert_allclose(x.grad.to_numpy(), complex_step(twin, X[:n]), atol=1e-12)
    assert_array_equal(grid.to_numpy(), left)
    assert (last_tape()["replays"] > 0) == (budget is not None)
