"""Which values carry a gradient."""

import pytest
from ir_text import lines_of, parse

from ti_adstack.passes.analysis.activity import Activity

PATH = """
    %x: f64 = {}
    %v: f64 = {} %x
    {}[0], %v
"""


def test_a_path_from_a_gradient_to_a_gradient():
    activity = Activity(parse(PATH.format("load x[0]", "sin", "accumulate y")))
    assert (lines_of(activity.values), lines_of(activity.ops)) == ([1, 2], [1, 2, 3])


@pytest.mark.parametrize(
    "parts",
    [
        ("load c[0]", "sin", "accumulate y"),
        ("load detached x[0]", "sin", "accumulate y"),
        ("load x[0]", "floor", "accumulate y"),
        ("load x[0]", "sin", "store c"),
    ],
    ids=" ".join,
)
def test_a_path_that_is_cut(parts):
    assert not Activity(parse(PATH.format(*parts))).ops


def test_a_store_has_an_adjoint_whatever_it_stores():
    activity = Activity(parse(PATH.format("load c[0]", "sin", "store y")))
    assert (lines_of(activity.values), lines_of(activity.ops)) == ([], [3])
