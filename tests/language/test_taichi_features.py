"""Taichi's own autodiff tools keep working, and side effects happen once."""

import numpy as np
import pytest
import taichi as ti

import ti_adstack

from .bench import close, filled, scalar

pytestmark = pytest.mark.slow_on_taichi

VALUES = np.array([0.5, 1.0, 1.5])


class Chain:
    """y = sin(x), then loss = sum(x * y)."""

    def __init__(self):
        self.x, self.y, self.loss = x, y, loss = filled(VALUES), filled(np.zeros(3)), scalar()

        @ti.kernel
        def first():
            for i in x:
                y[i] = ti.sin(x[i])

        @ti.kernel
        def second():
            for i in x:
                loss[None] += x[i] * y[i]

        self.first, self.second = first, second

    def gradient(self, first, **keywords):
        with ti.ad.Tape(self.loss, **keywords):
            first()
            self.second()
        return self.x.grad.to_numpy()


@pytest.fixture
def chain(start, backend):
    start({"default_fp": ti.f64}, backend=backend)
    return Chain()


def test_no_grad_and_grad_replaced(chain):
    close(chain.gradient(ti.ad.no_grad(chain.first)), np.sin(VALUES))

    @ti.ad.grad_replaced
    def replaced():
        chain.first()

    @ti.ad.grad_for(replaced)
    def doubled():
        chain.y.grad.from_numpy(2 * chain.y.grad.to_numpy())
        chain.first.grad()

    close(chain.gradient(replaced), np.sin(VALUES) + 2 * VALUES * np.cos(VALUES))


def test_stop_grad_holds_for_its_block(chain):
    x, y, v = chain.x, chain.y, filled(np.ones((3, 2)), element_rank=1)

    @ti.kernel
    def first():
        for i in x:
            ti.stop_grad(x)
            ti.stop_grad(v)
            y[i] = x[i] ** 2 * v[i].y
            for _ in range(2):
                y[i] += x[i]
        for i in x:
            y[i] += 3 * x[i] * v[i].x

    close(chain.gradient(first), VALUES**2 + 8 * VALUES)
    close(v.grad.to_numpy(), np.outer(3 * VALUES**2, [1, 0]))


def test_grad_check_passes_a_right_gradient_and_catches_a_wrong_one(chain):
    chain.loss[None] = 0  # Taichi's checker restores only the fields that are already in use
    close(chain.gradient(chain.first, grad_check=[chain.x]), np.sin(VALUES) + VALUES * np.cos(VALUES))
    with pytest.raises(AssertionError, match="Grad check failed"):
        chain.gradient(ti.ad.no_grad(chain.first), grad_check=[chain.x])


def test_validation_still_reports_an_overwrite(start, backend):
    start({"default_fp": ti.f64, "debug": True}, backend=backend)
    chain = Chain()
    close(chain.gradient(chain.first, validation=True), np.sin(VALUES) + VALUES * np.cos(VALUES))

    @ti.kernel
    def overwrite():
        for i in chain.x:
            chain.y[i] = chain.x[i] ** 2
            chain.x[i] = 1

    with pytest.raises(ti.TaichiAssertionError, match="global data access rule"):
        chain.gradient(overwrite, validation=True)


def test_forward_mode_beside_reverse_mode(start, backend):
    start({"default_fp": ti.f64}, backend=backend)
    x, loss = (ti.field(ti.f64, shape, needs_grad=True, needs_dual=True) for shape in (3, ()))
    x.from_numpy(VALUES)

    @ti.kernel
    def energy():
        for i in x:
            loss[None] += x[i] ** 3

    for _ in range(2):
        with ti.ad.FwdMode(loss=loss, param=x, seed=[1.0, 0.0, 2.0]):
            energy()
        close(loss.dual[None], 3 * VALUES**2 @ [1, 0, 2])
        with ti.ad.Tape(loss):
            energy()
        close(x.grad.to_numpy(), 3 * VALUES**2)


