"""An adjoint and a replay recompute the bits of the forward pass, with other lanes and other threads than it had.

This is the fuzzer's `last-bits` mode without Taichi. The last bits of each value pick one of four whole weights, so a
row's output is the product of its weights with their gradient only if both passes picked the same.
"""

import random

import numpy as np
import pytest
from machine_code import execute, use_machine
from numpy.testing import assert_allclose, assert_array_equal
from small_programs import FOR, HERE, array

from ti_adstack.ir.builder import Builder
from ti_adstack.ir.interpreter import interpret
from ti_adstack.ir.nodes import Program, const, i32
from ti_adstack.ir.types import F32, F64, I32, I64
from ti_adstack.passes.ad.plan import plan_loops
from ti_adstack.passes.ad.reverse.stacks import Stack, new_capacity
from ti_adstack.passes.ad.reverse.sweep import differentiate
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.pipeline import prepare
from ti_adstack.passes.transforms.faults import STATUS, lower_checks

pytestmark = pytest.mark.cpu_only

ROWS, TRIPS, SITES = 37, 40, 3
FUNCTIONS = (
    lambda b, u, v: b.sin(b.add(b.mul(u, v), 0.3)),
    lambda b, u, v: b.tanh(b.sub(u, b.mul(v, 0.7))),
    lambda b, u, v: b.exp(b.neg(b.mul(u, u))),
    lambda b, u, v: b.log(b.add(b.mul(v, v), 1.1)),
    lambda b, u, v: b.div(u, b.add(b.cos(v), 1.5)),
    lambda b, u, v: b.atan2(u, b.sqrt(b.add(b.mul(v, v), 0.2))),
    lambda b, u, v: b.pow(b.add(b.mul(u, u), 0.1), 0.37),
)


def random_program(rng, type):
    """Each row has an expression, a sum that is interleaved, and a recurrence that needs a stack."""
    x, weights = array("x", type, (ROWS, TRIPS)), array("weights", type, (ROWS, SITES, 4))
    smooth, picked, b = array("smooth", type, (ROWS,)), array("picked", type, (ROWS,)), Builder(HERE)

    def mixed(u, v):
        return rng.choice(FUNCTIONS)(b, rng.choice(FUNCTIONS)(b, u, v), u)

    def row(i):
        start = mixed(b.load(x, [i, i32(0)]), b.load(x, [i, i32(1)]))

        def fold(update):
            return b.loop(i32(TRIPS), [const(type, 0)], lambda t, s: [update(s, b.load(x, [i, t]))], FOR)[0]

        total = fold(lambda s, element: b.add(s, mixed(element, start)))
        state = fold(lambda s, element: b.add(b.mul(b.sin(s), 0.9), b.mul(element, start)))
        b.store(smooth, [i], b.add(total, state))
        for site, value in enumerate((start, total, state)):
            bits = b.cast(b.bitcast(value, I32 if type is F32 else I64), I32)
            b.accumulate(picked, [i], b.load(weights, [i, i32(site), b.and_(bits, 3)]))
        return []

    b.parallel([i32(ROWS)], row)
    return prepare(Program("same_bits", HERE, b.finish()), True, False)[0], (x, weights, smooth, picked)


def adjoint_of(program):
    activity = Activity(program)
    plans = plan_loops(activity, Intervals(Affine(program)), "auto")
    stacks = {loop: Stack(new_capacity()) for loop, plan in plans.items() if plan.history}
    adjoint, _ = lower_checks(differentiate(program, activity, plans, stacks), False)
    return adjoint, {stack.capacity: TRIPS for stack in stacks.values()}


@pytest.mark.parametrize("seed", range(6))
def test_both_passes_and_a_replay_agree(monkeypatch, seed):
    rng, numbers, type = random.Random(seed), np.random.default_rng(seed), (F32, F64)[seed % 2]
    program, buffers = random_program(rng, type)
    x, weights, smooth, picked = buffers
    start = {part: np.zeros([e.value for e in b.shape], type.numpy) for b in buffers for part in (b, b.grad)}
    start[x][:], start[weights][:] = numbers.uniform(-1, 1, (ROWS, TRIPS)), numbers.integers(0, 1000, (ROWS, SITES, 4))
    start[smooth.grad][:], start[picked.grad][:], start[STATUS] = 1, 1, np.zeros(1, STATUS.type.numpy)

    def run(program, params, vector_bits, threads):
        use_machine(monkeypatch, vector_bits)
        arrays = {buffer: values.copy() for buffer, values in start.items()}
        execute(program, arrays, params, threads)
        return arrays

    def interpreted(step):
        arrays = {buffer: values.copy() for buffer, values in start.items()}
        arrays[x] += step
        interpret(program, arrays, {})
        return arrays[smooth]

    widths = rng.sample([128, 256, 512], 3)
    forward, replay = run(program, {}, widths[0], 1), run(program, {}, widths[1], 3)
    backward = run(*adjoint_of(program), widths[2], 2)
    assert_array_equal(replay[smooth], forward[smooth])
    assert_array_equal((start[weights] * backward[weights.grad]).sum(axis=(1, 2)), forward[picked])
    if type is F64:
        step = 1e-6 * numbers.uniform(-1, 1, (ROWS, TRIPS))
        slopes = (interpreted(step) - interpreted(-step)) / 2
        assert_allclose((backward[x.grad] * step).sum(axis=1), slopes, rtol=1e-5, atol=1e-12)
