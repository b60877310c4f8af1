"""Which forward values the adjoint reads."""

import pytest
from ir_text import at_line, lines_of, parse

from ti_adstack.passes.analysis import needs
from ti_adstack.passes.analysis.activity import Activity


@pytest.mark.parametrize(
    ("operation", "needed"),
    [("add %x, %c", []), ("mul %x, %c", [2]), ("sin %x", [1]), ("exp %x", [1, 3]), ("max %x, %c", [1, 2, 3])],
)
def test_a_rule_needs_what_it_reads_and_what_that_comes_from(operation, needed):
    program = parse(f"""
        %x: f64 = load x[0]
        %c: f64 = load c[0]
        %v: f64 = {operation}
        store y[0], %v
    """)
    assert lines_of(needs.needed_values(Activity(program))) == needed


@pytest.mark.parametrize(("operation", "history"), [("add %v.0, %x", []), ("mul %v.0, %x", ["v"])])
def test_history_is_what_one_trip_reads_of_the_last(operation, history):
    program = parse(f"""
        %x: f64 = load x[0]
        %last: f64 = loop %t < $n carry %v.0 = %x:
          %next: f64 = {operation}
          yield %next
        store y[0], %last
    """)
    assert [value.name for value in needs.history_needed(at_line(program, 2), Activity(program))] == history
