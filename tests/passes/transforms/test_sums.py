"""Which sums may be added in parts, and which are exact."""

import math

import numpy as np
import pytest

from ti_adstack.ir.builder import Builder
from ti_adstack.ir.interpreter import interpret
from ti_adstack.ir.nodes import Buffer, Program, Space, const, i32
from ti_adstack.ir.ops import Loop
from ti_adstack.ir.types import F32, F64
from ti_adstack.passes.transforms.accumulation import sums_to_memory
from ti_adstack.passes.transforms.sums import order_sums


def array(name, type, *shape):
    extents = tuple(map(i32, shape))
    return Buffer(name, type, extents, Space.ARRAY, grad=Buffer(f"{name}.grad", type, extents, Space.ARRAY))


A, Y = array("a", F32, 64, 64), array("y", F32, 64)


def reads_its_partial_sums(b, i, j, total):
    b.store(A, [i, j], total)
    return b.add(total, 1.0)


LOOPS = {
    "along a row": (64, lambda b, i, j, total: b.add(total, b.load(A, [i, j])), True),
    "a short one": (20, lambda b, i, j, total: b.add(total, b.load(A, [i, j])), False),
    "down a column": (64, lambda b, i, j, total: b.add(total, b.load(A, [j, i])), False),
    "a recurrence": (64, lambda b, i, j, total: b.add(b.sin(total), b.load(A, [i, j])), False),
    "partial sums that are read": (64, reads_its_partial_sums, False),
}


@pytest.mark.parametrize(("trips", "step", "interleaved"), LOOPS.values(), ids=LOOPS)
def test_only_a_long_plain_sum_is_interleaved(trips, step, interleaved):
    b = Builder()

    def iteration(i):
        b.store(Y, [i], b.loop(i32(trips), [const(F32, 0)], lambda j, total: [step(b, i, j, total)])[0])
        return []

    b.parallel([i32(64)], iteration)
    [loop] = (op for op in order_sums(Program("k", None, b.finish())).body.walk() if isinstance(op, Loop))
    assert loop.interleaved == interleaved


def summing(x, total, finish):
    b = Builder()
    [result] = b.parallel(x.shape, lambda i: [b.load(x, [i])])
    b.store(total, [], finish(b, result))
    return order_sums(Program("k", None, b.finish()))


def test_a_parallel_sum_is_exact_only_if_the_adjoint_reads_it():
    total = array("total", F32)
    assert summing(Y, total, lambda b, s: b.sin(s)).body.ops[0].exact
    assert not summing(Y, total, lambda b, s: b.mul(s, 2.0)).body.ops[0].exact


@pytest.mark.parametrize("type", [F32, F64], ids=str)
def test_an_exact_sum_is_right_in_any_order(type):
    info, rng = np.finfo(type.numpy), np.random.default_rng(0)
    x, total = array("x", type, 12), array("total", type)
    program = sums_to_memory(summing(x, total, lambda b, s: b.abs(s)))

    def sum_of(terms):
        memory = {x: np.resize(np.array([*terms, *[0] * 12], type.numpy), 12)}
        interpret(program, memory, {})
        return memory[total].item()

    terms = (rng.normal(size=12) * 2.0 ** rng.integers(-20, 20, 12)).astype(type.numpy)
    [found] = {sum_of(rng.permutation(terms)) for _ in range(3)}
    assert found == pytest.approx(abs(math.fsum(terms)), rel=2 * float(info.eps))
    assert sum_of([info.max, 1, info.max, -info.max, -info.max]) == 1
    assert sum_of([info.tiny, 0.5, -0.5]) == info.tiny
    assert sum_of([1, math.inf, -info.max]) == math.inf
    assert math.isnan(sum_of([math.inf, 1, -math.inf]))
