"""Every derivative rule against finite differences, and the conventions where there is no derivative."""

import math

import numpy as np
import pytest
import taichi as ti
from differences import central_differences

from ti_adstack.passes.ad import rules

from .bench import POINTS, close

pytestmark = pytest.mark.slow_on_taichi


def frexp(a, b, c):
    mantissa, _ = ti.frexp(9 * a)
    _, exponent = ti.frexp(9 * b)
    return mantissa * exponent


def unchosen_direction(a, b, c):
    return ti.select(c > 0, ti.Vector([a, b]).normalized().sum(), a)


# Each operand differs from the others, so that a rule that mixes them up fails.
RULES = {
    "add": lambda a, b, c: a + b,
    "sub": lambda a, b, c: a - b,
    "neg": lambda a, b, c: -a,
    "mul": lambda a, b, c: a * b,
    "div": lambda a, b, c: a / b,
    "abs": lambda a, b, c: abs(a - b),
    "min": lambda a, b, c: ti.min(a, b),
    "max": lambda a, b, c: ti.max(a, b),
    "select": lambda a, b, c: ti.select(c > 0.5, a, b),
    "sqrt": lambda a, b, c: ti.sqrt(a),
    "exp": lambda a, b, c: ti.exp(a),
    "log": lambda a, b, c: ti.log(a),
    "sin": lambda a, b, c: ti.sin(5 * a),
    "cos": lambda a, b, c: ti.cos(5 * a),
    "tan": lambda a, b, c: ti.tan(a),
    "tanh": lambda a, b, c: ti.tanh(4 * a - 2),
    "asin": lambda a, b, c: ti.asin(a - b),
    "acos": lambda a, b, c: ti.acos(a - b),
    "atan2": lambda a, b, c: ti.atan2(a - 0.5, b - 0.5),
    "pow": lambda a, b, c: a**b,
    "cast": (lambda a, b, c: ti.cast(ti.cast(a, ti.f32), ti.f64) * b, lambda a, b, c: a * b),
}
COMPOSITES = {
    "constant powers": lambda a, b, c: a**3 + b**-2 / 20 + c**0.5 + a**1.5 + b**40 + c**0 + (-a) ** 5 + b**-0.5,
    "constant base": lambda a, b, c: 2**a + 0.3**b,
    "integer exponent": lambda a, b, c: (-a) ** (ti.cast(b * 6, ti.i32) - 2) / 10,
    "rsqrt": lambda a, b, c: ti.rsqrt(a),
    "python remainder": lambda a, b, c: (7 * a - 4) % b + c % -0.3,
    "floor division": lambda a, b, c: (7 * a - 4) // b * c,
    "rounding": lambda a, b, c: ti.floor(9 * a - 4) * b + ti.ceil(9 * b - 4) * c + ti.round(9 * c - 4) * a,
    "truncation": lambda a, b, c: ti.cast(9 * a - 4, ti.i32) * b,
    "many operands": lambda a, b, c: ti.max(a, b, c) * ti.min(a, b, c, 0.5),
    "one value twice": lambda a, b, c: a * a + b / b + ti.max(c, c) + ti.atan2(a, a) + b**b - (c - c),
}
# function, point, gradient
CONVENTIONS = {
    "min takes its second operand": (lambda a, b, c: ti.min(a, b), (1, 1, 0), (0, 1, 0)),
    "max takes its second operand": (lambda a, b, c: ti.max(a, b), (1, 1, 0), (0, 1, 0)),
    "max with a constant second": (lambda a, b, c: ti.max(a, 0.0) + ti.min(b, 0.0), (0, 0, 0), (0, 0, 0)),
    "max with a constant first": (lambda a, b, c: ti.max(0.0, a) + ti.min(0.0, b), (0, 0, 0), (1, 1, 0)),
    "max in both orders": (lambda a, b, c: ti.max(a, b) + 2 * ti.max(b, a), (1, 1, 0), (2, 1, 0)),
    "abs is flat at zero": (lambda a, b, c: abs(a), (0, 0, 0), (0, 0, 0)),
    "steps are flat": (lambda a, b, c: ti.floor(a) + ti.ceil(b) + ti.round(c), (1, 1, 0.5), (0, 0, 0)),
    "a remainder at its jump": (lambda a, b, c: a % b, (4, 2, 0), (1, -2, 0)),
    "sqrt is steep at zero": (lambda a, b, c: ti.sqrt(a), (0, 0, 0), (np.inf, 0, 0)),
    "power of zero": (lambda a, b, c: a**b, (0, 2, 0), (0, 0, 0)),
    "first power of zero": (lambda a, b, c: a**b, (0, 1, 0), (1, 0, 0)),
    "unchosen NaN": (lambda a, b, c: ti.select(a > 0, ti.sqrt(a), 2 * a), (-1, 0, 0), (2, 0, 0)),
    "unchosen infinity": (lambda a, b, c: ti.select(a > 0, b / a + ti.log(a), b), (0, 3, 0), (0, 1, 0)),
    "unchosen overflow": (lambda a, b, c: ti.select(a < 9, ti.exp(a) * b, a), (1e4, 3, 0), (1, 0, 0)),
    "unchosen arcs": (
        lambda a, b, c: ti.select(c > 0, ti.acos(a) * ti.asin(a) + ti.atan2(b, c) + (-a) ** 0.3, a),
        (2, 0, 0),
        (1, 0, 0),
    ),
    "clamped root": (lambda a, b, c: ti.sqrt(ti.max(a, 0.0)) + a, (-1, 0, 0), (1, 0, 0)),
    "root that loses a max": (lambda a, b, c: ti.max(ti.sqrt(a), b), (0, 1, 0), (0, 1, 0)),
    "squared norm at zero": (lambda a, b, c: ti.Vector([a, b, c]).norm() ** 2, (0, 0, 0), (0, 0, 0)),
    "cubed norm at zero": (lambda a, b, c: ti.Vector([a, b]).norm() ** 3 + c, (0, 0, 0), (0, 0, 1)),
    "unchosen direction": (unchosen_direction, (0, 0, 0), (1, 0, 0)),
}


def test_every_rule_has_a_case():
    assert {*RULES, "rem", "scale"} == rules.RULES.keys()


@pytest.mark.parametrize("name", [*RULES, *COMPOSITES])
def test_against_finite_differences(bench, name):
    case = (RULES | COMPOSITES)[name]
    bench.check_function(*case if isinstance(case, tuple) else [case])


def test_rem_against_finite_differences(bench):
    """Taichi's LLVM back ends abort on `raw_mod` of floats, so only the adjoint runs."""
    gradients = bench.differentiate(lambda a, b, c: ti.raw_mod(7 * a - 4, b), POINTS, forward=False)[1]
    close(gradients, [central_differences(lambda p: math.fmod(7 * p[0] - 4, p[1]), point) for point in POINTS])


def test_frexp_against_finite_differences(bench):
    """Taichi has no `frexp` on the CPU, so only the adjoint runs."""

    def twin(point):
        return math.frexp(9 * point[0])[0] * math.frexp(9 * point[1])[1]

    close(bench.differentiate(frexp, POINTS, forward=False)[1], [central_differences(twin, point) for point in POINTS])


@pytest.mark.parametrize("name", CONVENTIONS)
def test_convention(bench, name):
    function, point, gradient = CONVENTIONS[name]
    close(bench.differentiate(function, [point])[1], [gradient])
