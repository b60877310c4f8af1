"""`ti_adstack.func` on each kind of function and argument."""

import numpy as np
import pytest
import taichi as ti
from func_checks import check, derivative

import ti_adstack
from ti_adstack import func
from ti_adstack.passes.ad import jacobians

POINTS = [[0.3, -0.4, 0.8], [1.2, 0.7, -0.5], [0.0, 0.9, 0.6]]


@pytest.fixture(scope="module", autouse=True)
def in_f64(start_for_module):
    start_for_module({"default_fp": ti.f64})


def straight(p):
    return ti.sin(p[0] * p[1]) / (2 + p[2]) + p[0] ** 2 * ti.exp(p[2]) + ti.atan2(p[1], p[2])


def branches(p):
    r = p[0] * p[1]
    if p[1] > 0:
        r = ti.sqrt(p[1]) * ti.tanh(r + p[2])
    return r * max(p[0], p[2])


def sum_and_minimum(p):
    total, least = 0.0, 9.0
    for k in range(int(abs(p[1]) * 4) + 2):
        total += ti.cos(k * p[0]) * p[2]
        least = min(least, (p[0] - 0.7 * k) ** 2 * p[1] * p[1])
    return total * least


def product_with_a_zero(p):
    product = 1.0
    for k in range(3):
        product *= p[k] * (1 + k * p[1])
    return product


def recurrence(p):
    v, trips = p[0], 0
    while v < 2.1:
        v = v + 0.5 + 0.2 * ti.sin(v * p[1]) * p[2]
        trips += 1
        if trips == 3:
            break
    return v * v


FUNCTIONS = [straight, branches, sum_and_minimum, product_with_a_zero, recurrence]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_gradient_and_its_own(function):
    check(func.grad(ti.func(function)), function, 1, POINTS)


@pytest.mark.parametrize("function", FUNCTIONS[3:])
def test_a_hessian_and_its_gradient(function, monkeypatch):
    if function is recurrence:
        monkeypatch.setattr(jacobians, "_MOST_UNROLLED", 0)  # as for a large function
    check(func.hessian(ti.func(function)), function, 2, POINTS, 1e-5)


@pytest.mark.parametrize("outputs", [2, 5])
def test_a_jacobian_has_a_row_for_each_output(outputs):
    def function(p):
        return ti.Vector([ti.sin(p[0] * k + p[1]) * p[2] * p[3] for k in ti.static(range(outputs))])

    def twin(p):
        return np.sin(p[0] * np.arange(outputs) + p[1]) * p[2] * p[3]

    check(func.jacobian(ti.func(function)), twin, 1, [[0.3, -0.4, 0.8, 1.1]])


def test_a_slope_that_is_not_finite_does_not_matter_where_it_is_not_used():
    @ti.func
    def box(p):
        q = abs(p) - 1.0
        return ti.max(q, 0.0).norm() + ti.min(q.max(), 0.0)

    def twin(p):
        return np.linalg.norm(np.maximum(abs(p) - 1, 0)) + min(max(abs(p) - 1), 0)

    check(func.grad(box), twin, 1, [[0.3, -0.4, 0.8], [1.5, 0.2, -1.8]])


def test_a_tape_reaches_the_fields_that_the_function_reads():
    weights, loss = ti.field(ti.f64, 4, needs_grad=True), ti.field(ti.f64, (), needs_grad=True)
    start, point = np.array([0.5, -1.0, 0.3, 2.0]), np.array([0.3, 0.7])

    @ti.func
    def potential(p, count):
        total = 0.0
        for k in range(count):
            total += ti.tanh(weights[k] * p[0] + p[1] * weights[0])
        return total

    @ti.kernel
    def score(p: ti.types.vector(2, ti.f64), count: int):
        value, slope = func.value_and_grad(potential)(p, count)
        loss[None] += value * slope.norm_sqr()

    def twin(w):
        t = np.tanh(w[:3] * point[0] + point[1] * w[0])
        return t.sum() * (((1 - t * t) @ w[:3]) ** 2 + ((1 - t * t).sum() * w[0]) ** 2)

    weights.from_numpy(start)
    with ti.ad.Tape(loss):
        score(ti.Vector(point), 3)
    np.testing.assert_allclose(loss[None], twin(start))
    np.testing.assert_allclose(weights.grad.to_numpy(), derivative(twin, start, 1), atol=1e-8)
    assert "for k in range(count)" in str(ti_adstack.report())


def test_arguments_that_hold_one_value_are_told_apart():
    @ti.func
    def product(a, b, scale=1.0):
        return a * b * b * scale

    @ti.func
    def times_inner_slope(x):
        return x * func.grad(product, 1)(x, x)

    @ti.kernel
    def slopes(x: float) -> ti.types.vector(7, float):
        slope = func.grad(product, argnums=(1, 0))
        for_b, for_a = slope(x, x, scale=2.0)
        a, b = func.hessian(product, (0, 1))(x, 5.0)
        return ti.Vector([for_a, for_b, func.grad(times_inner_slope)(x), a[0], a[1], b[0], b[1]])

    assert slopes(3.0).to_list() == [18, 36, 54, 0, 10, 10, 6]


def test_a_derivative_in_the_test_of_a_while_loop():
    @ti.func
    def bowl(x):
        return (x - 1) ** 2

    @ti.kernel
    def descend(x0: float) -> float:
        x = x0
        while func.grad(bowl)(x) > 1:
            x -= 0.25 * func.grad(bowl)(x)
        return x

    assert descend(5.0) == 1.5


