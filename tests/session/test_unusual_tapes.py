"""Tapes that are nested, evaluated by hand, validated or given their budget by a decorator, and Python's threads."""

import sys
import threading

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose, assert_array_equal
from simulations import complex_step, field, last_tape

import ti_adstack

pytestmark = pytest.mark.filterwarnings("error::ti_adstack.AdstackWarning")

X = np.linspace(0.5, 1.5, 5)


@ti.kernel
def couple(x: ti.template(), w: ti.template(), loss: ti.template()):
    for i in x:
        loss[None] += x[i] ** 2 * w[i]


def test_a_tape_that_is_evaluated_after_its_block(installed):
    x, w, loss = field(X), field(X, needs_grad=False), field(0.0)
    tape = ti.ad.Tape(loss)
    tape.eval_on_exit = False
    with tape:
        couple(x, w, loss)
        w.fill(2)
        couple(x, w, loss)
    assert not x.grad.to_numpy().any()
    x.to_numpy()
    tape.grad()
    assert_allclose(x.grad.to_numpy(), 2 * X * (X + 2))
    assert_array_equal(w.to_numpy(), np.full(5, 2))


def test_a_write_before_such_a_late_evaluation_warns(installed):
    x, w, loss = field(X), field(X, needs_grad=False), field(0.0)
    tape = ti.ad.Tape(loss)
    tape.eval_on_exit = False
    with tape:
        couple(x, w, loss)
    w.fill(7)
    with pytest.warns(ti_adstack.AdstackWarning, match="`w`.* since the Tape was closed"):
        tape.grad()


def test_without_install_a_tape_inside_another_warns_that_it_ends_the_outer_one(installed):
    ti_adstack.uninstall()
    ti_adstack.freeze(lambda: None)()  # which puts the hooks in place
    x, loss, other = field(X), field(0.0), field(0.0)
    outer = ti.ad.Tape(loss)
    outer.eval_on_exit = False  # Taichi cannot differentiate the kernel with which the inner one clears gradients
    with pytest.warns(ti_adstack.AdstackWarning, match="inside another"), outer, ti.ad.Tape(other):
        couple(x, x, other)


def test_a_validated_tape_can_be_replayed(start):
    start({"debug": True, "default_fp": ti.f64}, memory_budget=1200)
    steps = 40
    x, w, loss = field(np.eye(steps + 1)[0]), field(X, needs_grad=False), field(0.0)

    @ti.kernel
    def step(t: ti.i32):
        for _ in range(1):
            x[t + 1] = x[t] * (w[0] + w[1] + w[2] + w[3] + w[4]) / 5

    @ti.kernel
    def drift():
        for i in w:
            w[i] *= 0.99

    @ti.kernel
    def score():
        loss[None] += x[steps]

    with ti.ad.Tape(loss, validation=True):
        for t in range(steps):
            step(t)
            drift()
        score()
    assert last_tape()["replays"] > 0
    assert_allclose(x.grad.to_numpy()[0], np.prod([X.mean() * 0.99**t for t in range(steps)]))


def test_the_budget_of_a_decorator_holds_when_another_launch_comes_first(start):
    start({"default_fp": ti.f64})
    x, loss, ones = field(X), field(0.0), field(X, needs_grad=False)

    @ti_adstack.differentiable(memory_budget=1000)
    @ti.kernel
    def step():
        for i in x:
            x[i] += 0.01 * ti.sin(x[i])

    def twin(x):
        for _ in range(100):
            x = x + 0.01 * np.sin(x)
        return (x**2).sum()

    with ti.ad.Tape(loss):
        ones.fill(1)
        for _ in range(100):
            step()
        couple(x, ones, loss)
    assert last_tape()["peak_bytes"] <= 1000
    assert_allclose(x.grad.to_numpy(), complex_step(twin, X))


