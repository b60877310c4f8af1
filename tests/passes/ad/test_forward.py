"""Tangents of programs and of their adjoints, against finite differences."""

import numpy as np
import pytest
from ir_text import assert_prints, buffer, parse

from ti_adstack.errors import UnsupportedError
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.interpreter import interpret
from ti_adstack.ir.nodes import Buffer, Space, const
from ti_adstack.ir.types import F64
from ti_adstack.ir.verifier import verify
from ti_adstack.passes.ad.forward.state import TangentDirection
from ti_adstack.passes.ad.forward.sweep import inline_with_tangents, with_tangents
from ti_adstack.passes.ad.plan import plan_loops
from ti_adstack.passes.ad.reverse.stacks import Stack, new_capacity
from ti_adstack.passes.ad.reverse.sweep import differentiate
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals

X, Y = buffer("x"), buffer("y")
TANGENTS = {b: Buffer(f"d{b.name}", F64, b.shape, Space.ARRAY) for b in (X, Y, X.grad, Y.grad)}
START = {X: [2.0, 0.0, 3.0, 0.5], Y: [0.7, -1.0, 0.2, 0.4], X.grad: [0.0] * 4, Y.grad: [1.5, 0.0, -1.0, 2.0]}
MOTION = {X: [1.0, -2.0, 0.5, 4.0], Y: [0.3, 0.1, -0.2, 1.0], X.grad: [0.0] * 4, Y.grad: [0.5, 1.0, 0.0, -1.0]}

DIFFERENTIABLE = {
    "product": """
        %last: f64 = loop %t < 4 carry %v.0 = 1.0:
          %x: f64 = load x[%t]
          %next: f64 = mul %v.0, %x
          yield %next
        accumulate y[0], %last
    """,
    "recurrence in a branch": """
        parallel %i < 4:
          %x: f64 = load x[%i]
          %large: u1 = lt 1.0, %x
          %r: f64 = if %large:
            %last: f64 = loop %t < 3 carry %v.0 = %x:
              %s: f64 = sin %v.0
              %next: f64 = mul %s, %x
              yield %next
            yield %last
          else:
            %e: f64 = exp %x
            yield %e
          store y[%i], %r
    """,
    "sum of a parallel loop": """
        %total: f64 = parallel %i < 4:
          %x: f64 = load x[%i]
          %c: f64 = cos %x
          yield %c
        %square: f64 = mul %total, %total
        store y[1], %square
    """,
}
ATOMIC = {
    "contest": """
        parallel %i < 4:
          %x: f64 = load x[%i]
          %a: f64 = atomic max y[0], %x
          %b: f64 = atomic max y[1], -5.0
    """,
    "contest with entries that the loop changes": """
        parallel %i < 4:
          %x: f64 = load x[%i]
          %a: f64 = atomic max y[0], %x
          store x[%i], -1.0
    """,
    "product and old value": """
        parallel %i < 4:
          %x: f64 = load x[%i]
          %a: f64 = atomic mul y[0], %x
          %b: f64 = atomic add y[1], %a
          accumulate y[2], %b
    """,
}


def assert_tangents_match(program, numbers):
    def results(step):
        memory = {b: np.array(START[b]) + step * np.array(MOTION[b]) for b in TANGENTS}
        interpret(program, memory, numbers)
        return np.array([memory[b] for b in TANGENTS])

    memory = {b: np.array(START[b]) for b in TANGENTS} | {TANGENTS[b]: np.array(MOTION[b]) for b in TANGENTS}
    interpret(verify(with_tangents(program, TANGENTS)), memory, numbers)
    np.testing.assert_array_equal([memory[b] for b in TANGENTS], results(0))
    expected = (results(1e-6) - results(-1e-6)) / 2e-6
    np.testing.assert_allclose([memory[b] for b in TANGENTS.values()], expected, atol=1e-7)


@pytest.mark.parametrize("name", DIFFERENTIABLE | ATOMIC)
def test_the_tangent_of_a_program(name):
    assert_tangents_match(parse((DIFFERENTIABLE | ATOMIC)[name]), {})


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_the_tangent_of_an_adjoint(name):
    program = parse(DIFFERENTIABLE[name])
    plans = plan_loops(Activity(program), Intervals(Affine(program)), "auto", again=True)
    stacks = {loop: Stack(new_capacity()) for loop, plan in plans.items() if plan.history}
    adjoint = differentiate(program, Activity(program), plans, stacks, again=True)
    assert_tangents_match(adjoint, {stack.capacity: 4 for stack in stacks.values()})


def test_a_contest_stays_parallel():
    program = parse("""
        parallel %i < 4:
          %x: f64 = load x[%i]
          %a: f64 = atomic min y[0], %x
    """)
    assert_prints(
        with_tangents(program, TANGENTS),
        """
        parallel %0 < 4:
          %1: f64 = load x[%0]
          %2: f64 = atomic min y[0], %1
        parallel %3 < 4:
          %4: f64 = load x[%3]
          %5: f64 = load dx[%3]
          %6: f64 = load detached y[0]
          %7: u1 = eq %4, %6
          if %7:
            store dy[0], %5
        """,
    )


def test_a_region_takes_several_directions_at_once():
    inner = Builder()
    region = inner.region([F64, F64], lambda x, y: [inner.mul(inner.mul(x, x), y)])
    directions = [TangentDirection({param: const(F64, 1)}) for param in region.params]
    [value], slopes = inline_with_tangents(Builder(), region, [const(F64, 3), const(F64, 5)], directions)
    assert [value.value, *(slope.value for [slope] in slopes)] == [45, 30, 9]


def test_an_operation_with_no_rule_is_an_error_at_its_line():
    program = parse("""
        %x: f64 = load x[0]
        %total: f64, %leads: u1 = warp_sum 0, %x
        store y[0], %total
    """)
    with pytest.raises(UnsupportedError, match=r"line 2.*no derivative rule"):
        with_tangents(program, TANGENTS)
