"""Regrouping, on printed IR."""

from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Buffer, Param, Program, Space, i32
from ti_adstack.ir.printer import format_program
from ti_adstack.ir.types import F32
from ti_adstack.passes.transforms.cleanup import remove_dead_code
from ti_adstack.passes.transforms.regrouping import regroup

X, OUT = (Buffer(name, F32, (i32(8), i32(3)), Space.ARRAY) for name in ("x", "out"))
P = Param(F32, "p")


def regrouped(formula, fast_math=True):
    """The arithmetic of a loop that stores what `formula(b, x, y, z)` gives."""
    b = Builder()

    def body(i):
        for k, value in enumerate(formula(b, *(b.load(X, [i, i32(k)]) for k in range(3)))):
            b.store(OUT, [i, i32(k)], value)
        return []

    b.parallel([i32(8)], body)
    text = format_program(regroup(remove_dead_code(Program("k", None, b.finish(), fast_math))))
    return [line.split(" = ")[1] for line in text.splitlines() if " = " in line and "load" not in line]


def shifted_and_scaled(b, x, y, z):
    return [b.mul(b.sub(x, 0.5), 4)]


def test_a_constant_factor_is_spread_over_a_constant_shift():
    assert regrouped(shifted_and_scaled) == ["mul %1, 4.0", "sub %2, 2.0"]


def test_nothing_moves_without_fast_math():
    assert regrouped(shifted_and_scaled, fast_math=False) == ["sub %1, 0.5", "mul %2, 4.0"]


def test_a_value_with_another_use_is_left_whole():
    assert regrouped(lambda b, x, y, z: [b.mul(b.sub(x, 0.5), 4), b.sub(x, 0.5)]) == ["sub %1, 0.5", "mul %2, 4.0"]


def test_factors_that_do_not_change_are_combined_first():
    assert regrouped(lambda b, x, y, z: [b.mul(b.mul(x, P), 3)]) == ["mul $p, 3.0", "mul %1, %2"]


def test_a_division_comes_after_a_product():
    assert regrouped(lambda b, x, y, z: [b.mul(b.div(x, P), y)]) == ["mul %1, %2", "div %3, $p"]


def test_a_common_factor_is_taken_out():
    assert regrouped(lambda b, x, y, z: [b.sub(b.mul(x, z), b.mul(z, y))]) == ["sub %1, %2", "mul %4, %3"]


def test_a_sum_of_values_that_change_together_stays_as_written():
    assert regrouped(lambda b, x, y, z: [b.add(b.add(z, y), x)]) == ["add %3, %2", "add %4, %1"]


def test_a_very_long_chain_takes_no_deep_recursion():
    def chain(b, x, y, z):
        for _ in range(3000):
            x = b.add(x, y)
        return [b.add(x, 1)]

    assert len(regrouped(chain)) == 3001
