"""Python's operators build the operations that they name."""

import pytest
from ir_text import assert_prints, buffer

from ti_adstack.ir import formulas
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Program, i32


def built(function):
    b = Builder()
    entries = formulas.vector(b, [b.load(buffer("x"), [i32(k)]) for k in range(2)])
    b.store(buffer("y"), [i32(0)], function(entries).value)
    return Program("test", None, b.finish())


def test_operands_keep_their_order():
    assert_prints(
        built(lambda x: formulas.where(x[0] > 1, 2 - x[0], 3 / x[1])),
        """
        %0: f64 = load x[0]
        %1: f64 = load x[1]
        %2: u1 = lt 1.0, %0
        %3: f64 = sub 2.0, %0
        %4: f64 = div 3.0, %1
        %5: f64 = select %2, %3, %4
        store y[0], %5
        """,
    )


def test_an_array_of_formulas_is_a_matrix():
    assert_prints(
        built(lambda x: (x[0] * x) @ x),
        """
        %0: f64 = load x[0]
        %1: f64 = load x[1]
        %2: f64 = mul %0, %0
        %3: f64 = mul %0, %1
        %4: f64 = mul %2, %0
        %5: f64 = mul %3, %1
        %6: f64 = add %4, %5
        store y[0], %6
        """,
    )


def test_a_formula_is_neither_true_nor_false():
    with pytest.raises(TypeError, match="Use `where`"):
        built(lambda x: x[0] if x[0] < 1 else x[1])
