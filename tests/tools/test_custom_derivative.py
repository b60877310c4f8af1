"""Each rule is wrong on purpose, or replaces a slope of zero, so that a rule that is passed over shows."""

import numpy as np
import pytest
import taichi as ti

import ti_adstack

F64 = {"default_fp": ti.f64}
X = np.linspace(0.3, 2.1, 12)


def gradient(kernel_of):
    x, loss = ti.field(float, len(X), needs_grad=True), ti.field(float, (), needs_grad=True)
    x.from_numpy(X)
    kernel = kernel_of(x, loss)
    with ti.ad.Tape(loss):
        kernel()
    return x.grad.to_numpy()


def gradient_of_sum(function):
    def kernel_of(x, loss):
        @ti.kernel
        def total():
            for i in x:
                loss[None] += function(x[i])

        return total

    return gradient(kernel_of)


def square_with_slope_cos():
    @ti.func
    def square(x):
        x *= x
        return x

    @ti_adstack.custom_derivative(square)
    @ti.func
    def square_grad(x, y, dy):
        return dy * ti.cos(x)

    return square


@pytest.mark.parametrize(("backend", "strategy"), [("auto", "checkpoint"), ("taichi", "auto")])
def test_rule_serves_in_loops_and_branches(start, backend, strategy):
    start(F64, backend=backend, strategy=strategy)
    square = square_with_slope_cos()

    @ti.func
    def iterate(x):
        total = 0.0
        for k in range(5):
            if x < 1.0:
                x = square(x) + 0.4
            else:
                x *= 0.5
            total += square(x * k)
        return total

    x, slope, expected = X, np.ones_like(X), np.zeros_like(X)
    for k in range(5):
        x, slope = np.where(x < 1, x * x + 0.4, x / 2), slope * np.where(x < 1, np.cos(x), 0.5)
        expected += np.cos(x * k) * k * slope
    np.testing.assert_allclose(gradient_of_sum(iterate), expected)


def test_rule_serves_a_running_product_and_code_outside_loops(start):
    start(F64)
    square = square_with_slope_cos()

    def kernel_of(x, loss):
        @ti.kernel
        def total():
            loss[None] += square(x[0])
            for _ in range(1):
                product = 1.0
                for k in range(1, 4):
                    product *= square(x[k])
                loss[None] += product

        return total

    expected = np.zeros_like(X)
    expected[:4] = np.cos(X[:4]) * [1, *(np.prod(X[1:4] ** 2) / X[1:4] ** 2)]
    np.testing.assert_allclose(gradient(kernel_of), expected)


def test_vectors_matrices_templates_integers_and_several_results(start, backend):
    start(F64, backend=backend)

    @ti.func
    def apply(matrix, count: ti.i32, vector, gain: ti.template(), shift: ti.f64):
        return matrix @ vector, count + 1, shift + vector.sum()

    @ti_adstack.custom_derivative(apply)
    @ti.func
    def apply_grad(matrix, count, vector, gain: ti.template(), shift, results, seeds):
        turned, _, summed = seeds
        return count * turned.outer_product(vector), gain * matrix.transpose() @ turned, summed * results[2]

    @ti.func
    def use(x):
        matrix = ti.Matrix([[x, 1.0, 0.0], [0.0, 2 * x, 3.0]])
        turned, count, summed = apply(matrix, 3, ti.Vector([x, 2.0, x]), 7, shift=x)
        _, _, constant = apply(matrix, 3, ti.Vector([1.0, 1.0, 1.0]), 7, 1)
        return turned[0] + count * turned[1] + summed + constant

    np.testing.assert_allclose(gradient_of_sum(use), 3 * (X + 4 * 2 * 2) + 7 * (X + 4 * 3) + (3 * X + 2))


def test_rule_with_a_loop_replaces_an_iteration(start, backend):
    start(F64, backend=backend)

    @ti.func
    def root(x):
        low, high = 0.0, 4.0
        while high - low > 1e-12:
            middle = (low + high) / 2
            if middle * middle < x:
                low = middle
            else:
                high = middle
        return low

    @ti_adstack.custom_derivative(root)
    @ti.func
    def root_grad(x, y, dy):
        total = 0.0
        for _ in range(ti.cast(x, int) + 1):
            total += dy / (2 * root(x))
        return total / (ti.cast(x, int) + 1)

    np.testing.assert_allclose(gradient_of_sum(root), 0.5 / np.sqrt(X))


