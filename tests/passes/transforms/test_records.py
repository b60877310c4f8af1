"""A forward program that records a value, and the program that reads it back."""

from ir_text import assert_prints, at_line, parse

from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.transforms.records import Records

TICKETS = """
    parallel %i < 4:
      %ticket: i32 = atomic add k[0], 1
      %v: f64 = load x[%ticket]
      store y[%i], %v
"""


def tickets():
    program = parse(TICKETS)
    return Records(program, [at_line(program, 2)], Intervals(Affine(program)))


def test_the_forward_program_stores_the_value_by_its_counters():
    assert_prints(
        tickets().forward(),
        """
        parallel %0 < 4:
          %1: i32 = atomic add k[0], 1
          store k.record[%0], %1
          %2: f64 = load x[%1]
          store y[%0], %2
        """,
    )


def test_the_program_that_is_differentiated_loads_it():
    assert_prints(
        tickets().model(),
        """
        parallel %0 < 4:
          %1: i32 = load k.record[%0]
          %2: i32 = atomic add k[0], 1
          %3: f64 = load x[%1]
          store y[%0], %3
        """,
    )
