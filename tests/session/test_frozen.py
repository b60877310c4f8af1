"""`freeze` does what the function would have done, or says why it cannot."""

import collections
import math

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose
from simulations import Pendulums, field, last_tape

import ti_adstack
from ti_adstack.errors import FreezeError, OptionError

SETTINGS = {"gain": 1.0}


@ti.kernel
def weigh(x: ti.template(), loss: ti.template(), gain: ti.f64):
    loss[None] += gain * x[None] ** 2


@pytest.fixture
def scalars(start):
    start({"default_fp": ti.f64})
    return field(1.5), field(0.0)


def gradient(x, loss, function, *args):
    with ti.ad.Tape(loss):
        function(*args)
    return x.grad[None]


@pytest.mark.parametrize("budget", [None, 2000])
def test_a_frozen_method_in_place(in_f64, budget):
    in_f64(memory_budget=budget)
    calls = []

    class Frozen(Pendulums):
        @ti_adstack.freeze
        def simulate(self, steps):
            calls.append(steps)
            self.speed.fill(0)
            for _ in range(steps):
                self.step()
            self.score()

    both = Frozen(5), Frozen(3)
    for count, steps in enumerate([80] * 5 + [10, 80]):
        for pendulums in both[: 1 + (count < 4)]:
            pendulums.start = pendulums.start + 0.1
            pendulums.angle.from_numpy(pendulums.start)
            with ti.ad.Tape(pendulums.loss):
                pendulums.simulate(steps)
            pendulums.check(steps)
    assert calls == [80] * 4 + [10]
    assert (last_tape()["replays"] > 0) == (budget is not None)


def test_outside_a_tape_and_with_bare_gradients(scalars):
    x, loss = scalars

    @ti_adstack.freeze
    def descend():
        loss.grad[None], x.grad[None] = 1, 0
        weigh(x, loss, 2.0)
        weigh.grad(x, loss, 2.0)

    for value in range(1, 5):
        x[None], loss[None] = value, 0
        descend()
        assert (loss[None], x.grad[None]) == (2 * value**2, 4 * value)


def test_a_whole_step_with_its_tape_and_a_block(scalars):
    (x, loss), calls = scalars, []

    @ti.ad.grad_replaced
    def block(gain):
        weigh(x, loss, gain)

    @ti.ad.grad_for(block)
    def _(gain):
        weigh.grad(x, loss, 10 * gain)

    @ti.kernel
    def update():
        x[None] -= 0.01 * x.grad[None]

    @ti_adstack.freeze
    def train():
        calls.append(None)
        with ti.ad.Tape(loss):
            weigh(x, loss, 1.0)
            block(2.0)
        update()

    for _ in range(5):
        train()
    assert_allclose(x[None], 1.5 * (1 - 0.01 * 42) ** 5)
    assert len(calls) == 2


def test_arrays_go_by_identity_and_are_read_at_each_call(scalars):
    x, loss = scalars

    @ti.kernel
    def couple(w: ti.types.ndarray()):
        loss[None] += w[0] * x[None]

    frozen, arrays = ti_adstack.freeze(lambda w: couple(w)), [np.zeros(1), ti.ndarray(ti.f64, 1), ti.ndarray(ti.f64, 1)]
    for value, w in enumerate(arrays * 4):
        w[0] = value
        assert gradient(x, loss, frozen, w) == value


@pytest.mark.parametrize("where", ["closure", "dict", "attribute", "helper"])
def test_a_variable_that_changes_between_calls_is_followed(scalars, monkeypatch, where):
    (x, loss), first, second = scalars, 1.0, 1.0
    holder = type("Holder", (), {"gain": 1.0})()

    def helper():
        return second

    frozen = ti_adstack.freeze(lambda: weigh(x, loss, first * SETTINGS["gain"] * holder.gain * helper()))
    assert [gradient(x, loss, frozen) for _ in range(3)] == [3] * 3
    first, second = 1.0 + (where == "closure"), 1.0 + (where == "helper")
    monkeypatch.setitem(SETTINGS, "gain", 2.0) if where == "dict" else None
    if where == "attribute":
        holder.gain = 2.0
    assert [gradient(x, loss, frozen) for _ in range(3)] == [6] * 3


def test_what_changes_inside_an_object_is_followed(scalars):
    x, loss = scalars
    slotted = type("Slotted", (), {"__slots__": ["gain"]})()
    slotted.gain, holders = 1.0, [np.ones(3), [1.0] * 200, ti.Vector([1.0, 1.0]), collections.deque([1.0, 1.0])]
    frozen = ti_adstack.freeze(lambda held=holders: weigh(x, loss, slotted.gain * math.prod(h[1] for h in held)))
    for count, holder in enumerate(holders):
        assert [gradient(x, loss, frozen) for _ in range(3)] == [3 * 2**count] * 3
        holder[1] = 2.0
    assert [gradient(x, loss, frozen) for _ in range(3)] == [48] * 3
    slotted.gain = 0.0
    assert gradient(x, loss, frozen) == 0


