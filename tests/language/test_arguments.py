"""Arrays, tensors, compound arguments, templates and returned values."""

import numpy as np
import pytest
import taichi as ti

from .bench import close, filled, scalar

pytestmark = pytest.mark.usefixtures("each")

VALUES = np.random.default_rng(0).uniform(0.5, 1.5, (7, 2, 3))
vec3, mat23 = ti.types.vector(3, ti.f64), ti.types.matrix(2, 3, ti.f64)


def ndarray(values, element=ti.f64, element_rank=0):
    array = ti.ndarray(element, values.shape[: values.ndim - element_rank], needs_grad=True)
    array.from_numpy(values)
    return array


def test_ndarrays_of_changing_shape():
    @ti.kernel
    def lengths(x: ti.types.ndarray(), loss: ti.types.ndarray()):
        for i in range(x.shape[0]):
            total = 0.0
            for j in range(x.shape[1]):
                total += x[i, j] ** 2
            loss[0] += ti.sqrt(total)

    for shape in [(2, 3), (21, 100), (1, 1)]:
        values = np.random.default_rng(0).uniform(0.5, 1.5, shape)
        x, loss = ndarray(values), ndarray(np.zeros(1))
        with ti.ad.Tape(loss):
            lengths(x, loss)
        close(x.grad.to_numpy(), values / np.linalg.norm(values, axis=1, keepdims=True))


def test_ndarrays_of_vectors_and_matrices():
    @ti.func
    def column(array: ti.types.ndarray(), i, j):
        return array[i][:, j]

    @ti.kernel
    def apply(m: ti.types.ndarray(mat23, 1), v: ti.types.ndarray(vec3, 1), out: ti.types.ndarray(vec3, 1)):
        for i in m:
            out[i].xy = m[i] @ v[i]
            out[i][2] = m[i][i % 2, i % 3] * v[i][i % 3] + column(m, i, 0).sum()

    m, v, out = ndarray(VALUES, mat23, 2), ndarray(VALUES[:, 0] ** 2, vec3, 1), ndarray(np.zeros((7, 3)), vec3, 1)
    apply(m, v, out)
    out.grad.fill(1)
    apply.grad(m, v, out)
    counts = 1 + np.array([np.outer(np.eye(2)[i % 2], np.eye(3)[i % 3]) for i in range(7)])
    close(m.grad.to_numpy(), counts * VALUES[:, :1] ** 2 + [1, 0, 0])
    close(v.grad.to_numpy(), (counts * VALUES).sum(1))


def test_clamped_boundary():
    @ti.kernel
    def blur(x: ti.types.ndarray(boundary="clamp"), out: ti.types.ndarray()):
        for i, j in out:
            out[i, j] = x[i - 2, j] + 2 * x[i, j + 1] ** 2

    values = VALUES[:, 0].copy()
    x, out = ndarray(values), ndarray(np.zeros((7, 3)))
    blur(x, out)
    out.grad.fill(1)
    blur.grad(x, out)
    close(x.grad.to_numpy(), np.array([3, 1, 1, 1, 1, 0, 0])[:, None] + 4 * values * [0, 1, 2])


def test_one_ndarray_passed_twice():
    @ti.kernel
    def product(a: ti.types.ndarray(), b: ti.types.ndarray(), loss: ti.types.ndarray()):
        for i in a:
            loss[None] += a[i] * b[6 - i]

    x, loss = ndarray(VALUES[:, 0, 0].copy()), ti.ndarray(ti.f64, (), needs_grad=True)
    with ti.ad.Tape(loss):
        product(x, x, loss)
    close(x.grad.to_numpy(), 2 * VALUES[::-1, 0, 0])


def test_a_kernel_that_uses_the_gradient_of_an_ndarray():
    x, loss = filled([1.0, 2.0]), scalar()

    @ti.kernel
    def energy(weights: ti.types.ndarray(needs_grad=True)):
        for i in x:
            loss[None] += x[i] ** 2 * weights.grad[i]

    weights = ndarray(np.zeros(2))
    weights.grad.from_numpy(np.array([5.0, 7.0]))
    energy(weights)
    loss.grad[None] = 1
    energy.grad(weights)
    close(x.grad.to_numpy(), [10, 28])


