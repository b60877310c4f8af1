"""Tapes whose saved values would pass the budget."""

import re
import tracemalloc

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose, assert_array_equal
from simulations import Pendulums, complex_step, field, last_tape

import ti_adstack


def test_two_thousand_steps_take_two_extra_passes_in_a_budget_of_64_states(in_f64):
    count, steps = 256, 2000
    budget = 64 * count * 2 * 8
    in_f64(memory_budget=budget)
    pendulums = Pendulums(count)
    pendulums.run(steps)
    pendulums.check(steps)
    tape = last_tape()
    assert tape["peak_bytes"] <= budget
    assert tape["checkpoints"] > 1
    assert steps / 2 < tape["replays"] <= 2 * steps


@pytest.mark.cpu_only
def test_the_memory_really_held_is_within_the_budget(start):
    count, steps = 2**15, 300
    budget = 24 * count * 2 * 8
    start({"default_fp": ti.f64}, memory_budget=budget)
    pendulums = Pendulums(count)
    pendulums.run(100)  # compiles
    pendulums.angle.from_numpy(pendulums.start)
    pendulums.speed.fill(0)
    tracemalloc.start()
    try:
        pendulums.run(steps)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    pendulums.check(steps)
    assert budget / 2 < peak < budget * 1.05  # the rest is the Tape's list of launches


def test_what_fits_is_not_replayed(in_f64):
    in_f64(memory_budget="100KB")
    pendulums = Pendulums(10)
    pendulums.run(200)
    pendulums.check(200)
    assert (last_tape()["replays"], last_tape()["checkpoints"]) == (0, 0)


def test_a_log_that_only_just_fits_is_replayed_in_the_first_round_alone(in_f64):
    count, steps = 256, 100
    in_f64(memory_budget=(budget := count * 8 * 116))
    pendulums, replays = Pendulums(count), []
    for _ in range(3):
        pendulums.angle.from_numpy(pendulums.start)
        pendulums.speed.fill(0)
        pendulums.run(steps)
        pendulums.check(steps)
        assert last_tape()["peak_bytes"] <= budget
        replays.append(last_tape()["replays"])
    assert replays[0] > steps / 2 and replays[1:] == [0, 0]


def test_a_wider_tape_after_one_that_only_just_fits_meets_the_budget(in_f64):
    count = 4096
    in_f64(memory_budget=40 * count * 8)
    x, loss = field(np.zeros(2 * count)), field(0.0)

    @ti.kernel
    def step(width: int):
        for i in range(width):
            x[i] = ti.sin(x[i])

    @ti.kernel
    def score():
        loss[None] += x[0]

    for steps, width in ((33, count), (33, count), (18, 2 * count)):
        x.fill(value := 0.3)
        slope = 1.0
        with ti.ad.Tape(loss):
            for _ in range(steps):
                step(width)
                value, slope = np.sin(value), slope * np.cos(value)
            score()
        assert_allclose(x.grad[0], slope)


@pytest.mark.parametrize("steps", [1, 7, 150])
def test_a_budget_that_cannot_be_met_names_one_that_can(start, steps):
    start({"default_fp": ti.f64}, memory_budget=1000)
    pendulums = Pendulums(100)
    with pytest.raises(ti_adstack.AdstackError, match=r"simulations\.py.*line \d+.*angle") as refusal:
        pendulums.run(steps)
    assert not pendulums.angle.grad.to_numpy().any()
    assert pendulums.loss.grad[None] == 0
    ti_adstack.install(memory_budget=int(re.search(r"(\d+) bytes", str(refusal.value))[1]))
    pendulums = Pendulums(100)
    pendulums.run(steps)
    pendulums.check(steps)


def test_replays_see_the_same_draws_arguments_and_python_writes(in_f64, capfd):
    in_f64(memory_budget=1500)
    n, steps = 4, 60
    start = np.linspace(0.5, 1.0, n)
    x, shift, loss, drawn = field(start), field(0.0, needs_grad=False), field(0.0), ti.field(ti.f64, (steps, n))
    gain = ti.Vector([0.0, 0.0])

    @ti.kernel
    def jolt(t: ti.i32, gain: ti.types.vector(2, ti.f64)):
        print("jolt")
        for i in x:
            noise = ti.random(ti.f64)
            drawn[t, i] = noise
            x[i] += 0.1 * ti.sin(x[i] * noise * gain[0] + shift[None])

    @ti.kernel
    def score():
        for i in x:
            loss[None] += x[i] ** 2

    with ti.ad.Tape(loss):
        for t in range(steps):
            gain[0], shift[None] = 1 + t / 50, t / 10
            jolt(t, gain)
        score()
        draws = np.array([[drawn[t, i] for i in range(n)] for t in range(steps)])

    def twin(x):
        for t in range(steps):
            x = x + 0.1 * np.sin(x * draws[t] * (1 + t / 50) + t / 10)
        return (x**2).sum()

    assert last_tape()["replays"] > 0
    assert_allclose(x.grad.to_numpy(), complex_step(twin, start))
    assert_array_equal(drawn.to_numpy(), draws)
    assert capfd.readouterr().out.count("jolt") == steps


