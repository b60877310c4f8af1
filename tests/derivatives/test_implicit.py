"""`implicit`, against finite differences through Newton's method in numpy."""

import types

import numpy as np
import pytest
import taichi as ti
from differences import central_differences
from scipy.sparse.linalg import LinearOperator, spsolve

import ti_adstack
from ti_adstack import AdstackWarning
from ti_adstack.derivatives.implicit import systems
from ti_adstack.derivatives.sparse import graph
from ti_adstack.errors import OptionError, SingularError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("error::ti_adstack.AdstackWarning")

N = 6
START, LOADS = np.linspace(0.1, 0.6, N), np.linspace(1, 2, N)
DIFFERENCES = np.diff(np.eye(N), axis=0)


@pytest.fixture(scope="module", autouse=True)
def started(start_for_module):
    start_for_module({"default_fp": ti.f64})


def newton(old, loads, free=slice(None), iterations=30):
    """Of the energy of `Chain`."""
    x = old.copy()
    for _ in range(iterations):
        gaps = DIFFERENCES @ x
        gradient = x - old - loads + DIFFERENCES.T @ (gaps + gaps**3)
        matrix = np.eye(N) + DIFFERENCES.T * (1 + 3 * gaps**2) @ DIFFERENCES
        x[free] -= np.linalg.solve(matrix[free][:, free], gradient[free])
    return x


def expected(steps=1, free=slice(None)):
    def total(point):
        x = point[:N]
        for _ in range(steps):
            x = newton(x, point[N:], free, iterations=8)
        return np.sum(np.sin(x))

    return central_differences(total, np.r_[START, LOADS])


@ti.data_oriented
class Chain:
    def __init__(self):
        self.start, self.loads, self.x, self.old, self.r = (ti.field(float, N, needs_grad=True) for _ in range(5))
        self.energy, self.loss = (ti.field(float, (), needs_grad=True) for _ in range(2))
        self.gaps = ti.field(float, N - 1)  # with no gradient
        self.start.from_numpy(START)
        self.loads.from_numpy(LOADS)

    @ti.kernel
    def potential(self):
        for i in self.x:
            self.energy[None] += (self.x[i] - self.old[i]) ** 2 / 2 - self.loads[i] * self.x[i]
        for i in range(N - 1):
            gap = self.x[i + 1] - self.x[i]
            self.energy[None] += gap**2 / 2 + gap**4 / 4

    @ti.kernel
    def residual(self, first: int):
        for i in self.gaps:
            self.gaps[i] = self.x[i + 1] - self.x[i]
        for i in range(first, N):
            self.r[i] = self.x[i] - self.old[i] - self.loads[i]
        for i in self.gaps:
            pull = self.gaps[i] + self.gaps[i] ** 3
            self.r[i + 1] += pull
            if i >= first:
                self.r[i] -= pull

    @ti.kernel
    def measure(self):
        for i in self.x:
            self.loss[None] += ti.sin(self.x[i])

    def by_energy(self, **options):
        return ti_adstack.implicit(self.potential, unknowns=[self.x], loss=self.energy, **options)

    def by_residual(self, first=0, **options):
        return ti_adstack.implicit(self.residual, first, unknowns=[self.x], residuals=[self.r], **options)

    def solve_in_numpy(self, **options):
        self.x.from_numpy(newton(self.old.to_numpy(), self.loads.to_numpy(), **options))

    def gradient(self, block, solve, steps=1):
        with ti.ad.Tape(self.loss):
            self.x.copy_from(self.start)
            for _ in range(steps):
                self.old.copy_from(self.x)
                with block():
                    solve()
            self.measure()
        return np.r_[self.start.grad.to_numpy(), self.loads.grad.to_numpy()]


@pytest.fixture(scope="module")
def chain():
    return Chain()


@pytest.mark.parametrize("form", ["by_energy", "by_residual"])
def test_steps_in_place(chain, form):
    got = chain.gradient(getattr(chain, form), chain.solve_in_numpy, steps=3)
    np.testing.assert_allclose(got, expected(3), atol=1e-7)


@pytest.mark.parametrize("has_tape", [True, False])
def test_a_solver_may_take_gradients_and_hessians_of_its_own(chain, has_tape):
    def solve():
        for _ in range(6):
            if has_tape:
                with ti.ad.Tape(chain.energy):
                    chain.potential()
            else:
                chain.x.grad.fill(0)
                chain.energy.grad[None] = 1
                chain.potential()
                chain.potential.grad()
            matrix = ti_adstack.hessian(chain.potential, loss=chain.energy, inputs=[chain.x])
            chain.x.from_numpy(chain.x.to_numpy() - spsolve(matrix, chain.x.grad.to_numpy()))

    np.testing.assert_allclose(chain.gradient(chain.by_energy, solve, steps=2), expected(2), atol=1e-7)


@pytest.mark.parametrize("how", ["reaction", "no equation", "mask"])
def test_held_elements(chain, how):
    block = {
        "reaction": chain.by_energy,
        "no equation": lambda: chain.by_residual(first=2),
        "mask": lambda: chain.by_residual(fixed=[np.arange(N) < 2]),
    }[how]
    got = chain.gradient(block, lambda: chain.solve_in_numpy(free=slice(2, None)), steps=2)
    np.testing.assert_allclose(got, expected(2, slice(2, None)), atol=1e-7)


def test_memory_does_not_grow_with_the_iterations(chain):
    @ti.kernel
    def relax():
        for i in chain.x:
            chain.x[i] -= 0.2 * chain.r[i]

    def peak(iterations):
        def solve():
            for _ in range(iterations):
                chain.residual(0)
                relax()

        np.testing.assert_allclose(chain.gradient(chain.by_residual, solve), expected(), atol=1e-6)
        return ti_adstack.report().to_dict()["tapes"][-1]["peak_bytes"]

    assert 0 < peak(100) == peak(1000)