def test_outer_rule_wins_and_a_plain_caller_keeps_the_inner_one(start):
    start(F64)
    square = square_with_slope_cos()

    @ti.func
    def outer(x, power):
        return square(x) ** power

    @ti_adstack.custom_derivative(outer)
    @ti.func
    def outer_grad(x, power, y, dy):
        return dy * square(x) * power, 0

    @ti.func
    def use(x):
        return outer(x, 2) + outer(x, 0.5) + square(square(x))

    np.testing.assert_allclose(gradient_of_sum(use), 2.5 * X**2 + np.cos(X**2) * np.cos(X))


def test_method_with_a_struct_argument_reads_a_constant_field(start):
    start(F64)
    Spring = ti.types.struct(length=float, kind=int, axis=ti.types.vector(2, float))

    @ti.data_oriented
    class Material:
        def __init__(self):
            self.stiffness = ti.field(float, ())

        @ti.func
        def energy(self, spring):
            return self.stiffness[None] * spring.length

        @ti_adstack.custom_derivative(energy)
        @ti.func
        def energy_grad(self, spring, y, dy):
            return Spring(dy * self.stiffness[None] * spring.kind, 0, dy * spring.axis)

    material = Material()
    material.stiffness[None] = 5

    @ti.func
    def use(x):
        return material.energy(Spring(x, 3, ti.Vector([1.0, x])))

    np.testing.assert_allclose(gradient_of_sum(use), 15 + X)


def test_rule_given_after_the_kernel_ran(start):
    start(F64)

    @ti.func
    def quantise(x):
        return ti.floor(x)

    def kernel_of(x, loss):
        @ti.kernel
        def total():
            for i in x:
                loss[None] += x[i] * quantise(x[i])

        with ti.ad.Tape(loss):
            total()

        @ti_adstack.custom_derivative(quantise)
        @ti.func
        def straight_through(x, y, dy):
            return dy

        return total

    np.testing.assert_allclose(gradient(kernel_of), np.floor(X) + X)


def test_taichis_own_adjoint_warns_that_it_ignores_the_rule(start):
    start(F64)
    ti_adstack.uninstall()
    with pytest.warns(ti_adstack.AdstackWarning, match="ignores this custom derivative"):
        np.testing.assert_allclose(gradient_of_sum(square_with_slope_cos()), 2 * X)


def test_wrong_number_of_parameters_is_refused_at_once():
    @ti.func
    def scale(a, b):
        return a * b

    with pytest.raises(ti_adstack.AdstackError, match=r"def rule\(a, b, result, result_grad\)"):

        @ti_adstack.custom_derivative(scale)
        @ti.func
        def rule(a, b, dy):
            return dy * b, dy * a

    with pytest.raises(ti_adstack.AdstackError, match="not a Taichi function"):
        ti_adstack.custom_derivative(scale)(lambda a, b, y, dy: dy)


MISTAKES = {
    "count": "returns 1 of 2 gradients",
    "nothing": "returns 0 of 2 gradients",
    "order": r"gradient of `a` is of shape \(2,\), and `a` is a scalar",
    "typo": "does not compile(.|\n)*missing",
    "writes": "custom derivative writes to a field",
    "reads": "`scale` has a custom derivative, yet",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_are_named_and_spare_the_forward_pass(start, mistake):
    start(F64)
    x, y = ti.field(float, (), needs_grad=True), ti.field(float, (), needs_grad=True)

    @ti.func
    def scale(a, v):
        if ti.static(mistake == "reads"):
            a = x[None]
        return a * v

    @ti_adstack.custom_derivative(scale)
    @ti.func
    def rule(a, v, w, dw):
        if ti.static(mistake == "count"):
            return dw.dot(v)
        elif ti.static(mistake == "order"):
            return dw * a, dw.dot(v)
        elif ti.static(mistake == "typo"):
            return missing, dw  # noqa: F821
        elif ti.static(mistake == "writes"):
            x.grad[None] += dw.dot(v)
            return 0.0, dw

    @ti.kernel
    def run():
        y[None] = scale(x[None], ti.Vector([2.0, 3.0])).sum()

    x[None] = 2
    run()
    assert y[None] == 10
    with pytest.raises(ti_adstack.AdstackError, match=MISTAKES[mistake]) as raised:
        run.grad()
    assert raised.value.where.file == __file__


def test_float_passed_by_reference_is_refused(start):
    start(F64)

    @ti.func
    def double(x: ti.template()):
        return 2 * x

    @ti_adstack.custom_derivative(double)
    @ti.func
    def rule(x: ti.template(), y, dy):
        return dy

    with pytest.raises(ti_adstack.AdstackError, match="passed by reference"):
        gradient_of_sum(double)
