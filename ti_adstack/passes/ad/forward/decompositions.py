"""Analytic tangents of the SVD, the polar decomposition and the symmetric eigendecomposition.

Two vectors turn at a rate that is divided by the gap between their values. Where the values are close, the vectors stay
still, and their split (see `passes/spectral`) moves instead. With no split to take the motion, that is a fault.
"""

import math
from collections.abc import Sequence

import numpy as np

from ti_adstack.ir import formulas
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.formulas import Formula, Matrix, largest, values_of, where
from ti_adstack.ir.nodes import Value, const
from ti_adstack.ir.ops import Custom, Fault, KnownRule
from ti_adstack.passes.ad.reverse.decompositions import is_noise, polar_spin
from ti_adstack.passes.spectral.factors import pairs

_REPEATED = Fault(
    "not_finite", "two values of this decomposition are all but equal, and this derivative is lost there."
)

# A quotient loses eps / gap, and its derivative eps / gap**2. The limit is off by gap**2, and its derivative by gap.
_CLOSE, _CLOSE_AGAIN = 0.6, 0.38  # powers of eps


def count_splits(op: Custom) -> int:
    count = len(op.args) - len(op.results)
    own = {KnownRule.SVD: 3 * count, KnownRule.SYM_EIG: math.isqrt(count) + count}
    return len(op.results) - own.get(op.rule, len(op.results)) if op.rule else 0


def tangents(
    b: Builder, op: Custom, values: Sequence[Value], moved: Sequence[Value], wanted: Sequence[bool], again: bool
) -> list[Value]:
    """One for each result. `values` stand for the matrix and the results, and `moved` is the matrix's tangent."""
    count, da = len(moved), formulas.square(b, moved)
    size, own = len(da), len(op.results) - count_splits(op)
    entries, factors = formulas.square(b, values[:count]), formulas.vector(b, values[count : count + own])
    if op.rule is KnownRule.POLAR:
        r, s = factors.reshape(2, 3, 3)
        dr = r @ polar_spin(r.T @ da, s)
        return values_of(dr, dr.T @ entries + r.T @ da)
    is_svd = op.rule is KnownRule.SVD
    vectors = [*wanted[:count], *wanted[2 * count : own]] if is_svd else wanted[size:own]
    has_splits = own < len(op.results) and op.is_followed and (op.is_smooth or not again)
    checked = set() if has_splits else {k % size for k, is_wanted in enumerate(vectors) if is_wanted}
    pushforward = _Pushforward(da, _CLOSE if has_splits and not again else _CLOSE_AGAIN, checked)
    found = pushforward.svd(*factors.reshape(3, size, size)) if is_svd else pushforward.sym_eig(factors)
    return values_of(*found) + [split.value for split in pushforward.splits][: len(op.results) - own]


class _Pushforward:
    def __init__(self, da: Matrix, closeness: float, checked: set[int]) -> None:
        """It is a fault if one of the `checked` columns has a value that is close to another."""
        self.da, self.size, self.closeness, self.checked = da, len(da), closeness, checked
        self.zero = Formula(da[0, 0].b, const(da[0, 0].value.type, 0))
        self.splits: list[Formula] = []

    def svd(self, u: Matrix, sigma: Matrix, v: Matrix) -> list[Matrix]:
        p, values = u.T @ self.da @ v, sigma.diagonal()
        left, right, middle = (np.full(p.shape, self.zero, object) for _ in range(3))
        np.fill_diagonal(middle, p.diagonal())
        for i, j in pairs(self.size):
            turn, total = self.turn(p, values, i, j), values[i] + values[j]
            rotation = where(is_noise(total, largest(values)), 0, (p[i, j] - p[j, i]) * 0.5 / total)
            left[i, j], right[i, j] = turn + rotation, turn - rotation
        return [u @ (left - left.T), middle, v @ (right - right.T)]

    def sym_eig(self, factors: Matrix) -> list[Matrix]:
        values, q = factors[: self.size], factors[self.size :].reshape(self.size, -1)
        p = q.T @ self.da @ q
        turns = np.full(p.shape, self.zero, object)
        for i, j in pairs(self.size):
            turns[i, j] = self.turn(p, values, i, j)
        return [p.diagonal(), q @ (turns - turns.T)]

    def turn(self, p: Matrix, values: Matrix, i: int, j: int) -> Formula:
        shear, gap, magnitude = (p[i, j] + p[j, i]) * 0.5, values[j] - values[i], largest(values)
        are_close = abs(gap) <= magnitude * float(gap.limits.eps) ** self.closeness
        if self.checked & {i, j}:
            gap.b.check((~are_close | (largest(self.da.flat) == 0)).value, _REPEATED)
        self.splits.append(where(are_close, shear, 0))
        return where(are_close, 0, shear / gap)
