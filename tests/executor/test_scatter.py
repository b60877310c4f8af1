import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ti_adstack.executor import jit

ELEMENTS = {"f32": ("float", np.float32), "f64": ("double", np.float64)}
OFFSETS = {"i32": np.int32, "i64": np.int64}


def compile_scatter(tag, offset):
    element, symbol = ELEMENTS[tag][0], f"adstack_scatter_atomic_add_{tag}_{offset}"
    parameters = f"{element}* %base, {offset}* %offsets, {element}* %values, i64 %mask"
    text = f"""
        declare void @{symbol}({parameters})
        define void @scatter({parameters}) {{
          call void @{symbol}({parameters})
          ret void
        }}"""
    return jit.compile_module(text, "scatter", helpers=["scatter"])


@pytest.mark.parametrize(("tag", "offset"), list(itertools.product(ELEMENTS, OFFSETS)))
def test_adds_selected_lanes_in_order(tag, offset, call):
    compiled = compile_scatter(tag, offset)
    random = np.random.default_rng(0)
    values = random.normal(size=64).astype(ELEMENTS[tag][1])
    for mask in 0, 1, 1 << 63, 0x5A5A_F00F_1234_8001, 2**64 - 1:
        selected = np.array([mask >> lane & 1 for lane in range(64)], bool)
        offsets = np.where(selected, random.integers(-4, 4, 64), 2**30).astype(OFFSETS[offset])
        actual, expected = np.ones((2, 8), values.dtype)
        np.add.at(expected, 4 + offsets[selected], values[selected])
        call(compiled, actual[4:], offsets, values, mask)
        np.testing.assert_array_equal(actual, expected)


def test_atomic_add_skips_zeros(call):
    total = np.array([-0.0])
    call(compile_scatter("f64", "i64"), total, np.zeros(1, np.int64), np.zeros(1), 1)
    assert np.signbit(total[0])


def test_atomic_add_loses_nothing_between_threads(call):
    compiled = compile_scatter("f64", "i32")
    total, offsets, values = np.zeros(1), np.zeros(64, np.int32), np.ones(64)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: call(compiled, total, offsets, values, 2**64 - 1), range(2000)))
    assert total[0] == 64 * 2000
