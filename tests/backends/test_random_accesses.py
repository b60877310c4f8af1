"""Random loads, stores and additions give what the interpreter gives, whatever the lanes, bundles and workers."""

import random

import numpy as np
import pytest
from machine_code import execute, use_machine
from numpy.testing import assert_array_equal

from ti_adstack.errors import Location
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.interpreter import interpret
from ti_adstack.ir.nodes import TRUE, Buffer, Param, Program, Space, const, i32
from ti_adstack.ir.types import F32, F64, I32

pytestmark = pytest.mark.cpu_only

COUNT, TRIPS = Param(I32, "count"), Param(I32, "trips")
INDICES = (
    lambda b, i, picked: i,
    lambda b, i, picked: picked,
    lambda b, i, picked: b.floordiv(picked, 3),
    lambda b, i, picked: b.max(b.sub(i, 1), 0),
    lambda b, i, picked: b.mod(b.add(i, 5), COUNT),
    lambda b, i, picked: b.floordiv(i, 16),
    lambda b, i, picked: b.add(b.floordiv(b.mod(i, 32), 8), b.mod(i, 8)),
    lambda b, i, picked: b.sub(COUNT, i),
    lambda b, i, picked: i32(3),
)


def random_program(rng, rows):
    """Iteration i alone touches `own[i]`. All read `table`, and all add to `sums`."""
    type, width = rng.choice([F32, F32, F64, I32]), rng.choice([1, 1, 2, 3, 4, 5, 8, 9, 12, 17])
    own, table, sums = (
        Buffer(name, type, (i32(rows + 9), i32(width)), Space.ARRAY) for name in ("own", "table", "sums")
    )
    picks, b = Buffer("picks", I32, (i32(rows),), Space.ARRAY), Builder(Location(__file__, 1))

    def steps(i, value, shift, depth):
        picked, plan = b.load(picks, [i]), []
        for _ in range(rng.randint(2, 4)):
            action, row = rng.choice(["load", "store", "add", "gather", "scatter"]), i
            if is_shared := action in ("gather", "scatter"):
                row = b.add(rng.choice(INDICES)(b, i, picked), shift)
            elements = [(k, c) for k in range(rng.randint(1, 3) if is_shared else 1) for c in range(width)]
            plan += [(action, [b.add(row, k), i32(c)]) for k, c in elements if rng.random() < 0.85]
        for _ in range(len(plan) // 4):
            plan.insert(rng.randrange(len(plan)), plan.pop())
        for action, index in plan:
            if action in ("load", "gather"):
                value = b.add(value, b.load(own if action == "load" else table, index))
            elif action == "store":
                b.store(own, index, value)
            else:
                b.accumulate(own if action == "add" else sums, index, value)
            value = b.min(b.select(b.lt(value, 40), b.add(value, 1), b.sub(value, 39)), 50)
        if depth and rng.random() < 0.4:
            [value] = b.loop(TRIPS, [value], lambda trip, carried: [steps(i, carried, trip, depth - 1)])
        elif depth:
            runs = rng.choice([TRUE, b.ne(b.mod(picked, 3), 0), b.lt(20, i)])
            [value] = b.branch(runs, lambda: [steps(i, value, shift, depth - 1)], lambda: [value])
        return value

    b.parallel([rng.choice([COUNT, i32(rows)])], lambda i: [steps(i, const(type, 1), i32(0), 1)][:0])
    return Program("random", b.where, b.finish()), (own, table, sums), picks


def check(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    rows = rng.choice([5, 37, 64, 101])
    program, buffers, picks = random_program(rng, rows)
    arrays = {b: numbers.integers(0, 9, [extent.value for extent in b.shape]).astype(b.type.numpy) for b in buffers}
    arrays[picks] = rng.choice([numbers.permutation(rows), np.arange(rows)]).astype(np.int32)
    params, expected = {COUNT: rows, TRIPS: 2}, {buffer: array.copy() for buffer, array in arrays.items()}
    interpret(program, expected, params)

    execute(program, arrays, params, threads=rng.choice([1, 3]))
    for buffer in buffers:
        assert_array_equal(arrays[buffer], expected[buffer], err_msg=f"{buffer.name}, seed {seed}")


@pytest.mark.parametrize(("vector_bits", "seeds"), [(512, range(5)), (256, range(5, 10)), (128, range(10, 14))])
def test_random_accesses(monkeypatch, vector_bits, seeds):
    use_machine(monkeypatch, vector_bits)
    for seed in seeds:
        check(seed)
