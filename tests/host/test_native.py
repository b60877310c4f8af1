"""Taichi's own adjoint with a computed stack size. What might crash Taichi runs in a process of its own."""

import json
import runpy
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import taichi as ti

from ti_adstack.capture.lowering import lower
from ti_adstack.errors import LimitError, UnsupportedError
from ti_adstack.host import frontend
from ti_adstack.host.native import stacks
from ti_adstack.host.native.adjoint import NativeAdjoint
from ti_adstack.host.native.survey import survey
from ti_adstack.ir.nodes import Const
from ti_adstack.passes.analysis import depths

HEADER = """
import taichi as ti
x = ti.field(ti.f64, (2, 4), needs_grad=True)
t = ti.field(ti.f64, (2, 4), needs_grad=True)
y = ti.field(ti.f64, 2, needs_grad=True)
count = ti.field(ti.i32, 2)
small = ti.field(ti.types.quant.int(5))
packed = ti.BitpackedFields(32)
packed.place(small)
ti.root.dense(ti.i, 4).place(packed)

@ti.func
def halved(value):
    result = value
    result *= 0.5
    return result

@ti.kernel
def kernel(n: int):
"""


def start_taichi(**settings):
    ti.init(arch=ti.cpu, default_fp=ti.f64, cpu_max_num_threads=2, **{"offline_cache": False, **settings})


def write_kernel(folder, body, name="case"):
    """`body` goes in a parallel loop over `i`, unless it has one."""
    body = textwrap.dedent(body).strip("\n")
    if "for i in" not in body:
        body = "for i in range(2):\n" + textwrap.indent(body, "    ")
    path = folder / f"{name}.py"
    path.write_text(HEADER + textwrap.indent(body, "    ") + "\n")
    return str(path)


def captured(kernel):
    trace = frontend.capture(kernel._primal, (1,))
    return kernel._primal, trace, lower(trace).program


def stack_size(built, trips):
    _, trace, program = built
    return stacks.stack_size(program, survey(trace), trips)


def trips_with(n):
    return lambda loop: loop.args[0].value if isinstance(loop.args[0], Const) else n


def gradient_errors(path, lengths):
    """The relative distance from central differences, for each value of the kernel's argument."""
    case = runpy.run_path(path)
    x, y, kernel = case["x"], case["y"], case["kernel"]
    case["small"].from_numpy(np.arange(1, 5, dtype=np.int32))
    adjoint = NativeAdjoint(*captured(kernel))
    point, direction = np.random.default_rng(0).uniform(0.3, 1.1, (2, 2, 4))

    def loss(step, n):
        x.from_numpy(point + step * direction)
        y.fill(0)
        kernel(n)
        return y.to_numpy().sum()

    for n in lengths:
        want = (loss(1e-6, n) - loss(-1e-6, n)) / 2e-6
        loss(0, n)
        x.grad.fill(0)
        y.grad.fill(1)
        launch = adjoint.prepare((n,), trips_with(n))
        assert not x.grad.to_numpy().any()
        launch()
        yield abs((x.grad.to_numpy() * direction).sum() / want - 1)


@pytest.fixture(scope="module")
def taichi():
    start_taichi()


@pytest.fixture
def build(taichi, tmp_path):
    def kernel_and_program(body):
        kernel = runpy.run_path(write_kernel(tmp_path, body))["kernel"]
        return captured(kernel)

    return kernel_and_program


