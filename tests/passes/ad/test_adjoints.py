"""Plans and adjoints, run in the interpreter against finite differences of the same program."""

import numpy as np
import pytest
from differences import central_differences
from small_programs import FOR, SIZE, WHILE, N, W, X, Y, kernel

from ti_adstack.errors import AdstackError
from ti_adstack.ir.interpreter import interpret
from ti_adstack.ir.nodes import TRUE, Space, const
from ti_adstack.ir.types import F64
from ti_adstack.ir.verifier import verify
from ti_adstack.passes.ad.plan import plan_loops
from ti_adstack.passes.ad.reverse.stacks import Stack, new_capacity
from ti_adstack.passes.ad.reverse.sweep import differentiate
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals

TRIPS = 7
POINT = np.array([[0.3, 0.9, 1.4], [0.8, 0.0, -1.1]])  # x, and w with a zero for the product to meet
SEED = np.array([1.0, -2.0, 0.5])
CAPACITY = new_capacity()


def folded(step, start=None):
    """`v = start; for t in range(n): v = step(v, x[i], w[t % SIZE])`, where `start` is x[i] unless given."""

    def value(b, i):
        x = b.load(X, [i])
        first = x if start is None else const(F64, start)
        return b.loop(N, [first], lambda t, v: [step(b, v, x, b.load(W, [b.mod(t, SIZE)]))], FOR)[0]

    return value


def until_large(b, i):
    def trip(_, running, v):
        v = b.add(v, b.mul(v, v))
        return [b.lt(v, 2), v]

    return b.loop(N, [TRUE, b.load(X, [i])], trip, WHILE)[1]


def product_with_one_zero(b, i):
    return b.loop(b.min(N, SIZE), [b.load(X, [i])], lambda t, v: [b.mul(v, b.load(W, [t]))], FOR)[0]


REDUCTIONS = {
    "sum": folded(lambda b, v, x, w: b.add(v, b.exp(b.mul(x, w))), start=0),
    "maximum": folded(lambda b, v, x, w: b.max(v, b.sin(b.mul(x, w))), start=-9),
    "product": product_with_one_zero,
}
RECURRENCES = {"sine": folded(lambda b, v, x, w: b.add(b.sin(v), b.mul(x, w))), "while": until_large}


def adjoint_of(program, strategy="auto", levels=1):
    activity = Activity(program)
    plans = plan_loops(activity, Intervals(Affine(program)), strategy)
    stacks = {loop: Stack(CAPACITY, levels) for loop, plan in plans.items() if plan.history}
    return verify(differentiate(program, activity, plans, stacks))


def run(program, point, capacity=0):
    memory = {X: point[0].copy(), W: point[1].copy(), W.grad: np.zeros(SIZE), Y.grad: SEED.copy()}
    interpret(program, memory, {N: TRIPS, CAPACITY: capacity})
    return memory


def checked_stack_entries(program, adjoint, capacity=0):
    memory = run(adjoint, POINT, capacity)
    expected = central_differences(lambda point: SEED @ run(program, point)[Y], POINT)
    assert expected.any()
    np.testing.assert_allclose([memory[X.grad], memory[W.grad]], expected, rtol=1e-6, atol=1e-8)
    assert not memory[Y.grad].any(), "a store consumes its element's gradient"
    return sum(values.size for buffer, values in memory.items() if buffer.space is Space.STACK)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_takes_no_stack(name):
    program = kernel(REDUCTIONS[name])
    assert checked_stack_entries(program, adjoint_of(program)) == 0


@pytest.mark.parametrize("name", RECURRENCES)
@pytest.mark.parametrize(("levels", "capacity"), [(1, TRIPS), (2, 3), (3, 2)])
def test_a_recurrence_takes_one_stack_for_each_level(name, levels, capacity):
    program = kernel(RECURRENCES[name])
    assert checked_stack_entries(program, adjoint_of(program, levels=levels), capacity) == levels * capacity


@pytest.mark.parametrize(("levels", "capacity"), [(1, TRIPS - 1), (2, 2)])
def test_a_stack_that_is_too_small_is_an_error_and_not_an_overflow(levels, capacity):
    with pytest.raises(AdstackError, match="more trips in the backward pass"):
        run(adjoint_of(kernel(RECURRENCES["sine"]), levels=levels), POINT, capacity)


def test_recompute_refuses_a_recurrence():
    with pytest.raises(AdstackError, match=r"line 7: strategy='recompute' cannot serve .* is a recurrence"):
        adjoint_of(kernel(RECURRENCES["sine"]), "recompute")
