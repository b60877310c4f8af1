"""Forward programs that save what they overwrite."""

import pytest
from ir_text import assert_prints, buffer, parse, run

from ti_adstack.passes.transforms.saving import Saving

IN_PLACE = """
    parallel %i < 4:
      %v: f64 = load x[%i]
      %w: f64 = sin %v
      store x[%i], %w
"""
SCATTER = """
    parallel %i < 3:
      %cell: i32 = load k[%i]
      %v: f64 = load y[%i]
      %is_wanted: u1 = lt 0.0, %v
      if %is_wanted:
        accumulate x[%cell], %v
"""


def test_an_iteration_saves_its_own_element_in_a_slab():
    assert_prints(
        Saving(parse(IN_PLACE)).program(True, ()),
        """
        parallel %0 < 4:
          %1: i32 = sub %0, $slab_start
          %2: u1 = le 0, %1
          %3: u1 = lt %1, $slab_extent
          %4: u1 = and %2, %3
          if %4:
            %5: f64 = load x[%0]
            store x.slab[%1], %5
          %6: f64 = load x[%0]
          %7: f64 = sin %6
          store x[%0], %7
        """,
    )


def test_a_slab_holds_just_its_window():
    saving = Saving(parse(IN_PLACE))
    [slab] = saving.all_slabs
    after = run(saving.program(True, ()), slab.numbers(((1, 3),)), x=[5, 6, 7, 8])
    assert after["x.slab"].tolist() == [6, 7]


def test_a_scatter_first_notes_its_elements_in_a_trail():
    saving = Saving(parse(SCATTER))
    program, numbers = saving.program(False, [buffer("x")]), saving.trails[buffer("x")].numbers(saving.intervals)
    after = run(program, numbers, x=[5, 6, 7, 8], y=[1, -1, 2, 0], k=[3, 0, 3, 0])
    assert after["x.trail_index"].ravel().tolist() == [3, -1, 3]
    assert after["x.trail"][::2].tolist() == [8, 8]
    assert after["x"].tolist() == [5, 6, 7, 11]
    assert not saving.all_slabs


@pytest.mark.parametrize(
    "text",
    [
        "parallel %i < 4:\n  store x[0], 1.0",
        "parallel %i < 4:\n  loop %t < 2:\n    accumulate x[%i], 1.0",
        "parallel %i < 3:\n  %j: i32 = add %i, 1\n  accumulate x[%i], 1.0\n  accumulate x[%j], 1.0",
    ],
)
def test_an_element_that_may_have_been_written_already_gets_no_slab(text):
    assert not Saving(parse(text)).all_slabs


def test_an_index_that_the_kernel_itself_changes_gets_no_trail():
    text = "parallel %i < 4:\n  store k[%i], %i\nparallel %j < 4:\n  %cell: i32 = load k[%j]\n  store x[%cell], 1.0"
    assert list(Saving(parse(text)).trails) == [buffer("k")]


def test_an_element_that_an_earlier_loop_writes_is_saved_by_that_loop_alone():
    first, _ = (program := parse("parallel %i < 4:\n  store x[%i], 1.0\nparallel %j < 4:\n  store x[%j], 2.0")).body.ops
    assert [slab.write.ops[0] for slab in Saving(program).all_slabs] == first.body.ops


def test_an_index_that_its_own_loop_changes_gets_no_trail():
    text = "loop %t < 4:\n  %cell: i32 = load k[0]\n  store x[%cell], 1.0\n  store k[0], %t"
    assert buffer("x") not in Saving(parse(text)).trails


def test_the_writes_of_two_loops_have_places_of_their_own_in_a_trail():
    saving = Saving(
        parse("""
        parallel %i < 2:
          %a: i32 = load k[%i]
          accumulate x[%a], 1.0
          %b: i32 = load m[%i]
          accumulate x[%b], 1.0
        parallel %j < 2:
          accumulate x[%j], 1.0
    """)
    )
    numbers = saving.trails[buffer("x")].numbers(saving.intervals)
    after = run(saving.program(False, [buffer("x")]), numbers, x=[5, 6, 7, 8], k=[0, 2, 0, 0], m=[1, 3, 0, 0])
    assert after["x.trail"].tolist() == [5, 6, 7, 8, 5, 6]
