"""Variables that grow by a fixed step."""

import numpy as np
import pytest
from ir_text import assert_prints, parse, run

from ti_adstack.passes.transforms.inductions import close_inductions

SUMMED_COUNTER = """
    %last: i32, %sum: i32 = loop %t < $n carry %k = 3, %total = 0:
      %stepped: i32 = {update}
      %next: i32 = add %total, %k
      yield %stepped, %next
    store k[0], %sum
"""


def test_an_integer_induction_is_no_longer_carried():
    assert_prints(
        close_inductions(parse(SUMMED_COUNTER.format(update="add %k, 4"))),
        """
        %0: i32 = loop %1 < $n carry %2 = 0:
          %3: i32 = mul %1, 4
          %4: i32 = add %3, 3
          %5: i32 = add %2, %4
          yield %5
        store k[0], %0
        """,
    )


def test_a_float_keeps_its_running_value_and_its_gradient_takes_the_closed_form():
    program = parse("""
        %step: f64 = load x[0]
        %last: f64 = loop %t < $n carry %v = 0.5:
          store y[%t], %v
          %next: f64 = add %v, %step
          yield %next
    """)
    assert_prints(
        close_inductions(program),
        """
        %0: f64 = load x[0]
        %1: f64 = loop %2 < $n carry %3 = 0.5:
          %4: f64 = cast %2
          %5: f64 = mul %4, %0
          %6: f64 = add %5, 0.5
          %7: f64 = custom %6, %3 'identity'
          store y[%2], %7
          %8: f64 = add %3, %0
          yield %8
        """,
    )


@pytest.mark.parametrize("update", ["add $n, %k", "sub %k, $n", "sub $n, %k", "add %k, %k"])
def test_the_result_stays_the_same(update):
    text = SUMMED_COUNTER.format(update=update)
    before = run(parse(text), {"n": 5})["k"]
    assert before.any()
    np.testing.assert_array_equal(run(close_inductions(parse(text)), {"n": 5})["k"], before)
