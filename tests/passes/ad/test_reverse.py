"""The plan and the adjoint of each construct, as text."""

import pytest
from ir_text import assert_prints, parse, run

from ti_adstack.passes.ad.plan import plan_loops
from ti_adstack.passes.ad.reverse.stacks import Stack, new_capacity
from ti_adstack.passes.ad.reverse.sweep import differentiate
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals

FOLD = """
    %last: f64 = loop %t < 4 carry %v.0 = 1.0:
      %x: f64 = load x[%t]
      %next: f64 = {}
      yield %next
    accumulate y[0], %last
"""
REASONS = {
    "add %v.0, %x": "`v` is a sum",
    "mul %v.0, %x": "`v` is a product",
    "min %v.0, %x": "`v` is a selection (min, max or last assigned)",
    "div %x, %v.0": "`v` is a recurrence, and the adjoint reads `v` from every trip",
}


def planned(program):
    return plan_loops(Activity(program), Intervals(Affine(program)), "auto")


def adjoint_of(text):
    program = parse(text)
    plans = planned(program)
    stacks = {loop: Stack(new_capacity()) for loop, plan in plans.items() if plan.history}
    return differentiate(program, Activity(program), plans, stacks)


@pytest.mark.parametrize("update", REASONS)
def test_a_plan_gives_its_reason(update):
    assert [plan.reason for plan in planned(parse(FOLD.format(update))).values()] == [REASONS[update]]


def test_a_store_consumes_its_gradient_and_an_addition_does_not():
    adjoint = adjoint_of("""
        parallel %i < 4:
          %x: f64 = load x[%i]
          %s: f64 = sin %x
          store y[%i], %s
          accumulate z[], %x
    """)
    assert_prints(
        adjoint,
        """
        parallel %0 < 4:
          %1: f64 = load x[%0]
          %2: f64 = load z.grad[]
          %3: f64 = atomic exchange y.grad[%0], 0.0
          %4: f64 = cos %1
          %5: f64 = scale %3, %4
          %6: f64 = add %2, %5
          accumulate x.grad[%0], %6
        """,
    )


def test_a_branch_is_replayed_and_swept_in_its_own_arm():
    adjoint = adjoint_of("""
        %x: f64 = load x[0]
        %positive: u1 = lt 0.0, %x
        if %positive:
          %root: f64 = log %x
          accumulate y[0], %root
    """)
    assert_prints(
        adjoint,
        """
        %0: f64 = load x[0]
        %1: u1 = lt 0.0, %0
        %2: f64 = if %1:
          %3: f64 = load y.grad[0]
          %4: f64 = div 1.0, %0
          %5: f64 = scale %3, %4
          yield %5
        else:
          yield 0.0
        accumulate x.grad[0], %2
        """,
    )


def test_a_sum_runs_forwards_with_no_stack():
    assert_prints(
        adjoint_of(FOLD.format("add %v.0, %x")),
        """
        %0: f64 = load y.grad[0]
        loop %1 < 4:
          accumulate x.grad[%1], %0
        """,
    )


def test_a_recurrence_fills_a_stack_and_runs_backwards():
    assert_prints(
        adjoint_of(FOLD.format("div %x, %v.0")),
        """
        %0: f64 = loop %1 < 4 carry %v.2 = 1.0:
          store v.stack[%1], %v.2
          %3: f64 = load x[%1]
          %4: f64 = div %3, %v.2
          yield %4
        %5: f64 = load y.grad[0]
        %6: f64 = loop %7 < 4 reversed carry %8 = %5:
          %v.9: f64 = load v.stack[%7]
          %10: f64 = load x[%7]
          %11: f64 = div %10, %v.9
          %12: f64 = div 1.0, %v.9
          %13: f64 = scale %8, %12
          %14: f64 = mul %11, %12
          %15: f64 = neg %14
          %16: f64 = scale %8, %15
          accumulate x.grad[%7], %13
          yield %16
        """,
    )


def test_the_size_of_a_product_before_its_last_zero_is_forgotten():
    adjoint = adjoint_of(
        FOLD.format("add %product, %x").replace("%next:", "%product: f64 = mul %v.0, %x\n      %next:")
    )
    # ((((1 + 1) * 64 + 1) * 0 + 1) * 3 + 1) * 5
    assert run(adjoint, x=[64, 0, 3, 5], y_grad=[1, 0, 0, 0])["x.grad"].tolist() == [0, 129 * 15, 5, 4]