NESTED = """
    s = 0.3
    for j in range(n):
        for k in range(n):
            s = halved(ti.sin(s)) + s * 0.499
            if x[i, k % 4] > 0.5:
                s += x[i, k % 4] ** 2 * 0.01
    y[i] = s
"""
RIGHT = {
    "nested": (NESTED, [2, 70 if sys.platform == "linux" else 20, 3]),  # threads have smaller stacks elsewhere
    "components": (
        """
        v = ti.Vector([0.0, 0.0])
        for cell in ti.grouped(ti.ndrange(n, 4)):
            v[0] += x[i, cell[1]] ** 2
            v.yx += ti.Vector([x[i, 0], x[i, 1]])
        y[i] = v[0] * v[1]
        """,
        [255],
    ),
    "quantised": ("s = 0.0\nfor j in range(n):\n    s += x[i, j % 4] ** 2 * small[j % 4]\ny[i] = ti.sqrt(s)", [600]),
    "independent_trips": ("for j in range(n):\n    y[i] += ti.exp(x[i, j % 4])", [300_000]),
    "unrolled_branches": (
        """
        s = x[i, 0]
        for j in ti.static(range(40)):
            if x[i, j % 4] > 0.1:
                s = ti.sin(s)
        y[i] = s
        """,
        [0],
    ),
}


def run_apart(*arguments):
    return subprocess.run([sys.executable, __file__, *arguments], capture_output=True, text=True, timeout=120)


def test_the_computed_size_gives_right_gradients(tmp_path):
    cases = {write_kernel(tmp_path, body, name): lengths for name, (body, lengths) in RIGHT.items()}
    done = run_apart(json.dumps(cases), str(tmp_path / "cache"))
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout.splitlines()[-1])
    assert len(errors) == sum(map(len, cases.values()))
    assert np.max(errors) < 1e-4, errors


def test_depths_and_size_follow_the_nest(build):
    *_, program = built = build(NESTED)
    outer, inner = depths.chain_depths(program, trips_with(10)).values()
    assert (outer, inner) == ({"s": 200}, {"s": 20})
    assert 202 <= stack_size(built, trips_with(10)) <= 301
    assert list(depths.chain_depths(program, trips_with(None)).values()) == [{"s": None}] * 2
    assert stack_size(built, trips_with(None)) is None


def test_an_ndrange_is_one_loop_and_a_local_of_a_trip_has_no_chain(build):
    *_, program = built = build(
        "for j in range(n):\n    s = 0.0\n    for a, b in ti.ndrange(3, 4):\n        s += x[i, b]"
    )
    assert list(depths.chain_depths(program, trips_with(None)).values()) == [{}, {"s": 12}]
    # Taichi empties the stacks on each trip of the outer loop, so its length does not matter.
    assert 15 <= stack_size(built, trips_with(None)) < 64
    assert stack_size(build("y[i] = x[i, 0] ** 2"), trips_with(None)) == 0


@pytest.mark.parametrize(("n", "error", "reason"), [(None, UnsupportedError, "bound"), (10**4, LimitError, "bytes")])
def test_a_stack_that_cannot_be_had_names_its_loop(build, n, error, reason):
    adjoint = NativeAdjoint(*build(NESTED))
    with pytest.raises(error, match=reason) as caught:
        adjoint.prepare((1,), trips_with(n))
    assert caught.value.where.text in ("for j in range(n):", "for k in range(n):")
    assert 0 < adjoint.stack_bytes(trips_with(10)) < adjoint.stack_bytes(trips_with(100))


def in_loop(*statements, before="pass"):
    return "\n".join(["s = 0.5", before, "for j in range(3):", *(f"    {line}" for line in statements), "y[i] = s"])


