"""Which parallel loops have to take their iterations one by one."""

import pytest

from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Buffer, Param, Program, Space, i32
from ti_adstack.ir.types import I32
from ti_adstack.passes.transforms.ordering import keep_order

X, KEYS = (Buffer(name, I32, (i32(4), i32(4096)), Space.ARRAY) for name in ("x", "keys"))
OLD, NEW, ZERO = Param(I32, "old"), Param(I32, "new"), i32(0)

# Where an iteration reads and where it writes, and whether the order shows.
LOOPS = {
    "its own element": (lambda b, i: ([ZERO, i], [ZERO, i]), False),
    "the last time step": (lambda b, i: ([OLD, b.add(i, 1)], [b.add(OLD, 1), i]), False),
    "the other buffer of two": (lambda b, i: ([OLD, b.add(i, 1)], [NEW, i]), False),
    "a flattened row": (lambda b, i: ([ZERO, b.mul(i, OLD)],) * 2, False),
    "its neighbour": (lambda b, i: ([OLD, i], [OLD, b.add(i, 1)]), True),
    "a bin of a histogram": (lambda b, i: ([ZERO, b.load(KEYS, [ZERO, i])],) * 2, True),
}


@pytest.mark.parametrize(("indices", "in_order"), LOOPS.values(), ids=LOOPS)
def test_a_loop_is_marked_if_one_iteration_may_read_what_another_writes(indices, in_order):
    b = Builder()

    def body(i):
        source, target = indices(b, i)
        b.store(X, target, b.add(b.load(X, source), 1))
        return []

    b.parallel([i32(64)], body)
    assert keep_order(Program("k", None, b.finish())).body.ops[-1].in_order == in_order
