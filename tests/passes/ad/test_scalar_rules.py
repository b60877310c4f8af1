"""The rules themselves: in both modes, at second order, and where one is missing."""

import numpy as np
import pytest
from ir_text import buffer, parse, run

from ti_adstack.errors import UnsupportedError
from ti_adstack.ir import semantics
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Program, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.types import F64
from ti_adstack.passes.ad import rules
from ti_adstack.passes.ad.reverse.sweep import differentiate
from ti_adstack.passes.analysis.activity import Activity

POINT = [0.7, 0.3]
OPERANDS = [
    (operator, position)
    for operator, group in rules.RULES.items()
    for position in range(len(group))
    if operator is not Operator.SELECT
]


def adjoint_of(program):
    return differentiate(program, Activity(program), {}, {})


def rule_as_program(operator, position):
    """y[0] = x[2] times the slope of `operator` at x[0] and x[1]."""
    b = Builder()
    *operands, g = (b.load(buffer("x"), [i32(k)]) for k in (*range(len(rules.RULES[operator])), 2))
    op = parse(f"%out: f64 = {operator} {', '.join(['1.0'] * len(operands))}").body.ops[0]
    b.store(
        buffer("y"), [i32(0)], rules.apply(op, position, rules.Differential(b, g), [*operands, b(operator, *operands)])
    )
    return Program("rule", None, b.finish())


def slope(function, point, position, step):
    offset = step * np.eye(len(point))[position]
    return (function(point + offset) - function(point - offset)) / (2 * step)


@pytest.mark.parametrize(("operator", "position"), OPERANDS)
@pytest.mark.parametrize("g", [0.0, -1.5])
def test_a_rule_is_right_and_so_is_its_own_derivative(operator, position, g):
    def function(x):
        return semantics.evaluate(operator, F64, F64, x[: len(rules.RULES[operator])])

    def expected(x):
        return x[2] * slope(function, x, position, 1e-4)

    program, x = rule_as_program(operator, position), np.array([*POINT, g, 0])
    assert run(program, x=x)["y"][0] == pytest.approx(expected(x), rel=1e-6)
    second = run(adjoint_of(program), x=x, y_grad=[1, 0, 0, 0]).get("x.grad", np.zeros(4))
    np.testing.assert_allclose(second, [slope(expected, x, k, 1e-4) for k in range(4)], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("x", [[0, 1, np.nan, 0], [np.inf, 1, 0, 0]], ids=["zero operand", "zero tangent"])
def test_either_zero_of_a_scale_wins(x):
    assert run(rule_as_program(Operator.SCALE, 1), x=x)["y"][0] == 0


def test_every_operator_on_floats_has_a_rule_or_lacks_one_on_purpose():
    on_floats = {*semantics.FLOAT, Operator.SELECT, Operator.CAST, Operator.BITCAST} - semantics.COMPARISONS
    assert on_floats - rules.RULES.keys() == {kind for kind in rules.NO_GRADIENT if isinstance(kind, Operator)}


def test_a_missing_rule_is_an_error(monkeypatch):
    monkeypatch.delitem(rules.RULES, Operator.SIN)
    for name, operation in {"sin": "%v: f64 = sin %x", "warp_sum": "%v: f64, %leads: u1 = warp_sum 0, %x"}.items():
        program = parse(f"%x: f64 = load x[0]\n{operation}\nstore y[0], %v")
        with pytest.raises(UnsupportedError, match=f"line 2: a gradient passes through `{name}`, which has no"):
            adjoint_of(program)


@pytest.mark.parametrize(
    ("operator", "position", "point", "expected"),
    [
        (Operator.ABS, 0, [-0.25, 0], -1),
        (Operator.ABS, 0, [0, 0], 0),
        (Operator.POW, 0, [0, 0], 0),
        (Operator.POW, 1, [0, 2], 0),
    ],
)
def test_a_slope_at_or_near_a_special_point(operator, position, point, expected):
    assert run(rule_as_program(operator, position), x=[*point, 1, 0])["y"][0] == expected
