"""`kernel.grad()` outside a Tape, where nothing is saved, and races, which nothing can save."""

import warnings

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose
from simulations import field

import ti_adstack

X = np.linspace(0.5, 1.5, 6)


@ti.kernel
def square(x: ti.template()):
    for i in x:
        x[i] = x[i] * x[i]


def test_a_sure_overwrite_names_the_field_the_line_and_the_fix(installed):
    x = field(X)
    square(x)
    x.grad.fill(1)
    with pytest.raises(ti_adstack.AdstackError, match=r"(?s)test_bare_calls.*`x`.*x\[i\] = x\[i\] \* x\[i\].*Tape"):
        square.grad(x)
    assert_allclose(x.grad.to_numpy(), 1)


@pytest.mark.filterwarnings("error::ti_adstack.AdstackWarning")
def test_values_that_the_user_put_back_are_no_overwrite(installed):
    x = field(X)
    square(x)
    x.from_numpy(X)
    x.grad.fill(1)
    square.grad(x)
    assert_allclose(x.grad.to_numpy(), 2 * X)


def test_a_possible_overwrite_warns_once(installed):
    x, target = field(X), field(np.arange(3) + 3, needs_grad=False)

    @ti.kernel
    def scatter():
        for i in target:
            x[target[i]] = ti.sin(x[i])

    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        for _ in range(3):
            scatter()
            scatter.grad()
    [warning] = [w for w in given if w.category is ti_adstack.AdstackWarning]
    assert "may overwrite `x`" in str(warning.message)


@pytest.mark.filterwarnings("error::ti_adstack.AdstackWarning")
def test_a_time_axis_and_a_linear_update_need_no_old_value(installed):
    x, y = field(np.vstack([X, X])), field(X)

    @ti.kernel
    def step(t: ti.i32):
        for i in y:
            x[t + 1, i] = ti.sin(x[t, i])
            y[i] *= 3

    step(0)
    x.grad.from_numpy(np.vstack([0 * X, 1 + 0 * X]))
    y.grad.fill(1)
    step.grad(0)
    assert_allclose(x.grad.to_numpy()[0], np.cos(X))
    assert_allclose(y.grad.to_numpy(), 3)


def test_a_race_that_shows_in_the_indices_is_refused_before_any_gradient_is_touched(installed):
    x, loss = field(X), field(0.0)

    @ti.kernel
    def smooth():
        for i in range(5):
            x[i] = x[i + 1] ** 2

    @ti.kernel
    def score():
        loss[None] = x[0]

    with pytest.raises(ti_adstack.AdstackError, match=r"data race.*`x`"), ti.ad.Tape(loss):
        smooth()
        score()
    assert not x.grad.to_numpy().any()


def test_the_gradient_of_a_random_kernel_needs_its_forward_launch(installed):
    x, y = field(X), field(0 * X)

    @ti.kernel
    def jitter(gain: ti.f64):
        for i in x:
            y[i] = gain * x[i] * ti.random(ti.f64)

    jitter(2.0)
    draws = y.to_numpy() / X
    jitter(3.0)
    y.grad.fill(1)
    with pytest.raises(ti_adstack.AdstackError, match="none on record"):
        jitter.grad(4.0)
    jitter.grad(2.0)
    assert_allclose(x.grad.to_numpy(), draws)


@pytest.mark.filterwarnings("error::ti_adstack.AdstackWarning")
def test_a_copy_that_was_taken_before_the_launch_is_not_overwritten(installed):
    @ti.kernel
    def square(a: ti.types.ndarray()):
        for i in a:
            a[i] = a[i] ** 2

    a, copy = (ti.ndarray(ti.f32, 3, needs_grad=True) for _ in range(2))
    a.fill(3)
    copy.fill(3)
    square(a)
    copy.grad.fill(1)
    square.grad(copy)
    assert copy.grad.to_numpy().tolist() == [6, 6, 6]
