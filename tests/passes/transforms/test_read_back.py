"""Results that the adjoint reads back from memory."""

import numpy as np
import pytest
from ir_text import assert_prints, parse, printed, run

from ti_adstack.passes.ad.reverse.sweep import differentiate
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.transforms.read_back import read_results_back

IN_PLACE = """
    parallel %i < 4:
      %x: f64 = load x[%i]
      %inner: f64 = {}
      %outer: f64 = {}
      store {}[%i], %outer
"""
X = np.array([-1.5, -0.25, 0.5, 2.0])
SLOPES = {
    ("mul %x, 3.0", "max %inner, 0.0"): 3 * (X > 0),
    ("min 1.0, %x", "max -1.0, %inner"): 1 * (abs(X) < 1),
    ("tanh %x", "max %inner, 0.0"): (X > 0) / np.cosh(X) ** 2,
    ("neg %x", "exp %inner"): -np.exp(-X),
    ("add %x, 2.0", "sqrt %inner"): 0.5 / np.sqrt(X + 2),
}


def test_a_clamp():
    assert_prints(
        read_results_back(parse(IN_PLACE.format("min 1.0, %x", "max %inner, -1.0", "x"))),
        """
        parallel %0 < 4:
          %1: f64 = load x[%0]
          %2: f64 = min %1, 1.0
          %3: f64 = max %2, -1.0
          store x[%0], %3
          %4: f64 = load detached x[%0]
          %5: f64 = custom %3, %2, %4 'read_back'
        """,
    )


@pytest.mark.parametrize("operations", SLOPES, ids="; ".join)
def test_the_adjoint_is_right_on_the_overwritten_field(operations):
    text = IN_PLACE.format(*operations, "x")
    program = read_results_back(parse(text))
    adjoint = differentiate(program, Activity(program), {}, {})
    after = run(parse(text), x=X)["x"]
    np.testing.assert_array_equal(run(program, x=X)["x"], after)
    np.testing.assert_allclose(run(adjoint, x=after, x_grad=np.ones(4))["x.grad"], SLOPES[operations])


@pytest.mark.parametrize(
    "parts",
    [("sin %x", "max 0.0, %inner", "x"), ("mul %x, 0.1", "max %x, %inner", "x"), ("neg %x", "max 0.0, %inner", "y")],
    ids=["the old value is needed anyway", "both operands are overwritten", "not in place"],
)
def test_nothing_changes_where_it_would_not_help(parts):
    program = parse(IN_PLACE.format(*parts))
    assert printed(read_results_back(program)) == printed(program)
