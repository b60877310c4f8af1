"""Derivatives inside a Tape, against finite differences of the same simulation in numpy."""

import numpy as np
import pytest
import second_order
import taichi as ti
from second_order import Problem, field

import ti_adstack
from ti_adstack.errors import UnsupportedError
from ti_adstack.session.dispatch import dispatcher

F64 = {"default_fp": ti.f64}
START, DT = np.array([0.3, -0.5, 0.9]), 0.05


class Chain:
    """Its energy takes two kernels, with a field between them."""

    def __init__(self):
        x, v, stretch = self.x, _, _ = field(3), field(3), field(3)
        stiffness, energy, loss = self.stiffness, self.energy, self.loss = field(), field(), field()
        stiffness[None] = 2.0

        @ti.kernel
        def begin():
            for i in x:
                x[i], v[i] = ti.Vector([0.3, -0.5, 0.9])[i], 0

        @ti.kernel
        def find_stretch():
            for i in x:
                stretch[i] = ti.sin(x[i] - x[(i + 1) % 3])

        @ti.kernel
        def add_energy():
            for i in x:
                energy[None] += stiffness[None] * stretch[i] ** 2

        @ti.kernel
        def advance():
            for i in x:
                v[i] -= DT * x.grad[i]
                x[i] += DT * v[i]
                x.grad[i] = 0

        @ti.kernel
        def measure():
            loss[None] = x[0] * x[1]

        def by_grad():
            find_stretch()
            add_energy()
            energy.grad[None] = 1
            add_energy.grad()
            find_stretch.grad()

        def by_tape():
            with ti.ad.Tape(energy):
                find_stretch()
                add_energy()

        def simulate(how, steps):
            begin()
            for _ in range(steps):
                by_tape() if how == "tape" else by_grad()
                advance()
            measure()

        self.simulate, self.by_grad = simulate, by_grad


def final(stiffness, steps):
    x, v = START, np.zeros(3)
    for _ in range(steps):
        pull = stiffness * np.sin(2 * (x - np.roll(x, -1)))
        v = v - DT * (pull - np.roll(pull, 1))
        x = x + DT * v
    return x[0] * x[1]


@pytest.mark.parametrize("how", ["grad", "tape"])
def test_forces_from_an_energy_when_frozen_and_checkpointed(start, how):
    start(F64, memory_budget=12_000)
    chain, steps = Chain(), 80
    simulate = ti_adstack.freeze(chain.simulate)
    expected = (final(2 + 1e-6, steps) - final(2 - 1e-6, steps)) / 2e-6
    for _ in range(3):
        with ti.ad.Tape(chain.loss):
            simulate(how, steps)
        np.testing.assert_allclose([chain.loss[None], chain.stiffness.grad[None]], [final(2, steps), expected], 1e-6)
        assert chain.energy.grad[None] == 0
    statistics = dispatcher.metrics.tapes[-1].statistics
    assert statistics.checkpoints and statistics.peak_bytes <= 12_000


def test_an_inner_tape_may_overwrite(start):
    start(F64)
    problem = Problem(second_order.in_place)
    np.testing.assert_allclose(problem.by_tape_in_tape(), problem.product(), atol=1e-5)


def test_python_may_move_by_a_gradient_that_it_reads(in_f64):
    in_f64()
    x, stiffness, energy, loss = (field() for _ in range(4))
    x[None], stiffness[None] = 2.0, 3.0

    @ti.kernel
    def add_energy():
        energy[None] += stiffness[None] * x[None] ** 3

    with ti.ad.Tape(loss):
        energy.grad[None] = 1
        add_energy.grad()
        loss[None] = x[None] - 0.5 * x.grad[None]
    assert (loss[None], x.grad[None], stiffness.grad[None]) == (2 - 18, 1 - 18, -6)


def test_a_seed_and_a_draw_pass_through_an_inner_gradient(start):
    start(F64)
    x, weight, y, loss = (ti.ndarray(float, 1, needs_grad=True) for _ in range(4))
    x[0], weight[0] = 2.0, 3.0
    array = ti.types.ndarray()

    @ti.kernel
    def cube(x: array, y: array):
        y[0] += x[0] ** 3 * (1 + ti.random())

    @ti.kernel
    def seed(y: array, weight: array):
        y.grad[0] = weight[0] ** 2

    @ti.kernel
    def measure(slope: array, loss: array):
        loss[0] += slope[0]

    with ti.ad.Tape(loss):
        cube(x, y)
        seed(y, weight)
        cube.grad(x, y)
        shown = x.grad[0]
        measure(x.grad, loss)
    draw = y[0] / 8
    np.testing.assert_allclose([shown, x.grad[0], weight.grad[0]], np.array([9 * 12, 9 * 12, 6 * 12]) * draw)
    assert y.grad[0] == 0


def test_a_seed_from_a_kernel_serves_a_tape_with_no_inner_derivative(start):
    start(F64)
    x, y, loss = field(), field(), field()
    x[None] = 3.0

    @ti.kernel
    def square():
        y[None] += x[None] ** 2

    @ti.kernel
    def seed():
        y.grad[None] = 2 * y[None]

    with ti.ad.Tape(loss):
        square()
        seed()
    assert x.grad[None] == 4 * 27


def test_what_cannot_be_nested_names_its_line(start):
    start(F64)
    x, inner, outer = field(), field(), field()

    @ti.kernel
    def squash():
        x[None] = ti.tanh(x[None])

    def bare():
        squash()
        squash.grad()

    def third():
        with ti.ad.Tape(inner):
            squash.grad()

    def write():
        with ti.ad.Tape(inner):
            squash()
            x[None] = 1.0

    for function, reason in [(bare, "Tape of its own"), (third, "third derivatives"), (write, "in a kernel")]:
        with pytest.raises(UnsupportedError, match=reason) as caught, ti.ad.Tape(outer):
            function()
        assert caught.value.where.file == __file__
        assert dispatcher.mode is None


def test_a_seed_from_a_float_with_a_gradient_is_refused(installed):
    chain = Chain()
    with pytest.raises(UnsupportedError, match=r"(?s)makes this seed.*2 \* chain.stiffness"), ti.ad.Tape(chain.loss):
        chain.energy.grad[None] = 2 * chain.stiffness[None]
        chain.by_grad()


def test_a_refusal_of_an_inner_tape_speaks_of_the_users_budget(start):
    def run(budget):
        start(memory_budget=budget)
        x = ti.field(ti.f32, 256, needs_grad=True)
        energy, loss = (ti.field(ti.f32, (), needs_grad=True) for _ in range(2))

        @ti.kernel
        def bend():
            for i in x:
                x[i] = ti.sin(x[i])
                energy[None] += x[i]

        with ti.ad.Tape(loss), ti.ad.Tape(energy, clear_gradients=False):
            bend()

    with pytest.raises(ti_adstack.errors.BudgetError, match=r"memory_budget=8\.0 KB") as refusal:
        run(8000)
    [advised] = [int(word) for word in refusal.value.fix.split() if word.isdigit()]
    assert advised > 8000


def test_the_grad_of_a_kernel_with_no_gradient_repeats_none_of_its_writes(installed):
    counts, loss = ti.field(int, 3), ti.field(float, (), needs_grad=True)

    @ti.kernel
    def tally():
        for i in counts:
            counts[i] += i

    with ti.ad.Tape(loss):
        tally()
        tally.grad()
    assert counts.to_numpy().tolist() == [0, 1, 2]
