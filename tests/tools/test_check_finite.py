import numpy as np
import pytest
import taichi as ti

import ti_adstack


def gradient(function, values):
    x, loss = ti.field(float, len(values), needs_grad=True), ti.field(float, (), needs_grad=True)
    x.from_numpy(np.array(values, np.float32))

    @ti.kernel
    def total():
        for i in x:
            loss[None] += function(x[i])

    with ti.ad.Tape(loss):
        total()
    return x.grad.to_numpy()


def blamed_line(function, values):
    with pytest.raises(ti_adstack.AdstackError, match="NaN or an infinity") as raised:
        gradient(function, values)
    assert raised.value.where.file == __file__
    return raised.value.where.text


def test_names_the_line_that_makes_it_and_not_those_that_pass_it_on(start, backend):
    start(backend=backend, check_finite=True)

    @ti.func
    def chain(x):
        a = x * x - 1.0
        b = ti.sqrt(a)
        return ti.sin(b)

    @ti.func
    def length(x):
        v = ti.Vector([x, 2 * x])
        n = v.norm()
        return 3 * n

    assert blamed_line(chain, [2.0] * 70 + [1.0] + [2.0] * 30) == "b = ti.sqrt(a)"
    assert blamed_line(length, [1.0, 0.0]) == "n = v.norm()"


def test_names_the_line_inside_loops(start, backend):
    start(backend=backend, check_finite=True)

    @ti.func
    def recurrence(x):
        for k in range(6):
            x = x * x
            if k == 5:
                x = ti.acos(x)
        return x

    @ti.func
    def product(x):
        p = x - 1.0
        for k in range(4):
            factor = ti.sqrt(x - k)
            p *= factor + 1.0
        return p

    assert blamed_line(recurrence, [0.5, 1.0]) == "x = ti.acos(x)"
    assert blamed_line(product, [5.0, 3.0]) == "factor = ti.sqrt(x - k)"


def test_paths_not_taken_raise_no_alarm(start, backend):
    """The lanes past the end of the field, and those that skip a branch or have left a loop, hold zeros and worse."""
    start(backend=backend, check_finite=True)

    @ti.func
    def guarded(x):
        total = ti.select(x > 0, ti.sqrt(x), 0.0) + ti.Vector([x, x]).norm() ** 2 + 1 / (x * x + ti.abs(x - 7))
        if x > 0:
            total += ti.log(x)
        y = x
        while y > 0.5:
            total += ti.sqrt(y)
            y -= 1.0
        return total

    x = np.array([-1.0, 0.0, 1.0, 3.0, 2.0] * 7)
    expected = 4 * x - (2 * x - 1) / (x * x + 7 - x) ** 2
    for k, value in enumerate(x):
        if value > 0:
            expected[k] += 0.5 / np.sqrt(value) + 1 / value + (0.5 / np.sqrt(np.arange(value, 0, -1))).sum()
    np.testing.assert_allclose(gradient(guarded, x), expected, rtol=1e-5)


def test_is_off_by_default(start):
    start()

    @ti.func
    def root(x):
        return ti.sqrt(x)

    np.testing.assert_allclose(gradient(root, [0.0, 4.0]), [np.inf, 0.25])


def test_kernel_works_again_after_the_alarm(start):
    start(check_finite=True)
    x, y = ti.field(float, 3, needs_grad=True), ti.field(float, 3, needs_grad=True)

    @ti.kernel
    def root():
        for i in x:
            y[i] = ti.sqrt(x[i])

    y.grad.fill(1)
    with pytest.raises(ti_adstack.AdstackError, match="NaN or an infinity"):
        root.grad()
    x.fill(4), x.grad.fill(0), y.grad.fill(1)
    root.grad()
    np.testing.assert_allclose(x.grad.to_numpy(), 0.25)
