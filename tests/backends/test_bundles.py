"""Accesses that move together do what they would do one by one."""

import random

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_array_equal

from ti_adstack.backends.llvm.lanes import LaneChooser
from ti_adstack.backends.llvm.sparse import lower_addresses
from ti_adstack.errors import Location
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Buffer, Param, Program, Space, i32
from ti_adstack.ir.types import F32, I32
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals

pytestmark = pytest.mark.cpu_only

ROWS = 75
INDICES = {
    "own": lambda i, picked: i,
    "data": lambda i, picked: picked,
    "clamped": lambda i, picked: i - (i > 0),
    "wrapped": lambda i, picked: (i + 5) % ROWS,
    "blocked": lambda i, picked: i // 16,
    "shared": lambda i, picked: 3,
}


def random_steps(rng, width):
    """Each is (action, index, row offset, component). The components of one action come in a random order."""
    steps = []
    for _ in range(rng.randint(3, 6)):
        action, index = rng.choice(["load", "store", "add", "gather", "scatter", "move"]), rng.choice(list(INDICES))
        rows = range(rng.randint(1, 3) if action in ("gather", "scatter") else 1)
        elements = [(row, component) for row in rows for component in range(width) if rng.random() < 0.8]
        steps += [(action, index, *element) for element in rng.sample(elements, min(len(elements), 14))]
    for _ in range(len(steps) // 4):
        steps.insert(rng.randrange(len(steps)), steps.pop())
    return steps


def check_random_program(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    width, dtype = rng.choice([1, 2, 3, 4, 5, 9, 12]), rng.choice(["f32", "f32", "f64", "i32"])
    steps, share = random_steps(rng, width), rng.choice([1, 0.6])
    picks = numbers.permutation(ROWS).astype(np.int32) if rng.random() < 0.5 else np.arange(ROWS, dtype=np.int32)
    runs = (numbers.random(ROWS) < share).astype(np.int32)
    start = numbers.integers(0, 9, (4, ROWS + 2, width)).astype(f"{dtype[0]}{int(dtype[1:]) // 8}")
    own, table, sums, moved = expected = start.copy()
    for i in np.flatnonzero(runs):
        value = 1
        for action, index, row, c in steps:
            k = INDICES[index](i, picks[i]) + row
            value += own[i, c] if action == "load" else table[k, c] if action == "gather" else 1
            value = min(value, 50) - 20 * (value > 45)
            if action in ("store", "add"):
                own[i, c] = value + own[i, c] * (action == "add")
            sums[k, c] += value * (action == "scatter")
            moved[picks[i], c] = value if action == "move" else moved[picks[i], c]

    fields = [ti.Vector.field(width, getattr(ti, dtype)) for _ in expected]
    for group in rng.choice([[fields], [[field] for field in fields], [fields[:2], fields[2:]]]):
        ti.root.dense(ti.i, ROWS + 2).place(*group)
    own, table, sums, moved = fields
    for field, values in zip(fields, start, strict=True):
        field.from_numpy(values)

    @ti.func
    def row_of(index: ti.template(), i, picked):
        options = ti.Vector([i, picked, ti.max(i - 1, 0), (i + 5) % ROWS, i // 16, 3])
        return options[ti.static(list(INDICES).index(index))]

    @ti.kernel
    def run(picks: ti.types.ndarray(), runs: ti.types.ndarray()):
        for i in range(ROWS):
            if ti.static(share == 1) or runs[i]:
                value = own[i][0] * 0 + 1
                for action, index, row, c in ti.static(steps):
                    k = row_of(index, i, picks[i]) + row
                    if ti.static(action == "load"):
                        value += own[i][c]
                    elif ti.static(action == "gather"):
                        value += table[k][c]
                    else:
                        value += 1
                    value = ti.min(value, 50) - 20 * ti.cast(value > 45, ti.i32)
                    if ti.static(action == "store"):
                        own[i][c] = value
                    elif ti.static(action == "add"):
                        own[i][c] += value
                    elif ti.static(action == "scatter"):
                        sums[k][c] += value
                    elif ti.static(action == "move"):
                        moved[picks[i]][c] = value

    run(picks, runs)
    assert_array_equal([field.to_numpy() for field in fields], expected)


def test_fields_that_share_their_cells(start):
    start({"unrolling_limit": 0}, forward="always", backend="llvm")
    check_random_program(seed=1)


def test_a_row_of_cells_is_one_bundle_until_a_write_comes_between():
    b = Builder(Location("by_hand.py", 1))
    grid = Buffer("grid", F32, (i32(50), i32(50), i32(2)), Space.ARRAY)
    cells = Buffer("cells", I32, (i32(64),), Space.ARRAY)

    def iteration(p):
        cell = b.load(cells, [p])
        elements = [[b.add(cell, i), b.add(cell, j), i32(c)] for i in range(2) for j in range(3) for c in range(2)]
        total = b.sum([b.load(grid, index) for index in elements])
        for index in [*elements[:4], elements[0]]:
            b.accumulate(grid, index, total)
        return []

    b.parallel([i32(64)], iteration)
    program = lower_addresses(Program("by_hand", b.where, b.finish()))
    [lanes] = LaneChooser(Intervals(Affine(program)), 256).choose(program.body.ops[0]).values()
    leaders = [op for op, bundle in lanes.bundles.items() if op is bundle.leader and op.buffer.name == "grid"]
    found = [(op.name, list(lanes.bundles[op].positions.values())) for op in leaders]
    assert found == [("load", [0, 1, 2, 3, 4, 5])] * 2 + [("accumulate", [0, 1, 2, 3]), ("accumulate", [0])]


def test_a_stencil_that_wraps_around_runs_along_its_rows():
    b = Builder(Location("by_hand.py", 1))
    u, t = Buffer("u", F32, (i32(9), i32(128), i32(128)), Space.ARRAY), Param(I32, "t")

    def row(i):
        def cell(j):
            right = b.select(b.lt(j, 127), b.add(j, 1), 0)
            b.store(u, [b.add(t, 1), i, j], b.add(b.load(u, [t, i, right]), b.load(u, [t, b.mod(b.add(i, 1), 128), j])))
            return []

        return b.loop(i32(128), [], cell)

    b.parallel([i32(128)], row)
    program = lower_addresses(Program("by_hand", b.where, b.finish()))
    [loop] = LaneChooser(Intervals(Affine(program)), 256).choose(program.body.ops[0])
    assert loop.name == "loop"
