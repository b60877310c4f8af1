"""The kernels that the Taichi back end writes: how they read, and that they do what the interpreter does."""

import ast
import dataclasses
import linecache
import math

import numpy as np
import pytest
import taichi as ti

from ti_adstack.backends.taichi.executable import TaichiExecutable
from ti_adstack.errors import LimitError, Location
from ti_adstack.host import fields, state
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.interpreter import interpret
from ti_adstack.ir.nodes import TRUE, Buffer, Const, Param, Program, Space, const, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Cell, CellAction, Loop, Parallel, Print, Worker
from ti_adstack.ir.types import BOOL, F32, F64, I32
from ti_adstack.memory.spans import Span, group_of

N, WORKERS, CAPACITY = (Param(I32, name) for name in ("n", "workers", "capacity"))
SHARED = Parallel(workers=WORKERS)


@pytest.fixture(scope="module", autouse=True)
def taichi():
    ti.init(arch=ti.cpu, cpu_max_num_threads=4, offline_cache=False)
    yield
    ti.reset()


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    """What is written for a GPU runs on the CPU too."""
    return dataclasses.replace(state.device(), is_cpu=request.param == "cpu")


def vector(name, type=F32):
    return Buffer(name, type, (N,), Space.ARRAY)


def executable_of(b, device=None, name="kernel"):
    return TaichiExecutable(Program(name, Location("user.py", 1), b.finish()), device or state.device(), False)


def launch(b, arrays, numbers, device=None):
    """Gives the pools, in which each buffer starts after a few elements that are not its own."""
    executable, bindings = executable_of(b, device), {buffer: Span(array) for buffer, array in arrays.items()}
    offsets, sizes = {}, {}
    for buffer in dict.fromkeys(op.buffer for op in b.finish().walk() if op.buffer and not op.buffer.is_users):
        size = math.prod(x.value if isinstance(x, Const) else numbers[x] for x in buffer.shape)
        size *= executable.threads_of(buffer, numbers) if buffer.space is Space.STACK else 1
        offsets[buffer] = sizes.get(group_of(buffer), 0) + 3
        sizes[group_of(buffer)] = offsets[buffer] + size
    pools = {pool: np.zeros(size, pool[1].numpy) for pool, size in sizes.items()}
    bindings.update({buffer: Span(pools[group_of(buffer)], 0, offset) for buffer, offset in offsets.items()})
    executable.compile()
    executable.command({**numbers, **bindings})()
    return {buffer: pools[group_of(buffer)][offset:] for buffer, offset in offsets.items()}


def assert_matches_interpreter(b, arrays, numbers, device=None):
    expected = {buffer: array.copy() for buffer, array in arrays.items()}
    interpret(Program("kernel", Location("user.py", 1), b.finish()), expected, numbers)
    launch(b, arrays, numbers, device)
    for buffer, array in arrays.items():
        np.testing.assert_array_equal(array, expected[buffer], err_msg=buffer.name)


def each(b, extents, body, like=SHARED):
    b.parallel(extents, lambda *index: body(*index) or (), like)


def test_source_keeps_names_and_quotes_lines(tmp_path):
    file = tmp_path / "user.py"
    file.write_text("speed = (x[i] + 1) * 2\ny[i] = speed - (x[i] - 3)\n")
    b, x, y = Builder(Location(str(file), 1)), vector("x"), vector("y.grad")

    def body(i):
        i.name = "i"
        speed = b.mul(b.add(b.load(x, [i]), 1), 2)
        speed.name, b.where = "speed", Location(str(file), 2)
        b.accumulate(y, [i], b.sub(speed, b.sub(b.cast(i, F32), speed)), exclusive=True)

    each(b, [N], body)
    lines = [line.strip() for line in executable_of(b).source().splitlines()]
    assert f"# {file}:1: speed = (x[i] + 1) * 2"[-100:] in lines[lines.index("):") + 1]
    assert lines[-3] == "speed = (x[i] + 1.0) * 2.0"
    assert lines[-2].endswith("user.py:2: y[i] = speed - (x[i] - 3)")
    assert lines[-1] == "y_grad[i] = y_grad[i] + (speed - (ti.f32(i) - speed))"


HOSTILE = ["ti", "range", "for", "scale", "0", "", "é²", 'x"); boom(); ("', "a\nboom()", "a\rboom()", "{0} \\"]
HOSTILE.append("x " * 6000 + "boom()")


@pytest.mark.parametrize("text", HOSTILE, ids=range(len(HOSTILE)))
def test_users_text_stays_text(text, capfd, monkeypatch):
    monkeypatch.setitem(linecache.cache, f"<{text}>", (0, None, [text], text))
    b, x, factor = Builder(Location(f"<{text}>", 1)), vector(text), Param(F32, text)

    def body(i):
        value = b.scale(b.load(x, [i]), factor)
        i.name = value.name = text
        b.store(x, [i], value)

    each(b, [N], body)
    b.op(Print(((text, None), ("\n", None))), [])
    executable, array = executable_of(b, name=text), np.ones(2, np.float32)
    assert "boom" not in {node.id for node in ast.walk(ast.parse(executable.source())) if isinstance(node, ast.Name)}
    executable.compile()
    executable.command({N: 2, WORKERS: 1, factor: 3.0, x: Span(array)})()
    assert array.tolist() == [3, 3]
    assert capfd.readouterr().out.endswith(text + "\n")


