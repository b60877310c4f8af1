"""A forward kernel saves what it overwrites, and no more."""

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose, assert_array_equal
from simulations import complex_step, field, last_tape

from ti_adstack.host.stores import HostStore


def test_an_update_in_place_needs_no_copy_of_its_own(in_f64, monkeypatch):
    in_f64()
    start = np.linspace(0.1, 1, 24).reshape(4, 3, 2)
    loss, x = field(0.0), ti.Vector.field(2, ti.f64)
    ti.root.dense(ti.i, 2).dense(ti.ij, (2, 3)).place(x, x.grad)
    x.from_numpy(start)
    copies, copy = [], HostStore.copy
    monkeypatch.setattr(HostStore, "copy", lambda *args: copies.append(args) or copy(*args))

    @ti.kernel
    def bend():
        for i, j in x:
            if i > 0:
                x[i, j] = ti.sin(x[i, j])
            loss[None] += x[i, j].sum()

    def twin(x):
        total = 0
        for _ in range(10):
            x = np.concatenate([x[:1], np.sin(x[1:])])
            total += x.sum()
        return total

    with ti.ad.Tape(loss):
        for _ in range(10):
            bend()
    assert_allclose(x.grad.to_numpy(), complex_step(twin, start))
    assert len(copies) == 2  # the final value of each component


@pytest.mark.parametrize("budget", [None, 80_000])
@pytest.mark.parametrize("kind", ["field", "ndarray"])
def test_a_scatter_saves_its_elements_and_not_their_field(in_f64, kind, budget):
    in_f64(memory_budget=budget)
    size, steps, cells = 1000, 600 if budget else 20, np.array([3, 500, 3, 999])
    grid = field(np.ones(size)) if kind == "field" else ti.ndarray(ti.f64, size, needs_grad=True)
    grid.fill(1)
    w, cell, loss = field(np.linspace(0.01, 0.02, 4)), field(cells, needs_grad=False), field(0.0)
    Grid = ti.template() if kind == "field" else ti.types.ndarray()

    @ti.kernel
    def scatter(grid: Grid):
        for p in w:
            grid[cell[p]] += w[p]

    @ti.kernel
    def gather(grid: Grid):
        for p in w:
            loss[None] += ti.sin(grid[cell[p]])

    def twin(w):
        added = np.array([w[cells == c].sum() for c in cells])
        return sum(np.sin(1 + added * (t + 1)).sum() for t in range(steps))

    with ti.ad.Tape(loss):
        for _ in range(steps):
            scatter(grid)
            gather(grid)
    left = np.ones(size)
    np.add.at(left, cells, steps * w.to_numpy())
    assert_allclose(grid.to_numpy(), left)
    assert_allclose(w.grad.to_numpy(), complex_step(twin, w.to_numpy()), rtol=1e-6)
    assert budget or last_tape()["saved_bytes"] == (steps - 1) * 4 * (8 + 4)


def test_a_wavefront_saves_its_diagonals(in_f64):
    in_f64()
    n = 24
    start = np.random.default_rng(0).uniform(size=(n, n))
    best, gain, loss = field(start), field(0.5), field(0.0)

    @ti.kernel
    def diagonal(d: ti.i32):
        for i in range(ti.max(1, d - n + 1), ti.min(n, d)):
            best[i, d - i] = ti.sin(best[i, d - i] + gain[None] * best[i - 1, d - i] * best[i, d - i - 1])
            loss[None] += best[i, d - i]

    def twin(gain):
        best = start + 0 * gain
        for i, j in np.ndindex(n - 1, n - 1):
            best[i + 1, j + 1] = np.sin(best[i + 1, j + 1] + gain * best[i, j + 1] * best[i + 1, j])
        return best[1:, 1:].sum()

    with ti.ad.Tape(loss):
        for d in range(2, 2 * n - 1):
            diagonal(d)
        left = best.to_numpy()
    assert_allclose(gain.grad[None], twin(0.5 + 1e-30j).imag * 1e30)
    assert_array_equal(best.to_numpy(), left)
    assert last_tape()["saved_bytes"] < 8 * n**3 / 4
