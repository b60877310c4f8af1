"""Atomics that become loads and stores, and loops that become serial for them."""

import pytest
from ir_text import assert_prints, parse, printed

from ti_adstack.passes.transforms.atomics import resolve_atomics

UPDATE = """
    parallel %i < 4:
      %x: f64 = load x[%i]
      %old: f64 = atomic {}, %x
"""
TICKETS = """
    parallel %i < 4:
      %ticket: i32 = atomic add k[0], 1
      store m[%i], %ticket
"""


def test_a_product_on_an_own_element_is_a_load_and_a_store():
    program, fixes_order = resolve_atomics(parse(UPDATE.format("mul y[%i]")), repeatable=False)
    assert not fixes_order
    assert_prints(
        program,
        """
        parallel %0 < 4:
          %1: f64 = load x[%0]
          %2: f64 = load y[%0]
          %3: f64 = mul %2, %1
          store y[%0], %3
        """,
    )


def test_a_shared_product_runs_in_order_and_keeps_its_old_values():
    program, fixes_order = resolve_atomics(parse(UPDATE.format("mul y[0]")), repeatable=False)
    assert fixes_order
    assert_prints(
        program,
        """
        loop %0 < 4:
          %1: f64 = load x[%0]
          %2: f64 = load y[0]
          %3: f64 = keep %2
          %4: f64 = mul %3, %1
          store y[0], %4
        """,
    )


@pytest.mark.parametrize("text", [UPDATE.format("max y[0]"), TICKETS], ids=["maximum", "tickets"])
def test_these_stay_atomic_unless_the_launch_must_be_repeatable(text):
    program, fixes_order = resolve_atomics(parse(text), repeatable=False)
    assert (printed(program), fixes_order) == (printed(parse(text)), False)
    program, fixes_order = resolve_atomics(parse(text), repeatable=True)
    assert fixes_order
    assert printed(program).startswith("loop %0 < 4:")
