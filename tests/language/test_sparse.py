"""Pointer, bitmasked and dynamic SNodes."""

import numpy as np
import pytest
import taichi as ti

import ti_adstack

from .bench import close, filled, scalar

pytestmark = pytest.mark.usefixtures("auto")

VALUES = np.array([0.5, 1.0, 1.5, 2.0, 2.5, 3.0])
TREES = {
    "pointer": lambda: ti.root.pointer(ti.ij, 8),
    "bitmasked": lambda: ti.root.bitmasked(ti.ij, 8),
    "pointer to dense": lambda: ti.root.pointer(ti.ij, 4).dense(ti.ij, 2),
    "pointer to bitmasked": lambda: ti.root.pointer(ti.ij, 2).bitmasked(ti.ij, 4),
    "dense to pointers": lambda: ti.root.dense(ti.i, 2).pointer(ti.j, 4).pointer(ti.ij, (2, 2)).dense(ti.i, 2),
}


def placed(node):
    field = ti.field(ti.f64)
    node.place(field, field.grad)
    return field


@pytest.mark.parametrize("tree", TREES)
def test_scatter_then_a_recurrence_over_active_cells(tree):
    grid = placed(TREES[tree]())
    x, loss = filled(VALUES), scalar()

    @ti.kernel
    def scatter():
        for p in x:
            grid[p // 2 * 3, 7 - p // 2] += x[p]

    @ti.kernel
    def score():
        for i, j in grid:
            v = grid[i, j]
            for _ in range(40):
                v -= 0.01 * ti.sin(v)
            loss[None] += v + grid[j, j] * v

    with ti.ad.Tape(loss):
        scatter()
        score()
    v, slope = VALUES.reshape(3, 2).sum(1), 1
    for _ in range(40):
        v, slope = v - 0.01 * np.sin(v), slope * (1 - 0.01 * np.cos(v))
    close(x.grad.to_numpy(), np.repeat(slope, 2))


@pytest.mark.parametrize("kind", ["pointer", "bitmasked"])
def test_activate_and_is_active(kind):
    cells = getattr(ti.root, kind)(ti.i, 6)
    grid = placed(cells)
    x, loss = filled(VALUES), scalar()

    @ti.kernel
    def mark():
        for i in x:
            if x[i] > 1.2 and i != 4:
                ti.activate(cells, [i])

    @ti.kernel
    def score():
        for i in x:
            if ti.is_active(cells, [i]):
                loss[None] += x[i] ** 2
        for i in grid:
            loss[None] += x[i] + grid[i]

    with ti.ad.Tape(loss):
        mark()
        score()
    close(x.grad.to_numpy(), (2 * VALUES + 1) * [0, 0, 1, 1, 0, 1])


@pytest.mark.parametrize("kind", ["pointer", "bitmasked"])
def test_a_deactivated_cell_passes_no_gradient(kind):
    cells = getattr(ti.root, kind)(ti.i, 3)
    grid = placed(cells.dense(ti.i, 2))
    x, loss = filled(VALUES), scalar()

    @ti.kernel
    def fill():
        for i in x:
            grid[i] = x[i] ** 2

    @ti.kernel
    def prune():
        ti.deactivate(cells, [1])

    @ti.kernel
    def score():
        for i in grid:
            loss[None] += grid[i] ** 2

    with ti.ad.Tape(loss):
        fill()
        score()
        prune()
        score()
    close(x.grad.to_numpy(), 4 * VALUES**3 * [2, 2, 1, 1, 2, 2])


def test_appended_values_carry_their_gradient():
    items = ti.field(ti.f64, needs_grad=True)
    for field in (items, items.grad):  # `append` takes a value for each field of its node
        ti.root.dense(ti.i, 2).dynamic(ti.j, 64, chunk_size=4).place(field)
    values = np.linspace(0.1, 2, 41)
    x, loss = filled(values), scalar()

    @ti.kernel
    def collect():
        for p in x:
            if x[p] > 0.5:
                items[p % 2].append(x[p] ** 2)

    @ti.kernel
    def score():
        for row in range(2):
            total = 0.0
            for k in range(items[row].length()):
                total += items[row, k]
            loss[None] += ti.log(total)
        for row, k in items:
            loss[None] += row * items[row, k] ** 2

    with ti.ad.Tape(loss):
        collect()
        score()
    kept, rows = values * (values > 0.5), np.arange(41) % 2
    close(x.grad.to_numpy(), 2 * kept / np.bincount(rows, kept**2)[rows] + rows * 4 * kept**3)


def test_lists_of_neighbours_and_the_slot_that_append_returns():
    neighbours = ti.field(ti.i32)
    ti.root.dynamic(ti.i, 16).place(neighbours)
    x, loss = filled(VALUES), scalar()

    @ti.kernel
    def collect():
        for p in x:
            slot = ti.append(neighbours.parent(), [], p)
            loss[None] += slot * x[p]

    @ti.kernel
    def score():
        for k in range(ti.length(neighbours.parent(), [])):
            loss[None] += x[neighbours[k]] ** 2

    with ti.ad.Tape(loss):
        collect()
        score()
    close(x.grad.to_numpy(), np.argsort(neighbours.to_numpy()[:6]) + 2 * VALUES)


def test_sparse_vectors_with_an_offset_and_lazy_grad():
    x, loss = filled(VALUES), scalar()
    grid = ti.Vector.field(2, ti.f64)
    ti.root.pointer(ti.i, 8).dense(ti.i, 4).place(grid, offset=-16)
    ti.root.lazy_grad()

    @ti.kernel
    def scatter():
        for p in x:
            grid[5 * p - 14] += ti.Vector([x[p], 2 * x[p]])

    @ti.kernel
    def score():
        for cell in ti.grouped(grid):
            loss[None] += grid[cell].norm_sqr() * cell[0]

    with ti.ad.Tape(loss):
        scatter()
        score()
    close(x.grad.to_numpy(), 10 * VALUES * (5 * np.arange(6) - 14))


def test_a_loop_over_blocks():
    blocks = ti.root.pointer(ti.i, 4)
    grid = placed(blocks.dense(ti.i, 3))
    loss = scalar()
    grid[4], grid[11] = 2, 3

    @ti.kernel
    def score():
        for block in blocks:
            for k in range(3):
                loss[None] += grid[3 * block + k] ** 2 + grid[3 * block + k]

    with ti.ad.Tape(loss):
        score()
    close(grid.grad.to_numpy(), [0, 0, 0, 1, 5, 1, 0, 0, 0, 1, 1, 7])


@pytest.mark.parametrize(
    ("tree", "in_block"), [("bitmasked", False), ("pointer to bitmasked", False), ("bitmasked", True)]
)
def test_a_deactivated_bitmasked_cell_is_still_read(tree, in_block):
    cells = TREES[tree]()
    grid = placed(cells)
    x, loss = filled(VALUES), scalar()

    @ti.kernel
    def fill(count: ti.i32):
        for i in range(count):
            grid[i, 0] = 3 * x[i]

    @ti.kernel
    def prune():
        for i in range(2):
            ti.deactivate(cells, [i, 0])

    @ti.kernel
    def score():
        for i in x:
            loss[None] += grid[i, 0] + grid[i, 7]

    @ti.ad.grad_replaced
    def block():
        score()

    @ti.ad.grad_for(block)
    def block_grad():
        score.grad()

    for count in (3, 6):  # What the first Tape read in cells that were never written must not reach the second.
        with ti.ad.Tape(loss):
            fill(count)
            prune()
            block() if in_block else score()
        close(loss[None], 3 * VALUES[:count].sum())
        close(x.grad.to_numpy(), 3 * (np.arange(6) < count))
        close(np.flatnonzero(grid.to_numpy()), 8 * np.arange(2, count))  # which visits active cells only


@pytest.mark.parametrize("shares_cells", [True, False])
def test_a_cell_that_is_deactivated_between_tapes_keeps_no_gradient(shares_cells):
    grid, cells = ti.field(ti.f64), ti.root.bitmasked(ti.i, 6)
    gradient_cells = cells if shares_cells else ti.root.bitmasked(ti.i, 6)
    cells.place(grid)
    gradient_cells.place(grid.grad)
    x, loss = filled(VALUES), scalar()

    @ti.kernel
    def fill():
        for i in x:
            grid[i] = x[i]

    @ti.kernel
    def score():
        for i in grid:
            loss[None] += grid[i]

    fill()
    with ti.ad.Tape(loss):
        score()
    cells.deactivate_all()
    gradient_cells.deactivate_all()
    with ti.ad.Tape(loss):
        fill()
        score()
    close(x.grad.to_numpy(), np.ones(6))


def test_no_activate_holds_in_a_forward_pass_that_records():
    cells = ti.root.bitmasked(ti.i, 6)
    grid = placed(cells)
    x, loss = filled(VALUES), scalar()
    grid[1] = 0

    @ti.kernel
    def relax():
        ti.no_activate(cells)
        for i in x:
            for _ in range(2):
                grid[i] = ti.sin(grid[i] + x[i])

    @ti.kernel
    def score():
        for i in grid:
            loss[None] += grid[i]

    with ti.ad.Tape(loss):
        relax()
        score()
    close(loss[None], np.sin(np.sin(1) + 1))
    close(x.grad.to_numpy(), np.eye(6)[1] * np.cos(np.sin(1) + 1) * (np.cos(1) + 1))


@pytest.mark.parametrize("kind", ["dense", "bitmasked"])
def test_a_few_scattered_edits_save_only_what_they_change(kind):
    grid = placed(getattr(ti.root.pointer(ti.ij, 64), kind)(ti.ij, 8))
    x, loss, spots = filled(VALUES), scalar(), ti.Vector.field(2, ti.i32, 6)
    spots.from_numpy(np.array([[3, 5], [3, 5], [100, 77], [255, 511], [256, 0], [511, 511]], np.int32))

    @ti.kernel
    def begin():
        for i, j in ti.ndrange(256, 512):
            grid[i, j] = 1

    @ti.kernel
    def edit():
        for p in x:
            grid[spots[p]] += x[p]

    @ti.kernel
    def score():
        for p in x:
            loss[None] += grid[spots[p]] ** 2

    begin()
    start, added, readers = np.array([1, 1, 1, 1, 0, 0]), np.array([1.5, 1.5, *VALUES[2:]]), [2, 2, 1, 1, 1, 1]
    for done in (0, 3):
        with ti.ad.Tape(loss):
            for _ in range(3):
                edit(), score()
        close(x.grad.to_numpy(), sum(2 * k * (start + (done + k) * added) * readers for k in (1, 2, 3)))
        close([grid[3, 5], grid[511, 511]], [1 + (done + 3) * 1.5, (done + 3) * 3])
        assert sum(saved["bytes"] for saved in ti_adstack.report().to_dict()["tapes"][-1]["saved"]) == 2 * 6 * 16


EMPTIED = {
    "vast": lambda: ti.root.pointer(ti.ij, 64).pointer(ti.ij, 256).dense(ti.ij, 4),  # 2**32 elements
    "later axes first": lambda: ti.root.pointer(ti.j, 4).bitmasked(ti.j, 4).dense(ti.i, 8),
    "long lists": lambda: ti.root.pointer(ti.i, 8).dynamic(ti.j, 2**30, chunk_size=4),
}


@pytest.mark.parametrize("tree", EMPTIED)
def test_emptying_a_tree_costs_what_its_active_cells_do(tree):
    node = EMPTIED[tree]()
    grid, top = placed(node), node.parent(len(node._path_from_root()) - 2)
    x, loss = filled(VALUES), scalar()

    @ti.kernel
    def scatter(shift: ti.i32):
        for p in x:
            grid[p, 7 - p + shift] += x[p] ** 2

    @ti.kernel
    def score(shift: ti.i32):
        for p in x:
            loss[None] += (grid[p, 7 - p + shift] + 1) ** 2

    with ti.ad.Tape(loss):
        for shift in (0, 0, 8):
            top.deactivate_all()
            scatter(shift)
            score(shift)
    close(x.grad.to_numpy(), 3 * 4 * VALUES * (VALUES**2 + 1))
    assert ti_adstack.report().to_dict()["tapes"][-1]["saved_bytes"] < 2000


def test_a_value_written_over_a_zero_that_was_read_survives_the_backward_pass():
    grid = placed(ti.root.pointer(ti.i, 3).dense(ti.i, 2))
    x, loss = filled(VALUES), scalar()

    @ti.kernel
    def score():
        for i in x:
            loss[None] += x[i] * ti.cos(grid[i])

    @ti.kernel
    def keep():
        grid[5] = x[3]

    with ti.ad.Tape(loss):
        score()
        keep()
    assert grid[5] == VALUES[3]
    close(x.grad.to_numpy(), np.ones(6))


@pytest.mark.parametrize("tree", ["bitmasked", "pointer to dense"])
def test_a_float_that_python_reads_from_an_inactive_cell_is_not_visited_by_earlier_loops(tree):
    grid, weight, loss = placed(TREES[tree]()), filled(2.0), scalar()
    grid[0, 0] = 3.0

    @ti.kernel
    def score():
        for i, j in grid:
            loss[None] += weight[None] * (grid[i, j] + 1)

    with ti.ad.Tape(loss):
        score()
        loss[None] += 5 * grid[7, 7]
    active = 1 if tree == "bitmasked" else 4
    assert (weight.grad[None], grid.grad[0, 0], grid.grad[7, 7]) == (3 + active, 2, 5)


@pytest.mark.parametrize(
    ("orders", "leaf"), [("a local product", "dense"), ("an atomic product", "bitmasked"), ("deterministic", "dense")]
)
def test_a_loop_that_runs_in_order_visits_no_block_that_it_activates(orders, leaf, backend):
    grid = placed(getattr(ti.root.pointer(ti.i, 4), leaf)(ti.i, 2))
    rate, product, loss = scalar(), scalar(), scalar()
    rate[None], product[None], grid[0], grid[1] = 1.5, 1, 1, 1

    @ti_adstack.differentiable(backend=backend, deterministic=orders == "deterministic")
    @ti.kernel
    def spread():
        local = 1.0
        for i in grid:
            grid[(i + 2) % 8] += rate[None]
            if ti.static(orders == "a local product"):
                local *= rate[None]
            if ti.static(orders == "an atomic product"):
                ti.atomic_mul(product[None], rate[None])
            loss[None] += rate[None]
        loss[None] += local * product[None]

    with ti.ad.Tape(loss):
        spread()
    close(grid.to_numpy(), [1, 1, 1.5, 1.5, 0, 0, 0, 0])
    close(rate.grad[None], 2 if orders == "deterministic" else 2 + 2 * 1.5)
