"""Dense layouts, precisions and struct fields."""

import numpy as np
import pytest
import taichi as ti

from .bench import close, filled, scalar

pytestmark = pytest.mark.slow_on_taichi

SHAPE = (12, 20)
VALUES = np.random.default_rng(0).uniform(0.5, 1.5, (2, *SHAPE))


def interleaved(x, y):
    ti.root.dense(ti.ij, SHAPE).place(x, y.grad, y, x.grad)


def lazily(x, y):
    ti.root.dense(ti.ij, SHAPE).place(x, y)
    ti.root.lazy_grad()


def column_major(x, y):
    ti.root.dense(ti.j, 20).dense(ti.i, 12).place(x, y.grad)
    ti.root.dense(ti.i, 12).dense(ti.j, 20).place(y, x.grad)


def blocked(x, y):
    blocks = ti.root.dense(ti.ij, (4, 4))
    blocks.dense(ti.ij, (3, 5)).place(x, x.grad)
    blocks.dense(ti.j, 5).dense(ti.i, 3).place(y)
    ti.root.dense(ti.j, 2).dense(ti.ij, (6, 5)).dense(ti.ij, 2).place(y.grad)


def padded_by_other_types(x, y):
    ti.root.dense(ti.ij, SHAPE).place(ti.field(ti.i8), x, ti.field(ti.i16), y, x.grad, ti.field(ti.f32), y.grad)


def on_later_axes(x, y):
    ti.root.dense(ti.l, 20).dense(ti.j, 12).place(x, x.grad)
    ti.root.dense(ti.jl, SHAPE).place(y, y.grad)


def in_trees_of_their_own(x, y):
    for fields in ((x, x.grad), (y, y.grad)):
        builder = ti.FieldsBuilder()
        builder.dense(ti.ij, SHAPE).place(*fields)
        builder.finalize()


@pytest.mark.parametrize(
    "place", [interleaved, lazily, column_major, blocked, padded_by_other_types, on_later_axes, in_trees_of_their_own]
)
def test_placement(each, place):
    loss = scalar()
    x, y = ti.field(ti.f64), ti.field(ti.f64)
    place(x, y)
    x.from_numpy(VALUES[0])
    y.from_numpy(VALUES[1])

    @ti.kernel
    def energy():
        for i, j in x:
            loss[None] += ti.sin(x[i, j]) * y[11 - i, (j + 3) % 20] * (i + 2 * j)

    with ti.ad.Tape(loss):
        energy()
    weights = np.add.outer(np.arange(12), 2 * np.arange(20))
    close(x.grad.to_numpy(), np.cos(VALUES[0]) * np.roll(VALUES[1][::-1], -3, 1) * weights)
    close(y.grad.to_numpy(), np.roll(np.sin(VALUES[0]) * weights, 3, 1)[::-1])


@pytest.mark.parametrize(
    "keywords", [{}, {"layout": ti.Layout.SOA}, {"order": "ji"}, {"offset": (-4, 7)}], ids=lambda k: "".join(k) or "aos"
)
def test_matrix_field_with_run_time_components(each, keywords):
    values = np.random.default_rng(1).uniform(0.5, 1.5, (5, 6, 2, 3))
    m, loss = ti.Matrix.field(2, 3, ti.f64, (5, 6), needs_grad=True, **keywords), scalar()
    first_i, first_j = keywords.get("offset", (0, 0))
    m.from_numpy(values)

    @ti.kernel
    def energy():
        for cell in ti.grouped(m):
            loss[None] += m[cell].norm_sqr() * (cell[0] - first_i) + m[first_i, cell[1]][1, :].sum()
            for k in range(cell[1] - first_j):
                loss[None] += m[cell][k % 2, k % 3] ** 3

    with ti.ad.Tape(loss):
        energy()
    expected = 2 * values * np.arange(5)[:, None, None, None]
    expected[0, :, 1] += 5
    for j in range(6):
        for k in range(j):
            expected[:, j, k % 2, k % 3] += 3 * values[:, j, k % 2, k % 3] ** 2
    close(m.grad.to_numpy(), expected)


def test_loop_over_a_node_and_a_field_with_an_offset(each):
    x, loss = ti.field(ti.f64), scalar()
    blocks = ti.root.dense(ti.i, 4)
    blocks.dense(ti.i, 3).place(x, x.grad, offset=-6)
    y = ti.field(ti.f64)
    rows = ti.root.dense(ti.i, 4)
    rows.dense(ti.i, 3).place(y, y.grad)
    for i in range(12):
        x[i - 6] = y[i] = i

    @ti.kernel
    def energy():
        for i in x:
            loss[None] += x[i] ** 2 * i
        for block in rows:
            loss[None] += y[block] ** 2

    with ti.ad.Tape(loss):
        energy()
    close([x.grad[i] for i in range(-6, 6)], 2 * np.arange(12) * np.arange(-6, 6))
    close(y.grad.to_numpy(), 2 * np.arange(12) * (np.arange(12) < 4))