def test_the_users_solver_and_the_iterative_one(chain, monkeypatch):
    sizes = []

    def solver(matrix, right):
        sizes.append(matrix.shape)
        return np.linalg.solve(matrix.toarray(), right)

    np.testing.assert_allclose(chain.gradient(lambda: chain.by_energy(solver=solver), chain.solve_in_numpy), expected())
    assert sizes == [(N, N)]
    with pytest.raises(SingularError, match="unsolved"):
        chain.gradient(lambda: chain.by_energy(solver=lambda matrix, right: right), chain.solve_in_numpy)
    monkeypatch.setattr(systems, "_MOST_DIRECT", 0)
    monkeypatch.delattr(systems.linalg, "splu")
    for block in (chain.by_energy, chain.by_residual):
        np.testing.assert_allclose(chain.gradient(block, chain.solve_in_numpy), expected(), atol=1e-7)


def test_a_dense_system_is_solved_with_no_matrix(chain, monkeypatch):
    @ti.kernel
    def residual():
        total = 0.0
        for i in chain.x:
            total += chain.x[i]
        for i in chain.x:
            chain.r[i] = chain.x[i] + total - chain.loads[i]

    def solver(operator, right):
        assert isinstance(operator, LinearOperator)
        return np.linalg.solve(operator @ np.eye(N), right)

    monkeypatch.setattr(graph, "limits", types.SimpleNamespace(MAX_DENSE_ENTRIES=4, MAX_ENTRIES_PER_ELEMENT=0))
    x = np.linalg.solve(np.eye(N) + 1, LOADS)
    for given in (None, solver):
        got = chain.gradient(
            lambda given=given: ti_adstack.implicit(residual, unknowns=[chain.x], residuals=[chain.r], solver=given),
            lambda: chain.x.from_numpy(x),
        )
        np.testing.assert_allclose(got, np.r_[np.zeros(N), np.linalg.solve(np.eye(N) + 1, np.cos(x))], atol=1e-9)


def test_a_time_axis():
    x, rate = ti.field(float, (4, 2), needs_grad=True), ti.field(float, (), needs_grad=True)
    r, loss = ti.field(float, 2), ti.field(float, (), needs_grad=True)
    x[0, 0], x[0, 1], rate[None] = 1, 2, 0.5

    @ti.kernel
    def residual(t: int):
        for i in r:
            r[i] = x[t, i] * (1 + rate[None]) - x[t - 1, i]

    @ti.kernel
    def measure():
        loss[None] = x[3, 0] + x[3, 1]

    with ti.ad.Tape(loss):
        for t in range(1, 4):
            with ti_adstack.implicit(residual, t, unknowns=[x], residuals=[r]):
                for i in range(2):
                    x[t, i] = x[t - 1, i] / 1.5
        measure()
    assert [x.grad[0, 1], rate.grad[None]] == pytest.approx([1.5**-3, -9 * 1.5**-4])


def test_a_large_residual_is_a_warning_at_the_line(chain):
    with pytest.warns(AdstackWarning, match=r"(?s)left a residual.*ti_adstack.implicit\(self.potential"):
        chain.gradient(chain.by_energy, lambda: chain.x.from_numpy(START + 1))


def test_a_field_written_on_the_side_is_a_warning(chain):
    def solve():
        chain.old.fill(0.25)
        chain.solve_in_numpy()

    with pytest.warns(AdstackWarning, match="writes `self.old`, which is not among its unknowns"):
        chain.gradient(chain.by_residual, solve)


def test_a_singular_system_is_an_error_at_the_line(chain):
    @ti.kernel
    def residual():
        for i in chain.x:
            chain.r[i] = chain.x[i] - chain.x[(i + 1) % N] + chain.loads[i] * 0.0

    with pytest.raises(SingularError, match=r"(?s)singular.*ti_adstack.implicit\(residual"):
        chain.gradient(
            lambda: ti_adstack.implicit(residual, unknowns=[chain.x], residuals=[chain.r]), lambda: chain.x.fill(1)
        )
    assert not chain.x.grad.to_numpy().any()


def test_bad_arguments(chain):
    with pytest.raises(OptionError, match="only one"):
        chain.by_energy(residuals=[chain.r])
    with pytest.raises(OptionError, match="does not fit"):
        chain.gradient(lambda: chain.by_energy(fixed=[np.zeros(N + 1)]), chain.solve_in_numpy)
    with pytest.raises(UnsupportedError, match="no second derivative"):
        ti_adstack.hvp(chain.by_energy, loss=chain.loss, inputs=[chain.x], vectors=[START])


def test_many_steps_under_a_budget():
    ti_adstack.install(memory_budget=6000)
    chain = Chain()

    @ti.kernel
    def bend():
        for i in chain.x:
            chain.old[i] = ti.sin(chain.old[i])

    def block():
        for _ in range(10):
            bend()
        return chain.by_energy()

    def total(point):
        x = point[:N]
        for _ in range(20):
            for _ in range(10):
                x = np.sin(x)
            x = newton(x, point[N:], iterations=6)
        return np.sum(np.sin(x))

    try:
        got = chain.gradient(block, chain.solve_in_numpy, steps=20)
    finally:
        tape = ti_adstack.report().to_dict()["tapes"][-1]
        ti_adstack.install()
    np.testing.assert_allclose(got, central_differences(total, np.r_[START, LOADS]), atol=1e-7)
    assert tape["checkpoints"] and tape["peak_bytes"] <= 6000