def test_numpy_arrays_are_constants():
    x, loss = filled(VALUES[:, 0, 0]), scalar()

    @ti.kernel
    def energy(weights: ti.types.ndarray(vec3, 1), picks: ti.types.ndarray(), copy: ti.types.ndarray()):
        for i in picks:
            loss[None] += weights[i].sum() * x[picks[i]] ** 2
            copy[i] = x[i]

    weights, picks, copy = VALUES[:4, 1].copy(), np.array([6, 0, 6, 2], np.int16), np.zeros(4)
    with ti.ad.Tape(loss):
        energy(weights, picks, copy)
    close(x.grad.to_numpy(), 2 * VALUES[:, 0, 0] * np.bincount(picks, weights.sum(1)))
    close(copy, VALUES[:4, 0, 0])


def test_a_column_major_numpy_array(auto):
    x, loss = filled(VALUES[:, 0]), scalar()

    @ti.kernel
    def energy(weights: ti.types.ndarray()):
        for i, j in x:
            loss[None] += weights[i, j] * x[i, j]

    with ti.ad.Tape(loss):
        energy(np.asfortranarray(VALUES[:, 1]))
    close(x.grad.to_numpy(), VALUES[:, 1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_torch_tensors(dtype):
    torch = pytest.importorskip("torch")

    @ti.kernel
    def relax(x: ti.types.ndarray(), rate: ti.types.ndarray(), loss: ti.types.ndarray()):
        for index in ti.grouped(x):
            v = x[index]
            for _ in range(50):
                v -= rate[0] * ti.sin(v)
            loss[0] += v

    def leaves():
        return [torch.tensor(v, dtype=getattr(torch, dtype), requires_grad=True) for v in (VALUES, [0.01], [0.0])]

    (x, rate, loss), (twin_x, twin_rate, _) = leaves(), leaves()
    with ti.ad.Tape(loss):
        relax(x, rate, loss)
    v = twin_x
    for _ in range(50):
        v = v - twin_rate * v.sin()
    v.sum().backward()
    close(x.grad, twin_x.grad, 1e-4)
    close(rate.grad, twin_rate.grad, 1e-4)


def test_scalar_arguments_of_every_type():
    x, loss = filled(np.ones(10)), scalar()

    @ti.kernel
    def energy(a: ti.i8, b: ti.u8, c: ti.i16, d: ti.u16, e: int, f: ti.u32, g: ti.i64, h: ti.u64, s: ti.f32, t: float):
        terms = ti.static([a, b, c, d, e, f, g, h, s, t])
        for k in ti.static(range(10)):
            loss[None] += x[k] * terms[k]

    numbers = [-100, 200, -30_000, 60_000, -(2**30), 2**31 + 5, -(2**40), 2**63 + 2**20, 0.25, 1e100]
    with ti.ad.Tape(loss):
        energy(*numbers)
    np.testing.assert_array_equal(x.grad.to_numpy(), np.array(numbers, float))


def test_vector_matrix_struct_and_argpack_arguments():
    Inner = ti.types.struct(gain=ti.f32, steps=ti.i32)
    Outer = ti.types.struct(inner=Inner, shift=vec3)
    Pack = ti.types.argpack(scale=ti.f64, axis=vec3, table=ti.types.ndarray(ti.f64, 1))
    x, loss = filled(VALUES[:, 0], element_rank=1), scalar()

    @ti.kernel
    def plain(v: vec3, m: mat23, outer: Outer):
        for i in x:
            for _ in range(outer.inner.steps):
                loss[None] += outer.inner.gain * x[i].dot(outer.shift)
            loss[None] += (m @ x[i])[1] + v[i % 3] * x[i].x

    @ti.kernel
    def packed(first: ti.f64, pack: Pack, last: ti.f64):
        for i in x:
            loss[None] += pack.scale * x[i].dot(pack.axis) + pack.table[i] * x[i].y * (first - last)

    v, shift, table = np.array([1.0, 2, 3]), np.array([0.5, -1, 4]), ti.ndarray(ti.f64, 7)
    table.from_numpy(np.arange(7.0))
    outer = Outer(Inner(0.25, 3), vec3(shift))
    with ti.ad.Tape(loss):
        plain(vec3(v), mat23(VALUES[0]), outer=outer)
    close(x.grad.to_numpy(), 0.75 * shift + VALUES[0, 1] + np.outer(v[np.arange(7) % 3], [1, 0, 0]))
    with ti.ad.Tape(loss):
        packed(5, Pack(scale=2.0, axis=vec3(v), table=table), 2)
    close(x.grad.to_numpy(), 2 * v + np.outer(3 * np.arange(7), [0, 1, 0]))


def test_template_arguments():
    x, y, loss = filled([1.0, 2.0]), filled([[3.0], [4.0]]), scalar()

    @ti.func
    def double(v):
        return 2 * v

    @ti.kernel
    def energy(field: ti.template(), power: ti.template(), outer: ti.template()):
        for index in ti.grouped(field):
            loss[None] += outer(field[index] ** power)

    with ti.ad.Tape(loss):
        energy(x, 2, double)
        energy(y, 3, double)
        energy(x, 1, ti.sin)
    close(x.grad.to_numpy(), 4 * np.array([1, 2]) + np.cos([1, 2]))
    close(y.grad.to_numpy(), [[54], [96]])


def test_methods_of_data_oriented_classes():
    @ti.data_oriented
    class Base:
        def __init__(self, values, power):
            self.x, self.loss, self.power = filled(values), scalar(), power

        @ti.kernel
        def energy(self, gain: ti.f64):
            for i in self.x:
                self.loss[None] += gain * self.term(i)

        @ti.func
        def term(self, i):
            return self.x[i] ** self.power

    class Derived(Base):
        @ti.func
        def term(self, i):
            return ti.sin(self.x[i])

    first, second = Base([1.0, 2.0], 3), Derived([1.0, 2.0, 3.0], 0)
    with ti.ad.Tape(first.loss):
        first.energy(2)
    close(first.x.grad.to_numpy(), [6, 24])
    second.energy(gain=3)
    second.loss.grad[None] = 1
    second.energy.grad(gain=3)
    close(second.x.grad.to_numpy(), 3 * np.cos([1, 2, 3]))


Summary = ti.types.struct(total=ti.f64, counts=ti.types.vector(2, ti.i32))
RETURNS = {
    "scalar": (ti.f64, lambda s: s, lambda r: [r], [4.5]),
    "converted": (ti.i32, lambda s: s, lambda r: [r], [4]),
    "unsigned": (ti.u64, lambda s: ti.cast(s, ti.u64) + (ti.cast(1, ti.u64) << 63), lambda r: [r - 2**63], [4]),
    "truth": (bool, lambda s: s > 1, lambda r: [r], [1]),
    "vector": (vec3, lambda s: vec3(s, 1, -s), list, [4.5, 1, -4.5]),
    "matrix": (mat23, lambda s: mat23([s, 1, 2], [3, 4, -s]), lambda r: r.to_numpy(), [[4.5, 1, 2], [3, 4, -4.5]]),
    "struct": (Summary, lambda s: Summary(s, [1, 2]), lambda r: [r.total, *r.counts], [4.5, 1, 2]),
    "tuple": (tuple[ti.i32, vec3], lambda s: (7, vec3(s)), lambda r: [r[0], *r[1]], [7, 4.5, 4.5, 4.5]),
}


@pytest.mark.parametrize("draws", [False, True], ids=["plain", "random"])
@pytest.mark.parametrize("name", RETURNS)
def test_returned_values(bench, name, draws):
    """A kernel that draws has its forward pass run by ti_adstack, which has to build the returned object itself."""
    annotation, make, numbers_of, expected = RETURNS[name]
    x, drawn, loss = bench.x, bench.work, bench.loss
    x.fill(1.5)
    drawn.fill(1)

    @ti.kernel
    def energy() -> annotation:
        total = 0.0
        for i in range(3):
            if ti.static(draws):
                drawn[i] = ti.random()
            loss[None] += drawn[i] * x[i]
            total += x[i]
        return make(total)

    with ti.ad.Tape(loss):
        returned = energy()
    np.testing.assert_array_equal(numbers_of(returned), expected)
    close(x.grad.to_numpy()[:3], drawn.to_numpy()[:3])
