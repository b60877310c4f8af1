"""Gradients that one Tape leaves in arrays, and what is refused only where it matters."""

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose
from simulations import field

import ti_adstack

pytestmark = pytest.mark.filterwarnings("error::ti_adstack.AdstackWarning")

X = np.linspace(0.5, 1.5, 4)


@ti.kernel
def spread(x: ti.types.ndarray(), y: ti.types.ndarray()):
    for i in x:
        y[i] += 3 * x[i]


@ti.kernel
def total(y: ti.types.ndarray(), loss: ti.template()):
    for i in y:
        loss[None] += 2 * y[i]


@pytest.mark.parametrize("kind", ["ndarray", "tensor"])
def test_only_the_users_seeds_count_and_parameters_accumulate(installed, kind):
    if kind == "tensor":
        torch = pytest.importorskip("torch")
        x, y = (torch.zeros(2, dtype=torch.float64, requires_grad=True) for _ in range(2))
    else:
        x, y = (ti.ndarray(ti.f64, 2, needs_grad=True) for _ in range(2))
    loss = field(0.0)

    def gradient():
        with ti.ad.Tape(loss):
            spread(x, y)
            total(y, loss)
        return [float(x.grad[i]) for i in range(2)]

    assert [gradient() for _ in range(3)] == [[6, 6], [12, 12], [18, 18]]
    y.grad.fill_(6) if kind == "tensor" else y.grad.fill(6)  # the very values that it holds
    assert gradient() == [18 + 24, 18 + 24]
    if kind == "ndarray":
        y.grad[1] = 1
        assert gradient() == [42 + 6, 42 + 9]


def test_a_state_carries_its_gradient_to_a_tape_that_keeps_gradients(installed):
    state, loss = ti.ndarray(ti.math.vec2, 1, needs_grad=True), field(0.0)

    @ti.kernel
    def advance(state: ti.types.ndarray(), weight: ti.f32):
        state[0] *= 3
        loss[None] += weight * state[0].y

    for weight, clears, expected in [(1, True, 3), (0, False, 9), (1, True, 9 + 3)]:
        with ti.ad.Tape(loss, clear_gradients=clears):
            advance(state, weight)
        assert state.grad.to_numpy().tolist() == [[0, expected]]


def test_a_race_is_refused_only_if_a_gradient_arrives_at_it(installed):
    x, last, shown, loss = field(X), field(0.0), field(0.0), field(0.0)

    @ti.kernel
    def energy():
        for i in x:
            last[None] = x[i]
            loss[None] += x[i] ** 2

    @ti.kernel
    def add(source: ti.template(), target: ti.template()):
        target[None] += source[None]

    def run(more):
        with ti.ad.Tape(loss):
            energy()
            add(last, shown)
            more()

    for _ in range(2):
        run(lambda: f"{shown[None]} {last.to_numpy()}")
        assert_allclose(x.grad.to_numpy(), 2 * X)
    for more in (lambda: add(shown, loss), lambda: loss.__setitem__(None, shown[None]), lambda: shown.grad.fill(1)):
        with pytest.raises(ti_adstack.AdstackError, match="data race"):
            run(more)
        assert not x.grad.to_numpy().any()
    energy()
    loss.grad[None] = 1
    energy.grad()
    assert_allclose(x.grad.to_numpy(), 2 * X)
    last.grad[None] = 1
    with pytest.raises(ti_adstack.AdstackError, match="data race"):
        energy.grad()


def test_an_array_with_a_view_of_itself_is_refused_only_where_they_meet(each_backend):
    x, loss, table = field(X), field(0.0), np.arange(12.0).reshape(3, 4)

    @ti.kernel
    def weigh(rows: ti.types.ndarray(), log: ti.types.ndarray()):
        for i in x:
            log[i] = x[i]
            loss[None] += rows[1, i] * x[i]

    with ti.ad.Tape(loss):
        weigh(table, table[2])
    assert_allclose(x.grad.to_numpy(), table[1])
    with pytest.raises(ti_adstack.AdstackError, match="share memory"), ti.ad.Tape(loss):
        weigh(table, table[1])


def test_a_seed_counts_if_the_kernel_that_writes_it_was_compiled_before_install(start):
    start()
    ti_adstack.uninstall()
    x, loss = (ti.field(ti.f32, (), needs_grad=True) for _ in range(2))
    out, seed = ti.ndarray(ti.f32, 1, needs_grad=True), np.ones(1, np.float32)
    out.from_numpy(seed)
    ti_adstack.install()

    @ti.kernel
    def triple(out: ti.types.ndarray()):
        out[0] = 3 * x[None]

    for _ in range(2):
        out.grad.from_numpy(seed)
        with ti.ad.Tape(loss):
            triple(out)
        assert x.grad[None] == 3
