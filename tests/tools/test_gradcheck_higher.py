"""`gradcheck` of forward mode, of second derivatives, and of functions that take a derivative themselves."""

import pytest
import second_order
import taichi as ti
from second_order import START, Problem, field

import ti_adstack

F64 = {"default_fp": ti.f64}


def test_right_derivatives_pass_and_leave_memory_alone(installed):
    x, y = (ti.Vector.field(2, float, 2, needs_grad=True) for _ in range(2))
    x.from_numpy(START.reshape(2, 2).astype("f4"))

    @ti.kernel
    def wave():
        for i in x:
            y[i] = ti.sin(x[i]) * x[1 - i][0] * (1 + ti.random())

    summary = ti_adstack.gradcheck(wave, forward_mode=True, second_order=True)
    assert "Forward mode agrees" in str(summary) and "second derivatives match" in str(summary)
    assert not y.to_numpy().any() and not x.grad.to_numpy().any()


def test_a_gradient_that_is_right_only_to_first_order_is_caught(start):
    start(F64)
    x, y = field(), field()
    x[None] = 0.7

    @ti.kernel
    def forward():
        y[None] += x[None] ** 3

    @ti.kernel
    def backward():
        ti.stop_grad(x)
        x.grad[None] += y.grad[None] * 3 * x[None] ** 2

    @ti.kernel
    def stopped():
        ti.stop_grad(x)
        y[None] += x[None] ** 3

    def block(kernel):
        replaced = ti.ad.grad_replaced(lambda: kernel())
        ti.ad.grad_for(replaced)(lambda: backward())
        return replaced

    ti_adstack.gradcheck(block(forward), loss=y, forward_mode=True)
    with pytest.raises(ti_adstack.AdstackError, match="second derivative in `x` and `x` is wrong"):
        ti_adstack.gradcheck(block(forward), loss=y, second_order=True)
    with pytest.raises(ti_adstack.AdstackError, match="forward mode is wrong"):
        ti_adstack.gradcheck(block(stopped), loss=y, forward_mode=True)


def test_a_function_with_a_tape_inside(start):
    start(F64)
    problem, outer = Problem(second_order.custom_rule), field()
    x = problem.x

    @ti.kernel
    def measure():
        for i in x:
            outer[None] += x.grad[i] ** 2

    def run():
        with ti.ad.Tape(problem.loss):
            problem.run()
        measure()

    assert ti_adstack.gradcheck(run, loss=outer).inputs == ("x",)