def test_print_keeps_formats_and_shapes(capfd):
    b, x = Builder(), Param(F32, "x")
    pieces = (("x=", None), ((), ".2f"), ((2,), None), ((2, 1), None), ("\n", None))
    b.op(Print(pieces), [x, N, i32(2), i32(3), N])
    launch(b, {}, {x: 0.5, N: 7})
    assert capfd.readouterr().out.endswith("x=0.50[7, 2][[3], [7]]\n")


def test_a_load_is_not_moved_past_a_store():
    b, x = Builder(), vector("x")
    first, second = (b.neg(b.load(x, [i32(k)])) for k in range(2))
    b.store(x, [i32(0)], second)
    b.store(x, [i32(1)], first)
    assert_matches_interpreter(b, {x: np.float32([1, 2])}, {N: 2})


@pytest.mark.parametrize("like", [Loop(), Loop(guarded=True), Loop(reverse=True), Loop(guarded=True, reverse=True)])
def test_top_level_loops_are_serial_and_assign_all_at_once(like):
    b, x = Builder(), vector("x", I32)

    def trip(t, running, p, q, r):
        b.store(x, [t], b.add(p, b.load(x, [b.mod(b.add(t, 1), N)])))
        return [b.ne(t, 700), q, b.add(p, r), p]

    def run():
        return b.loop(N, [TRUE, i32(1), i32(2), i32(3)], trip, like)[1:]

    run()
    total = b.sum(b.branch(b.lt(0, N), run, lambda: [N] * 3))
    each(b, [i32(2)], lambda i: b.store(x, [i], total))
    assert_matches_interpreter(b, {x: np.zeros(2000, np.int32)}, {N: 2000, WORKERS: 2})


@pytest.mark.parametrize("extents", [(), (7,), (2, 5), (3, 1, 4), (0, 3), (3, 0), (2, 0, 2), (1, 2), (-2, -3)], ids=str)
def test_every_iteration_runs_once(extents, device):
    b, visits, params = Builder(), vector("visits", I32), [Param(I32, "extent") for _ in extents]

    def body(*index):
        b.op(Worker(), [], [I32])
        b.accumulate(visits, [b.sum([i32(0), *(b.mul(i, 8**k) for k, i in enumerate(index))])], i32(1))

    each(b, params, body)
    numbers = {N: 512, WORKERS: 3, **dict(zip(params, extents, strict=True))}
    assert_matches_interpreter(b, {visits: np.zeros(512, np.int32)}, numbers, device)


def fill_stack(b, stack, first):
    b.loop(CAPACITY, [], lambda t: b.store(stack, [t], b.add(first, t)) or ())


def test_stack_layout(device):
    b, stack = Builder(), Buffer("s", I32, (CAPACITY,), Space.STACK)
    each(b, [N], lambda i: fill_stack(b, stack, b.mul(b.add(i, 1), 10)))
    memory = launch(b, {}, {N: 3, WORKERS: 3, CAPACITY: 2}, device)[stack]
    if device.is_cpu:
        [used] = memory.nonzero()
        assert memory[used].tolist() == [10, 11, 20, 21, 30, 31]
        assert min(np.diff([*used, len(memory)])[1::2]) * memory.itemsize > 64
    else:
        assert memory.tolist() == [10, 20, 30, 11, 21, 31]


def test_booleans_and_matrices_in_pools(device):
    b, x = Builder(), vector("x")
    flags, table = Buffer("flags", BOOL, (CAPACITY,), "stack"), Buffer("table", F64, (N, CAPACITY), Space.SCRATCH)

    def body(i):
        b.loop(CAPACITY, [], lambda t: b.store(flags, [t], b.lt(t, i)) or ())
        b.loop(CAPACITY, [], lambda t: b.store(table, [i, t], b.cast(b.load(flags, [t]), F64)) or ())

    each(b, [N], body)
    each(b, [N], lambda i: b.store(x, [i], b.cast(b.load(table, [i, i32(2)]), F32)))
    assert_matches_interpreter(b, {x: np.zeros(6, np.float32)}, {N: 6, WORKERS: 2, CAPACITY: 4}, device)


@pytest.mark.parametrize("serial", [False, True])
@pytest.mark.parametrize(
    ("type", "operations"), [(F32, "add mul min max exchange"), (I32, "add mul min max and or xor exchange")]
)
def test_atomics(type, operations, serial, device):
    b, arrays = Builder(), {}
    numbers = [3, -6, 0, math.inf, -math.inf] if type.is_float else [3, -6, 0, 12, 5]

    def apply(operation):
        x, old, operand = vector("x", type), vector("old", type), const(type, 0 if operation == "exchange" else 5)
        arrays.update({x: np.array(numbers, type.numpy), old: np.zeros(5, type.numpy)})

        def body(i):
            b.store(old, [i], b.atomic(Operator(operation), x, [i], operand))
            return ()

        return b.loop(N, [], body) if serial else b.parallel([N], body, SHARED)

    for operation in operations.split():
        apply(operation)
    assert_matches_interpreter(b, arrays, {N: 5, WORKERS: 2}, device)


