"""How a carried value depends on its last one."""

import pytest
from ir_text import at_line, parse

from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.recurrences import Slope, classify

SLOPES = {
    "add %v, %x": Slope.SUM,
    "sub %v, %x": Slope.SUM,
    "max %v, %x": Slope.SELECTION,
    "sub %x, %v": Slope.PRODUCT,
    "mul %v, %x": Slope.PRODUCT,
    "mul %v, %v": Slope.NONLINEAR,
    "div %x, %v": Slope.NONLINEAR,
}


def slope(update, stored):
    program = parse(f"""
        %first: f64 = load w[0]
        %last: f64 = loop %t < $n carry %v = %first:
          %x: f64 = load x[%t]
          %next: f64 = {update}
          store z[%t], {stored}
          yield %next
        store y[0], %last
    """)
    [found] = classify(at_line(program, 2), Activity(program)).values()
    return found


@pytest.mark.parametrize("update", SLOPES)
def test_the_kind_of_slope(update):
    assert slope(update, "%x") is SLOPES[update]


def test_a_partial_sum_that_is_stored_is_no_reduction():
    assert slope("add %v, %x", "%next") is None
