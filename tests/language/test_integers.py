"""Integer types, promotion and casts. They carry no gradient, but the backward pass has to compute them again."""

import math

import numpy as np
import pytest
import taichi as ti

from .bench import close, filled, scalar

OPERATIONS = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "floor divide": lambda a, b: a // b,
    "modulo": lambda a, b: a % b,
    "raw divide": ti.raw_div,
    "raw modulo": ti.raw_mod,
    "less": lambda a, b: a < b,
    "at least": lambda a, b: a >= b,
    "bitwise": lambda a, b: (a & b) ^ (a | ~b),
    "negate": lambda a, b: -a,
    "shift left": lambda a, b: a << (b & 7),
    "shift right": lambda a, b: a >> (b & 7),
    "shift in zeros": lambda a, b: ti.bit_shr(a, b & 7),
    "select": lambda a, b: ti.select(b & 1, a, b),
    "and": lambda a, b: ti.lang.ops.logical_and(a & 6, b & 6),
    "or": lambda a, b: ti.lang.ops.logical_or(a & 6, b & 6),
    "square": lambda a, b: a**2,
    "power": lambda a, b: a ** (b & 3),
}
if ti.__version__ < (1, 7, 1):
    del OPERATIONS["power"]  # its own forward pass aborts on an unsigned exponent
TYPES = ["i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64"]
PAIRS = [(name, name) for name in TYPES] + [("i8", "u8"), ("u16", "i32"), ("i32", "u32"), ("u32", "i64")]


@pytest.fixture(scope="module")
def table(program):
    shape = (64, len(OPERATIONS))
    words = np.random.default_rng(0).integers(-(2**63), 2**63, (64, 2))
    words[:32] >>= 57
    words[:, 1] = words[:, 1] & ~0x30 | 0x10  # no divisor is 0 or -1, at any width
    return filled(words, ti.i64), filled(np.ones(shape)), filled(np.zeros(shape))


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_the_backward_pass_computes_what_the_forward_pass_did(each, table, pair):
    words, x, out = table
    left, right = (getattr(ti, name) for name in pair)
    operations = list(OPERATIONS.values())

    @ti.kernel
    def scale():
        for i in range(64):
            a, b = ti.cast(words[i, 0], left), ti.cast(words[i, 1], right)
            for k in ti.static(range(len(operations))):
                out[i, k] = x[i, k] * ti.cast(operations[k](a, b), ti.f64)

    scale()
    x.grad.fill(0)
    out.grad.fill(1)
    scale.grad()
    agrees = np.isclose(x.grad.to_numpy(), out.to_numpy(), rtol=1e-14, atol=0).all(0)
    # Taichi's own forward pass is wrong for these: it gives a boolean, or takes unsigned operands for signed ones.
    excused = {"floor divide", "modulo"} if pair[1].endswith("8") else set()
    excused |= {"raw modulo"} if pair[1].startswith("u") else set()
    assert {name for name, same in zip(OPERATIONS, agrees, strict=True) if not same} <= excused


def test_integer_promotion_powers_and_bit_counts(bench):
    def function(a, b, c):
        k = ti.cast(20 * a, ti.i32) - 10
        quotients = ti.raw_div(k, 3) + ti.raw_mod(k, 3) + k // -4 + k % -4 + k / 8
        bits = ti.math.popcnt(k) + ti.bit_shr(k, 29) + k ** (k % 3) + ti.cast(k, ti.u8) * ti.cast(2, ti.i16)
        return quotients * b + bits * c / 500

    def twin(a, b, c):
        k = int(20 * a) - 10
        quotients = math.trunc(k / 3) + math.fmod(k, 3) + k // -4 + k % -4 + k / 8
        bits = (k % 2**32).bit_count() + (k % 2**32 >> 29) + k ** (k % 3) + k % 256 * 2
        return quotients * b + bits * c / 500

    bench.check_function(function, twin)


def test_a_bit_cast_passes_its_value_and_no_gradient(bench):
    def function(a, b, c):
        exponent = (ti.bit_cast(9 * a, ti.u64) >> 52) - 1022
        return ti.bit_cast(ti.bit_cast(b, ti.i64), ti.f64) * c + ti.cast(exponent, ti.f64) * a

    np.testing.assert_allclose(bench.differentiate(function, [(0.5, 2, 7)])[1], [(3, 0, 2)])


@pytest.mark.parametrize(("dtype", "numpy_type"), [(ti.u32, np.uint32), (ti.i64, np.int64)])
def test_the_indices_of_ndrange_have_the_type_of_its_bounds(each, dtype, numpy_type):
    table, loss = filled(np.ones(7)), scalar()

    @ti.kernel
    def look_up(n: dtype):
        for i, j in ti.ndrange(n, n):
            loss[None] += table[ti.i32((i * 73856093 ^ j * 19349663) % 7)]

    with ti.ad.Tape(loss):
        look_up(64)
    i, j = np.indices((64, 64), numpy_type)
    close(table.grad.to_numpy(), np.bincount(((i * 73856093 ^ j * 19349663) % 7).ravel()))


def test_a_sum_wraps_before_it_is_widened(each):
    weights, loss = filled(np.ones(37)), scalar()

    @ti.kernel
    def weigh(start: ti.i32):
        for i in weights:
            loss[None] += weights[i] * (3 * ti.i64(start + i) + 1)

    with ti.ad.Tape(loss):
        weigh(2**31 - 6)
    wrapped = (2**31 - 6 + np.arange(37)).astype(np.int32)
    close(weights.grad.to_numpy(), 3.0 * wrapped + 1)
