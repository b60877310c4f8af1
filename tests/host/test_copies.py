import math
from types import SimpleNamespace

import numpy as np
import pytest
import taichi as ti

from ti_adstack.host import arrays, copies, fields, state, storage
from ti_adstack.ir.nodes import Buffer, Space
from ti_adstack.ir.types import F32
from ti_adstack.memory.spans import Span

pytestmark = pytest.mark.filterwarnings("error::SyntaxWarning")


def start_taichi():
    ti.init(arch=ti.cpu, offline_cache=False, cpu_max_num_threads=2)


@pytest.fixture(autouse=True, scope="module")
def program():
    start_taichi()


@pytest.fixture
def on_device(monkeypatch):
    """Copies are held in ndarrays, as they are on a GPU."""
    monkeypatch.setattr(storage, "is_on_host", lambda: False)


@pytest.fixture(params=["by machine code", "by Taichi's kernels"])
def each_way(request):
    if request.param != "by machine code":
        request.getfixturevalue("on_device")


def buffer_of(field):
    state.runtime().materialize()
    return fields.buffers_of(field)[0]


def active_cells(node):
    found = np.zeros(node.shape, np.int32)

    @ti.kernel
    def mark(out: ti.types.ndarray()):
        for index in ti.grouped(node):
            out[index] = 1

    mark(found)
    return [tuple(index) for index in np.argwhere(found).tolist()]


def assert_restores_only_the_box(memory, save, before, after, box):
    memory.from_numpy(before)
    saved = save(box)
    expected, part = after.copy(), tuple(slice(*span) for span in box)
    expected[part] = before[part]
    for _ in range(2):
        memory.from_numpy(after)
        saved.restore()
        np.testing.assert_array_equal(memory.to_numpy(), expected)
    return saved


@pytest.mark.parametrize(
    ("dtype", "value"), [(ti.u1, True), (ti.f16, np.float16(0.1)), (ti.u64, np.uint64(2**64 - 3)), (ti.f64, 0.1)]
)
def test_every_bit_comes_back(dtype, value, on_device):
    x = ti.field(dtype, 5)
    before = np.full(5, value)
    save = lambda box: copies.save_field(buffer_of(x), box)  # noqa: E731
    assert assert_restores_only_the_box(x, save, before, np.zeros_like(before), ((1, 4),)).nbytes == 3 * before.itemsize


def test_nested_layout_with_offsets_compiles_once_in_a_new_program():
    start_taichi()
    x = ti.field(ti.i32)
    ti.root.dense(ti.j, 2).dense(ti.ij, 4).place(x, offset=(-2, 3))
    before = np.arange(32, dtype=np.int32).reshape(4, 8)
    compiled = set()
    for box in [((1, 3), (2, 7)), ((0, 4), (7, 8)), ((2, 2), (0, 8))]:
        assert_restores_only_the_box(x, lambda box: copies.save_field(buffer_of(x), box), before, -before, box)
        compiled.add(state.runtime().get_num_compiled_functions())
    assert len(compiled) == 1


def test_quantised_neighbours_are_left_alone():
    x, y = ti.field(ti.types.quant.int(5)), ti.field(ti.types.quant.fixed(20, max_value=4.0))
    packed = ti.BitpackedFields(32)
    packed.place(x, y)
    ti.root.dense(ti.i, 4).place(packed)
    x[1], y[1] = -7, 1.3
    old = y[1]
    saved = [copies.save_field(buffer_of(field), ((1, 2),)) for field in (x, y)]
    x[1], y[1] = 3, 2.0
    saved[1].restore()
    assert (x[1], y[1]) == (3, old)
    saved[0].restore()
    assert (x[1], y[1]) == (-7, old)


def test_a_tape_sees_nothing_of_a_scalar_copy():
    loss = ti.field(ti.f32, (), needs_grad=True)
    loss[None] = 2
    saved = copies.save_field(buffer_of(loss), ())
    with ti.ad.Tape(loss) as tape:
        saved.restore()
        assert tape.calls == []
    assert loss[None] == 2


@pytest.mark.parametrize(
    ("dtype", "shape", "box"),
    [
        (ti.f32, (), ()),
        (ti.f32, (3, 4), ((1, 3), (0, 2))),
        (ti.math.vec3, (), ((1, 3),)),
        (ti.math.mat2, (3,), ((1, 3), (0, 2), (1, 2))),
    ],
)
def test_ndarray(dtype, shape, box, on_device):
    array = ti.ndarray(dtype, shape, needs_grad=True)
    before = np.array(np.random.default_rng(0).random(shape + array.element_shape), np.float32)
    buffer, described = Buffer("array", F32, (), Space.ARRAY), arrays.describe(array, is_cpu=False)

    def save(box):
        packed = Span(storage.Storage(F32, 3 + before.size).array, 0, 3)
        copies.transfer(buffer, described, box, packed, restoring=False)()
        return SimpleNamespace(
            nbytes=4 * math.prod(end - start for start, end in box),
            restore=copies.transfer(buffer, described, box, packed, restoring=True),
        )

    assert_restores_only_the_box(array, save, before, np.array(-before), box)