def test_structs_and_matrices():
    @ti.dataclass
    class Ball:
        centre: ti.types.vector(2, float)
        radius: float
        kind: int

        @ti.func
        def distance(self, p):
            return (p - self.centre).norm() - self.radius * self.radius * self.kind

    @ti.func
    def distance(ball, p):
        return ball.distance(p)

    @ti.func
    def determinant(m):
        return m.determinant()

    balls, matrices = Ball.field(shape=2), ti.Matrix.field(2, 2, ti.f64, 2)
    whole = ti.Matrix.field(4, 4, ti.f64, ())

    @ti.kernel
    def measure():
        p, m, ball = ti.Vector([4.0, 6.0]), ti.Matrix([[1.0, 2.0], [3.0, 4.0]]), Ball([1.0, 2.0], 3.0, 2)
        curvature = func.hessian(distance)(ball, p)
        balls[0] = func.grad(distance)(balls[0], p)
        balls[1] = Ball(func.grad(ball.distance)(p), curvature.radius.radius, 0)
        matrices[0], matrices[1] = curvature.centre.centre, func.grad(determinant)(m)
        whole[None] = func.hessian(determinant)(m)

    balls[0] = Ball([1.0, 2.0], 3.0, 2)
    measure()
    found = [[*balls[k].centre, balls[k].radius, balls[k].kind] for k in range(2)]
    np.testing.assert_allclose(found, [[-0.6, -0.8, -12, 0], [0.6, 0.8, -4, 0]])
    np.testing.assert_allclose(matrices.to_numpy(), [[[0.128, -0.096], [-0.096, 0.072]], [[4, -3], [-2, 1]]])
    np.testing.assert_array_equal(whole.to_numpy(), np.fliplr(np.diag([1, -1, -1, 1])))


def test_methods():
    @ti.data_oriented
    class Spring:
        def __init__(self):
            self.stiffness, self.pull = 3.0, func.grad(self.energy)

        @ti.func
        def energy(self, x):
            return self.stiffness * x**3

        curvature = func.hessian(energy)

        @ti.kernel
        def measure(self, x: float) -> ti.types.vector(3, float):
            slope = ti.static(func.grad(self.energy))
            return ti.Vector([slope(x), self.pull(x), self.curvature(x)])

    assert Spring().measure(2.0).to_list() == [36, 36, 36]


def test_detach_stops_every_derivative():
    @ti.func
    def product(p):
        return p[0] * func.detach(p)[0] * p[1]

    x = ti.Vector.field(2, ti.f64, (), needs_grad=True)
    loss = ti.field(ti.f64, (), needs_grad=True)

    @ti.kernel
    def score():
        loss[None] = func.grad(product)(x[None])[0] + func.detach(x[None][1]) * 100

    x[None] = [2, 3]
    with ti.ad.Tape(loss):
        score()
    assert (loss[None], x.grad[None].to_list()) == (306, [0, 2])


def test_a_function_draws_once_for_its_value_and_its_derivatives():
    x, value, slope = (ti.field(ti.f64, 16, needs_grad=True) for _ in range(3))

    @ti.func
    def noisy(v):
        total = 0.0
        for _ in range(3):
            total += ti.random() * v * v
        return total

    @ti.kernel
    def sample():
        for i in x:
            value[i], slope[i] = func.value_and_grad(noisy)(x[i])

    x.fill(1)
    sample()
    slope.grad.fill(1)
    sample.grad()
    assert len(set(value.to_numpy())) == 16
    np.testing.assert_allclose([slope.to_numpy(), x.grad.to_numpy()], [2 * value.to_numpy()] * 2)


def test_a_custom_rule_is_differentiated_and_so_are_those_that_it_calls():
    @ti.func
    def sine(x):
        return func.detach(ti.sin(x))

    @ti.func
    def cosine(x):
        return func.detach(ti.cos(x))

    @ti_adstack.custom_derivative(sine)
    @ti.func
    def _(x, result, result_grad):
        return result_grad * cosine(x)

    @ti_adstack.custom_derivative(cosine)
    @ti.func
    def _(x, result, result_grad):
        return -result_grad * sine(x)

    @ti.func
    def function(p):
        return sine(p[0] * p[1]) * cosine(p[2])

    check(func.hessian(function), lambda p: np.sin(p[0] * p[1]) * np.cos(p[2]), 2, POINTS, 1e-5)

    @ti.kernel
    def too_deep(x: float) -> float:
        return func.hessian(func.hessian(func.grad(sine)))(x)

    with pytest.raises(ti_adstack.AdstackError, match=r"(?s)custom derivatives.*result_grad \*"):
        too_deep(1.0)


def test_a_custom_rule_may_read_the_result_and_use_func():
    @ti.func
    def residual(y, x):
        return y**3 + y - x

    @ti.func
    def root(x):
        y = 0.0
        for _ in range(40):
            y = func.detach(y - residual(y, x) / func.grad(residual)(y, x))
        return y

    @ti_adstack.custom_derivative(root)
    @ti.func
    def _(x, result, result_grad):
        return result_grad / func.grad(residual)(result, x)

    @ti.func
    def function(p):
        return root(p[0] * p[1])

    def twin(p):
        roots = np.roots([1, 0, 1, -p[0] * p[1]])
        return roots[np.argmin(abs(roots.imag))].real

    check(func.grad(function), twin, 1, [[0.7, 1.5]])
