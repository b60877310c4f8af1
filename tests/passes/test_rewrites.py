"""Dead code, loop invariants and inductions."""

import numpy as np
import pytest
from small_programs import FOR, SIZE, K, N, W, X, Y, assert_prints, kernel

from ti_adstack.ir.interpreter import interpret
from ti_adstack.ir.nodes import Buffer, Space, const, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Load, Loop
from ti_adstack.ir.types import F64
from ti_adstack.passes.transforms.cleanup import remove_dead_code
from ti_adstack.passes.transforms.inductions import close_inductions
from ti_adstack.passes.transforms.invariants import hoist_loads


def test_a_carried_value_that_feeds_only_itself_is_dead():
    def value(b, i):
        x = b.load(X, [i])
        return b.loop(N, [x, x], lambda _, unused, used: [b.exp(unused), b.sin(used)], FOR)[1]

    program = kernel(value)
    assert_prints(
        program,
        """
        %1: f64 = load x[%0]
        %2: f64, %3: f64 = loop %4 < $n carry %5 = %1, %6 = %1:
          %7: f64 = exp %5
          %8: f64 = sin %6
          yield %7, %8
        store y[%0], %3
        """,
    )
    assert_prints(
        remove_dead_code(program),
        """
        %1: f64 = load x[%0]
        %2: f64 = loop %3 < $n carry %4 = %1:
          %5: f64 = sin %4
          yield %5
        store y[%0], %2
        """,
    )


def test_a_push_that_nothing_pops_is_dead_and_an_unused_atomic_is_not():
    popped, forgotten = (Buffer(name, F64, (N,), Space.STACK) for name in ("popped", "forgotten"))

    def value(b, i):
        x = b.load(X, [i])
        b.store(popped, [i], x)
        b.store(forgotten, [i], b.exp(x))
        b.atomic(Operator.MAX, W, [i], x)
        return b.load(popped, [i])

    assert_prints(
        remove_dead_code(kernel(value)),
        """
        %1: f64 = load x[%0]
        store popped[%0], %1
        %2: f64 = atomic max w[%0], %1
        %3: f64 = load popped[%0]
        store y[%0], %3
        """,
    )


def repeated_sum(index_of, writes=False):
    def value(b, i):
        def trip(_, total):
            total = b.add(total, b.load(X, [index_of(b, i)]))
            if writes:
                b.store(X, [i], total)
            return [total]

        return b.loop(N, [const(F64, 1)], trip, FOR)[0]

    return kernel(value)


def loads_in_loop(program):
    [loop] = [op for op in program.body.walk() if isinstance(op, Loop)]
    return sum(isinstance(op, Load) for op in loop.nested())


def test_a_load_that_is_surely_in_bounds_leaves_its_loop():
    program = repeated_sum(lambda b, i: i)
    assert loads_in_loop(program) == 1
    assert_prints(
        hoist_loads(program),
        """
        %1: f64 = load x[%0]
        %2: f64 = loop %3 < $n carry %4 = 1.0:
          %5: f64 = add %4, %1
          yield %5
        store y[%0], %2
        """,
    )


def test_a_moved_load_stays_in_bounds_where_its_loop_would_not_have_run():
    program, memory = hoist_loads(repeated_sum(lambda b, i: b.add(i, SIZE))), {}
    interpret(program, memory, {N: 0})
    assert loads_in_loop(program) == 0
    assert memory[Y].tolist() == [1] * SIZE


def test_a_load_stays_in_a_loop_that_writes_its_buffer():
    assert loads_in_loop(hoist_loads(repeated_sum(lambda b, i: i, writes=True))) == 1


def summed_counter(update):
    def value(b, i):
        return b.loop(N, [i, i32(0)], lambda _, k, total: [update(b, k), b.add(total, k)], FOR)[1]

    return kernel(value, K)


def test_an_induction_is_no_longer_carried():
    assert_prints(
        close_inductions(summed_counter(lambda b, k: b.add(k, 4))),
        """
        %1: i32 = loop %2 < $n carry %3 = 0:
          %4: i32 = mul %2, 4
          %5: i32 = add %0, %4
          %6: i32 = add %3, %5
          yield %6
        store k[%0], %1
        """,
    )


UPDATES = {
    "up": lambda b, k: b.add(N, k),
    "down": lambda b, k: b.sub(k, N),
    "reflected": lambda b, k: b.sub(N, k),
    "doubled": lambda b, k: b.add(k, k),
}


@pytest.mark.parametrize("update", UPDATES)
def test_closing_inductions_keeps_the_result(update):
    before, after = {}, {}
    interpret(summed_counter(UPDATES[update]), before, {N: 5})
    interpret(close_inductions(summed_counter(UPDATES[update])), after, {N: 5})
    assert before[K].any()
    np.testing.assert_array_equal(after[K], before[K])
