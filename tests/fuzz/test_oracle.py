"""Checks of the oracle and the generator that need no compiler."""

import contextlib
import re
import textwrap

import numpy as np
import pytest

from .case import State
from .generator import numbered_program
from .gradients import difference
from .oracle import Discard, evaluate

STEP = 1e-7


def case(*lines):
    body = textwrap.indent("\n".join(lines), "    ")
    head = "SEED = 0\nARRAYS = {'a': {'shape': (2,)}, 'b': {'shape': (2,)}}"
    return f"{head}\ndef program(a, b):\n  def step(detour):\n{body}\n  return step"


def launch(statement):
    return f"@ti.kernel\ndef kernel():\n    for i in range(2):\n        {statement}\nkernel()"


def finite_difference(source, start, direction):
    def objective(step):
        values = {name: x + step * direction[name] if name in direction else x for name, x in start.values.items()}
        end = evaluate(source, State(values, start.grads, start.active)).end
        return sum(np.sum(seed * end.values[name]) for name, seed in start.grads.items())

    return (objective(STEP) - objective(-STEP)) / (2 * STEP)


@pytest.fixture(scope="module")
def sample():
    kept = []
    for number in range(75):
        source = numbered_program(number, 0, ("dense", "arrays", "sparse", "nested", "sparse")[number % 5])
        with contextlib.suppress(Discard):
            kept.append((source, evaluate(source)))
    assert len(kept) > 50
    return kept


def test_gradients_match_finite_differences(sample):
    rng = np.random.default_rng(0)
    # Differences see through an array that has no gradient, and cannot move a value written from Python.
    hidden = re.compile(r"'c':|\] .?= 0\.(4375|75 \* r)$", re.MULTILINE)
    usable = [(source, expected) for source, expected in sample if not hidden.search(source)]
    usable = [
        (source, expected) for source, expected in usable if expected.largest_adjoint < 1e3
    ]  # or STEP is too long
    assert len(usable) > 25
    for source, expected in usable:
        direction = {name: rng.normal(size=grad.shape) for name, grad in expected.end.grads.items()}
        slope = sum(np.sum(expected.end.grads[name] * direction[name]) for name in direction)
        assert finite_difference(source, expected.start, direction) == pytest.approx(slope, rel=1e-4, abs=1e-4), source


def test_order_of_parallel_iterations_does_not_matter(sample):
    for source, expected in sample:
        try:
            end = evaluate(source, backwards=True).end
        except Discard:
            continue
        assert difference(end.values, expected.end.values, expected) is None, source
        assert difference(end.grads, expected.end.grads, expected) is None, source


def test_reversed_order_exposes_a_race():
    source = case(launch("a[0] = b[i]"))
    assert evaluate(source).end.values["a"][0] != evaluate(source, backwards=True).end.values["a"][0]


@pytest.mark.parametrize(
    ("lines", "from_own_seed", "from_seed_of_b"),
    [
        ([launch("a[i] = 1.0")], 0, 0),
        ([launch("a[i] += 1.0")], 1, 0),
        (["a.fill(1.0)", launch("a[i] += 1.0"), launch("b[i] = 2.0 * a[i]")], 0, 0),
        (["a[0] = 1.0", launch("b[i] = 2.0 * a[i]")], 1, 2),
        ([launch("b[i] = 2.0 * a[i]"), "a[0] = 1.0", launch("b[i] += 3.0 * a[i]")], 0, 2),
        ([launch("b[i] = 0.0 * ti.sqrt(a[i] - a[i])")], 1, 0),
    ],
    ids=["store", "add", "fill", "write before use", "write after use", "infinite slope"],
)
def test_what_is_left_in_grad(lines, from_own_seed, from_seed_of_b):
    expected = evaluate(case(*lines))
    seeds = expected.start.grads
    assert expected.end.grads["a"][0] == pytest.approx(from_own_seed * seeds["a"][0] + from_seed_of_b * seeds["b"][0])


def test_array_without_grad_stops_the_gradient():
    source = case(launch("b[i] = a[i]"), launch("a[i] = b[i]")).replace("'b': {", "'b': {'grad': False, ")
    assert not evaluate(source).end.grads["a"].any()


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ([launch("b[i] = ti.max(a[i], a[i] + 1e-12)")], "tie"),
        ([launch("b[i] = ti.floor(a[i] / a[i])")], "tie"),
        ([launch("b[i] = ti.exp(a[i] + 30.0)")], "blow-up"),
        ([launch("b[i] = a[1]"), "a[0] = 1.0"], "ambiguous write"),
        (["a.fill(1.0)", launch("b[i] = 2.0 * a[i]")], "may set an input"),
    ],
)
def test_discards(lines, reason):
    with pytest.raises(Discard, match=reason):
        evaluate(case(*lines))