@pytest.mark.parametrize("draws", [False, True], ids=["plain", "random"])
def test_print_fires_once(start, capfd, draws):
    start({"default_fp": ti.f64})
    chain = Chain()
    x, y = chain.x, chain.y

    @ti.kernel
    def first():
        for i in range(1):
            v = x[i]
            if ti.static(draws):
                v *= 1 + ti.random()
            for k in range(2):
                v = ti.sin(v)
                print("trip", k, ti.Vector([1, 2]), f"{x[i]:.2f}", ti.Matrix([[1, 2], [3, 4]]), sep="|")
            y[i] = v

    capfd.readouterr()
    chain.gradient(first)
    ti.sync()
    assert capfd.readouterr().out.splitlines() == [f"trip|{k}|[1, 2]|0.50|[[1, 2], [3, 4]]" for k in range(2)]


@pytest.mark.parametrize("draws", [False, True], ids=["plain", "random"])
def test_assert_fires_in_the_forward_pass_only(start, backend, draws):
    start({"default_fp": ti.f64, "debug": True}, backend=backend)
    x, allowed, loss = filled(VALUES), filled(1, ti.i32), scalar()

    @ti.kernel
    def energy():
        for i in x:
            assert allowed[None], f"not allowed at {i * 0 + 7}"
            loss[None] += x[i] ** 2
            if ti.static(draws):
                loss[None] += x[i] * (ti.random() < 0)

    energy()
    allowed[None], loss.grad[None] = 0, 1
    energy.grad()
    close(x.grad.to_numpy(), 2 * VALUES)
    with pytest.raises(ti.TaichiAssertionError, match="not allowed"):
        energy()


def test_real_functions_are_inlined(chain):
    x, y = chain.x, chain.y

    @ti.real_func
    def power(v: ti.f64, n: ti.i32) -> ti.f64:
        result = 1.0
        for _ in range(n):
            result *= v
        return result

    @ti.real_func
    def write(i: ti.i32, field: ti.template()):
        field[i] = power(x[i], i + 1)

    @ti.kernel
    def first():
        for i in x:
            write(i, y)

    close(chain.gradient(first), [2, 3, 4] * VALUES ** [1, 2, 3])


def test_real_functions_keep_their_loops_serial_and_convert_their_results(chain):
    x, y = chain.x, chain.y

    @ti.real_func
    def split(v: ti.f64) -> (ti.i32, ti.math.vec2):
        return v + 1, ti.math.vec2(v, 0)

    @ti.real_func
    def running_sums():
        y[0] = x[0]
        for i in range(1, 9):
            if i == 3:
                break
            whole, pair = split(x[i])
            y[i] = y[i - 1] + whole * pair.x

    @ti.kernel
    def first():
        running_sums()

    a, b, c = VALUES
    close(chain.gradient(first), [2 * a + b + c, a + 4 * b + 2 * c, a + 2 * b + 4 * c])


def test_a_real_function_that_cannot_be_inlined_is_refused_at_a_call(chain):
    x, y = chain.x, chain.y

    @ti.real_func
    def power(v: ti.f64, n: ti.i32) -> ti.f64:
        if n == 0:
            return 1.0
        return v * power(v, n - 1)

    @ti.kernel
    def first():
        for i in x:
            y[i] = power(x[i], 3)

    first()
    close(y.to_numpy(), VALUES**3)
    with pytest.raises(ti_adstack.AdstackError, match=r"(?s)real function.*\* power\(v, n - 1\)"):
        chain.gradient(first)


def test_the_seed_decides_the_draws(start, backend):
    def draws(seed):
        start({"random_seed": seed}, backend=backend)
        x, loss = filled(np.ones(9)), scalar()

        @ti.kernel
        def energy():
            for i in x:
                loss[None] += x[i] * ti.random()

        with ti.ad.Tape(loss):
            energy()
        return x.grad.to_numpy().tolist()

    assert draws(1) == draws(1) != draws(2)