@pytest.mark.parametrize("budget", [None, 2500])
def test_blocks_keep_their_own_gradient_and_run_their_python_once(in_f64, budget):
    in_f64(memory_budget=budget)
    n, steps, calls = 5, 60, []
    start = np.linspace(0.2, 1.0, n)
    x, scratch, loss = field(start), field(np.zeros(n)), field(0.0)

    @ti.kernel
    def bend():
        for i in x:
            x[i] += 0.1 * ti.sin(x[i])

    @ti.kernel
    def shrink():
        for i in x:
            scratch[i], scratch.grad[i] = 1, 0
            x[i] *= 0.99

    @ti.kernel
    def shrink_gradient():
        for i in x:
            scratch[i] = 42
            x.grad[i] *= 0.99

    @ti.kernel
    def score():
        for i in x:
            loss[None] += x[i] ** 2 * scratch[i]

    @ti.ad.grad_replaced
    def block():
        calls.append("forward")
        shrink()

    @ti.ad.grad_for(block)
    def _():
        calls.append("backward")
        shrink_gradient()

    def twin(x):
        for _ in range(steps):
            x = 0.99 * (x + 0.1 * np.sin(x))
        return x

    with ti.ad.Tape(loss):
        for _ in range(steps):
            bend()
            block()
        score()
    assert calls == ["forward"] * steps + ["backward"] * steps
    assert (last_tape()["replays"] > 0) == (budget is not None)
    assert_allclose(x.grad.to_numpy(), complex_step(lambda x: (twin(x) ** 2).sum(), start))
    assert_allclose(x.to_numpy(), twin(start))
    assert_array_equal(scratch.to_numpy(), np.full(n, 42))
    assert_allclose(scratch.grad.to_numpy(), twin(start) ** 2)


def test_a_launch_is_replayable_when_a_write_to_its_array_starts_the_checkpoints(start):
    start({"default_fp": ti.f64}, memory_budget=16_000)
    n, steps, begin = 4, 500, np.linspace(0.5, 1.0, 4)
    x, loss, drawn, table = field(begin), field(0.0), ti.field(ti.f64, n), np.ones(300)

    @ti.kernel
    def weigh(table: ti.types.ndarray()):
        for k in table:
            loss[None] += table[k] * x[0]

    @ti.kernel
    def jolt(table: ti.types.ndarray()):
        for k in table:
            if k < n:
                drawn[k] = ti.random(ti.f64) * table[k]
                x[k] += drawn[k]

    @ti.kernel
    def bend():
        for i in x:
            x[i] += 0.001 * ti.sin(x[i])
            loss[None] += x[i] / steps

    with ti.ad.Tape(loss):
        weigh(table)
        table[:] = 2
        jolt(table)
        for _ in range(steps):
            bend()

    def twin(x):
        total, x = 300 * x[0], x + drawn.to_numpy()
        for _ in range(steps):
            x = x + 0.001 * np.sin(x)
            total += x.sum() / steps
        return total

    assert last_tape()["replays"] > 0
    assert_allclose(x.grad.to_numpy(), complex_step(twin, begin))


def test_the_gradient_of_an_ndarray_is_not_rolled_back_for_being_passed_as_an_array(start):
    start({"default_fp": ti.f64}, memory_budget=1000)
    steps, begin = 60, np.linspace(0.5, 1.0, 4)
    x, loss, w = field(begin), field(0.0), ti.ndarray(ti.f64, 4, needs_grad=True)
    w.fill(0.05)

    @ti.kernel
    def bend(w: ti.types.ndarray()):
        for i in x:
            x[i] += w[i] * ti.sin(x[i])
            loss[None] += x[i]

    with ti.ad.Tape(loss):
        for step in range(steps):
            if step % 20 == 10:
                w.grad.to_numpy()
            w.grad.fill(0)
            bend(w)

    def twin(w):
        x, total = begin, 0
        for _ in range(steps):
            x = x + w * np.sin(x)
            total += x.sum()
        return total

    assert last_tape()["replays"] > 0
    assert_allclose(w.grad.to_numpy(), complex_step(twin, np.full(4, 0.05)))


