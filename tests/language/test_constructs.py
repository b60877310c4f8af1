"""Keeps the table of docs/constructs.md true. Each row has a kernel that squares `x` into `out` by a detour."""

import ctypes
import re
from pathlib import Path

import numpy as np
import pytest
import taichi as ti

import ti_adstack

from .bench import POINTS, WEIGHTS, N, close, filled

PAGE = (Path(__file__).parents[2] / "docs" / "constructs.md").read_text()
_WORD = "(served|falls back|native|refused)"
TABLE = {
    row: {"llvm": llvm, "taichi": taichi}
    for row, llvm, taichi in re.findall(rf"^\| (.+) \| {_WORD} \| {_WORD} \|$", PAGE, re.MULTILINE)
}
BUILDERS = {}


def row(name):
    """The builder takes `x` and `out`, and gives a kernel and then its arguments."""
    return lambda builder: BUILDERS.setdefault(name, builder)


def elementwise(name):
    """For a row that fits in a function of one number."""

    def decorate(square):
        @row(name)
        def builder(x, out):
            return [applying(square, x, out)]

    return decorate


def applying(square, x, out):
    compiled = ti.func(square)

    @ti.kernel
    def kernel():
        for i in x:
            out[i] = compiled(x[i])

    return kernel


def through(x, out, field, first=0):
    @ti.kernel
    def kernel():
        for i in x:
            field[first + i] = x[i]
        for i in field:
            out[i - first] = field[i] ** 2

    return [kernel]


def placed(node, **keywords):
    field = ti.field(ti.f64)
    node.place(field, field.grad, **keywords)
    return field


@row("Range, `ndrange`, `grouped` and struct loops")
def _(x, out):
    @ti.kernel
    def kernel():
        for i in range(N):
            out[i] += x[i] ** 2
        for i, _ in ti.ndrange(N, 2):
            out[i] -= x[i] ** 2
        for index in ti.grouped(x):
            out[index] += 2 * x[index] ** 2

    return [kernel]


@elementwise("Inner loops of any length and depth")
def _(v):
    for _round in range(9):
        for _trip in range(50):
            v = ti.exp(ti.log(v))
    return v * v


@elementwise("`while`, `break` and `continue`")
def _(v):
    result, k = 1.0, 0
    while True:
        k += 1
        if k == 2:
            continue
        if k == 4:
            break
        result *= v
    return result


@row("Statements beside top-level loops")
def _(x, out):
    @ti.kernel
    def kernel():
        out[0] = x[0] ** 2
        for i in range(1, N):
            out[i] = x[i] ** 2

    return [kernel]


@row("Serial top-level loops")
def _(x, out):
    @ti.kernel
    def kernel():
        last = x[N - 1]
        ti.loop_config(serialize=True)
        for i in range(N):
            out[(i - 1) % N] = last * last
            last = x[i]

    return [kernel]


@row("Returned values")
def _(x, out):
    @ti.kernel
    def kernel() -> ti.f64:
        for i in x:
            out[i] = x[i] ** 2
        return out[0]

    return [kernel]


@elementwise("`print` and `assert`")
def _(v):
    assert v > 0
    print(v)
    return v * v


@elementwise("`ti.func`, templates and `ti.static`")
def _(v):
    return _power(v, 2)


@ti.func
def _power(v, exponent: ti.template()):
    result = 1.0
    for _ in ti.static(range(exponent)):
        result *= v
    return result


@row("Real functions")
def _(x, out):
    @ti.real_func
    def real(v: ti.f64) -> ti.f64:
        return v * v

    def square(v):
        return real(v)

    return [applying(square, x, out)]


@elementwise("Run-time indices, slices and swizzles")
def _(v):
    u = ti.Vector([0.0, 0.0, v])
    u[ti.cast(v > 0.5, ti.i32)] = v
    return u[:2].dot(u.zz)


@elementwise("Structs and dataclasses")
def _(v):
    pair = ti.Struct(first=v, second=1.0)
    pair.second *= v
    return pair.first * pair.second


