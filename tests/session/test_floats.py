"""Floats with a gradient that pass through Python on a Tape."""

import copy
import gc
import json
import math
import pickle
import weakref

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose
from simulations import field

import ti_adstack
from ti_adstack.session.dispatch import dispatcher

pytestmark = pytest.mark.filterwarnings("error::ti_adstack.AdstackWarning")

X = np.array([0.7, 1.3, 0.4])
F64 = {"default_fp": ti.f64}


@ti.kernel
def squares(x: ti.template()) -> ti.f64:
    total = ti.f64(0.0)
    for i in x:
        total += x[i] ** 2
    return total


@ti.kernel
def add(loss: ti.template(), value: ti.f64):
    loss[None] += value


@ti.kernel
def scale(x: ti.template(), factor: ti.f64):
    for i in x:
        x[i] *= factor


def differences(function, at=X):
    return [(function(at + step) - function(at - step)) / 2e-6 for step in 1e-6 * np.eye(len(at))]


def test_results_and_arguments_of_kernels_that_work_in_place(in_f64):
    in_f64()
    x, loss = field(X), field(0.0)

    def oracle(x):
        total = 0
        for _ in range(3):
            total, x = total + x[0] * (x @ x), x * (x @ x) ** -0.3
        return total / 3

    for start in (X, X, X + 1):
        x.from_numpy(start)
        with ti.ad.Tape(loss):
            terms = []
            for _ in range(3):
                norm = squares(x)
                terms.append(x[0] * norm)
                scale(x, norm**-0.3)
            loss[None] = sum(terms) / len(terms)
        assert_allclose(loss[None], oracle(start))
        assert_allclose(x.grad.to_numpy(), differences(oracle, start), rtol=1e-6)


FORMULAS = [
    lambda a, b, c: (1 - a) * -b / (2 + c) + 3 / a + abs(c - a) + (+b) % 0.5,
    lambda a, b, c: a**b + 2**c + c**2,
    lambda a, b, c: np.float64(2) * a + b * np.float64(3) - np.int64(2) / c,
    lambda a, b, c: np.sqrt(a) * np.exp(b) + np.log(c) + np.maximum(a, c) + np.tanh(a).item() * 0 + max(a, b),
    lambda a, b, c: (ti.Vector([a, b, 1.0]) * c + 1).norm() + ti.math.vec2(a, c).dot(a * ti.Vector([b, 2.0])),
]


def test_arithmetic_with_no_launch_at_all(start):
    start(F64)
    x, loss = field(X), field(0.0)
    for formula in FORMULAS:
        with ti.ad.Tape(loss):
            loss[None] = formula(x[0], x[1], x[2])
        assert_allclose(x.grad.to_numpy(), differences(lambda x, f=formula: f(*x)), rtol=1e-6)


def test_a_double_of_numpys_to_the_left_of_a_float_of_any_width(installed):
    x, loss = field(X), field(0.0)
    with ti.ad.Tape(loss):
        loss[None] = (
            np.float64(2) * x[0] + np.float64(3) * (np.float32(1) * x[1]) + np.float64(1) * (np.float16(4) * x[2])
        )
    assert_allclose(x.grad.to_numpy(), [2, 3, 4])


def test_a_value_that_is_used_in_some_rounds_only(installed):
    x, loss = field(X), field(0.0)
    for is_used in (False, False, True, True, False):
        with ti.ad.Tape(loss):
            scale(x, 1.0)
            norm, first = squares(x), x[0]
            add(loss, 0.25)
            loss[None] += np.float32(2) * norm + first if is_used else float(norm)
        assert_allclose(x.grad.to_numpy(), is_used * (4 * X + [1, 0, 0]))


def test_vectors_structs_and_fills(start):
    start(F64)
    x, y, loss = field(X), field(np.zeros(2)), field(0.0)
    v, w = ti.Vector.field(2, ti.f64, 3, needs_grad=True), ti.Vector.ndarray(2, ti.f64, 2)
    w._set_grad(ti.Vector.ndarray(2, ti.f64, 2))
    pair = ti.types.struct(count=ti.i32, a=ti.f64, b=ti.math.vec2)

    @ti.kernel
    def make() -> pair:
        return pair(2, x[0] * x[1], ti.Vector([x[1], x[2] ** 2]))

    @ti.kernel
    def use(p: pair, w: ti.types.ndarray()):
        loss[None] += p.count * p.a * p.b.y + v[0].x + 2 * v[1].y + 3 * v[2].x + y[1] + w[1].y + w[0].x

    with ti.ad.Tape(loss):
        made = make()
        v.fill(made.b)
        v[1] = v[0] * x[0]
        v[2].x += made.a
        y.fill(made.a)
        w.fill([1.0, x[2]])
        w[0] = [x[0], 0]
        use(pair(made.count, made.a, 2 * made.b), w)

    def oracle(x):
        a, b, c = x
        return 4 * a * b * c**2 + b + 2 * a * c**2 + 3 * (b + a * b) + a * b + c + a

    assert_allclose(x.grad.to_numpy(), differences(oracle), rtol=1e-6)