@pytest.mark.parametrize("kind", ["field", "ndarray"])
def test_elements_that_were_saved_with_their_indices(kind, on_device):
    x = ti.field(ti.f32, (3, 2), offset=(-1, 4)) if kind == "field" else ti.ndarray(ti.math.vec2, 3)
    x.from_numpy(np.zeros((3, 2), np.float32))
    buffer, array = (buffer_of(x), None) if kind == "field" else (None, arrays.describe(x, is_cpu=False))
    values, indices = np.float32([9, 1, 2, 3]), np.int32([9, 9, 2, 1, -1, 0, 0, 0])
    copies.scatter(buffer, array, Span(values, 0, 1), Span(indices, 0, 2), 3)()
    assert x.to_numpy().tolist() == [[3, 0], [0, 0], [0, 1]]


def test_sparse_values_are_compact_and_activate_nothing_for_a_zero(each_way):
    x = ti.field(ti.f32)
    blocks = ti.root.pointer(ti.ij, 64)
    blocks.pointer(ti.ij, 64).dense(ti.ij, 4).place(x, offset=(-256, 0))
    x[-256, 1], x[5000, 9000], x[300, 300], x[0, 16000] = 1, float("nan"), 0, 4
    saved = copies.save_field(buffer_of(x), ((0, 16384), (0, 16000)))
    assert saved.nbytes < 100
    blocks.deactivate_all()
    x[700, 700], x[0, 16000] = 5, 6
    saved.restore()
    assert (x[-256, 1], x[700, 700], x[0, 16000]) == (1, 0, 6)
    assert np.isnan(x[5000, 9000])
    assert active_cells(blocks) == [(0, 0), (1, 62), (3, 2), (20, 35)]


def test_bitmasked_cells_read_as_they_did(each_way):
    x = ti.field(ti.f16)
    cells = ti.root.pointer(ti.j, 2).bitmasked(ti.ij, 2)
    cells.place(x)
    x[1, 0] = 7
    cells.deactivate_all()  # which leaves the 7 in place
    x[0, 1] = 1
    buffer = buffer_of(x)
    structure, values = copies.save_structure(buffer.structure), copies.save_field(buffer, ((0, 2), (0, 4)))
    cells.deactivate_all()
    x[1, 0], x[1, 1], x[1, 3] = 2, 3, 4
    structure.restore()
    values.restore()
    assert active_cells(cells) == [(0, 1)]
    assert (x[0, 1], x[1, 0], x[1, 1], x[1, 3]) == (1, 7, 0, 0)


def test_structure_keeps_what_stays_active_and_frees_the_rest(each_way, capfd):
    x = ti.field(ti.f32)
    outer = ti.root.dense(ti.i, 2).pointer(ti.i, 2)
    inner = outer.pointer(ti.i, 4)
    inner.dense(ti.i, 2).place(x)
    ti.root.lazy_grad()
    x[0], x[20] = 1, 2
    saved = copies.save_structure(buffer_of(x).structure)
    outer.deactivate_all()
    x[0], x.grad[0] = 3, 4
    for _ in range(5):
        x[2], x[30] = 5, 6
        saved.restore()
    assert active_cells(outer) == [(0,), (2,)]
    assert active_cells(inner) == [(0,), (10,)]
    assert (x[0], x.grad[0], x[2], x[20], x[30]) == (3, 4, 0, 0, 0)
    assert "sparse_copies" not in capfd.readouterr().out
    assert inner._num_dynamically_allocated <= 4


@pytest.mark.parametrize("rows", [(), (2,)])
def test_dynamic_lists_shrink_and_grow(rows, each_way):
    x = ti.field(ti.f32)
    holder = ti.root.pointer(ti.i, 4) if rows else ti.root
    lists = holder.dynamic(ti.j if rows else ti.i, 64, chunk_size=4)
    lists.place(x)
    ti.root.lazy_grad()
    x[(*rows, 1)], x[(*rows, 5)] = 1, 2
    buffer = buffer_of(x)
    structure = copies.save_structure(buffer.structure)
    values = copies.save_field(buffer, tuple((0, n) for n in x.shape))
    x[(*rows, 1)], x.grad[(*rows, 5)], x[(*rows, 6)], x[(*rows, 20)] = 3, 4, 5, 6
    structure.restore()
    assert active_cells(x) == [(*rows, k) for k in range(6)]
    assert (x[(*rows, 1)], x[(*rows, 5)], x.grad[(*rows, 5)], x[(*rows, 6)]) == (3, 2, 4, 0)
    (holder if rows else lists).deactivate_all()
    structure.restore()
    assert active_cells(x) == [(*rows, k) for k in range(6)]
    values.restore()
    assert (x[(*rows, 1)], x[(*rows, 5)]) == (1, 2)
