"""Elements that a loop updates become carried values."""

from ir_text import assert_prints, buffer, parse, printed, run

from ti_adstack.ir.ops import Loop
from ti_adstack.passes.analysis.activity import Activity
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


def test_two_elements_that_may_be_one_give_the_same_result():
    program = parse("""
        loop %t < 2:
          %a: f64 = load x[$j]
          %doubled: f64 = mul %a, 2.0
          store x[$j], %doubled
          accumulate x[$l], 1.0
    """)
    assert run(promote_elements(program), {"j": 1, "l": 1}, x=[0, 1, 0, 0])["x"].tolist() == [0, 7, 0, 0]


def test_a_promoted_element_with_no_gradient_passes_none():
    program = promote_elements(
        parse("""
        loop %t < 2:
          %old: f64 = load c[0]
          accumulate y[0], %old
          %x: f64 = load x[%t]
          store c[0], %x
    """)
    )
    assert any(isinstance(op, Loop) and op.results for op in program.body.walk())
    assert not any(op.buffer is buffer("x") for op in Activity(program).ops)
