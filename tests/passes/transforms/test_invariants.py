"""Loads that leave their loops."""

from ir_text import assert_prints, parse, printed, run

from ti_adstack.passes.transforms.invariants import hoist_loads

REPEATED_SUM = """
    %sum: f64 = loop %t < $n carry %total = 1.0:
      %x: f64 = load x[{index}]
      %next: f64 = add %total, %x
      store {output}[%t], %next
      yield %next
"""


def test_a_load_that_is_surely_in_bounds_leaves_its_loop():
    assert_prints(
        hoist_loads(parse(REPEATED_SUM.format(index=2, output="y"))),
        """
        %0: f64 = load x[2]
        %1: f64 = loop %2 < $n carry %3 = 1.0:
          %4: f64 = add %3, %0
          store y[%2], %4
          yield %4
        """,
    )


def test_a_moved_load_stays_in_bounds_where_its_loop_would_not_have_run():
    program = hoist_loads(parse(REPEATED_SUM.format(index="$j", output="y")))
    assert_prints(
        program,
        """
        %0: u1 = le 0, $j
        %1: u1 = lt $j, 4
        %2: u1 = and %0, %1
        %3: f64 = if %2:
          %4: f64 = load x[$j]
          yield %4
        else:
          yield 0.0
        %5: f64 = loop %6 < $n carry %7 = 1.0:
          %8: f64 = add %7, %3
          store y[%6], %8
          yield %8
        """,
    )
    assert not run(program, {"n": 0, "j": 99})["y"].any()


def test_a_load_stays_in_a_loop_that_writes_its_buffer():
    program = parse(REPEATED_SUM.format(index=2, output="x"))
    assert printed(hoist_loads(program)) == printed(program)


def test_a_load_just_past_the_end_is_not_taken_to_be_in_bounds():
    assert not run(hoist_loads(parse(REPEATED_SUM.format(index=4, output="y"))), {"n": 0})["y"].any()
