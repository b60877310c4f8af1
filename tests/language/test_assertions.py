"""What `debug=True` checks, in a forward pass that we compile."""

import re

import numpy as np
import pytest
import taichi as ti

from .bench import filled


@pytest.fixture(scope="module")
def debugging(start_for_module, backend):
    start_for_module({"debug": True}, forward="always", backend=backend)


def test_a_message_quotes_the_values_of_the_first_failure(debugging):
    x = filled([1, 2, -0.1, 4, -5], ti.f32)

    @ti.kernel
    def check(least: ti.f32):
        for i in x:
            assert x[i] >= least, f"x[{i}] is {x[i]}, below {least}"

    check(-9)
    with pytest.raises(ti.TaichiAssertionError, match=re.escape("x[2] is -0.1, below 0")):
        check(0)
    check(-9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((5, 0, 0, 0), "of size (8, 4) offset (-3, 0) with indices (5, 1)"),
        ((0, -1, 0, 0), "Out of bound access to ndarray `array` with indices [-1]"),
        ((0, 0, 3, 0), "Out of bound access to a [3] matrix with index [3]"),
        ((0, 0, 0, -1), "Negative exponent in pow(int, int) is not allowed"),
        ((0, 0, 0, 9), "bit_shift_op with rhs = 9, exceeding limit of 8"),
    ],
)
def test_each_check_says_what_was_out_of_range(probe, arguments, message):
    assert probe(np.zeros(2, np.int32), 4, 1, 2, 2) == 3 + 4 + 8
    with pytest.raises(ti.TaichiAssertionError, match=re.escape(message)):
        probe(np.zeros(2, np.int32), *arguments)


@pytest.fixture(scope="module")
def probe(debugging):
    grid = ti.field(ti.i32, (8, 4), offset=(-3, 0))

    @ti.kernel
    def read(array: ti.types.ndarray(), i: ti.i32, j: ti.i32, k: ti.i32, n: ti.i32) -> ti.i32:
        v = ti.Vector([1, 2, 3])
        return grid[i, 1] + array[j] + v[k] + k**n + (ti.u8(k) << n)

    return read