def test_values_cross_the_blocks_of_long_code():
    b, x = Builder(), vector("x", I32)

    def body(t, total):
        terms = [b.load(x, [i32(k)]) for k in range(120)]
        terms += b.loop(N, [total], lambda k, inner: [b.add(inner, k)])
        for k, term in enumerate(reversed(terms[1:])):
            total = b.sub(term, total)
            b.when(b.lt(t, k), lambda k=k, term=term: b.store(x, [i32(k)], term))
        return [b.add(total, terms[0])]

    b.store(x, [i32(0)], b.loop(i32(3), [N], body)[0])
    assert "if True:" in executable_of(b).source()
    assert_matches_interpreter(b, {x: np.arange(120, dtype=np.int32)}, {N: 120})


def test_more_arguments_than_taichi_allows():
    b, x, params = Builder(), vector("x"), [Param(F32, "p") for _ in range(200)]
    for k, param in enumerate(params):
        b.store(x, [i32(k)], param)
    assert_matches_interpreter(b, {x: np.zeros(200, np.float32)}, {N: 200, **{p: k for k, p in enumerate(params)}})


def test_loops_nested_deeper_than_python_allows():
    b, x = Builder(), vector("x")

    def nest(depth):
        return b.loop(N, [], lambda _: nest(depth - 1)) if depth else b.accumulate(x, [i32(0)], const(F32, 1)) or ()

    nest(24)
    assert_matches_interpreter(b, {x: np.zeros(1, np.float32)}, {N: 1})
    nest(99)
    with pytest.raises(LimitError, match="nested more than 99 blocks"):
        executable_of(b).source()


def test_one_kernel_takes_every_kind_of_array():
    b, x = Builder(), Buffer("x", F32, (N, i32(2), i32(3)), Space.ARRAY)
    each(b, [N, i32(2), i32(3)], lambda i, j, k: b.store(x, [i, j, k], b.cast(b.sum([b.mul(i, 6), j, j, j, k]), F32)))
    executable = executable_of(b)
    on_host, on_device = np.zeros((4, 2, 3), np.float32), ti.Matrix.ndarray(2, 3, ti.f32, 4)
    for owner in (on_host, on_device):
        executable.compile()
        executable.command({N: 4, WORKERS: 2, x: Span(owner)})()
    assert on_host.ravel().tolist() == on_device.to_numpy().ravel().tolist() == list(range(24))


def test_svd():
    b, x = Builder(), vector("x", F64)
    for k, value in enumerate(b.svd([b.load(x, [i32(k)]) for k in range(9)], 8)):
        b.store(x, [i32(k)], value)
    array = np.random.default_rng(0).normal(size=21)
    matrix = array[:9].reshape(3, 3).copy()
    launch(b, {x: array}, {N: 21})
    np.testing.assert_allclose(array[:9].reshape(3, 3) * array[18:] @ array[9:18].reshape(3, 3).T, matrix, atol=1e-9)


def test_loop_over_active_cells_of_a_field_with_an_offset():
    field = ti.field(ti.i32)
    ti.root.pointer(ti.i, 64).dense(ti.i, 2).place(field, offset=-8)
    field[-8] = field[101] = 1
    b, [x], stack = Builder(), fields.buffers_of(field), Buffer("s", I32, (CAPACITY,), Space.STACK)

    def body(i):
        fill_stack(b, stack, i)
        b.accumulate(x, [i], b.load(stack, [i32(2)]), exclusive=True)

    each(b, x.shape, body, Parallel(x.container, WORKERS))
    launch(b, {}, {WORKERS: 1, CAPACITY: 3})
    assert [field[i] for i in (-8, -7, -6, 100, 101)] == [3, 3, 0, 110, 112]


def test_cell_actions():
    counts, weights, marks = ti.field(ti.i64), ti.field(ti.f32), ti.field(ti.f32)
    ti.root.dense(ti.i, 2).dynamic(ti.j, 8).place(counts, weights)
    ti.root.pointer(ti.i, 4).place(marks)
    b, answers, found = Builder(), vector("answers", I32), []
    lists, blocks = (fields.buffers_of(field)[0].container for field in (counts, marks))
    big = const(fields.buffers_of(counts)[0].type, 2**40 + 1)
    steps = [("append", lists, big, const(F32, 0.5))] * 2 + [("length", lists)]
    steps += [(action, blocks) for action in ("is_active", "activate", "is_active", "deactivate", "is_active")]
    for action, container, *values in steps:
        found += b.op(Cell(CellAction(action), container, 1), [i32(1), *values], [I32])
    for k, answer in enumerate(found):
        b.store(answers, [i32(k)], answer)
    array = np.zeros(8, np.int32)
    launch(b, {answers: array}, {N: 8})
    assert array.tolist() == [0, 1, 2, 0, 0, 1, 0, 0]
    assert (counts[1, 1], weights[1, 1]) == (2**40 + 1, 0.5)
