"""Sparse trees on the LLVM back end, against Taichi's own kernels on a twin of each tree."""

import numpy as np
import pytest
import taichi as ti

import ti_adstack
from ti_adstack.host import block_pools

pytestmark = pytest.mark.cpu_only

TREES = {
    "pointers": lambda: ti.root.dense(ti.i, 2).pointer(ti.ij, (3, 2)).pointer(ti.j, 3).dense(ti.ij, (2, 8)),
    "bits": lambda: ti.root.pointer(ti.j, 3).bitmasked(ti.ij, (5, 9)),
    "lists": lambda: ti.root.pointer(ti.i, 6).dynamic(ti.j, 50, chunk_size=19),
}


def exercise(node, seed):
    """What is seen after each of some random writes and deactivations, a few of them from Python."""
    small, wide = ti.field(ti.i32), ti.Vector.field(2, ti.f64)
    node.place(small, wide)
    is_list = node.ptr.type.name == "dynamic"
    gate = node.parent() if node.ptr.type.name == "dense" else node
    axes = 1 if is_list else 2

    @ti.kernel
    def add(points: ti.types.ndarray()):
        for p in range(points.shape[0]):
            small[points[p, 0], points[p, 1]] += 1
            wide[points[p, 0], points[p, 1]] += ti.Vector([p, 0.5])

    @ti.kernel
    def prune(points: ti.types.ndarray()):
        for p in range(points.shape[0]):
            ti.deactivate(gate, [points[p, axis] % gate.shape[axis] for axis in ti.static(range(axes))])

    @ti.kernel
    def look(seen: ti.types.ndarray()):
        ti.loop_config(block_dim=1)  # or Taichi skips the last cells of a node that its threads cannot share evenly
        for i, j in small:
            seen[i, j, 0] += 1
            small[i, j] += 2
        for i, j in ti.ndrange(*small.shape):
            seen[i, j, 1] = small[i, j] + wide[i, j].sum()
            if ti.static(is_list):
                seen[i, j, 2] = ti.length(gate, [i])
            else:
                seen[i, j, 2] = ti.is_active(gate, [i % gate.shape[0], j % gate.shape[1]])

    random, history = np.random.default_rng(seed), []
    for _ in range(12):
        for kernel in (add, prune):
            count = random.integers(1, 60 if kernel is add else 12)
            kernel(random.integers(small.shape, size=(count, 2)).astype(np.int32))
            small[tuple(random.integers(small.shape).tolist())] = 7  # from Taichi's side of the same pools
            look(seen := np.zeros((*small.shape, 3)))
            history.append(seen)
    return np.array(history), gate._num_dynamically_allocated if gate.ptr.type.name != "bitmasked" else 0


@pytest.mark.parametrize("tree", TREES)
def test_cells_come_and_go_as_in_taichis_kernels(start, tree):
    start(forward="always", backend="llvm")
    ours, our_blocks = exercise(TREES[tree](), 0)
    ti_adstack.uninstall()
    stock, stock_blocks = exercise(TREES[tree](), 0)
    np.testing.assert_array_equal(ours, stock)
    assert our_blocks <= stock_blocks


def sum_of_squares(count):
    """Its gradient, and the back end of each adjoint."""
    x, loss = ti.field(ti.f32, count, needs_grad=True), ti.field(ti.f32, (), needs_grad=True)
    grid = ti.field(ti.f32)
    ti.root.pointer(ti.i, count).dense(ti.i, 2).place(grid, grid.grad)
    x.fill(3)
    grid[0] = 0  # so that the pools have to be found by way of an active cell

    @ti.kernel
    def scatter():
        for p in x:
            grid[2 * p] += x[p]

    @ti.kernel
    def score():
        for i in grid:
            loss[None] += grid[i] ** 2

    with ti.ad.Tape(loss):
        scatter()
        score()
    return x.grad.to_numpy(), {kernel["backend"] for kernel in ti_adstack.report().to_dict()["kernels"]}


def test_threads_allocate_past_the_first_chunk_of_a_pool(start):
    start({"cpu_max_num_threads": 4})
    gradient, backends = sum_of_squares(100_000)
    assert (set(gradient), backends) == ({6}, {"llvm"})


def test_a_runtime_that_is_laid_out_otherwise_is_left_to_taichi(start, monkeypatch):
    monkeypatch.setattr(block_pools, "_ARRAY_END", 256)
    start()
    gradient, backends = sum_of_squares(4)
    assert (set(gradient), backends) == ({6}, {"taichi"})


def test_a_short_loop_sees_the_cells_that_its_earlier_iterations_made(start):
    start(forward="always", backend="llvm")
    marks, firsts = ti.field(ti.i32), ti.field(ti.i32)
    cells = ti.root.bitmasked(ti.i, 32)
    cells.place(marks)
    ti.root.dynamic(ti.i, 64, chunk_size=8).place(firsts)

    @ti.kernel
    def note_firsts():
        for i in range(64):
            if not ti.is_active(cells, [i // 4]):
                ti.append(firsts.parent(), [], i)
            marks[i // 4] = 1

    note_firsts()
    np.testing.assert_array_equal(firsts.to_numpy(), [*range(0, 64, 4), *[0] * 48])


def test_a_serialised_loop_over_active_cells_has_one_thread(start):
    start({"cpu_max_num_threads": 4}, forward="always", backend="llvm")
    grid, count = ti.field(ti.i32), ti.field(ti.i32, ())
    ti.root.pointer(ti.i, 4096).dense(ti.i, 256).place(grid)

    @ti.kernel
    def number_cells():
        for block in range(4096):
            grid[256 * block] = 0
        ti.loop_config(serialize=True)
        for i in grid:
            grid[i] = count[None]
            count[None] = count[None] + 1

    number_cells()
    np.testing.assert_array_equal(grid.to_numpy(), np.arange(2**20))
