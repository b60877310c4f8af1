"""Checks become stores to the status word."""

from ir_text import assert_prints, parse, run

from ti_adstack.passes.transforms.faults import lower_checks

CHECKED = """
    %positive: u1 = lt 0, $n
    check %positive
    store y[$n], 1.0
"""


def test_a_check_notes_its_fault_if_it_is_the_first():
    program, faults = lower_checks(parse(CHECKED), check_bounds=False)
    assert [(fault.message, where.line) for fault, where in faults] == [("it failed.", 2)]
    assert_prints(
        program,
        """
        %0: u1 = lt 0, $n
        if %0:
        else:
          %1: i32 = load status[]
          %2: u1 = eq %1, 0
          if %2:
            store status[], 1
        store y[$n], 1.0
        """,
    )


def test_an_access_out_of_bounds_is_skipped_and_noted():
    program, faults = lower_checks(parse(CHECKED), check_bounds=True)
    assert [where.line for _, where in faults] == [2, 3]
    outcomes = [run(program, {"n": n}) for n in (1, -1, 4)]
    assert [(int(outcome["status"]), outcome["y"].sum()) for outcome in outcomes] == [(0, 1), (1, 0), (2, 0)]
