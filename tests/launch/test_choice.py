"""Who compiles each forward pass, as the report tells it."""

import numpy as np
import pytest
import taichi as ti

import ti_adstack
from ti_adstack.errors import OptionError


def compilers():
    report = ti_adstack.report().to_dict()
    assert all(kernel["forward_reason"] for kernel in report["kernels"] + report["other_kernels"])
    return {kernel["name"]: kernel["forward"] for kernel in report["kernels"] + report["other_kernels"]}


def run_kernels(needs_grad):
    x, y = (ti.field(ti.f32, 8, needs_grad=needs_grad) for _ in range(2))
    depth = ti.field(ti.f32, 8)

    @ti.kernel
    def draw():
        for i in x:
            x[i] = ti.random()

    @ti.kernel
    def square():
        for i in x:
            y[i] = x[i] ** 2

    @ti.kernel
    def measure():
        for i in depth:
            depth[i] = i / 7

    @ti.kernel
    def address():
        for i in x:
            y[i] = x[i] * (ti.get_addr(x, [i]) > 0)

    for kernel in (draw, square, measure, address):
        kernel()
    return x.to_numpy()


@pytest.mark.parametrize(
    ("forward", "needs_grad", "ours"),
    [
        ("auto", True, {"square", "measure"}),
        ("auto", False, set()),
        ("always", False, {"draw", "square", "measure"}),
        ("taichi", True, set()),
    ],
)
def test_the_option_and_the_programs_gradients_decide(start, forward, needs_grad, ours):
    start(forward=forward)
    run_kernels(needs_grad)
    found = compilers()
    assert found.keys() == {"draw", "square", "measure", "address"}
    assert {name for name, compiler in found.items() if compiler == "ti_adstack"} == ours


@pytest.mark.cpu_only
def test_a_kernel_that_only_draws_keeps_taichis_numbers(start):
    start({"cpu_max_num_threads": 1})
    ours = run_kernels(True)
    ti_adstack.uninstall()
    ti.init(arch=ti.cpu, cpu_max_num_threads=1, offline_cache=False)
    np.testing.assert_array_equal(ours, run_kernels(True))


def test_what_correctness_needs_overrides_the_option_and_a_decorator_overrides_install(start):
    start(forward="taichi")
    x, loss = ti.field(ti.f32, 8, needs_grad=True), ti.field(ti.f32, (), needs_grad=True)

    @ti.kernel
    def noisy():
        for i in x:
            loss[None] += x[i] * ti.random()

    @ti.kernel
    def plain():
        loss[None] += x[0]

    @ti_adstack.differentiable(forward="auto")
    @ti.kernel
    def decorated():
        loss[None] += x[1]

    with ti.ad.Tape(loss):
        for kernel in (noisy, plain, decorated):
            kernel()
    assert compilers() == {"noisy": "ti_adstack", "plain": "taichi", "decorated": "ti_adstack"}
    assert "compiled by Taichi: forward='taichi' was asked for" in str(ti_adstack.report())


def test_a_fault_of_our_compiler_stops_no_forward_launch(installed, monkeypatch):
    x, loss = (ti.field(ti.f32, (), needs_grad=True) for _ in range(2))
    x[None] = 3

    @ti.kernel
    def square():
        loss[None] = x[None] ** 2

    monkeypatch.setattr("ti_adstack.compile.runnable.apply_schedule", None)
    square()
    assert (loss[None], compilers()) == (9, {"square": "taichi"})
    with pytest.raises(ti_adstack.AdstackError, match="internal error while compiling `square`"), ti.ad.Tape(loss):
        square()
    assert loss[None] == 9


def test_an_unknown_choice_is_refused():
    with pytest.raises(OptionError, match="Did you mean 'always'"):
        ti_adstack.install(forward="allways")


def test_an_array_that_is_given_twice_has_the_loss_of_its_gradient(start):
    start(forward="taichi")
    a, loss = ti.ndarray(ti.f32, 1, needs_grad=True), ti.field(ti.f32, (), needs_grad=True)
    a.fill(5)

    @ti.kernel
    def update(source: ti.types.ndarray(), target: ti.types.ndarray()):
        for i in source:
            target[i] = source[i] * source[i]
            loss[None] += 3 * source[i]

    with ti.ad.Tape(loss):
        update(a, a)
    assert (loss[None], a.grad[0]) == (75, 30)
