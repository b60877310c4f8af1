"""The same Tape again and again, which reuses its commands for as long as it repeats itself."""

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose
from simulations import Pendulums, complex_step, field, last_tape

import ti_adstack
from ti_adstack.errors import BudgetError
from ti_adstack.session.dispatch import dispatcher

X = np.linspace(0.3, 1.2, 6)


@pytest.mark.parametrize("budget", [None, 1500])
def test_rounds_that_repeat_and_rounds_that_differ(in_f64, budget):
    in_f64(memory_budget=budget)
    x, shift, loss, backward_calls = field(X), field(0.0, needs_grad=False), field(0.0), []

    @ti.kernel
    def bend(rate: ti.f64):
        for i in x:
            x[i] += rate * ti.sin(x[i] + shift[None])
            loss[None] += x[i]

    @ti.ad.grad_replaced
    def block(label):
        pass

    ti.ad.grad_for(block)(backward_calls.append)

    def twin(x, rates, first_shift):
        total = 0
        for t, rate in enumerate(rates):
            x = x + rate * np.sin(x + first_shift + t // 20)
            total += x.sum()
        return total

    usual, repeats = [0.01] * 60, []
    rounds = [usual] * 4 + [[0.01] * 45 + [0.02] * 15, usual, usual, usual, usual[:30], usual * 2]
    for count, rates in enumerate(rounds):
        x.from_numpy(X)
        with ti.ad.Tape(loss):
            for t, rate in enumerate(rates):
                if t % 20 == 0:
                    shift[None] = count + t // 20
                bend(rate)
            block(count)
        assert_allclose(x.grad.to_numpy(), complex_step(lambda x, r=rates, c=count: twin(x, r, c), X))
        repeats.append(dispatcher.metrics.tapes[-1].is_repeat)
    assert backward_calls == list(range(len(rounds)))
    assert [repeats[k] for k in (0, 3, 4, 7, 8, 9)] == [False, True, False, True, False, False]


def test_each_round_draws_anew_and_differentiates_its_own_draws(installed):
    x, noise, loss, seen = field(X), field(0 * X, needs_grad=False), field(0.0), []

    @ti.kernel
    def jolt():
        for i in x:
            noise[i] = ti.random(ti.f64)
            loss[None] += x[i] * noise[i]

    for _ in range(3):
        with ti.ad.Tape(loss):
            jolt()
        assert_allclose(x.grad.to_numpy(), noise.to_numpy())
        seen.append(noise[0])
    assert len(set(seen)) == 3


def test_a_known_length_needs_fewer_replays(start):
    start({"default_fp": ti.f64}, memory_budget=24 * 64 * 16)
    pendulums, replays = Pendulums(64), []
    for _ in range(3):
        pendulums.angle.from_numpy(pendulums.start)
        pendulums.speed.fill(0)
        pendulums.run(400)
        pendulums.check(400)
        replays.append(last_tape()["replays"])
    assert replays[0] > 400 >= replays[1] == replays[2]


def test_a_fault_in_a_repeated_round_names_its_line(start):
    start(check_finite=True)
    x, loss = field(1.0), field(0.0)

    @ti.kernel
    def root():
        loss[None] += ti.sqrt(x[None])

    def run(value):
        x[None] = value
        with ti.ad.Tape(loss):
            root()
            root()
        return x.grad[None]

    assert [run(1), run(4)] == [1, 0.5]
    with pytest.raises(ti_adstack.AdstackError, match=r"ti\.sqrt"):
        run(0)
    assert run(1) == 1


def test_the_report_times_kernels_and_suggests_freezing(start):
    start({"default_fp": ti.f64})
    pendulums = Pendulums(2)
    for _ in range(2):
        pendulums.run(200)
    report = ti_adstack.report().to_dict()
    is_timed = report["tapes"][-1]["python_share"] is not None
    assert is_timed == (ti.lang.impl.current_cfg().arch == ti.cpu)
    assert (
        all((kernel[f"{way}_seconds"] or 0) > 0 for kernel in report["kernels"] for way in ("forward", "backward"))
        == is_timed
    )
    assert report["tapes"][0]["hint"] is None
    assert ("freeze" in (report["tapes"][-1]["hint"] or "")) == ((report["tapes"][-1]["python_share"] or 0) >= 0.3)


def test_records_past_the_allowance_are_dropped_until_a_gradient_is_asked_for(installed, monkeypatch):
    monkeypatch.setattr("ti_adstack.limits.RECORD_ALLOWANCE", 100)
    x, y, count = field(np.arange(50.0)), field(np.zeros(50)), ti.field(ti.i32, ())

    @ti.kernel
    def compact():
        for i in x:
            y[ti.atomic_add(count[None], 1)] = x[i] ** 2

    compact()
    assert sorted(y.to_numpy()) == [i**2 for i in range(50)]
    y.grad.fill(1)
    with pytest.raises(BudgetError, match=r"(?s)not kept.*atomic_add.*200 bytes"):
        compact.grad()
    count[None] = 0
    compact()
    compact.grad()
    assert_allclose(x.grad.to_numpy(), 2 * np.arange(50))


def test_a_round_leaves_the_last_one_after_the_active_cells_have_changed(start):
    """With few cells, a copy would save a step's old values more cheaply than the trail that the last round left."""
    start({"default_fp": ti.f64})
    grid, top, chosen = ti.field(float), ti.root.pointer(ti.i, 32), ti.field(int, 32)
    top.dense(ti.i, 32).place(grid, grid.grad)
    chosen.from_numpy(np.arange(32, dtype=np.int32))
    rate, loss = field(0.3), field(0.0)

    @ti.kernel
    def fill(count: int):
        for i in range(count):
            grid[i] = 1

    @ti.kernel
    def look(count: int):
        for i in range(count):
            loss[None] += ti.sin(grid[i])

    @ti.kernel
    def bump():
        for i in chosen:
            grid[chosen[i]] += rate[None]

    for cells, has_detour in [(1024, False), (1024, False), (32, True)]:
        top.deactivate_all()
        fill(cells)
        with ti.ad.Tape(loss):
            for t in range(12):
                look(500 + 10 * t)
                bump()
            if has_detour:
                look(1)
        wanted = sum(32 * t * np.cos(1 + 0.3 * t) for t in range(12)) + has_detour * 12 * np.cos(1 + 0.3 * 12)
        assert_allclose(rate.grad[None], wanted)
