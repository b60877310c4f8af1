"""Races that are found as the program runs."""

import re

import numpy as np
import pytest
from ir_text import SIZE, parse, printed, run

from ti_adstack.ir.nodes import Space
from ti_adstack.passes.transforms.faults import lower_checks, worded
from ti_adstack.passes.transforms.race_checks import check_races

THROUGH_TABLES = """
    parallel %i < 4:
      %from: i32 = load m[%i]
      %to: i32 = load k[%i]
      %old: f64 = load {source}[%from]
      %new: f64 = sin %old
      {write} y[%to], %new
"""
EACH, X = [0, 1, 2, 3], [1.0, 2.0, 3.0, 4.0]


def race_in(text, **arrays):
    """The line and the message, or None."""
    program, faults = lower_checks(check_races(parse(text)), check_bounds=False)
    memory = run(program, **arrays)
    np.testing.assert_array_equal(memory["y"], run(parse(text), **arrays)["y"])
    if not memory["status"]:
        return None
    fault, where = faults[memory["status"] - 1]
    return where.line, worded(fault, memory["details"].tolist()).partition("one parallel iteration ")[2]


def test_stores_race_only_if_their_values_differ():
    text = THROUGH_TABLES.format(source="x", write="store")
    assert race_in(text, x=X, m=EACH, k=[3, 0, 2, 1]) is None
    assert race_in(text, x=X, m=[0, 1, 1, 3], k=[0, 2, 2, 3]) is None
    found = race_in(text, x=X, m=EACH, k=[0, 2, 2, 3])
    assert found == (6, "stores to `y[2]` here, and another stores a different value in it on line 6.")


@pytest.mark.parametrize(("write", "verb"), [("store", "stores to"), ("accumulate", "updates")])
@pytest.mark.parametrize(("reads", "element"), [([0, 0, 2, 3], 0), ([0, 3, 2, 3], 3)], ids=["after", "before"])
def test_a_load_races_with_the_write_of_another_iteration(write, verb, reads, element):
    text = THROUGH_TABLES.format(source="y", write=write)
    assert race_in(text, y=X, m=[2, 0, 3, 1], k=[2, 0, 3, 1]) is None
    assert race_in(text, y=X, m=reads, k=EACH) == (6, f"{verb} `y[{element}]` here, and another reads it on line 4.")


def test_any_tables_get_the_verdict_of_a_search_over_all_pairs():
    text, random, verdicts = THROUGH_TABLES.format(source="y", write="accumulate"), np.random.default_rng(0), set()
    for reads, writes in random.integers(0, SIZE, (60, 2, SIZE)) // [[2], [1]] | [[0], [1]]:
        racing = {writes[i] for i in range(SIZE) for j in range(SIZE) if i != j and writes[i] == reads[j]}
        found = race_in(text, y=X, m=reads, k=writes)
        assert int(re.search(r"\d", found[1])[0]) in racing if found else not racing
        verdicts.add(bool(found))
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    "text",
    [
        THROUGH_TABLES.format(source="x", write="accumulate"),
        THROUGH_TABLES.format(source="x", write="store").replace("y[%to]", "y[%i]"),
        THROUGH_TABLES.format(source="x", write="store").replace("y[%to]", "c[%to]"),
    ],
    ids=["additions", "own elements", "no gradient"],
)
def test_what_cannot_spoil_a_gradient_costs_nothing(text):
    assert printed(check_races(parse(text))) == printed(parse(text))


def test_a_time_axis_takes_no_room():
    program = check_races(parse(THROUGH_TABLES.format(source="x", write="store").replace("y[%to]", "y[$t, %to]")))
    assert [len(buffer.shape) for buffer in program.buffers() if buffer.space is Space.SCRATCH] == [1] * 4
