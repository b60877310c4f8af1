"""What the builder does to operations as they arrive: folding, sharing and placing."""

import numpy as np
import pytest
from small_programs import FOR, K, N, W, X, assert_prints, kernel

from ti_adstack.ir.builder import Builder
from ti_adstack.ir.interpreter import interpret
from ti_adstack.ir.nodes import Param, const, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.types import F32, F64, I32


def test_constants_fold_in_their_own_type():
    b = Builder()
    assert b.add(i32(2**31 - 1), 1) is i32(-(2**31))
    assert b.add(const(F32, 2**24), 1) is const(F32, 2**24)
    assert b.add(const(F64, 2**24), 1) is const(F64, 2**24 + 1)
    assert not b.finish().ops


def test_identities_leave_no_operation():
    assert_prints(
        kernel(lambda b, i: b.div(b.add(0, b.mul(1, b.load(X, [i]))), 1)),
        """
        %1: f64 = load x[%0]
        store y[%0], %1
        """,
    )


def test_only_integers_are_reassociated():
    b, real = Builder(), Param(F64, "real")
    assert b.sub(b.add(N, 5), 5) is N
    assert b.sub(b.add(real, 5), 5) is not real
    assert b.sub(real, real) is not const(F64, 0)


@pytest.mark.parametrize(("start", "divisor"), [(-7, -3), (-7, 3), (6, -3), (6, 3)])
def test_a_remainder_is_recovered_and_keeps_its_sign(start, divisor):
    def remainder(b, i):
        value = b.load(K, [i])
        return b.sub(value, b.mul(N, b.floordiv(value, N)))

    program, values = kernel(remainder, K), np.arange(start, start + 3, dtype=np.int32)
    memory = {K: values.copy()}
    interpret(program, memory, {N: divisor})
    assert program.body.ops[0].body.ops[-1].args[-1].op.operator is Operator.MOD
    assert memory[K].tolist() == (values % divisor).tolist()


def test_repeats_are_shared_in_either_order_only_where_they_commute():
    b, other = Builder(), Param(I32, "other")
    assert b.mul(N, other) is b.mul(other, N)
    assert b.sub(N, other) is b.sub(N, other)
    assert b.sub(N, other) is not b.sub(other, N)


def test_a_load_is_shared_until_a_write_that_may_reach_it():
    def value(b, i):
        doubled = b.add(b.load(X, [i]), b.load(X, [i]))
        b.store(X, [N], doubled)
        return b.sub(b.load(X, [i]), b.load(X, [N]))

    assert_prints(
        kernel(value),
        """
        %1: f64 = load x[%0]
        %2: f64 = add %1, %1
        store x[$n], %2
        %3: f64 = load x[%0]
        %4: f64 = sub %3, %2
        store y[%0], %4
        """,
    )


def test_an_invariant_leaves_its_loop_unless_it_could_trap():
    def value(b, i):
        return b.loop(N, [i], lambda _, total: [b.add(b.add(total, b.mul(i, N)), b.floordiv(i, N))], FOR)[0]

    assert_prints(
        kernel(value, K),
        """
        %1: i32 = mul %0, $n
        %2: i32 = loop %3 < $n carry %4 = %0:
          %5: i32 = add %4, %1
          %6: i32 = floordiv %0, $n
          %7: i32 = add %5, %6
          yield %7
        store k[%0], %2
        """,
    )


def test_a_cheap_branch_becomes_a_select_and_one_that_loads_stays():
    def value(b, i):
        x = b.load(X, [i])
        [size] = b.branch(b.lt(x, 0), lambda: [b.neg(x)], lambda: [x])
        return b.branch(b.lt(i, N), lambda: [b.load(W, [i])], lambda: [size])[0]

    assert_prints(
        kernel(value),
        """
        %1: f64 = load x[%0]
        %2: u1 = lt %1, 0.0
        %3: f64 = neg %1
        %4: f64 = select %2, %3, %1
        %5: u1 = lt %0, $n
        %6: f64 = if %5:
          %7: f64 = load w[%0]
          yield %7
        else:
          yield %4
        store y[%0], %6
        """,
    )