def test_threads_that_differentiate_at_once(in_f64):
    in_f64()

    @ti.kernel
    def iterate(x: ti.types.ndarray(), y: ti.types.ndarray()):
        for i in x:
            value = x[i]
            for _ in range(200):
                value += 0.01 * ti.sin(value)
            y[i] = value

    def work(x, y, rounds):
        for _ in range(rounds):
            for i in range(2):
                y.grad[i] = 1
            iterate.grad(x, y)

    starts, rounds = np.array([[0.1, 0.2], [1.0, 1.5], [2.0, 2.5]]), 300
    pairs = [[ti.ndarray(ti.f64, 2, needs_grad=True) for _ in range(2)] for _ in starts]
    for (x, y), values in zip(pairs, starts, strict=True):
        x.from_numpy(values)
        work(x, y, 1)
    threads, interval = [threading.Thread(target=work, args=(*pair, rounds)) for pair in pairs], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    twin = starts + 1e-30j
    for _ in range(200):
        twin = twin + 0.01 * np.sin(twin)
    assert_allclose([x.grad.to_numpy() for x, _ in pairs], (rounds + 1) * twin.imag * 1e30)


def test_what_python_writes_in_a_grad_for_stays(installed):
    x, w, loss = field(X), field(X, needs_grad=False), field(0.0)

    @ti.ad.grad_replaced
    def block():
        pass

    @ti.ad.grad_for(block)
    def _():
        w[0] = 42

    with ti.ad.Tape(loss):
        block()
        couple(x, w, loss)
        w.fill(2)
    assert_array_equal(w.to_numpy(), [42, 2, 2, 2, 2])


def test_a_grad_for_differentiates_the_draws_of_its_own_block(installed):
    x, total, loss = field(X), field(np.zeros(5), needs_grad=False), field(0.0)

    @ti.kernel
    def jolt():
        for i in x:
            noise = ti.random(ti.f64)
            total[i] += noise
            loss[None] += x[i] * noise

    @ti.ad.grad_replaced
    def block():
        jolt()

    @ti.ad.grad_for(block)
    def _():
        jolt.grad()

    with ti.ad.Tape(loss):
        for _ in range(3):
            block()
    assert_allclose(x.grad.to_numpy(), total.to_numpy())


@pytest.mark.parametrize("budget", [None, 1200])
def test_a_block_that_destroys_its_own_fields(start, budget):
    start({"default_fp": ti.f64}, memory_budget=budget)
    x, w, loss, steps = field(X), field(np.ones(5), needs_grad=False), field(0.0), 24

    @ti.kernel
    def scale(source: ti.template(), target: ti.template()):
        for i in source:
            target[i] = 1.1 * source[i]

    @ti.kernel
    def step():
        for i in x:
            x[i] = ti.sin(x[i] * w[i])

    @ti.ad.no_grad
    def grow_weights():
        builder, temporary = ti.FieldsBuilder(), ti.field(ti.f64)
        builder.dense(ti.i, 5).place(temporary)
        tree = builder.finalize()
        scale(w, temporary)
        scale(temporary, w)
        tree.destroy()

    def model(x):
        for t in range(steps):
            x = np.sin(x * 1.21 ** (t // 8))
        return (x**2).sum() * 1.21**3

    with ti.ad.Tape(loss):
        for t in range(steps):
            step()
            if t % 8 == 7:
                grow_weights()
        couple(x, w, loss)
    assert_allclose(x.grad.to_numpy(), complex_step(model, X), rtol=1e-9)
    assert_allclose(w.to_numpy(), 1.21**3)
    assert bool(last_tape()["replays"]) == bool(budget)


def test_quantised_fields_that_share_an_exponent(installed):
    a, b = (ti.field(ti.types.quant.float(6, 9)) for _ in range(2))
    word = ti.BitpackedFields(32)
    word.place(a, b, shared_exponent=True)
    ti.root.dense(ti.i, 1).place(word)
    x, loss = field(X), field(0.0)

    @ti.kernel
    def write(target: ti.template(), value: ti.f32):
        target[0] = value

    @ti.kernel
    def weigh():
        for i in x:
            loss[None] += a[0] * x[i]

    write(a, 0.375)
    with ti.ad.Tape(loss):
        weigh()
        write(b, 512)  # which rounds `a` to zero
    assert_array_equal(x.grad.to_numpy(), np.full(5, 0.375))
    assert (a[0], b[0]) == (0, 512)
