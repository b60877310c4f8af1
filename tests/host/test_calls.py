"""A call means what it means to Taichi, the first time and on the fast path."""

import gc
import math
import weakref

import numpy as np
import pytest
import taichi as ti

import ti_adstack


@pytest.fixture
def always(start):
    start(forward="always")


def test_equal_looking_arguments_are_not_mixed_up(always):
    @ti.kernel
    def angle(y: ti.f32, flag: bool, v: ti.types.vector(2, ti.f32)) -> ti.f32:
        return ti.atan2(y, -1.0) + 10 * ti.select(flag, v[0], v[1])

    v = ti.Vector([1.0, 2.0])
    for _ in range(2):
        assert [angle(y, 0, [0, 0]) for y in (0.0, -0.0)] == pytest.approx([math.pi, -math.pi])
        assert [round(angle(0.0, flag, v) - math.pi) for flag in (2, 0, True)] == [10 * v[0], 20, 10 * v[0]]
        v[0] = 3


def test_taichis_own_errors_are_raised(always):
    @ti.kernel
    def take(n: ti.i32, a: ti.types.ndarray()):
        a[0] = n

    take(1, np.zeros(4))
    with pytest.raises(ti.TaichiRuntimeTypeError):
        take(1.5, np.zeros(4))
    with pytest.raises(ValueError, match="Non contiguous"):
        take(1, np.zeros(4)[::2])
    with pytest.raises(ti.TaichiSyntaxError):
        take(1)


def test_a_known_launch_keeps_no_ndarray_and_no_object_alive(always):
    @ti.data_oriented
    class Filler:
        @ti.kernel
        def fill(self, a: ti.types.ndarray(), value: ti.i32):
            for i in a:
                a[i] = value

    for size in (3, 5, 3):
        filler, array = Filler(), ti.ndarray(ti.i32, size)
        for _ in range(2):
            filler.fill(array, 7)
        assert array.to_numpy().tolist() == [7] * size
        references = weakref.ref(filler), weakref.ref(array)
        del filler, array
        gc.collect()
        assert [reference() for reference in references] == [None, None]


def test_a_pack_holds_what_was_assigned_to_it(always):
    Pack = ti.types.argpack(gain=ti.math.vec2)

    @ti.kernel
    def first(pack: Pack) -> ti.f32:
        return pack.gain[0]

    pack = Pack(gain=ti.math.vec2(2, 0))
    pack.gain[0] = 7
    assert first(pack) == 2
    pack.gain = ti.math.vec2(5, 0)
    assert first(pack) == 5


@pytest.mark.parametrize("is_built_first", [False, True])
def test_a_graph_on_a_tape(start, is_built_first):
    start()
    if is_built_first:
        ti_adstack.uninstall()
    x, gain, loss = ti.field(ti.f32, 4, needs_grad=True), ti.ndarray(ti.f32, 4), ti.field(ti.f32, (), needs_grad=True)
    gain.fill(3)

    @ti.kernel
    def weigh_and_reset(gain: ti.types.ndarray(dtype=ti.f32, ndim=1)):
        for i in gain:
            loss[None] += gain[i] * x[i]
            gain[i] = 10

    builder = ti.graph.GraphBuilder()
    steps = builder.create_sequential()
    steps.dispatch(weigh_and_reset, ti.graph.Arg(ti.graph.ArgKind.NDARRAY, "gain", ti.f32, ndim=1))
    builder.append(steps)
    graph = builder.compile()
    ti_adstack.install()

    def run():
        with ti.ad.Tape(loss):
            weigh_and_reset(gain)
            graph.run({"gain": gain})

    if is_built_first:
        with pytest.warns(ti_adstack.AdstackWarning, match="no gradient passes"):
            run()
    else:
        run()
    assert x.grad.to_numpy().tolist() == [3 if is_built_first else 13] * 4


@pytest.mark.cpu_only
def test_the_profiler_sees_both_passes(start, capsys):
    start({"kernel_profiler": True})
    x, loss = ti.field(ti.f32, 100, needs_grad=True), ti.field(ti.f32, (), needs_grad=True)

    @ti.kernel
    def energy():
        for i in x:
            loss[None] += x[i] ** 2

    for _ in range(3):
        with ti.ad.Tape(loss):
            energy()
    assert ti.profiler.query_kernel_profiler_info("energy").counter == 3
    ti.profiler.print_kernel_profiler_info()
    assert "energy_adstack_reverse_grad" in capsys.readouterr().out
    ti.profiler.clear_kernel_profiler_info()
    assert ti.profiler.get_kernel_profiler_total_time() == 0


def test_gradients_are_cleared_in_every_layout_and_values_are_not(installed):
    apart, mixed, blocked, loss = (ti.field(ti.f32) for _ in range(4))
    vector = ti.Vector.field(3, ti.f64, (2, 5), needs_grad=True)
    ti.root.dense(ti.i, 6).place(apart)
    ti.root.dense(ti.i, 6).place(apart.grad)
    ti.root.dense(ti.i, 6).place(mixed, mixed.grad)
    blocks = ti.root.dense(ti.i, 2)
    blocks.dense(ti.i, 3).place(blocked)
    blocks.dense(ti.i, 3).place(blocked.grad)
    ti.root.place(loss, loss.grad)
    for _ in range(2):
        for field in (apart, mixed, blocked, vector):
            field.fill(1)
            field.grad.fill(2)
        ti.ad.clear_all_gradients()
        for field in (apart, mixed, blocked, vector):
            assert (field.to_numpy() == 1).all() and not field.grad.to_numpy().any()


def test_a_launch_gives_a_tensor_its_gradient(always):
    torch = pytest.importorskip("torch")

    @ti.kernel
    def double(x: ti.types.ndarray(), y: ti.types.ndarray()):
        for i in x:
            y[i] = 2 * x[i]

    x, y = torch.ones(3, requires_grad=True), torch.zeros(3, requires_grad=True)
    double(x, y)
    y.grad.fill_(1)
    double.grad(x, y)
    assert x.grad.tolist() == [2, 2, 2]
