"""Elements that a loop updates become carried values."""

from ir_text import assert_prints, parse, printed

from ti_adstack.passes.transforms.promotion import promote_elements

UPDATED = """
    parallel %i < 4:
      loop %t < $n:
        %old: f64 = load x[{index}]
        %new: f64 = sin %old
        store x[{index}], %new
"""


def test_an_own_element_is_loaded_before_the_loop_and_stored_after_it():
    assert_prints(
        promote_elements(parse(UPDATED.format(index="%i"))),
        """
        parallel %0 < 4:
          %1: u1 = le 0, %0
          %2: u1 = lt %0, 4
          %3: u1 = and %1, %2
          %4: f64 = if %3:
            %5: f64 = load x[%0]
            yield %5
          else:
            yield 0.0
          %6: f64 = loop %7 < $n carry %x.8 = %4:
            %9: f64 = sin %x.8
            yield %9
          if %3:
            store x[%0], %6
        """,
    )


def test_an_element_that_iterations_share_or_that_moves_stays_in_memory():
    for index in ("0", "%t"):
        program = parse(UPDATED.format(index=index))
        assert printed(promote_elements(program)) == printed(program)