@pytest.mark.parametrize("layout", [ti.Layout.AOS, ti.Layout.SOA], ids=["aos", "soa"])
def test_struct_field(each, layout):
    @ti.dataclass
    class Particle:
        velocity: ti.types.vector(2, ti.f64)
        mass: ti.f64
        charge: ti.f32

        @ti.func
        def energy(self):
            return 0.5 * self.mass * self.velocity.norm_sqr() + self.charge

    before, after = (Particle.field(shape=12, needs_grad=True, layout=layout) for _ in range(2))
    loss, velocity, mass = scalar(), VALUES[0, :, :2].copy(), VALUES[1, :, 0].copy()
    before.velocity.from_numpy(velocity)
    before.mass.from_numpy(mass)

    @ti.kernel
    def step():
        for i in before:
            p = before[i]
            p.velocity *= 2
            after[i] = p
            after[i].charge += ti.cast(p.mass, ti.f32)
        for i in after:
            loss[None] += after[i].energy()

    with ti.ad.Tape(loss):
        step()
    close(before.velocity.grad.to_numpy(), 4 * mass[:, None] * velocity)
    close(before.mass.grad.to_numpy(), 2 * (velocity**2).sum(1) + 1)
    close(before.charge.grad.to_numpy(), np.ones(12))


def test_mixed_precision(each):
    single, double, loss = filled(VALUES[0, 0], ti.f32), filled(VALUES[1, 0]), scalar(ti.f32)
    small, flags = filled(np.arange(20) - 9, ti.i8), filled(np.arange(20) % 2, ti.u1)

    @ti.kernel
    def energy():
        for i in single:
            v = single[i]
            for _ in range(3):
                v = ti.cast(v * double[i], ti.f32)
            if flags[i]:
                loss[None] += v * small[i]

    with ti.ad.Tape(loss):
        energy()
    a, b, weights = VALUES[0, 0], VALUES[1, 0], (np.arange(20) - 9) * (np.arange(20) % 2)
    close(single.grad.to_numpy(), b**3 * weights, 1e-5)
    close(double.grad.to_numpy(), 3 * a * b**2 * weights, 1e-5)


def test_half_precision(auto):
    x, y, loss = filled(VALUES[0, 0], ti.f16), filled(np.zeros(20), ti.f16), scalar(ti.f32)

    @ti.kernel
    def energy():
        for i in x:
            v = x[i]
            for _ in range(3):
                v = ti.sin(v) * x[i]
            y[i] = ti.sqrt(v) + ti.exp(-x[i]) + ti.max(x[i], ti.cast(0.1, ti.f16))
        for i in y:
            loss[None] += ti.cast(y[i], ti.f32)

    with ti.ad.Tape(loss):
        energy()
    a = x.to_numpy().astype(float)
    v, slope = a, 1
    for _ in range(3):
        v, slope = np.sin(v) * a, np.cos(v) * a * slope + np.sin(v)
    close(x.grad.to_numpy(), slope / (2 * np.sqrt(v)) - np.exp(-a) + 1, 1e-2)


def test_a_field_without_needs_grad_stops_the_gradient(each):
    x, plain, loss = filled([1.0, 2.0]), filled([0.0, 0.0], needs_grad=False), scalar()

    @ti.kernel
    def energy():
        for i in x:
            plain[i] = x[i] ** 2
            loss[None] += plain[i] * x[i]

    with ti.ad.Tape(loss):
        energy()
    close(x.grad.to_numpy(), [1, 4])


def test_a_store_consumes_its_gradient_and_a_sum_does_not(each):
    x, stored, summed = filled([1.0, 2.0]), filled([0.0, 0.0]), filled([0.0, 0.0])

    @ti.kernel
    def write():
        for i in x:
            stored[i] = 2 * x[i]
            summed[i] += 3 * x[i]

    write()
    for field in (x, stored, summed):
        field.grad.fill(1)
    write.grad()
    close([field.grad.to_numpy() for field in (x, stored, summed)], [[6, 6], [0, 0], [1, 1]])


def test_kernels_that_read_and_write_gradients(each):
    x, other, loss = filled([1.0, 2.0]), filled([0.0, 0.0]), scalar()
    other.grad.from_numpy(np.array([5.0, 7.0]))

    @ti.kernel
    def energy():
        for i in x:
            loss[None] += x[i] ** 2 * other.grad[i]

    @ti.kernel
    def descend():
        for i in x:
            x[i] -= 0.1 * x.grad[i]
            x.grad[i] = 0

    with ti.ad.Tape(loss, clear_gradients=False):
        loss.grad[None] = 1
        energy()
    close(x.grad.to_numpy(), [10, 28])
    descend()
    close([x.to_numpy(), x.grad.to_numpy()], [[0, -0.8], [0, 0]])


@pytest.mark.cpu_only
@pytest.mark.parametrize("layout", ["columns", "blocks", "the cells of blocks"])
def test_a_serialised_struct_loop_follows_the_order_of_memory(each, layout):
    x = ti.field(ti.f64, needs_grad=True)
    if layout == "columns":
        node, visits = ti.root.dense(ti.j, 6).dense(ti.i, 4), np.arange(24).reshape(6, 4).T
    else:
        node = ti.root.dense(ti.ij, 2).dense(ti.ij, (2, 3))
        visits = np.arange(24).reshape(2, 2, 2, 3).transpose(0, 2, 1, 3).reshape(4, 6)
    over, offset = (node, (0, 0)) if layout == "the cells of blocks" else (x, (-1, 2))
    node.place(x, x.grad, offset=offset)
    loss = scalar()

    @ti.kernel
    def discount():
        ti.loop_config(serialize=True)
        for index in ti.grouped(over):
            loss[None] = 0.9 * loss[None] + x[index]

    x.fill(1)
    x[offset[0] + 1, offset[1] + 1] = 2
    with ti.ad.Tape(loss):
        discount()
    weights = 0.9 ** (23 - visits)
    close(loss[None], weights.sum() + weights[1, 1])
    close(x.grad.to_numpy(), weights)
