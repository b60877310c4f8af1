"""Races that the indices show."""

import textwrap

import pytest
from ir_text import param, parse

from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.analysis.needs import needed_values
from ti_adstack.passes.analysis.races import Races

SURE, POSSIBLE, NONE = [True], [False], []


def verdicts(source, target, condition="True", trips=4, operation="sin %old"):
    """Of `if condition: target = operation(source)`."""
    body = f"""
        %before: i32 = sub %i, 1
        %mirrored: i32 = sub 3, %i
        %half: i32 = floordiv %i, 2
        %other_half: i32 = xor %i, 2
        %clamped: i32 = max %i, 1
        %data: i32 = load k[%i]
        %inside: u1 = lt 0, %i
        %parity: i32 = mod %i, 2
        %odd: u1 = eq %parity, 1
        %flagged: u1 = lt 0, %data
        if {condition}:
          %old: f64 = load {source}
          %new: f64 = {operation}
          store {target}, {"%old" if operation == "detach %old" else "%new"}
    """
    program = parse("parallel %i < $n:" + textwrap.indent(textwrap.dedent(body), "  "))
    activity, intervals = Activity(program), Intervals(Affine(program))
    races = Races(activity, needed_values(activity), intervals).find(intervals.at({param("n"): trips}))
    return [race.is_sure for race in races]


CASES = {
    "scan": (("x[%before]", "x[%i]"), SURE),
    "scan behind a test of the index": (("x[%before]", "x[%i]", "%inside"), SURE),
    "scan of one element": (("x[%before]", "x[%i]", "%inside", 1), NONE),
    "scan behind a test of the data": (("x[%before]", "x[%i]", "%flagged"), POSSIBLE),
    "red and black": (("x[%before]", "x[%i]", "%odd"), POSSIBLE),
    "reversal": (("x[%mirrored]", "x[%i]"), SURE),
    "one half from the other": (("x[%other_half]", "x[%i]", "True", 2), NONE),
    "both halves": (("x[%other_half]", "x[%i]"), SURE),
    "own element": (("x[%i]", "x[%i]"), NONE),
    "rival values": (("x[%i]", "y[%half]"), SURE),
    "rival values in one element": (("x[%i]", "y[0]", "%inside"), SURE),
    "one winner": (("x[%i]", "y[%half]", "%odd"), NONE),
    "equal values": (("x[%half]", "y[%half]"), NONE),
    "a copy to the edge that leaves the rest": (("x[%clamped]", "x[%i]", "True", 4, "detach %old"), NONE),
    "through data": (("x[%i]", "y[%data]"), NONE),
}


@pytest.mark.parametrize("name", CASES)
def test_the_verdict(name):
    arguments, expected = CASES[name]
    assert verdicts(*arguments) == expected
