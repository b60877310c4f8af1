"""The equations of a solve, linearised at its solution."""

import functools

import numpy as np
from scipy.sparse.linalg import LinearOperator

from ti_adstack.derivatives.operands import Vector
from ti_adstack.derivatives.sparse.linearisation import Linearisation
from ti_adstack.derivatives.sparse.transcript import Transcript
from ti_adstack.errors import LimitError


class Equations:
    """The residuals, or the gradient of the loss in the unknowns, which are the first `unknowns` of the inputs."""

    def __init__(self, transcript: Transcript, inputs: Vector, outputs: Vector, unknowns: int, is_loss: bool) -> None:
        self.point, self._unknowns = inputs.read(), unknowns
        self._linear = linear = Linearisation(transcript, inputs, outputs, with_curvature=is_loss, follows_all=True)
        self._curvature = linear.curvature() if is_loss else None
        self.residuals = linear.transposed_times(np.ones(1))[:unknowns] if is_loss else linear.values

    def times(self, tangents: np.ndarray) -> np.ndarray:
        """The Jacobian of the equations times `tangents`, which are those of the first inputs."""
        tangents = _spread(tangents, slice(len(tangents)), len(self.point))
        return self._curvature.times(tangents)[: self._unknowns] if self._curvature else self._linear.times(tangents)

    def transposed_times(self, adjoints: np.ndarray) -> np.ndarray:
        if self._curvature:
            return self._curvature.times(_spread(adjoints, slice(len(adjoints)), len(self.point)))
        return self._linear.transposed_times(adjoints)

    @functools.cached_property
    def probe(self) -> np.ndarray:
        """A vector of the inputs' length, with entries near 1 and -1, that no equation cancels by chance."""
        random = np.random.default_rng(0).uniform(-0.25, 0.25, len(self.point))
        return random + np.copysign(0.875, random)

    def adjoint_matrix(self, rows: np.ndarray, columns: np.ndarray) -> object:
        """The transpose of these rows and columns. It is an operator where a matrix would be dense."""
        try:
            whole = self._curvature.matrix() if self._curvature else self._linear.jacobian()
        except LimitError:
            return LinearOperator(
                (len(columns), len(rows)),
                lambda v: self.transposed_times(_spread(v.ravel(), rows, len(self.residuals)))[columns],
                lambda v: self.times(_spread(v.ravel(), columns, self._unknowns))[rows],
                dtype=float,
            )
        part = whole[rows][:, columns]
        return part if self._curvature else part.T.tocsr()


def _spread(values: np.ndarray, positions: np.ndarray | slice, size: int) -> np.ndarray:
    spread = np.zeros(size)
    spread[positions] = values
    return spread
