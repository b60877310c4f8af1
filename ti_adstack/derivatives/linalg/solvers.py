"""The adjoints of `SparseSolver` and `SparseCG`. If A x = b and A^T l is the gradient of x, b gets l, and A -l x^T."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import taichi as ti

from ti_adstack.derivatives.linalg import matrices, vectors
from ti_adstack.errors import Location, SingularError, calling_line
from ti_adstack.host import linalg
from ti_adstack.session.dispatch import dispatcher
from ti_adstack.session.journal import Journal


class Factorisation:
    """The matrix that a solver has factorised, which the way down factorises again."""

    def __init__(self, solver: Any, matrix: Any, node: matrices.MatrixNode | None) -> None:
        self.values, self.node = (node and node.values) or matrices.MatrixCopy(matrix), node
        self.is_triangle, self._dtype = linalg.reads_one_triangle(solver), solver.dtype
        self.users = 0  # the solves whose adjoints are still to come

    @functools.cached_property
    def _adjoint_solver(self) -> Any:
        solver = ti.linalg.SparseSolver(self._dtype, "LDLT" if self.is_triangle else "LU")
        solver.compute(self.values.transposed.transpose() if self.is_triangle else self.values.transposed)
        return solver

    def solve_transposed(self, right: np.ndarray) -> np.ndarray:
        solver, self.users = self._adjoint_solver, self.users - 1
        if not self.users:
            del self._adjoint_solver
        if not solver.info():
            return np.full(len(right), np.nan)
        return solver.solve(right.astype(self.values.type)).astype(float)


def solve(journal: Journal, run: Callable[[], Any], solver: Any, b: Any) -> Any:
    if solver.matrix is not None and not solver.info():  # Taichi may abort
        reason = "this solver could not factorise its matrix, so the solve has no gradient."
        raise SingularError(reason, calling_line(), "Make the matrix regular, and for LLT positive definite.")
    solution, source, where = run(), vectors.operand(b, journal), calling_line()
    factors = solver.adstack_factors = getattr(solver, "adstack_factors", None) or Factorisation(
        solver, solver.matrix, None
    )
    node = factors.node if factors.node and factors.node.journal_round is journal.stores else None
    if source is None and (node is None or node.is_constant):
        return solution
    x = matrices.numbers_in(solution)
    factors.users += 1

    def pull_back(gradient: np.ndarray) -> None:
        system, size = _system(factors.values, where), np.abs(gradient).max()
        answer = factors.solve_transposed(gradient / size)
        if np.isfinite(size) and not np.isfinite(answer).all():
            raise system.singular()
        system.check_growth(answer)
        if source:
            source.add(answer * size)
        if node:
            whole = matrices.outer(-answer * size, x)
            node.add(functools.partial(_of_lower_triangle, whole) if factors.is_triangle else whole)

    return vectors.result(journal, solution, pull_back)


def _of_lower_triangle(whole: matrices.Gradient, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The gradient for LLT and LDLT, which read only the lower triangle and mirror it."""
    return whole(rows, columns) * (rows >= columns) + whole(columns, rows) * (rows > columns)


def start_iteration(journal: Journal, run: Callable[[], Any], solver: Any, A: Any, b: Any, *_: Any, **__: Any) -> None:
    run()
    solver.adstack_right_side = journal.stores, vectors.operand(b, journal)


def iterate(journal: Journal, run: Callable[[], Any], solver: Any) -> Any:
    (solution, has_converged), where = run(), calling_line()
    journal_round, source = getattr(solver, "adstack_right_side", (None, None))
    node, source = matrices.node_of(solver.matrix, journal), source if journal_round is journal.stores else None
    if source is None and node.is_constant:
        return solution, has_converged
    values, x = matrices.values_of(solver.matrix, journal), matrices.numbers_in(solution)

    def pull_back(gradient: np.ndarray) -> None:
        from ti_adstack.derivatives.implicit.systems import by_conjugate_gradients

        if not has_converged:
            reason = "this solve did not converge, so its gradient may be far off."
            dispatcher.registry.warn(reason, where, "Give it a larger max_iter.")
        system = _system(values, where)
        answer = system.solve(gradient, by_conjugate_gradients(system), is_users=False)
        if source:
            source.add(answer)
        node.add(matrices.outer(-answer, x))

    return vectors.result(journal, solution, pull_back), has_converged


def _system(values: matrices.MatrixCopy, where: Location | None) -> Any:
    from scipy.sparse.linalg import LinearOperator

    from ti_adstack.derivatives.implicit.systems import System

    operator = LinearOperator(values.transposed.shape, values.transposed_times, dtype=float)
    return System(operator, True, float(np.finfo(values.type).eps), where)
