"""Every scalar operation, for every type, through both back ends, against `semantics.evaluate`."""

import itertools
import math

import numpy as np
import pytest
import taichi as ti

from ti_adstack.backends.llvm.executable import LlvmExecutable
from ti_adstack.backends.taichi import settings
from ti_adstack.backends.taichi.executable import TaichiExecutable
from ti_adstack.errors import Location
from ti_adstack.host import state
from ti_adstack.ir import semantics
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Buffer, Const, Param, Program, Space, const, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Parallel, Scalar
from ti_adstack.ir.types import BOOL, BY_NAME, F16, I32
from ti_adstack.memory.spans import Span

UNARY = {"neg", "abs", "not", "popcnt", "clz", "sqrt", "floor", "ceil", "round", "detach"}
UNARY |= semantics.TRANSCENDENTAL - {"atan2", "pow"}
WITH_SPECIAL_CONSTANTS = semantics.INTEGER_DIVISIONS | {"shl", "shr", "mul"}
FIRST, SECOND = "first", "second"


@pytest.fixture(scope="module", autouse=True)
def taichi_with_wide_defaults():
    ti.init(arch=ti.cpu, default_fp=ti.f64, default_ip=ti.i64, offline_cache=False)
    yield
    ti.reset()


def samples(type):
    if type.is_float:
        numbers = [0, 0.1, -0.5, 1, -1, 2.5, -3.5, 7, 100.25, 60000, math.inf, -math.inf, math.nan]
    else:
        low, high = type.range
        numbers = [0, 1, -1, 2, 3, -7, 8, 37, 100, low, low + 1, high, high // 2 + 1]
    return [value.value for value in dict.fromkeys(const(type, number) for number in numbers)]


def cases(type, partners):
    """Each is a kind, its operands and the type of its result."""
    for kind in Operator:
        if semantics.accepts(kind, type):
            result = BOOL if kind in semantics.COMPARISONS else type
            yield kind, [FIRST] if kind in UNARY else [FIRST, SECOND], result
            if kind in WITH_SPECIAL_CONSTANTS:
                yield from ((kind, [FIRST, const(type, number)], result) for number in (-1, 7, 8))
    for other in partners:
        yield Operator.CAST, [FIRST], other
        if other.bits == type.bits and other is not type:
            yield Operator.BITCAST, [FIRST], other
    for number in samples(type):
        yield Operator.SELECT, [FIRST, const(type, number), SECOND], type


def is_defined(kind, type, result, operands):
    """Elsewhere the operation has only to run without a trap."""
    if kind in semantics.INTEGER_DIVISIONS and not type.is_float:
        return operands[1] != 0
    if kind == "cast" and type.is_float and not result.is_float and result is not BOOL:
        return result.range[0] <= operands[0] <= result.range[1]
    return True


def run_cases(make_executable, type, all_cases):
    pairs = np.array(list(itertools.product(samples(type), repeat=2)), type.numpy)
    count, columns, workers = Param(I32, "count"), Param(I32, "columns"), Param(I32, "workers")
    inputs = Buffer("inputs", type, (count, i32(2)), Space.ARRAY)
    outputs = {result: Buffer("outputs", result, (count, columns), Space.ARRAY) for _, _, result in all_cases}
    b = Builder()

    def body(i):
        loaded = {name: b.load(inputs, [i, i32(k)]) for k, name in enumerate((FIRST, SECOND))}
        for column, (kind, operands, result) in enumerate(all_cases):
            args = [loaded.get(operand, operand) for operand in operands]
            if kind is Operator.SELECT:
                args[0] = b.cast(args[0], BOOL)
            b.store(outputs[result], [i, i32(column)], b.op(Scalar(kind), args, [result])[0])
        return ()

    b.parallel([count], body, Parallel(workers=workers))
    arrays = {buffer: np.zeros((len(pairs), len(all_cases)), result.numpy) for result, buffer in outputs.items()}
    memory = {buffer: Span(array, array.ctypes.data) for buffer, array in {inputs: pairs, **arrays}.items()}
    executable = make_executable(Program("scalars", Location(__file__, 1), b.finish()))
    executable.compile()
    executable.command({count: len(pairs), columns: len(all_cases), workers: 1, **memory})()
    return pairs.tolist(), [arrays[outputs[result]][:, k].tolist() for k, (_, _, result) in enumerate(all_cases)]


def agrees(kind, result, got, expected):
    if not result.is_float:
        return got == expected
    if math.isnan(expected):
        return math.isnan(got)
    # ti.init flushes subnormal numbers to zero for the whole process.
    info, ulps = np.finfo(result.numpy), 8 * (kind in semantics.TRANSCENDENTAL)
    return math.isclose(got, expected, rel_tol=ulps * float(info.eps), abs_tol=float(info.tiny))


def check(make_executable, type, partners):
    all_cases = list(cases(type, partners))
    pairs, columns = run_cases(make_executable, type, all_cases)
    wrong = {}
    for (kind, operands, result), column in zip(all_cases, columns, strict=True):
        for pair, got in zip(pairs, column, strict=True):
            numbers = [x.value if isinstance(x, Const) else pair[x is SECOND] for x in operands]
            if is_defined(kind, type, result, numbers):
                with np.errstate(over="ignore"):
                    expected = const(result, semantics.evaluate(kind, type, result, numbers)).value
                if not agrees(kind, result, got, expected):
                    wrong.setdefault((kind, result), f"{kind}{numbers} -> {result}: {got}, not {expected}")
    assert not wrong, "\n".join(wrong.values())


@pytest.mark.parametrize("optimised", [True, False])
@pytest.mark.parametrize("type", BY_NAME.values(), ids=str)
def test_taichi_back_end(type, optimised, monkeypatch):
    monkeypatch.setattr(settings, "_LARGE_PROGRAM", math.inf if optimised else 0)
    check(lambda program: TaichiExecutable(program, state.device(), False), type, BY_NAME.values())


@pytest.mark.parametrize("type", [type for type in BY_NAME.values() if type is not F16], ids=str)
def test_llvm_back_end(type):
    partners = [other for other in BY_NAME.values() if other is not F16]
    check(lambda program: LlvmExecutable(program, 1), type, partners)
