"""Solves the adjoint system, and checks the answer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from ti_adstack.errors import Location, OptionError, SingularError
from ti_adstack.session.dispatch import dispatcher

Solver = Callable[[Any, np.ndarray], Any]

_MOST_DIRECT = 1500  # unknowns. Past that, an iteration is tried first.
_MOST_ITERATIONS = 2000  # before a matrix is factorised after all
_LEAST_ACCURACY = 1e-3  # of an answer, as its relative residual
_FIX = "Hold some unknowns fixed or add a mass term, so that the solution is unique."


class System(NamedTuple):
    """The matrix of an adjoint system."""

    matrix: Any  # a sparse array, or a LinearOperator if it would be dense
    is_symmetric: bool
    epsilon: float  # of the type in which its entries were computed
    where: Location | None

    def solve(self, right: np.ndarray, solver: Solver | None, is_users: bool) -> np.ndarray:
        size = np.abs(right).max()
        if not np.isfinite(size):
            return np.full(len(right), np.nan)
        right = right / size
        answer = self._by_user(solver, right) if solver else self._by_scipy(right)
        if not self._is_solved(answer, right):
            if solver and is_users:
                raise SingularError("`solver` left the adjoint system unsolved.", self.where, "Try leaving it out.")
            raise self.singular()
        self.check_growth(answer)
        return answer * size

    def singular(self) -> SingularError:
        reason = "the equations of this solve are singular or not finite at its solution, which so has no gradient."
        return SingularError(reason, self.where, _FIX)

    def iterate(self, right: np.ndarray, most: int) -> np.ndarray:
        matrix, scaling = self.matrix, None
        if sparse.issparse(matrix) and (diagonal := matrix.diagonal()).all():
            scaling = sparse.diags_array(1 / diagonal)
        method = linalg.cg if self.is_symmetric else linalg.bicgstab
        with np.errstate(all="ignore"):
            return method(matrix, right, rtol=self._tolerance, maxiter=most, M=scaling)[0]

    @property
    def _tolerance(self) -> float:
        return max(8 * self.epsilon, 1e-10)

    def _by_user(self, solver: Solver, right: np.ndarray) -> np.ndarray:
        answer = solver(self.matrix, right.copy())
        answer = np.asarray(answer[0] if isinstance(answer, tuple) else answer, float)
        if answer.shape != right.shape:
            reason = f"`solver` returned an array of shape {answer.shape} for a right-hand side of shape {right.shape}."
            raise OptionError(reason, self.where, "Return the x for which A @ x == b.")
        return answer

    def _by_scipy(self, right: np.ndarray) -> np.ndarray:
        if len(right) > _MOST_DIRECT or not sparse.issparse(self.matrix):
            answer = self.iterate(right, _MOST_ITERATIONS)
            if self._is_solved(answer, right, 100 * self._tolerance):
                return answer
        if not sparse.issparse(self.matrix):
            return linalg.lgmres(self.matrix, right, rtol=self._tolerance, maxiter=_MOST_ITERATIONS // 10)[0]
        try:
            factors = linalg.splu(self.matrix.tocsc(), "MMD_AT_PLUS_A" if self.is_symmetric else "COLAMD")
        except RuntimeError:
            raise self.singular() from None
        self.check_growth(factors.solve(np.random.default_rng(0).uniform(-1, 1, len(right))))
        return factors.solve(right)

    def _is_solved(self, answer: np.ndarray, right: np.ndarray, accuracy: float = _LEAST_ACCURACY) -> bool:
        with np.errstate(all="ignore"):
            return bool(np.linalg.norm(self.matrix @ answer - right) <= accuracy * np.linalg.norm(right))

    def check_growth(self, answer: np.ndarray) -> None:
        """Warns if rounding the matrix could change the answer by a tenth. The right-hand side must have size 1."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(answer))
        sizes = abs(self.matrix) @ np.abs(answer) if sparse.issparse(self.matrix) else self.matrix @ (signs * answer)
        if not np.abs(sizes).max() * self.epsilon < 0.1:
            reason = "the equations of this solve are singular to within rounding, so its gradient may be far off."
            dispatcher.registry.warn(reason, self.where, f"{_FIX} If it is, compute in f64.")


def by_conjugate_gradients(system: System) -> Solver:
    """A solver that also serves a singular system which has a solution, such as a pressure with no fixed value."""
    return lambda _, right: system.iterate(right, max(10 * len(right), _MOST_ITERATIONS))