@pytest.mark.parametrize("state", ["counter", "iterator", "generator"])
def test_state_that_moves_on_is_compared_at_every_call(scalars, state):
    (x, loss), count, gains, generator = scalars, 0, iter([1, 1, 1, 2]), np.random.default_rng(1)

    def by_counter():
        nonlocal count
        count += 1
        weigh(x, loss, 1 + (count > 3))

    frozen = ti_adstack.freeze(
        {
            "counter": by_counter,
            "iterator": lambda: weigh(x, loss, next(gains)),
            "generator": lambda: weigh(x, loss, 1 + (0.94 < generator.random() < 0.95)),  # the fourth draw
        }[state]
    )
    with pytest.warns(ti_adstack.AdstackWarning, match="moves on with each call"):
        frozen(), frozen(), frozen()
    with pytest.raises(FreezeError, match="differs"):
        frozen()


def test_an_array_that_is_made_at_each_call_serves_if_it_is_only_read(scalars):
    (x, loss), start, calls = scalars, np.array(2, np.float32), []

    @ti.kernel
    def count(total: ti.types.ndarray()):
        total[0] += 1

    @ti_adstack.freeze
    def simulate():
        calls.append(None)
        x.from_numpy(start.astype(np.float64))
        weigh(x, loss, 1.0)

    for value in (2, 2, 2, 2, 3):
        start[()] = value
        assert gradient(x, loss, simulate) == 2 * value
    assert len(calls) == 3
    frozen = ti_adstack.freeze(lambda: count(np.zeros(1)))
    frozen()
    with pytest.raises(FreezeError, match="differs"):
        frozen()


def test_a_second_run_that_differs_is_refused_at_its_line(scalars):
    (x, loss), gains = scalars, iter([1.0, 2.0])
    frozen = ti_adstack.freeze(lambda: weigh(x, loss, next(gains)))
    frozen()
    with pytest.raises(FreezeError, match=r"(?s)launch of `weigh` differs.*next\(gains\)"):
        frozen()
    assert loss[None] == 1.5**2


def test_a_second_run_that_ends_early_is_refused(scalars):
    (x, loss), counts = scalars, iter([2, 1])

    @ti_adstack.freeze
    def simulate():
        for _ in range(next(counts)):
            weigh(x, loss, 1.0)

    simulate()
    with pytest.raises(FreezeError, match="where it ends"):
        simulate()


@pytest.mark.parametrize("how", ["element", "to_numpy", "returned"])
def test_reading_from_python_is_refused_at_its_line(scalars, how):
    x, _ = scalars

    @ti.kernel
    def value() -> ti.f64:
        return x[None]

    reads = {"element": lambda: x[None], "to_numpy": lambda: x.to_numpy(), "returned": lambda: value()}
    with pytest.raises(FreezeError, match=f'"{how}": lambda'):
        ti_adstack.freeze(reads[how])()
    assert x[None] == 1.5


def test_an_array_that_the_function_refills_is_refused(scalars):
    (x, _), table = scalars, np.zeros(())

    @ti_adstack.freeze
    def simulate():
        for t in range(2):
            table[()] = t
            x.from_numpy(table)

    with pytest.raises(FreezeError, match="has changed a numpy array"):
        simulate()


def test_it_starts_again_after_init_and_serves_without_install(start):
    frozen = ti_adstack.freeze(weigh)
    for _ in range(2):
        start({"default_fp": ti.f64})
        ti_adstack.uninstall()
        x, loss = field(1.5), field(0.0)
        assert [gradient(x, loss, frozen, x, loss, 2.0) for _ in range(3)] == [6] * 3


def test_what_is_no_function_is_refused():
    with pytest.raises(OptionError, match="not a function"):
        ti_adstack.freeze(None)


def test_keywords_count_as_arguments_and_new_options_take_effect(scalars):
    x, loss = scalars
    frozen = ti_adstack.freeze(lambda gain: weigh(x, loss, gain))
    for gain in (1.0, 1.0, 1.0, 2.0):
        assert gradient(x, loss, lambda gain=gain: frozen(gain=gain)) == 3 * gain
    ti_adstack.install(memory_budget=12345)
    assert gradient(x, loss, lambda: frozen(gain=1.0)) == 3
    assert last_tape()["budget_bytes"] == 12345


@pytest.mark.parametrize("what", ["write", "Tape"])
def test_a_second_run_with_another_value_or_another_tape_is_refused(scalars, what):
    (x, loss), choices = scalars, iter([True, False])

    @ti_adstack.freeze
    def simulate():
        choice = next(choices)
        x[None] = choice or what != "write"
        with ti.ad.Tape(loss, clear_gradients=choice):
            pass

    simulate()
    with pytest.raises(FreezeError, match=f"this {what} differs"):
        simulate()
