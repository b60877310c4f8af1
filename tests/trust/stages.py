"""Makes something happen in the middle of a step, at any place where Python could handle a signal or change threads."""

import contextlib
import os
import sys
from types import CodeType
from typing import NamedTuple

import numpy as np
import taichi as ti
from numpy.testing import assert_allclose

import ti_adstack
from ti_adstack.session.dispatch import dispatcher

EFFORT = int(os.environ.get("TI_ADSTACK_TEST_EFFORT", 1))
STEPS, SIZE, DT = 12, 32, 0.1
STYLES = ("plain", "frozen", "frozen with its Tape", "with Python", "with an array")
TIGHT_BUDGET = 8 * SIZE * 20


class Place(NamedTuple):
    code: CodeType
    instruction: int
    caller: CodeType


def places_in(run):
    """For each place, the numbers of the moments at which `run` is there."""
    places, count = {}, 0

    def note(frame, event, _):
        nonlocal count
        if event in ("call", "c_return"):
            place = Place(frame.f_code, frame.f_lasti, frame.f_back.f_code)
            places.setdefault(place, []).append(count)
            count += 1

    with _profiled(note):
        run()
    return places


def at_moment(moment, action):
    def count_down(frame, event, _):
        nonlocal moment
        if event in ("call", "c_return") and (moment := moment - 1) == -1:
            action(frame)

    return _profiled(count_down)


def on_entry_to(function, action):
    return _profiled(lambda frame, event, _: frame.f_code is function.__code__ and action(frame))


@contextlib.contextmanager
def _profiled(function):
    try:
        sys.setprofile(function)
        yield
    finally:
        sys.setprofile(None)


@ti.data_oriented
class Swings:
    """Pendulums that are stepped in place. A step is a Tape over all of that, in one of several styles."""

    def __init__(self, style):
        self.angle, self.speed = (ti.field(ti.f64, SIZE, needs_grad=True) for _ in range(2))
        self.loss, self.gain = (ti.field(ti.f64, (), needs_grad=True) for _ in range(2))
        self.other = ti.field(ti.f64, 4, needs_grad=True)
        self.squares = ti.ndarray(ti.f64, SIZE, needs_grad=True)
        self.style, self.is_up = style, False
        self.start = np.linspace(0.1, 1.5, SIZE)
        states = [(self.start + 1e-30j, np.zeros(SIZE))]
        for _ in range(STEPS):
            speed = states[-1][1] - DT * np.sin(states[-1][0])
            states.append((states[-1][0] + DT * speed, speed))
        self.states, self.gradient = np.real(states), (states[-1][0] ** 2).imag * 1e30

        @ti.ad.grad_replaced
        def block():
            self.score(1.0)

        @ti.ad.grad_for(block)
        def block_grad():
            self.score.grad(1.0)

        self.block = block
        self.forget()

    def forget(self):
        """The next step is a first one again, with nothing to compile."""
        dispatcher.registry.forget_launches()
        self.simulate = ti_adstack.freeze(self._simulate) if self.style == "frozen" else self._simulate
        self.step = ti_adstack.freeze(self._step) if self.style == "frozen with its Tape" else self._step

    @ti.kernel
    def put(self, start: ti.types.ndarray()):
        for i in self.angle:
            self.angle[i], self.speed[i] = start[i], 0

    @ti.kernel
    def advance(self):
        for i in self.angle:
            self.speed[i] -= DT * ti.sin(self.angle[i])
            self.angle[i] += DT * self.speed[i]

    @ti.kernel
    def score(self, weight: ti.f64):
        for i in self.angle:
            self.loss[None] += weight * self.angle[i] ** 2

    @ti.kernel
    def square(self, squares: ti.types.ndarray()):
        for i in self.angle:
            squares[i] = self.angle[i] ** 2

    @ti.kernel
    def add_up(self, squares: ti.types.ndarray()):
        for i in squares:
            self.loss[None] += squares[i]

    @ti.kernel
    def square_other(self):
        for i in self.other:
            self.other[i] = self.other[i] ** 2

    @ti.kernel
    def read(self, out: ti.types.ndarray()):
        for i in self.angle:
            out[0, i], out[1, i], out[2, i] = self.angle[i], self.speed[i], self.angle.grad[i]

    def _simulate(self):
        for _ in range(STEPS):
            self.advance()
        if self.style == "with Python":
            self.gain[None] = 1.0
            self.block()
            self.score(self.gain[None] - 1)
        elif self.style == "with an array":
            self.square(self.squares)
            self.add_up(self.squares)
        else:
            self.score(1.0)

    def _step(self):
        with ti.ad.Tape(self.loss):
            self.simulate()
            self.is_up = True

    def rewind(self):
        self.is_up = False
        self.put(self.start)

    def values(self):
        self.read(out := np.zeros((3, SIZE)))
        return out

    def check_whole(self):
        """The fields are as some launch left them, and as the last did if the way up was finished."""
        errors = np.abs(self.states - self.values()[:2]).max(axis=(1, 2))
        assert (errors[-1] if self.is_up else errors.min()) < 1e-12, "the fields are half restored"

    def check_right(self):
        assert_allclose(self.values(), [*self.states[-1], self.gradient], rtol=1e-9, atol=1e-12)

    def check_steps(self, count):
        for _ in range(count):
            self.rewind()
            self.step()
            self.check_right()
