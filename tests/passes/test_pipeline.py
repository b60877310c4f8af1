"""The passes together."""

import pytest
from ir_text import assert_prints, parse, printed

from ti_adstack import limits
from ti_adstack.errors import LimitError
from ti_adstack.passes.pipeline import prepare

CAPTURED = """
    parallel %i < 4:
      %unused: f64 = load w[%i]
      loop %t < $n:
        %gain: f64 = load w[0]
        %old: f64 = atomic mul x[%i], %gain
"""


def test_each_pass_builds_on_the_last_and_the_capture_is_left_alone():
    captured = parse(CAPTURED)
    program, fixes_order = prepare(captured, repeatable=False, check_bounds=False)
    assert not fixes_order
    assert printed(captured) == printed(parse(CAPTURED))
    assert_prints(
        program,
        """
        parallel %0 < 4:
          %1: f64 = load w[0]
          %2: u1 = le 0, %0
          %3: u1 = lt %0, 4
          %4: u1 = and %2, %3
          %5: f64 = if %4:
            %6: f64 = load x[%0]
            yield %6
          else:
            yield 0.0
          %7: f64 = loop %8 < $n carry %x.9 = %5:
            %10: f64 = mul %x.9, %1
            yield %10
          if %4:
            store x[%0], %7
        """,
    )


def test_accesses_stay_in_place_where_bounds_are_checked():
    assert_prints(
        prepare(parse(CAPTURED), repeatable=False, check_bounds=True)[0],
        """
        parallel %0 < 4:
          loop %1 < $n:
            %2: f64 = load w[0]
            %3: f64 = load x[%0]
            %4: f64 = mul %3, %2
            store x[%0], %4
        """,
    )


def test_a_program_that_is_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPERATIONS", 4)
    with pytest.raises(LimitError, match="has 5 operations, and the limit is 4"):
        prepare(parse(CAPTURED), repeatable=False, check_bounds=False)
