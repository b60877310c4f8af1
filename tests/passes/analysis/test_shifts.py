"""Which arguments only move a launch along its buffers."""

import pytest
from ir_text import buffer, param, parse

from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.analysis.shifts import Shifts

T, N = param("t"), param("n")
STEP = """
    %next: i32 = {next}
    parallel %i < {extent}:
      %v: f64 = load x[$t, %i]
      store x[%next, %i], %v
"""


def shifts_of(next="add $t, 1", extent="$n"):
    return Shifts(Intervals(Affine(parse(STEP.format(next=next, extent=extent)))))


def test_a_time_step_shifts_for_as_long_as_it_stays_inside():
    shifts = shifts_of()
    assert shifts.family({T: 0, N: 4}) == shifts.family({T: 2, N: 4}) != shifts.family({T: 0, N: 3})
    origin = shifts.origin({T: 1, N: 4})
    assert [origin.offsets({T: t}) for t in (-1, 0, 2, 3)] == [
        None,
        {buffer("x", 2): [-1, 0]},
        {buffer("x", 2): [1, 0]},
        None,
    ]
    assert shifts.origin({T: 3, N: 4}) is None


@pytest.mark.parametrize(
    "change", [{"next": "mul $t, 2"}, {"next": "mod $t, 2"}, {"next": "add $n, 0"}, {"extent": "$t"}]
)
def test_an_argument_that_decides_overlaps_or_trips_is_no_shift(change):
    assert shifts_of(**change).family({T: 0, N: 4}) is None
