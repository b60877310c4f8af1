"""Gradients through `ti.linalg`, against finite differences of the same algebra in numpy."""

import numpy as np
import pytest
import taichi as ti
from differences import central_differences
from taichi.linalg import MatrixFreeBICGSTAB, MatrixFreeCG

import ti_adstack
from ti_adstack import AdstackWarning
from ti_adstack.errors import LimitError, SingularError, UnsupportedError

pytestmark = [pytest.mark.filterwarnings("error::ti_adstack.AdstackWarning"), pytest.mark.cpu_only]

N = 5
LOADS, WEIGHTS, SHIFT = np.linspace(1, 2, N), np.linspace(0.5, 1, N), np.roll(np.eye(N), 1, axis=1)


@pytest.fixture(scope="module", autouse=True)
def started(start_for_module):
    start_for_module({"default_fp": ti.f64})


def dense(weights, skew=0.0):
    gaps = SHIFT - np.eye(N)
    return np.eye(N) + gaps.T * weights**2 @ gaps + skew * weights[:, None] * SHIFT


@ti.data_oriented
class Ring:
    def __init__(self):
        self.b, self.weights, self.x = (ti.field(float, N, needs_grad=True) for _ in range(3))
        self.loss, self.flux = ti.field(float, (), needs_grad=True), ti.field(float, N)
        self.b.from_numpy(LOADS)
        self.weights.from_numpy(WEIGHTS)
        self.builder = ti.linalg.SparseMatrixBuilder(N, N, max_num_triplets=6 * N, dtype=ti.f64)

    @ti.kernel
    def fill(self, A: ti.types.sparse_matrix_builder(), skew: float):
        for i in range(N):
            j, k = (i + 1) % N, self.weights[i] ** 2
            A[i, i] += 1 + k
            A[j, j] += k
            A[j, i] -= k
            A[i, j] += skew * self.weights[i] - k

    @ti.kernel
    def apply(self, v: ti.template(), out: ti.template(), skew: float):
        for i in v:
            self.flux[i] = self.weights[i] ** 2 * (v[(i + 1) % N] - v[i])
        for i in v:
            out[i] = v[i] - self.flux[i] + self.flux[(i - 1) % N] + skew * self.weights[i] * v[(i + 1) % N]

    @ti.kernel
    def take(self, values: ti.types.ndarray()):
        for i in self.x:
            self.x[i] = values[i]

    @ti.kernel
    def measure(self):
        for i in self.x:
            self.loss[None] += ti.sin(self.x[i])

    def matrix(self, skew=0.0):
        self.fill(self.builder, skew)
        return self.builder.build()

    def check(self, program, in_numpy, tolerance=1e-7):
        with ti.ad.Tape(self.loss):
            program()
            self.measure()
        want = central_differences(lambda p: np.sum(np.sin(in_numpy(p[:N], p[N:]))), np.r_[LOADS, WEIGHTS])
        np.testing.assert_allclose(self.x.to_numpy(), in_numpy(LOADS, WEIGHTS), atol=tolerance)
        np.testing.assert_allclose(np.r_[self.b.grad.to_numpy(), self.weights.grad.to_numpy()], want, atol=tolerance)


@pytest.fixture(scope="module")
def ring():
    return Ring()


def factorised(matrix, kind="LU"):
    solver = ti.linalg.SparseSolver(ti.f64, kind)
    solver.compute(matrix)
    return solver


@pytest.mark.parametrize(("kind", "skew"), [("LLT", 0.0), ("LDLT", 0.3), ("LU", 0.3)])
def test_a_direct_solver(ring, kind, skew):
    def in_numpy(b, weights):
        matrix = dense(weights, skew)
        return np.linalg.solve(matrix if kind == "LU" else np.tril(matrix) + np.tril(matrix, -1).T, b)

    ring.check(lambda: ring.x.from_numpy(factorised(ring.matrix(skew), kind).solve(ring.b)), in_numpy)


def test_ndarrays_and_a_solver_that_is_used_again(ring):
    @ti.kernel
    def load(b: ti.types.ndarray()):
        for i in b:
            b[i] = ring.b[i]

    def program():
        solver, b = ti.linalg.SparseSolver(ti.f64, "LU"), ti.ndarray(float, N, needs_grad=True)
        load(b)
        for skew in (0.1, 0.4):
            solver.analyze_pattern(matrix := ring.matrix(skew))
            solver.factorize(matrix)
            b = solver.solve(solver.solve(b))
        ring.take(matrix @ b)

    ring.check(program, lambda b, w: np.linalg.solve(dense(w, 0.1) @ dense(w, 0.1) @ dense(w, 0.4), b))


