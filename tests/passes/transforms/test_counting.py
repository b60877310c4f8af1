"""Programs that count trips."""

from ir_text import assert_prints, at_line, parse, run

from ti_adstack.passes.transforms.counting import Tally, counting_program


def test_only_what_decides_the_trips_is_left():
    program = parse("""
        parallel %i < 4:
          %x: f64 = load x[%i]
          %more: u1, %last: f64, %sum: f64 = loop %t < 99 carry %on = True, %v = %x, %total = 0.0 while %on:
            %doubled: f64 = mul %v, 2.0
            %small: u1 = lt %doubled, 10.0
            %next: f64 = add %total, %v
            yield %small, %doubled, %next
          store y[%i], %sum
    """)
    counting = counting_program(program, Tally(at_line(program, 3).body.params[:1]))
    assert_prints(
        counting,
        """
        parallel %0 < 4:
          %1: f64 = load x[%0]
          %2: u1, %3: f64, %4: i32 = loop %5 < 99 carry %6 = True, %7 = %1, %8 = 0 while %6:
            %9: f64 = mul %7, 2.0
            %10: u1 = lt %9, 10.0
            %11: i32 = add %5, 1
            yield %10, %9, %11
          %12: i32 = load longest_runs[0]
          %13: u1 = lt %12, %4
          if %13:
            %14: i32 = atomic max longest_runs[0], %4
        """,
    )
    assert run(counting, x=[3, 1, 20, 2])["longest_runs"].tolist() == [4]
