"""Cells, walls and counts that hang on the last bit come out as on stock, and the gradient is still the formula's."""

import math

import numpy as np
import pytest
import taichi as ti

import ti_adstack

from .bench import close, filled

N = 200
LATTICE = (np.arange(N) * 0.1 + 0.1).astype(np.float32)
SPACING, ORIGIN, CELLS = 0.1, 0.3, 30


@ti.func
def first(vector):
    return vector.x


# Of a position `x` on the lattice, the loop's index `i`, and the arguments `dx`, `origin` and `n`.
FORMULAS = {
    "by a constant": lambda x, i, dx, origin, n: x / 0.3,
    "by an argument": lambda x, i, dx, origin, n: x / dx,
    "by a reciprocal": lambda x, i, dx, origin, n: x * (1 / origin),
    "floor division": lambda x, i, dx, origin, n: x // 0.3,
    "remainder": lambda x, i, dx, origin, n: x % 0.3,
    "stencil base": lambda x, i, dx, origin, n: x * 30 - 0.5,
    "from an origin": lambda x, i, dx, origin, n: (x - 0.3) / 0.1,
    "two literals": lambda x, i, dx, origin, n: x / 3.0 * 7.0,
    "two integers": lambda x, i, dx, origin, n: x / 3 * 7,
    "a vector by two literals": lambda x, i, dx, origin, n: first(ti.Vector([x, x]) / 3.0 * 7.0),
    "share of a length": lambda x, i, dx, origin, n: x / origin * n,
    "two factors": lambda x, i, dx, origin, n: x * origin * 7,
    "two shifts": lambda x, i, dx, origin, n: x + origin + 0.7,
    "share of the grid": lambda x, i, dx, origin, n: i / 70,
    "centre of a cell": lambda x, i, dx, origin, n: (i + 0.5) * 0.1,
    "half a spacing on": lambda x, i, dx, origin, n: i * dx + 0.5 * dx,
    "direction": lambda x, i, dx, origin, n: first(ti.Vector([x, origin]).normalized()),
    "fifth power": lambda x, i, dx, origin, n: x**5,
    "weighted square": lambda x, i, dx, origin, n: 0.3 * x**2,
    "power by an argument": lambda x, i, dx, origin, n: x ** (n - 33),
    "through a float": lambda x, i, dx, origin, n: ti.cast(ti.cast(i + 2**24, ti.f32), ti.i32) - 2**24,
}


def evaluate(formulas, x, out):
    """A loop for each, so that they share nothing."""

    @ti.kernel
    def run(dx: ti.f32, origin: ti.f32, n: ti.i32):
        for k, formula in ti.static(enumerate(formulas)):
            for i in x:
                out[k, i] = formula(x[i], i, dx, origin, n)

    return run


@pytest.mark.cpu_only
@pytest.mark.parametrize("config", [{}, {"fast_math": False}], ids=str)
def test_one_division_product_or_floor_has_the_bits_of_stock(start, config):
    start(config)
    ti_adstack.uninstall()
    x, out = filled(LATTICE, ti.f32), ti.field(ti.f32, (len(FORMULAS), N), needs_grad=True)
    evaluate(FORMULAS.values(), x, out)(SPACING, ORIGIN, CELLS)
    on_stock = out.to_numpy()
    for backend in ("llvm",) if config else ("llvm", "taichi"):
        out.from_numpy(np.zeros_like(on_stock))
        ti_adstack.install(forward="always", backend=backend)
        evaluate(FORMULAS.values(), x, out)(SPACING, ORIGIN, CELLS)
        rows = zip(FORMULAS, out.to_numpy(), on_stock, strict=True)
        assert [name for name, ours, stocks in rows if not np.array_equal(ours, stocks)] == []


def test_the_gradient_is_right_through_every_rewrite(each_backend):
    slopes = [
        (lambda x, i, dx, origin, n: (x - 0.3) / 0.1, lambda x: 10 + 0 * x),
        (lambda x, i, dx, origin, n: x / 3.0 * 7.0 + x / x + (x - x), lambda x: 7 / 3 + 0 * x),
        (lambda x, i, dx, origin, n: origin / x * n * x * x, lambda x: ORIGIN * CELLS + 0 * x),
        (lambda x, i, dx, origin, n: x * dx - x * x, lambda x: SPACING - 2 * x),
        (lambda x, i, dx, origin, n: 1 - (0.5 - x + origin) * 3, lambda x: 3 + 0 * x),
        (lambda x, i, dx, origin, n: (-x) ** (n - 33), lambda x: 3 / x**4),
        (lambda x, i, dx, origin, n: (x / 20) ** 40, lambda x: 2 * (x / 20) ** 39),
    ]
    x, out = filled(LATTICE, ti.f32), ti.field(ti.f32, (len(slopes), N), needs_grad=True)
    kernel = evaluate([formula for formula, _ in slopes], x, out)
    for k, (_, slope) in enumerate(slopes):
        x.grad.fill(0)
        out.grad.from_numpy(np.outer(np.arange(len(slopes)) == k, np.ones(N)).astype(np.float32))
        kernel.grad(SPACING, ORIGIN, CELLS)
        close(x.grad.to_numpy(), slope(LATTICE.astype(float)), 1e-5)


def test_without_fast_math_special_values_follow_ieee(start, backend):
    start({"fast_math": False}, forward="always", backend=backend)
    x, out = filled([math.nan, math.inf, -2, 0], ti.f32), ti.field(ti.f32, (4, 4))

    @ti.kernel
    def probe():
        for i in x:
            out[0, i], out[1, i], out[2, i], out[3, i] = x[i] != 0, x[i] * 0, x[i] - x[i], x[i] == x[i]

    probe()
    nan = math.nan
    np.testing.assert_array_equal(out.to_numpy(), [[0, 1, 1, 0], [nan, nan, 0, 0], [nan, nan, 0, 0], [0, 1, 1, 1]])
    assert np.signbit(out[1, 2])


def test_without_fast_math_a_sum_keeps_its_order(start):
    start({"fast_math": False}, forward="always")
    terms = np.random.default_rng(0).uniform(0, 1, 500).astype(np.float32)
    x = filled(terms, ti.f32)

    @ti.kernel
    def total() -> ti.f32:
        result = 0.0
        ti.loop_config(serialize=True)
        for k in range(500):
            result += x[k]
        return result

    assert total() == np.cumsum(terms)[-1]
