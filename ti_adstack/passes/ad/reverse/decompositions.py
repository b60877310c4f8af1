"""Analytic adjoints of the SVD, the polar decomposition and the symmetric eigendecomposition.

The adjoint of a decomposition divides by the gap between each two of its values. Where they are close, it takes the
limit of that quotient from the adjoint of their split, which `passes/spectral` adds to its results.
"""

import math
from collections.abc import Sequence

import numpy as np

from ti_adstack.ir import formulas
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.formulas import Formula, Matrix, largest, maximum, values_of, where
from ti_adstack.ir.nodes import Const, Value, const
from ti_adstack.ir.ops import Custom, Fault, KnownRule
from ti_adstack.passes.spectral.factors import pairs

_NOISE = 8  # units of rounding
_SURELY_NOT_NOISE = 256

CLOSE_AGAIN = 0.38  # the power of eps below which a gap spoils the derivative of a quotient

_SPENT = Fault(
    "not_finite", "two values of this decomposition are all but equal, and a derivative of this order is lost there."
)
_NO_DERIVATIVE = Fault(
    "not_finite",
    "two values of this decomposition are equal, and its vectors are used in a way that has no derivative there.",
)
_OPPOSITE = Fault("not_finite", "two singular values sum to zero here, where the vectors have no derivative.")
_NOT_FOLLOWED = Fault(
    "warning",
    "two values of this decomposition are equal, and a part of the gradient is lost there unless its factors are "
    "used in the same loop or stored in dense fields.",
)


def backward(
    b: Builder, op: Custom, args: Sequence[Value], seeds: Sequence[Value], checked: bool, again: bool
) -> list[Value]:
    """The adjoints of the matrix's entries, to be differentiated if `again`.

    If `checked`, a point with no derivative is a fault.
    """
    count = len(args) - len(seeds)
    entries, factors, adjoints = (formulas.vector(b, values) for values in (args[:count], args[count:], seeds))
    size = math.isqrt(count)
    if op.rule is KnownRule.POLAR:
        return values_of(_polar(entries.reshape(3, 3), *factors.reshape(2, 3, 3), *adjoints.reshape(2, 3, 3)))
    own = 3 * count if op.rule is KnownRule.SVD else size + count
    zero = Formula(b, const(seeds[0].type, 0))
    pullback = _Pullback(size, list(adjoints[own:]) or [zero] * size, checked, op, again)
    return values_of((pullback.svd if op.rule is KnownRule.SVD else pullback.sym_eig)(factors[:own], adjoints[:own]))


def is_noise(value: Formula, magnitude: Formula, units: int = _NOISE) -> Formula:
    return abs(value) <= magnitude * (units * float(value.limits.eps))


class _Pullback:
    def __init__(self, size: int, limits: Sequence[Formula], checked: bool, op: Custom, again: bool) -> None:
        self.size, self.checked, self.op, self.again = size, checked, op, again
        self.limits = dict(zip(pairs(size), limits, strict=False))

    def svd(self, factors: Matrix, adjoints: Matrix) -> Matrix:
        (u, sigma, v), (du, dsigma, dv) = (x.reshape(3, self.size, self.size) for x in (factors, adjoints))
        left, right, values, middle = u.T @ du, v.T @ dv, sigma.diagonal(), dsigma.copy()
        turn = maximum(largest(left.flat), largest(right.flat))
        uses_vectors = not all(isinstance(entry.value, Const) for entry in (*left.flat, *right.flat))
        for i, j in self.limits:
            if not uses_vectors:  # what is left, U diag V^T, is a form that `passes/spectral` can follow
                middle[i, j] = middle[j, i] = 0
                continue
            p, q = left[i, j] - left[j, i], right[i, j] - right[j, i]
            stretch, total = self.stretch(p + q, values, i, j, turn), values[i] + values[j]
            are_opposite = is_noise(total, largest(values))
            self.require(~are_opposite | (turn == 0), _OPPOSITE)
            rotation = where(are_opposite, 0, (p - q) / total)
            middle[i, j], middle[j, i] = (stretch + rotation) * 0.5, (stretch - rotation) * 0.5
        return u @ middle @ v.T

    def sym_eig(self, factors: Matrix, adjoints: Matrix) -> Matrix:
        """The gradient is symmetric, as the input is taken to be."""
        values, (q, dq) = factors[: self.size], (x[self.size :].reshape(self.size, -1) for x in (factors, adjoints))
        left, middle = q.T @ dq, np.diag(adjoints[: self.size])
        for i, j in self.limits:
            middle[i, j] = middle[j, i] = self.stretch(left[i, j] - left[j, i], values, i, j, largest(left.flat)) * 0.5
        return q @ middle @ q.T

    def stretch(self, shear: Formula, values: Matrix, i: int, j: int, turn: Formula) -> Formula:
        """`shear / gap`. `turn` is the size of the terms that cancel in `shear`."""
        limit, gap = self.limits[i, j], values[j] - values[i]
        if isinstance(shear.value, Const):  # the vectors are not used
            return shear
        magnitude = largest(values)  # even a small value is only as accurate as the largest
        excess, uncertainty = shear - limit * gap, turn + abs(limit) * magnitude
        are_equal = is_noise(gap, magnitude)
        self.require(~are_equal | is_noise(excess, uncertainty, _SURELY_NOT_NOISE), _NO_DERIVATIVE)
        if self.op.is_spent:
            gap.b.check(((abs(gap) > magnitude * float(gap.limits.eps) ** CLOSE_AGAIN) | (turn == 0)).value, _SPENT)
        elif not self.op.is_followed:
            is_kept = ~is_noise(gap, magnitude, _SURELY_NOT_NOISE) | (turn == 0)
            gap.b.check(is_kept.value, _NOT_FOLLOWED._replace(kind="not_finite") if self.checked else _NOT_FOLLOWED)
        if self.again:  # a limit that happens to agree with the quotient need not change as the quotient does
            return where(are_equal, limit, shear / gap)
        return where(are_equal | (is_noise(excess, uncertainty) & formulas.is_finite(limit)), limit, shear / gap)

    def require(self, condition: Formula, fault: Fault) -> None:
        if self.checked:
            condition.b.check(condition.value, fault)


def _polar(a: Matrix, r: Matrix, s: Matrix, dr: Matrix, ds: Matrix) -> Matrix:
    """With S = R^T A, and dR = R [w]x where (tr(S) I - S) w = axial(R^T dA - dA^T R)."""
    return r @ (ds + polar_spin(r.T @ (dr + a @ ds.T), s))


def polar_spin(spin: Matrix, s: Matrix) -> Matrix:
    """[w]x, where (tr(S) I - S) w = axial(spin - spin^T)."""
    trace = s.trace()
    axial = np.array([spin[k - 1, k - 2] - spin[k - 2, k - 1] for k in range(3)], object)
    g = np.eye(3, dtype=object) * trace - s
    cofactors = formulas.matrix(3, lambda i, j: g[i - 2, j - 2] * g[i - 1, j - 1] - g[i - 2, j - 1] * g[i - 1, j - 2])
    determinant = g[0] @ cofactors[0]
    x, y, z = cofactors @ axial * where(is_noise(determinant, abs(trace * trace * trace)), 0, 1 / determinant)
    return np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]], object)