def test_matrix_arithmetic(ring):
    constant = ring.matrix(0.7)

    def program():
        A = ring.matrix(0.3)
        B = 2.0 * A.transpose() - A * 0.5 + constant @ A + A * constant + ring.b[1] * A
        B += A @ A
        B -= A * A
        B[0, 1] = A[1, 0]
        ring.take(B @ ring.b * 0.1)

    def in_numpy(b, weights):
        A, constant = dense(weights, 0.3), dense(WEIGHTS, 0.7)
        B = 2 * A.T - A / 2 + constant @ A + A * constant + b[1] * A + A @ A - A * A
        B[0, 1] = A[1, 0]
        return B @ b * 0.1

    ring.check(program, in_numpy)


def test_numpy_arithmetic_and_sparse_cg(ring):
    def steps(b, weights, times, solve):
        right = (2 * b.reshape(N, 1).flatten() - times(weights)) / weights
        right[0] = 0.5
        x = solve(right)
        x += np.concatenate([b[2:], weights[:2]]).astype(np.float64) * x.sum()
        return x

    def program():
        A = ring.matrix()
        x = steps(
            ring.b.to_numpy(),
            ring.weights.to_numpy(),
            A.__matmul__,
            lambda b: ti.linalg.SparseCG(A, b, np.zeros(N), atol=1e-12).solve()[0],
        )
        for i in range(N):
            ring.x[i] = x[i]

    ring.check(program, lambda b, w: steps(b, w, dense(w).__matmul__, lambda right: np.linalg.solve(dense(w), right)))


def test_a_matrix_from_an_ndarray_of_triplets(ring):
    @ti.kernel
    def diagonal(triplets: ti.types.ndarray()):
        for i in range(N):
            triplets[i, 0], triplets[i, 1], triplets[i, 2] = i, (i + 1) % N, ring.weights[i]

    def program():
        triplets, A = ti.ndarray(float, (N, 3), needs_grad=True), ti.linalg.SparseMatrix(N, N, dtype=ti.f64)
        diagonal(triplets)
        A.build_from_ndarray(triplets)
        ring.take(A @ ring.b)

    ring.check(program, lambda b, weights: weights * np.roll(b, -1))


def test_what_is_not_followed_is_never_quiet(ring):
    def run(change, matrix=ring.matrix):
        with ti.ad.Tape(ring.loss):
            ring.x.from_numpy(change(factorised(matrix()).solve(ring.b)))
            ring.measure()

    with pytest.raises(UnsupportedError, match=r"(?s)`tanh` is not followed.*run\(lambda x: np.tanh"):
        run(lambda x: np.tanh(x))
    with pytest.raises(UnsupportedError, match="changed in place"):
        run(lambda x: x.sort() or x.fill(1) or x)
    with pytest.warns(AdstackWarning, match="passes no gradient"):
        run(lambda x: np.array(2 * x))
    with pytest.warns(AdstackWarning, match="their gradient is lost"), ti.ad.Tape(ring.loss):
        ring.x.from_numpy(factorised(ring.matrix()).solve(np.array(ring.b.to_numpy())))
    with pytest.raises(SingularError):
        run(lambda x: x, lambda: 0.0 * ring.matrix())
    with pytest.raises(LimitError, match="max_num_triplets=3"), ti.ad.Tape(ring.loss):
        ring.fill(ti.linalg.SparseMatrixBuilder(N, N, 3, ti.f64), 0.0)


def test_a_solver_in_a_block_keeps_the_users_gradient(ring):
    @ti.ad.grad_replaced
    def solve():
        solution = factorised(ring.matrix()).solve(ring.b)
        assert type(solution) is np.ndarray
        ring.x.from_numpy(solution)

    @ti.ad.grad_for(solve)
    def solve_backward():
        ring.b.grad.from_numpy(factorised(ring.matrix()).solve(ring.x.grad))

    ring.check(solve, lambda b, _: np.linalg.solve(dense(WEIGHTS), b))


@pytest.mark.parametrize(("solver", "skew"), [(MatrixFreeCG, 0.0), (MatrixFreeBICGSTAB, 0.3)])
def test_a_matrix_free_solver_that_was_imported_by_name(ring, solver, skew):
    def program():
        assert solver(ti.linalg.LinearOperator(lambda v, out: ring.apply(v, out, skew)), ring.b, ring.x, tol=1e-10)

    ring.check(program, lambda b, weights: np.linalg.solve(dense(weights, skew), b))


def test_uninstalling_gives_taichi_its_solvers_back():
    hooked = MatrixFreeCG.__code__
    ti_adstack.uninstall()
    assert MatrixFreeCG.__code__ is not hooked and "matrixfree_cg" in MatrixFreeCG.__code__.co_filename