@row("Dense layouts, axis orders and offsets")
def _(x, out):
    return through(x, out, placed(ti.root.dense(ti.j, 1).dense(ti.j, N), offset=-4), first=-4)


@row("Ndarrays and numpy arrays")
def _(x, out):
    @ti.kernel
    def kernel(between: ti.types.ndarray(), ones: ti.types.ndarray()):
        for i in x:
            between[i] = x[i] * ones[i]
        for i in x:
            out[i] = between[i] ** 2

    return kernel, ti.ndarray(ti.f64, N, needs_grad=True), np.ones(N)


@row("Vector, matrix, struct and argpack arguments")
def _(x, out):
    Gain, Pack = ti.types.struct(value=ti.f64), ti.types.argpack(value=ti.f64)

    @ti.kernel
    def kernel(v: ti.math.vec2, m: ti.math.mat2, gain: Gain, pack: Pack):
        for i in x:
            out[i] = x[i] ** 2 * (m @ v).y * gain.value * pack.value

    return kernel, ti.math.vec2(1, 2), ti.math.mat2(0, 0, 2, 3), Gain(0.5), Pack(value=0.25)


@elementwise("Integer types, mixed precision and bit casts")
def _(v):
    sign = ti.cast(ti.bit_cast(-v, ti.u64) >> 63, ti.i8)
    return ti.cast(v, ti.f32) * v * sign


@row("Reading and writing `.grad`")
def _(x, out):
    other = filled(np.zeros(N))

    @ti.kernel
    def kernel():
        for i in x:
            other.grad[i] = 2
        for i in x:
            out[i] = x[i] ** 2 * other.grad[i] / 2

    return [kernel]


@row("`ti.stop_grad`")
def _(x, out):
    plain = filled(np.zeros(N), needs_grad=False)

    @ti.kernel
    def kernel():
        for i in x:
            plain[i] = x[i]
            out[i] = x[i] ** 2
        for i in x:
            ti.stop_grad(x)
            out[i] += x[i] - plain[i]

    return [kernel]


@row("Atomic min, max and mul")
def _(x, out):
    @ti.kernel
    def kernel():
        for i, k in ti.ndrange(N, 3):
            ti.atomic_max(out[i], 2 * x[i] - k)
        for i, k in ti.ndrange(N, 3):
            ti.atomic_min(out[i], x[i] + k)
        for i, k in ti.ndrange(N, 3):
            ti.atomic_mul(out[i], x[i] if k == 1 else 1.0)

    return [kernel]


@row("The results of atomics")
def _(x, out):
    count = filled(0, ti.i32)

    @ti.kernel
    def kernel():
        for _ in range(N):
            i = ti.atomic_add(count[None], 1)
            out[i] = x[i] ** 2

    return [kernel]


@elementwise("`ti.random` and `ti.randn`")
def _(v):
    share = ti.random() + ti.randn()
    return (share * v + (1 - share) * v) * v


@elementwise("`svd`, `polar_decompose`, `sym_eig`, `inverse` and `determinant`")
def _(v):
    m = ti.Matrix([[v, 0.0], [0.0, 1.0]])
    roots = ti.svd(m)[1][1, 1] + ti.polar_decompose(m)[1][0, 0] + ti.sym_eig(m)[0][1]
    return roots / 3 / m.inverse().determinant()


@elementwise("f16")
def _(v):
    return v * v * ti.floor(ti.cast(v + 1, ti.f16))


@row("Pointer and bitmasked SNodes")
def _(x, out):
    return through(x, out, placed(ti.root.pointer(ti.i, 5).bitmasked(ti.i, 4)))


@row("Dynamic SNodes")
def _(x, out):
    return through(x, out, placed(ti.root.dynamic(ti.i, 32)))


