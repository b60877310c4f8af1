"""The vector maths against numpy in higher precision."""

import itertools

import numpy as np
import pytest

from ti_adstack.executor import jit

# Name -> the reference and the bound in ulp that csrc/math.cpp states.
FUNCTIONS = {
    "exp": (np.exp, 1.5),
    "log": (np.log, 1.5),
    "sin": (np.sin, 2.5),
    "cos": (np.cos, 2.5),
    "tan": (np.tan, 4.5),
    "tanh": (np.tanh, 3.5),
    "asin": (np.arcsin, 3),
    "acos": (np.arccos, 2),
    "atan2": (np.arctan2, 2.5),
    "pow": (np.power, 2),
}
TYPES = {"f32": ("float", np.float32, np.float64), "f64": ("double", np.float64, np.longdouble)}
SAMPLES = 4096

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def compile_map(name, tag, lanes, **options):
    element, symbol = TYPES[tag][0], f"adstack_{name}_{tag}x{lanes}"
    pointers = ["out", "a", "b"][: 1 + FUNCTIONS[name][0].nin]
    offsets = "\n".join(f"%{p}.i = getelementptr {element}, {element}* %{p}, i64 %i" for p in pointers)
    text = f"""
        declare void @{symbol}({", ".join(f"{element}*" for _ in pointers)})
        define void @map(i64 %count, {", ".join(f"{element}* %{p}" for p in pointers)}) {{
        start:
          br label %loop
        loop:
          %i = phi i64 [0, %start], [%next, %loop]
          {offsets}
          call void @{symbol}({", ".join(f"{element}* %{p}.i" for p in pointers)})
          %next = add i64 %i, {lanes}
          %more = icmp ult i64 %next, %count
          br i1 %more, label %loop, label %end
        end:
          ret void
        }}"""
    return jit.compile_module(text, "map", helpers=[f"math_{tag}x{lanes}"], **options)


def evaluate(call, compiled, arguments):
    count = len(arguments[0])
    padded = [np.resize(argument, count + 64) for argument in arguments]
    out = np.empty_like(padded[0])
    call(compiled, count, out, *padded)
    return out[:count]


def ordinary_arguments(name, dtype, samples=SAMPLES):
    random = np.random.default_rng(0)
    info = np.finfo(dtype)
    log_max = np.log(float(info.max))
    signs = random.choice([-1, 1], samples)
    parts = [random.uniform(-limit, limit, samples) for limit in (1, 4, 20, log_max, 2**13, 2**23)]
    parts.append(signs * np.exp(random.uniform(-log_max, log_max, samples)))
    parts.append(signs * (1 + random.uniform(-1, 1, samples) * np.exp(random.uniform(-30, 0, samples))))
    parts.append(np.arange(1, 5300) * (np.pi / 2))
    parts.append(random.integers(1, 5_000_000, samples) * (np.pi / 2))
    parts.append(random.uniform(0.5, 2, samples))
    x = np.concatenate(parts).astype(dtype)
    if name == "atan2":
        return np.tile(x, 2), np.concatenate([random.permutation(x), x * random.uniform(-3, 3, len(x))]).astype(dtype)
    if name == "pow":
        whole_range = random.uniform(-log_max, log_max, len(x)) / np.log(np.abs(x))
        # After ti.init has turned on flush-to-zero, numpy loses the sign of a power that is subnormal in f64.
        y = np.concatenate([whole_range, random.uniform(-4, 4, len(x)), random.integers(-7, 8, len(x))])
        return np.concatenate([np.abs(x), np.abs(x), x]), y.astype(dtype)
    return (x,)


def special_arguments(name, dtype):
    info = np.finfo(dtype)
    last_odd = 2.0 ** (info.nmant + 1) - 1
    sizes = [0, 0.5, 1, 2, 2.5, 3, 1000, last_odd // 2, last_odd, last_odd + 3, info.tiny, info.max, np.inf, np.nan]
    values = [sign * size for size in sizes for sign in (1, -1)]
    return tuple(np.array(list(itertools.product(values, repeat=FUNCTIONS[name][0].nin)), dtype).T)


def worst_error(name, tag, arguments, actual):
    """In ulp, after checking that NaNs, infinities and signs agree. Subnormal results may be flushed."""
    _, dtype, wide = TYPES[tag]
    exact = FUNCTIONS[name][0](*(argument.astype(wide) for argument in arguments))
    rounded = exact.astype(dtype)
    finite, number = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[number]), np.signbit(rounded[number]))
    np.testing.assert_array_equal(actual[exact == 0], 0)
    info = np.finfo(dtype)
    normal = finite & (np.abs(exact) >= info.tiny)
    assert np.all(np.abs(actual[finite & ~normal]) <= info.tiny)
    fraction, exponent = np.frexp(exact[normal])
    return float(np.max(np.abs(np.ldexp(actual[normal].astype(wide), -exponent) - fraction))) * 2 ** (info.nmant + 1)


@pytest.mark.parametrize("tag", TYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_bound_and_special_values(name, tag, cpu, call):
    _, dtype, wide = TYPES[tag]
    compiled = compile_map(name, tag, 8)
    reference_error = 1 if np.finfo(wide).nmant == np.finfo(dtype).nmant else 0
    for arguments in ordinary_arguments(name, dtype), special_arguments(name, dtype):
        error = worst_error(name, tag, arguments, evaluate(call, compiled, arguments))
        assert error <= FUNCTIONS[name][1] + reference_error


@pytest.mark.parametrize("tag", TYPES)
@pytest.mark.parametrize("name", ["sin", "asin", "pow"])
def test_results_depend_on_neither_lane_count_nor_inlining(name, tag, call):
    arguments = ordinary_arguments(name, TYPES[tag][1], samples=256)
    expected = evaluate(call, compile_map(name, tag, 8, inline_helpers=False, effort=jit.Effort.QUICK), arguments)
    for lanes in 1, 2, 4, 16, 32, 64:
        np.testing.assert_array_equal(evaluate(call, compile_map(name, tag, lanes), arguments), expected)
