"""The gradients of inactive cells."""

import itertools

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_array_equal
from simulations import complex_step, last_tape

import ti_adstack
from ti_adstack.host import storage

LINES = {
    "pointer": lambda: ti.root.pointer(ti.i, 4).dense(ti.i, 2),
    "bitmasked": lambda: ti.root.bitmasked(ti.i, 8),
    "pointer to bitmasked": lambda: ti.root.pointer(ti.i, 2).bitmasked(ti.i, 4),
    "dynamic": lambda: ti.root.dynamic(ti.i, 8, chunk_size=2),
}


def placed(node):
    field = ti.field(ti.f32)
    node.place(field, field.grad)
    return field


@pytest.mark.parametrize(
    ("tree", "is_bare", "by_taichi"),
    [*itertools.product(LINES, [False, True], [False]), ("pointer to bitmasked", True, True)],
)
def test_an_inactive_cell_gets_its_gradient_and_no_earlier_loop_visits_it(tree, is_bare, by_taichi, start, monkeypatch):
    start(backend="taichi" if by_taichi else "auto")
    if by_taichi:  # as on a GPU
        monkeypatch.setattr(storage, "is_on_host", lambda: False)
    density = placed(LINES[tree]())
    weights, loss = ti.field(ti.f32, 8, needs_grad=True), ti.field(ti.f32, (), needs_grad=True)
    density[0], density[1] = 1, 3

    @ti.kernel
    def weigh():
        for i in density:
            loss[None] += weights[i] + 10 * density[i]

    @ti.kernel
    def misfit():
        for i in range(6):
            loss[None] += (density[i] - 2) ** 2

    for count in (2, 6):  # of the active cells, since the first round activates those that have a gradient
        if is_bare:
            ti.ad.clear_all_gradients()
            misfit(), weigh(), misfit()
            loss.grad[None] = 1
            misfit.grad(), weigh.grad(), misfit.grad()
        else:
            with ti.ad.Tape(loss):
                misfit(), weigh(), misfit()
        was_active = np.arange(8) < count
        assert_array_equal(weights.grad.to_numpy(), was_active)
        assert_array_equal(density.grad.to_numpy(), 10 * was_active + [-4, 4, -8, -8, -8, -8, 0, 0])
        assert_array_equal(density.to_numpy(), [1, 3, 0, 0, 0, 0, 0, 0])


def test_a_read_after_a_deactivation_passes_nothing_to_what_the_cell_held(installed):
    cells = ti.root.pointer(ti.i, 3)
    grid = placed(cells.dense(ti.i, 2))
    loss = ti.field(ti.f32, (), needs_grad=True)
    grid[0], grid[2] = 1, 2

    @ti.kernel
    def prune():
        ti.deactivate(cells, [1])

    @ti.kernel
    def score():
        for i in range(6):
            loss[None] += grid[i]

    with ti.ad.Tape(loss):
        prune()
        score()
    assert_array_equal(grid.grad.to_numpy(), [1, 1, 0, 0, 1, 1])
    assert_array_equal(grid.to_numpy(), [1, 0, 0, 0, 0, 0])


def misfit_of(density):
    loss = ti.field(ti.f32, (), needs_grad=True)

    @ti.kernel
    def misfit():
        for i in range(-1, 6):  # past the edge, as stencils do
            loss[None] += (density[i] - 2) ** 2

    return loss, misfit


def test_gradcheck_leaves_inactive_cells_inactive(installed):
    cells = ti.root.pointer(ti.i, 4)
    density = placed(cells.dense(ti.i, 2))
    loss, misfit = misfit_of(density)
    density[0] = 1

    @ti.kernel
    def count() -> ti.i32:
        total = 0
        for _ in cells:
            total += 1
        return total

    ti_adstack.gradcheck(misfit, loss=loss, inputs=[density])
    assert count() == 1


def test_an_annex_ends_with_its_tree_and_outlives_the_deactivation_of_all(installed):
    for _ in range(2):
        builder, density = ti.FieldsBuilder(), ti.field(ti.f32)
        builder.pointer(ti.i, 4).dense(ti.i, 2).place(density, density.grad)
        tree = builder.finalize()
        loss, misfit = misfit_of(density)
        for _ in range(2):
            with ti.ad.Tape(loss):
                ti.deactivate_all_snodes()
                misfit()
        assert_array_equal(density.grad.to_numpy(), [0] * 8)  # what the cells held was cut by the deactivation
        ti.deactivate_all_snodes()
        with ti.ad.Tape(loss):
            misfit()
        assert_array_equal(density.grad.to_numpy(), [-4] * 6 + [0] * 2)
        tree.destroy()


def test_bare_calls_follow_the_value_that_a_masked_cell_still_holds(installed):
    x, loss = (ti.field(ti.f32, shape, needs_grad=True) for shape in (4, ()))
    grid, blocks = ti.field(ti.f32), ti.root.pointer(ti.i, 1)
    cells = blocks.bitmasked(ti.i, 4)
    cells.place(grid, grid.grad)
    x.fill(2)

    @ti.kernel
    def write():
        for i in x:
            grid[i] = x[i] ** 2

    @ti.kernel
    def read():
        for i in x:
            loss[None] += 3 * grid[i]

    for node, expected in ((blocks, (0, [0] * 4)), (cells, (48, [12] * 4))):
        ti.ad.clear_all_gradients()
        write(), node.deactivate_all(), read()
        loss.grad[None] = 1
        read.grad(), write.grad()
        assert (loss[None], x.grad.to_numpy().tolist()) == expected


@pytest.mark.parametrize("budget", [None, 27_000])
@pytest.mark.parametrize("on_host", [True, False])
def test_cells_that_a_tape_activates_keep_their_starting_gradient(start, monkeypatch, on_host, budget):
    """Under the budget, a gradient that brought back its cell would also be counted by the earlier loops."""
    if not on_host:
        monkeypatch.setattr(storage, "is_on_host", lambda: False)
    start({"default_fp": ti.f64}, memory_budget=budget)
    blocks, a = 24, ti.field(float)
    ti.root.pointer(ti.i, blocks).dense(ti.i, 8).place(a, a.grad)
    w, loss = (ti.field(float, (), needs_grad=True) for _ in range(2))
    w[None] = 0.3

    @ti.kernel
    def grow(t: int):
        a[8 * t] += w[None]

    @ti.kernel
    def step():
        for i in a:
            a[i] = ti.sin(a[i]) + w[None]

    @ti.kernel
    def score():
        for i in a:
            loss[None] += a[i]

    def twin(inputs):
        values, w = inputs[:-1].copy(), inputs[-1]
        for t in range(blocks):
            values[8 * t] += w
            values[: 8 * t + 8] = np.sin(values[: 8 * t + 8]) + w
        return values.sum()

    with ti.ad.Tape(loss):
        for t in range(blocks):
            grow(t)
            step()
        score()
    assert (last_tape()["replays"] > 0) == bool(budget)
    want = complex_step(twin, np.r_[np.zeros(8 * blocks), 0.3])
    np.testing.assert_allclose(np.r_[a.grad.to_numpy(), w.grad[None]], want, atol=1e-12)
