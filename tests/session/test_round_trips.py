"""Values that lose their gradient in Python are warned of when they come back, and only then."""

import io
import math
import warnings
from math import exp

import numpy as np
import pytest
import taichi as ti
from simulations import field

import ti_adstack

X = np.array([0.7, 1.3, 0.4])


@ti.kernel
def weigh(x: ti.template(), loss: ti.template(), factor: ti.f64):
    for i in x:
        loss[None] += factor * x[i]


@ti.kernel
def couple(x: ti.template(), w: ti.types.ndarray(), log: ti.types.ndarray(), loss: ti.template()):
    for i in x:
        log[i] += x[i]
        loss[None] += w[i] * x[i]


def inverse_root(value):
    return 1 / (math.sqrt(value) + 1e-3)


class Scene:
    """Each method is one way in which a user might write a step."""

    def __init__(self):
        self.x, self.y, self.loss = field(X), field(X), field(0.0)
        self.frames, self.log = [], np.zeros(3)

    def score(self, factor=1.0):
        weigh(self.y, self.loss, factor)

    def take(self):
        self.state = self.x.to_numpy()

    def smooth(self):
        self.smoothed = np.cumsum(self.state)

    def cut_by_math(self):
        self.loss[None] += 0.5 * math.log(exp(self.x[0]) + 1)

    def cut_in_a_helper(self):
        self.score(inverse_root(self.x[0]))

    def cut_in_a_list(self):
        terms = []
        for i in range(3):
            terms.append(self.x[i] ** 2)
        self.score()
        self.loss[None] += np.mean(terms)

    def cut_by_an_operator(self):
        couple(self.y, self.x[0] * X, self.log, self.loss)

    def cut_to_a_number(self):
        self.y[0] = float(self.x.to_numpy().mean())
        self.score()

    def cut_through_attributes(self):
        self.take(), self.smooth()
        self.y.from_numpy(self.smoothed)
        self.score()

    def cut_through_a_file(self):
        file = io.BytesIO()
        np.save(file, self.x.to_numpy() + 1)
        file.seek(0)
        self.y.from_numpy(np.load(file))
        self.score()

    def cut_after_a_kernel_of_the_users(self):
        copied = np.zeros(3)
        couple(self.x, X, copied, self.loss)
        couple(self.y, w=2 * copied, log=self.log, loss=self.loss)

    def fine_with_new_batches(self):
        generator = np.random.default_rng(0)
        for step in range(2):
            self.y.from_numpy(generator.normal(size=3))
            self.score(math.sin(step + 0.3))
            self.frames.append((self.x.to_numpy(), math.sqrt(abs(self.loss[None]))))

    def fine_with_a_log_in_an_array(self):
        for _ in range(2):
            couple(self.x, X, self.log, self.loss)

    def fine_where_only_a_choice_depends_on_it(self):
        values = self.x.to_numpy()
        self.score(X[values.argmax()] * (2.0 if values.max() > 1 else 3.0) / len(values))

    def fine_on_purpose(self):
        self.score(math.sqrt(float(self.x[0])) * np.sqrt(self.x[1]))

    def fine_where_it_is_only_drawn(self):
        self.score()
        self.y.from_numpy(255 * self.x.to_numpy())


def warned_of(context, step):
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always", ti_adstack.AdstackWarning)
        with context:
            step()
    return [str(warning.message) for warning in given if warning.category is ti_adstack.AdstackWarning]


def test_each_way_back_is_warned_of_and_nothing_else_is(installed):
    scene = Scene()
    for name in (name for name in vars(Scene) if name.startswith(("cut", "fine"))):
        ti_adstack.session.dispatch.dispatcher.registry.warn.given.clear()
        messages = warned_of(ti.ad.Tape(scene.loss), getattr(scene, name))
        assert len(messages) == name.startswith("cut"), (name, messages)
        assert all(message.count("test_round_trips.py") == 2 for message in messages)


def test_in_forward_mode(start):
    start({"default_fp": ti.f64})
    scene = Scene()
    scene.x, scene.loss = ti.field(ti.f64, 3, needs_dual=True), ti.field(ti.f64, (), needs_dual=True)
    scene.x.from_numpy(X)
    for step in (scene.cut_through_attributes, scene.cut_by_math, scene.fine_with_new_batches):
        messages = warned_of(ti.ad.FwdMode(scene.loss, scene.x, [1, 0, 0]), step)
        assert len(messages) == step.__name__.startswith("cut"), (step, messages)


def test_torch_between_two_kernels(installed):
    torch = pytest.importorskip("torch")
    scene = Scene()

    def step(change):
        shared = torch.zeros(3, dtype=torch.float64, requires_grad=True)
        couple(scene.x, X, shared, scene.loss)
        if change == "in place":
            with torch.no_grad():
                shared.mul_(3)
        if change == "detached":
            couple(scene.y, (3 * shared).detach().requires_grad_(), scene.log, scene.loss)
        else:
            couple(scene.y, shared, scene.log, scene.loss)

    for change in (None, "in place", "detached"):
        assert len(warned_of(ti.ad.Tape(scene.loss), lambda change=change: step(change))) == bool(change)