@row("Reading quantised fields")
def _(x, out):
    small, packed = ti.field(ti.types.quant.int(5)), ti.BitpackedFields(max_num_bits=32)
    packed.place(small)
    ti.root.dense(ti.i, N).place(packed)
    for i in range(N):
        small[i] = -4

    @ti.kernel
    def kernel():
        for i in x:
            out[i] = x[i] ** 2 * small[i] / -4

    return [kernel]


@row('A kernel under `strategy="native"`')
def _(x, out):
    def square(v):
        return v * v

    return [ti_adstack.differentiable(applying(square, x, out), strategy="native")]


@row("Mesh loops")
def _(x, out):
    vertices = {"order": 0, "num": N, "max_num_per_patch": N, "owned_offsets": [0, N], "total_offsets": [0, N]}
    vertices |= {f"{name}_mapping": list(range(N)) for name in ("l2g", "l2r", "g2r")}
    data = {"num_patches": 1, "elements": [vertices], "relations": [], "attrs": {"x": [0.0] * 3 * N}}
    mesh = ti.lang.mesh.MeshBuilder().build(ti.Mesh.generate_meta(data))

    @ti.kernel
    def kernel():
        for vertex in mesh.verts:
            out[vertex.id] = x[vertex.id] ** 2

    return [kernel]


@row("`ti.get_addr` and calls into Taichi's runtime")
def _(x, out):
    @ti.kernel
    def kernel():
        for i in x:
            ti.lang.impl.call_internal("do_nothing")
            out[i] = x[i] ** 2 * (ti.get_addr(x, i) != 0)

    return [kernel]


@row("Deactivating cells of a tree that the same kernel reads with a gradient")
def _(x, out):
    cells = ti.root.pointer(ti.i, N)
    field = placed(cells)

    @ti.kernel
    def kernel():
        for i in x:
            out[i] = x[i] ** 2 + field[i]
        for i in x:
            ti.deactivate(cells, [i])

    return [kernel]


@row("Real functions that recurse, return from a branch or take a reference")
def _(x, out):
    @ti.real_func
    def real(v: ti.f64) -> ti.f64:
        if v > 0:
            return v * v
        return 0.0

    def square(v):
        return real(v)

    return [applying(square, x, out)]


@row("External calls")
def _(x, out):
    if ti.cfg.arch != ti.cpu:
        pytest.skip("Taichi calls a shared library only on the CPU")
    library = ti.lang.source_builder.SourceBuilder()
    library.mode, library.so = "so", ctypes.pythonapi

    @ti.kernel
    def kernel():
        for i in x:
            if x[i] < 0:
                library.Py_IsInitialized()
            out[i] = x[i] ** 2

    return [kernel]


def test_the_table_and_the_kernels_have_the_same_rows():
    first_table = PAGE[PAGE.index("| Construct |") :].partition("\n\n")[0]
    assert len(first_table.splitlines()) == len(TABLE) + 2
    assert list(TABLE) == list(BUILDERS)


@pytest.mark.parametrize("name", TABLE)
def test_row(bench, backend, name):
    word, start = TABLE[name][backend], POINTS[:, 0]
    kernel, *args = BUILDERS[name](bench.x, bench.out)

    def gradient(chosen):
        ti_adstack.install(backend=chosen)
        return bench.run(lambda *_: kernel(*args), start)

    if word == "refused":
        with pytest.raises(ti_adstack.AdstackError, match=r'test_constructs.py", line \d+'):
            gradient(backend)
        close(bench.out.to_numpy(), start**2)
        return
    close(gradient("auto" if backend == "llvm" else backend), WEIGHTS * np.cos(start**2) * 2 * start)
    [reported] = ti_adstack.report(kernel, *args).to_dict()["kernels"]
    assert reported["backend"] == (backend if word == "served" else "taichi")
    assert ("Taichi's own adjoint" in (reported["backend_reason"] or "")) == (word == "native")
    if word == "falls back":
        with pytest.raises(ti_adstack.AdstackError, match="LLVM back end does not serve"):
            gradient("llvm")
