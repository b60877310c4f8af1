"""Who compiles a kernel that uses `ti_adstack.func`, and what is refused."""

import pytest
import taichi as ti

import ti_adstack
from ti_adstack import AdstackError, func


@ti.func
def cube(x):
    return x * x * x


def squared_slope():
    """The loss is 9 x**4, at x = 2."""
    x, loss = (ti.field(ti.f32, (), needs_grad=True) for _ in range(2))
    x[None] = 2

    @ti.kernel
    def score():
        loss[None] = func.grad(cube)(x[None]) ** 2

    def value_and_gradient():
        with ti.ad.Tape(loss):
            score()
        return loss[None], x.grad[None]

    return score, loss, value_and_gradient


def test_the_forward_pass_is_ours_whatever_was_asked(start, backend):
    start(backend=backend, forward="taichi")
    assert squared_slope()[2]() == (144, 288)


def test_it_needs_no_install_and_outlasts_uninstall(installed):
    ti_adstack.uninstall()
    score, loss, value_and_gradient = squared_slope()
    assert value_and_gradient() == (144, 288)
    ti_adstack.uninstall()
    loss[None] = 0
    score()
    assert loss[None] == 144


def test_a_program_with_no_gradients_and_no_install(installed):
    ti_adstack.uninstall()

    @ti.kernel
    def slope(x: float) -> float:
        return func.grad(cube)(x)

    assert [slope(2), slope(3)] == [12, 27]


def test_detach_needs_no_install(installed):
    ti_adstack.uninstall()
    x, loss = (ti.field(ti.f32, (), needs_grad=True) for _ in range(2))

    @ti.kernel
    def score():
        loss[None] = x[None] * func.detach(x[None])

    x[None] = 3
    with ti.ad.Tape(loss):
        score()
    assert x.grad[None] == 3


def test_taichis_own_adjoint_is_refused(start):
    start(strategy="native")
    score, loss, value_and_gradient = squared_slope()
    score()
    assert loss[None] == 144
    with pytest.raises(AdstackError, match=r"(?s)func\.grad\(cube\).*Taichi's own autodiff"):
        value_and_gradient()


def test_taichi_cannot_be_made_to_compile_it(installed):
    score, *_ = squared_slope()
    builder = ti.graph.GraphBuilder()
    builder.dispatch(score)
    graph = builder.compile()
    ti_adstack.uninstall()
    with pytest.raises(Exception, match=r"(?s)func\.grad\(cube\).*Call the kernel directly"):
        graph.run({})


def test_what_cannot_be_served_names_its_line(installed):
    seen, cells = ti.field(ti.f32, ()), ti.field(ti.f32, 2)

    @ti.func
    def noting(x):
        seen[None] = x
        return x

    @ti.func
    def doubling(x: ti.template()):
        x *= 2
        return x

    @ti.func
    def pair(x):
        return ti.Vector([x, x])

    @ti.func
    def by_address(x):
        return x * ti.get_addr(cells, 0)

    @ti.kernel
    def slope(derivative: ti.template(), x: ti.template()) -> float:
        return derivative(x)

    for derivative, x, message in [
        (func.grad(noting), 1.0, r"writes to `seen`.*seen\[None\] = x"),
        (func.grad(doubling), 1.0, r"passed by reference.*return derivative\(x\)"),
        (func.grad(pair), 1.0, r"return derivative\(x\).*does not return one float"),
        (func.grad(cube), 1, r"return derivative\(x\).*holds no float"),
        (func.grad(cube), seen, r"return derivative\(x\).*is not a number"),
        (func.grad(cube, 1), 1.0, r"return derivative\(x\).*argnums has 1"),
        (func.grad(by_address), 1.0, r"Taichi alone.*get_addr"),
    ]:
        with pytest.raises(AdstackError, match=f"(?s){message}"):
            slope(derivative, x)
    assert seen[None] == 0


def test_misuse_from_python():
    for misuse in (lambda: func.grad(2.0), lambda: func.grad(cube, (0, 0)), lambda: func.grad(cube)(1.0)):
        with pytest.raises(AdstackError, match=r"test_kernels\.py"):
            misuse()


def test_forward_mode_goes_through_it(installed):
    x, y = (ti.field(ti.f32, (), needs_dual=True) for _ in range(2))
    x[None] = 2

    @ti.kernel
    def slope():
        y[None] = func.grad(cube)(x[None]) + func.detach(x[None])

    with ti.ad.FwdMode(loss=y, param=x):
        slope()
    assert (y[None], y.dual[None]) == (14, 12)