def test_the_records_of_a_tape_do_not_pile_up_for_bare_calls(start):
    n, steps = 2**13, 100
    start()
    x, loss, tickets = field(np.ones(n)), field(0.0), ti.field(ti.i32, ())

    @ti.kernel
    def draw(t: ti.i32):
        for i in x:
            loss[None] += x[i] * (ti.atomic_add(tickets[None], 1) + t)

    def run():
        tickets.fill(0)
        with ti.ad.Tape(loss):
            for t in range(steps):
                draw(t)

    run()  # compiles
    tracemalloc.start()
    try:
        run()
        left, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_allclose(x.grad.to_numpy().sum(), sum(range(n * steps)) + n * sum(range(steps)))
    assert left < 3 * n * 4  # the last launch's record, and change


def test_a_grad_for_finds_the_records_that_a_replay_made_anew(start):
    n, steps = 64, 50
    start(memory_budget=20 * n * 4)
    x, loss, tickets = field(np.ones(n)), field(0.0), ti.field(ti.i32, ())

    @ti.kernel
    def draw():
        for i in x:
            loss[None] += x[i] * ti.atomic_add(tickets[None], 1)

    @ti.ad.grad_replaced
    def block():
        draw()

    @ti.ad.grad_for(block)
    def _():
        draw.grad()

    with ti.ad.Tape(loss):
        for _ in range(steps):
            block()
    assert last_tape()["replays"] > 0
    assert x.grad.to_numpy().sum() == sum(range(n * steps))


@pytest.mark.parametrize("kind", ["time axis", "new ndarrays"])
def test_what_is_written_once_takes_none_of_the_budget(start, kind):
    start({"default_fp": ti.f64}, memory_budget=1500)
    steps, begin = 200, np.linspace(0.3, 1.2, 4)
    x, grid, loss = field(np.tile(begin, (steps + 1, 1))), field(np.zeros(4)), field(0.0)

    @ti.kernel
    def scatter(t: ti.i32, carrier: ti.types.ndarray()):
        for i in grid:
            grid[i] = ti.sin(x[t, i])
            if ti.static(kind == "new ndarrays"):
                carrier[i] = x[t, i]

    @ti.kernel
    def gather(t: ti.i32, carrier: ti.types.ndarray()):
        for i in grid:
            x[t + 1, i] = (carrier[i] if ti.static(kind == "new ndarrays") else x[t, i]) + 0.01 * grid[i] ** 2
            loss[None] += x[t, i]

    with ti.ad.Tape(loss):
        for t in range(steps):
            carrier = ti.ndarray(ti.f64, 4, needs_grad=True)
            scatter(t, carrier)
            gather(t, carrier)
        states = x.to_numpy()

    def twin(x):
        total = 0
        for _ in range(steps):
            total, x = total + x.sum(), x + 0.01 * np.sin(x) ** 2
        return total

    assert last_tape()["replays"] > 0
    assert_allclose(x.grad.to_numpy()[0], complex_step(twin, begin))
    assert_array_equal(x.to_numpy(), states)


def test_a_replay_writes_through_one_view_what_another_reads(start):
    start({"default_fp": ti.f64}, memory_budget=2000)
    steps, begin, memory = 100, np.linspace(0.3, 1.2, 4), np.zeros((2, 2))
    x, loss = field(begin), field(0.0)

    @ti.kernel
    def set_rates(t: ti.i32, rates: ti.types.ndarray()):
        for i, j in rates:
            rates[i, j] = t / steps

    @ti.kernel
    def bend(rates: ti.types.ndarray()):
        for i in x:
            x[i] += 0.02 * ti.sin(x[i] * rates[i])
            loss[None] += x[i]

    with ti.ad.Tape(loss):
        for t in range(steps):
            set_rates(t, memory)
            bend(memory.reshape(4))

    def twin(x):
        total = 0
        for t in range(steps):
            x = x + 0.02 * np.sin(x * t / steps)
            total += x.sum()
        return total

    assert last_tape()["replays"] > 0
    assert_allclose(x.grad.to_numpy(), complex_step(twin, begin))
