"""What values come from, and where operations stand."""

from ir_text import at_line, lines_of, parse

from ti_adstack.passes.analysis import flow

PROGRAM = parse("""
    %x: f64 = load x[0]
    %w: f64 = load w[0]
    %trips: i32 = load k[0]
    %a: f64, %b: f64 = loop %t < %trips carry %v = %x, %other = %w:
      %low: u1 = lt %other, 1.0
      %next: f64 = if %low:
        %s: f64 = sin %v
        yield %s
      else:
        yield %v
      yield %next, %other
""")
RESULT = at_line(PROGRAM, 4).results[0]


def test_data_flows_around_a_loop_and_through_both_arms():
    assert lines_of(flow.closure([RESULT], flow.data_sources)) == [1, 4, 6, 7]


def test_conditions_and_trip_counts_are_sources_too():
    assert lines_of(flow.closure([RESULT])) == [1, 2, 3, 4, 5, 6, 7]


def test_nesting_lists_the_outermost_first():
    assert [op.where.line for op in flow.nesting(PROGRAM)[at_line(PROGRAM, 7)]] == [4, 6]