def test_checkpoints_replay_launches_with_their_tracked_arguments(start):
    start(memory_budget=20_000)
    values = np.linspace(0.5, 1, 100)
    x, gain, loss = field(values), field(1.01), field(0.0)
    with ti.ad.Tape(loss):
        for _ in range(40):
            scale(x, gain[None])
            add(loss, squares(x))
    assert ti_adstack.report().to_dict()["tapes"][-1]["checkpoints"]
    assert_allclose(gain.grad[None], sum(2 * t * 1.01 ** (2 * t - 1) for t in range(1, 41)) * values @ values)


def test_it_behaves_as_a_float_and_keeps_no_tape_alive(installed):
    x, loss = field(X), field(0.0)
    with ti.ad.Tape(loss) as tape:
        v, expected = squares(x), float(squares(x))
        assert isinstance(v, float) and v == expected and hash(v) == hash(expected) and v < expected + 1
        assert (str(v), repr(v), f"{v:.3f}", json.dumps([v])) == (*[repr(expected)] * 2, "2.340", f"[{expected}]")
        assert type(pickle.loads(pickle.dumps(v))) is float and (np.ones(2, np.float32) * v).dtype == np.float32
        with pytest.raises(ZeroDivisionError):
            v / 0
        add(loss, copy.deepcopy(v))
    assert_allclose(x.grad.to_numpy(), 2 * X)
    tape = weakref.ref(tape)
    gc.collect()
    assert tape() is None and type(v + 1) is float and type(x[0]) is float
    with ti.ad.Tape(loss):
        add(loss, v)
    assert not x.grad.to_numpy().any()


def test_a_kernel_whose_result_is_only_logged_is_never_refused(start):
    start(F64, strategy="recompute")
    x, loss = field(X), field(0.0)

    @ti.kernel
    def orbit(n: ti.i32, adds: ti.template()) -> ti.f64:
        v = x[0]
        for _ in range(n):
            v = ti.sin(v)
        if ti.static(adds):
            loss[None] += x[1] ** 2
        return v

    with ti.ad.Tape(loss):
        log = [orbit(5, False), orbit(5, True)]
    assert_allclose(x.grad.to_numpy(), [0, 2 * X[1], 0])
    assert log[0] == log[1]
    with pytest.raises(ti_adstack.AdstackError, match="recompute"), ti.ad.Tape(loss):
        add(loss, orbit(5, False))
    with pytest.warns(ti_adstack.AdstackWarning, match="no gradient passes back"), ti.ad.Tape(loss):
        add(loss, orbit(5, True))


def test_what_loses_the_track_warns_unless_it_is_meant(installed):
    x, y, loss = field(X), field(np.zeros(1)), field(0.0)
    with pytest.warns(ti_adstack.AdstackWarning, match="by `math` or in an array"), ti.ad.Tape(loss):
        add(loss, 1 / math.sqrt(squares(x)))
    with pytest.warns(ti_adstack.AdstackWarning, match="by `math` or in an array"), ti.ad.Tape(loss):
        y.from_numpy(np.array([np.sqrt(squares(x))]))
        add(loss, y[0])
    with ti.ad.Tape(loss):
        add(loss, 1 / math.sqrt(float(squares(x))))
        add(loss, math.pi if math.sqrt(squares(x)) > 1 else 0.0)
    assert not x.grad.to_numpy().any()


def test_a_fill_with_the_first_float_of_a_tape(installed):
    x, loss = field(X), field(0.0)
    with ti.ad.Tape(loss):
        loss.fill(3 * x[1])
    assert_allclose(x.grad.to_numpy(), [0, 3, 0])


def test_a_frozen_function_refuses_one(installed):
    x, loss, frozen = field(X), field(0.0), ti_adstack.freeze(add)
    with pytest.raises(ti_adstack.AdstackError, match="passes a float that has a gradient"), ti.ad.Tape(loss):
        frozen(loss, float(x[0])), frozen(loss, float(x[0]))
        frozen(loss, x[0])


def test_a_tape_repeats_though_its_tracked_arguments_change(start):
    start(F64)
    x, gain, loss = field(X), field(0.0), field(0.0)
    for value in (1.0, 1.0, 2.0, 3.0):
        gain[None] = value
        x.from_numpy(X)
        with ti.ad.Tape(loss):
            for power in (1, 1, 2):
                scale(x, gain[None] ** power)
            add(loss, x[0])
        assert_allclose([loss[None], gain.grad[None]], [X[0] * value**4, 4 * X[0] * value**3])
    assert dispatcher.metrics.tapes[-1].is_repeat
