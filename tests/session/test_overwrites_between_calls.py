"""A bare `grad` call after something else has overwritten what it needs."""

import warnings

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose
from simulations import field

import ti_adstack

pytestmark = pytest.mark.filterwarnings("error::ti_adstack.AdstackWarning")

X, STEPS = np.linspace(0.5, 1.5, 4), 3


@ti.kernel
def cubes(x: ti.template(), loss: ti.template()):
    for i in x:
        loss[None] += x[i] ** 3


@ti.kernel
def double(x: ti.template()):
    for i in x:
        x[i] *= 2


@ti.kernel
def copy(source: ti.template(), target: ti.template()):
    for i in source:
        target[i] = source[i]


OVERWRITES = {
    r"x\[i\] \*= 2": double,
    r"x\.__setitem__": lambda x: x.__setitem__(1, 7.0),
    r"x\.fill": lambda x: x.fill(7),
    r"x\.from_numpy": lambda x: x.from_numpy(X + 1),
}


def test_a_kernel_or_python_overwrites_and_both_lines_are_named(installed):
    x, loss = field(X), field(0.0)
    loss.grad[None] = 1
    for line, overwrite in OVERWRITES.items():
        cubes(x, loss)
        overwrite(x)
        with pytest.warns(ti_adstack.AdstackWarning, match=rf"(?s)overwrites `x`.*`cubes`.*calls.py:21.*{line}"):
            cubes.grad(x, loss)


def test_a_frozen_function_overwrites(installed):
    x, loss, frozen = field(X), field(0.0), ti_adstack.freeze(double)
    loss.grad[None] = 1
    for _ in range(3):
        cubes(x, loss)
        frozen(x)
    with pytest.warns(ti_adstack.AdstackWarning, match="overwrites `x`"):
        cubes.grad(x, loss)


def test_values_that_are_put_back_or_left_as_they_are(installed):
    x, saved, loss = field(X), field(X), field(0.0)
    loss.grad[None] = 1
    for between in (
        lambda: x.from_numpy(X.copy()),
        lambda: (double(x), x.from_numpy(X)),
        lambda: (double(x), copy(saved, x)),
        lambda: (saved.copy_from(x), x.copy_from(saved)),
        lambda: (x.fill(0), [x.__setitem__(i, value) for i, value in enumerate(X)]),
    ):
        x.grad.fill(0)
        cubes(x, loss)
        between()
        cubes.grad(x, loss)
        assert_allclose(x.grad.to_numpy(), 3 * X**2)
    double(x)
    cubes.grad(x, loss)  # with no launch of its own, it is the gradient at the new values


def test_a_grid_that_every_step_reuses(installed):
    x, grid = field(np.tile(X, (STEPS + 1, 1))), field(0 * X)

    @ti.kernel
    def clear():
        for i in grid:
            grid[i], grid.grad[i] = 0, 0

    @ti.kernel
    def scatter(t: ti.i32):
        for i in grid:
            grid[i] += x[t, i]

    @ti.kernel
    def gather(t: ti.i32):
        for i in grid:
            x[t + 1, i] = ti.sin(grid[i])

    def step(runs_again):
        x.grad.from_numpy(np.eye(STEPS + 1)[-1, :, None] + 0 * X)
        for t in range(STEPS):
            clear(), scatter(t), gather(t)
        for t in reversed(range(STEPS)):
            if runs_again:
                clear(), scatter(t)
            gather.grad(t), scatter.grad(t)

    for _ in range(2):
        step(runs_again=True)
        assert_allclose(x.grad.to_numpy()[0], np.cos(X) * np.cos(np.sin(X)) * np.cos(np.sin(np.sin(X))))
    with pytest.warns(ti_adstack.AdstackWarning, match="overwrites `grid`"):
        step(runs_again=False)


def test_time_axes_that_a_box_cannot_show(installed):
    x, y = field(np.ones(4 * (STEPS + 1))), field(np.ones(STEPS + 1))

    @ti.kernel
    def advance(t: ti.i32):
        for i in range(4):
            x[i * (STEPS + 1) + t + 1] = x[i * (STEPS + 1) + t] ** 2
        for i in y:
            if i == t + 1:
                y[i] = y[t] ** 2

    x.grad[STEPS] = y.grad[STEPS] = 1
    for t in range(STEPS):
        advance(t)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")  # it may warn of its own writes, which it cannot rule out
        for t in reversed(range(STEPS)):
            advance.grad(t)
    assert not any("between a launch" in str(warning.message) for warning in given)
    assert x.grad[0] == y.grad[0] == 2**STEPS


@ti.kernel
def gathered(x: ti.types.ndarray(), at: ti.template(), weights: ti.template(), loss: ti.template()):
    for i in at:
        loss[None] += x[i] * weights[at[i]] ** 2


@pytest.mark.cpu_only
def test_changes_that_only_the_data_shows(installed):
    x, at, weights, loss = X.copy(), ti.field(ti.i32, 2), field(X), field(0.0)
    at[1], loss.grad[None] = 2, 1
    for _ in range(40):  # past the first launches, and with changes that the gradient does not depend on
        weights.grad.fill(0)
        gathered(x, at, weights, loss)
        weights[1] += 1
        x[3] += 1
        gathered.grad(x, at, weights, loss)
        assert_allclose(weights.grad.to_numpy(), [2 * X[0] * X[0], 0, 2 * X[1] * X[2], 0])
    gathered(x, at, weights, loss)
    weights[2] = 5
    with pytest.warns(ti_adstack.AdstackWarning, match=r"(?s)overwrites `weights`.*weights\[2\] = 5"):
        gathered.grad(x, at, weights, loss)
    gathered(x, at, weights, loss)
    x *= 2
    weights.grad.fill(0)
    with pytest.warns(ti_adstack.AdstackWarning, match=r"(?s)something has changed `x`.*gathered.grad"):
        gathered.grad(x, at, weights, loss)
    assert_allclose([x[0], weights.grad[0]], [2 * X[0], 4 * X[0] ** 2])  # the trial has left no mark


@pytest.mark.cpu_only
def test_an_overwrite_before_the_grad_call_of_a_block(installed):
    x, loss = field(X), field(0.0)
    block = ti.ad.grad_replaced(lambda: cubes(x, loss))
    ti.ad.grad_for(block)(lambda: cubes.grad(x, loss))
    with pytest.warns(ti_adstack.AdstackWarning, match="overwrites `x`"), ti.ad.Tape(loss):
        block()
        double(x)


@pytest.mark.cpu_only
def test_cells_are_freed(installed):
    loss, x, tree = field(0.0), ti.field(ti.f64), ti.root.pointer(ti.i, 2)
    tree.dense(ti.i, 2).place(x, x.grad)
    x[1] = loss.grad[None] = 1
    cubes(x, loss)
    tree.deactivate_all()
    with pytest.warns(ti_adstack.AdstackWarning, match="(?s)overwrites `x`.*deactivate_all"):
        cubes.grad(x, loss)


def test_one_grad_call_for_each_of_several_launches_with_the_same_arguments(installed):
    x, loss = field(X), field(0.0)
    for has_new_seed in (True, False):
        for batch in (X + 1, X):
            x.from_numpy(batch)
            cubes(x, loss)
        loss.grad[None] = 1
        cubes.grad(x, loss)
        if has_new_seed:  # as for the rows of a Jacobian
            loss.grad[None] = 2
            cubes.grad(x, loss)
    with pytest.warns(ti_adstack.AdstackWarning, match=r"(?s)overwrites `x`.*from_numpy\(batch"):
        cubes.grad(x, loss)