REFUSED = [
    ("for exp in", in_loop("s += ti.exp(x[i, j])  # here")),
    ("for tanh in", in_loop("s = ti.tanh(s + x[i, j])  # here")),
    ("for max in", in_loop("s += ti.max(x[i, j], 0.7)  # here")),
    ("for rsqrt in", in_loop("s += ti.rsqrt(x[i, j])  # here")),
    ("components", in_loop("v = ti.Vector([x[i, j], x[i, j + 1]])", "s += v.norm()  # here")),
    ("at run time", in_loop("v[j] = x[i, j]  # here", "s += v.sum()", before="v = ti.Vector([0.0, 0.0, 0.0])")),
    ("old value", in_loop("old = s", "s += x[i, j]", "y[i] += old * x[i, j]  # here")),
    ("before an inner loop", in_loop("s += a * x[i, j]  # here", before="a = x[i, 3] * 2")),
    ("before an inner loop", "for i in y:\n    a = x[i, 3]\n    for j in range(3):\n        y[i] += a * j  # here"),
    (
        "branch sets",
        in_loop("a = 0.3", "if x[i, j] > 0.7:", "    a = x[i, j]", "s += a", "if j > 0:", "    s += a * a  # here"),
    ),
    ("whose bound", in_loop("for k in range(j):  # here", "    s += x[i, j] * x[i, k]")),
    (
        "another inner loop beside it",
        "if count[i] > 1:\n    for j in range(4):  # here\n        y[i] += x[i, j]\n"
        "for k in range(4):\n    y[i] += x[i, k]",
    ),
    ("inside a branch", "s = 0.0\nif count[i] > 1:\n    for j in range(4):  # here\n        s += x[i, j]\ny[i] = s"),
    ("repeats this store", "y[i] = 0  # here\nfor j in range(4):\n    y[i] += x[i, j]"),
    ("wrong order", "for j in range(4):\n    t[i, j] = x[i, j]\nfor j in range(4):\n    y[i] += t[i, j]  # here"),
    ("while", "s = x[i, 0]\nwhile s > 1:  # here\n    s *= 0.5\ny[i] = s"),
    ("break", in_loop("if s > 1:", "    break  # here", "s += x[i, j]")),
    ("continue", in_loop("if s > 1:", "    continue  # here", "s += x[i, j]")),
    ("ti.random", "y[i] = x[i, 0] * ti.random()  # here"),
    ("bit cast", "if not ti.math.isnan(x[i, 0]):  # here\n    y[i] = x[i, 0]"),
    ("tan", "y[i] = ti.tan(x[i, 0])  # here"),
    ("3x3 SVD", "u, s, v = ti.svd(ti.Matrix.diag(3, x[i, 0]))  # here\ny[i] = s[0, 0]"),
    ("atomic max", "ti.atomic_max(y[0], x[i, 0])  # here"),
    ("atomic returned", "k = ti.atomic_add(count[0], 1)  # here\ny[i] = x[i, k]"),
    ("beside", "for i in range(2):\n    y[0] += x[i, 0]\ny[1] = y[0] ** 2  # here"),
    ("continue", "if i > 0:\n    continue  # here\ny[i] = x[i, 0]"),
    ("serial", "ti.loop_config(serialize=True)\nfor i in range(3):  # here\n    t[0, i + 1] = t[0, i] ** 2"),
]


@pytest.mark.parametrize(("reason", "body"), REFUSED, ids=[reason for reason, _ in REFUSED])
def test_a_pattern_that_taichi_fails_on_names_its_line(build, reason, body):
    with pytest.raises(UnsupportedError, match=reason) as caught:
        NativeAdjoint(*build(body))
    assert caught.value.where.text.endswith("# here")


def test_what_shows_only_when_compiling_names_its_line(build):
    adjoint = NativeAdjoint(*build("y[i] = x[i, 0] * (ti.get_addr(y, [i]) > 0)  # here"))
    with pytest.raises(UnsupportedError, match=r"ti\.get_addr") as caught:
        adjoint.prepare((1,), trips_with(1))
    assert caught.value.where.text.endswith("# here")


def test_writes_that_the_adjoint_repeats_are_listed(build):
    adjoint = NativeAdjoint(*build("count[i] += 1\ny[i] = x[i, 0]"))
    assert [buffer.name for buffer in adjoint.rewritten] == ["count"]


if __name__ == "__main__":
    # With the offline cache on, and short launches before long ones, a key that left the size out would crash.
    start_taichi(offline_cache=True, offline_cache_file_path=sys.argv[2])
    print(json.dumps([error for case in json.loads(sys.argv[1]).items() for error in gradient_errors(*case)]))
