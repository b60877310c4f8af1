"""Analytic adjoints of the SVD, the polar decomposition and the symmetric eigendecomposition.

Where two singular values or eigenvalues coincide, their vectors have no derivative. The term that divides by their
difference is then dropped, so the gradient stays finite, and it stays exact for whatever depends only on the values or
on the rotation U V^T.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Value, const
from ti_adstack.ir.ops import KnownRule

Matrix = list[list[Value]]
Values = Sequence[Value]

# Two values coincide if they differ by less than this many units of rounding.
_COINCIDENCE = 16
_JACOBI_SWEEPS = 8


def _matrices(values: Values, size: int) -> list[Matrix]:
    rows = [list(values[k : k + size]) for k in range(0, len(values), size)]
    return [rows[k : k + size] for k in range(0, len(rows), size)]


def _transposed(a: Matrix) -> Matrix:
    return [list(column) for column in zip(*a, strict=True)]


def _product(b: Builder, left: Matrix, right: Matrix) -> Matrix:
    columns = _transposed(right)
    return [[b.sum([b.mul(x, y) for x, y in zip(row, column, strict=True)]) for column in columns] for row in left]


def _build(size: int, entry: Callable[[int, int], Value]) -> Matrix:
    return [[entry(i, j) for j in range(size)] for i in range(size)]


def _flat(a: Matrix) -> list[Value]:
    return [entry for row in a for entry in row]


def _largest(b: Builder, values: Values) -> Value:
    return functools.reduce(b.max, [b.abs(value) for value in values])


def _is_noise(b: Builder, value: Value, magnitude: Value) -> Value:
    return b.le(b.abs(value), b.mul(magnitude, _COINCIDENCE * float(np.finfo(value.type.numpy).eps)))


def _over(b: Builder, numerator: Value, gap: Value, magnitude: Value) -> Value:
    return b.select(_is_noise(b, gap, magnitude), 0, b.div(numerator, gap))


def _svd(b: Builder, matrix: Values, factors: Values, adjoints: Values) -> list[Value]:
    size = math.isqrt(len(matrix))
    (u, sigma, v), (du, dsigma, dv) = _matrices(factors, size), _matrices(adjoints, size)
    left, right = _product(b, _transposed(u), du), _product(b, _transposed(v), dv)
    # Even a small singular value is only as accurate as the largest.
    magnitude, largest_turn = _largest(b, [sigma[k][k] for k in range(size)]), _largest(b, _flat(left))

    def entry(i: int, j: int) -> Value:
        if i == j:
            return dsigma[i][i]
        p, q = b.sub(left[i][j], left[j][i]), b.sub(right[i][j], right[j][i])
        # For a function of U V^T, p + q is only rounding, which a small gap would magnify.
        shear = b.select(_is_noise(b, b.add(p, q), largest_turn), 0, b.add(p, q))
        stretch = _over(b, shear, b.sub(sigma[j][j], sigma[i][i]), magnitude)
        rotation = _over(b, b.sub(p, q), b.add(sigma[j][j], sigma[i][i]), magnitude)
        return b.mul(b.add(stretch, rotation), 0.5)

    return _flat(_product(b, _product(b, u, _build(size, entry)), _transposed(v)))


def _polar(b: Builder, matrix: Values, factors: Values, adjoints: Values) -> list[Value]:
    """With S = R^T A, and dR = R [w]x where (tr(S) I - S) w = axial(R^T dA - dA^T R)."""
    [a], (r, s), (dr, ds) = _matrices(matrix, 3), _matrices(factors, 3), _matrices(adjoints, 3)
    through_s = _product(b, a, _transposed(ds))
    spin = _product(b, _transposed(r), _build(3, lambda i, j: b.add(dr[i][j], through_s[i][j])))
    axial = [b.sub(spin[(k + 2) % 3][(k + 1) % 3], spin[(k + 1) % 3][(k + 2) % 3]) for k in range(3)]
    trace = b.sum([s[k][k] for k in range(3)])
    g = _build(3, lambda i, j: b.sub(trace, s[i][j]) if i == j else b.neg(s[i][j]))

    def cofactor(i: int, j: int) -> Value:
        (i1, i2), (j1, j2) = ((i + 1) % 3, (i + 2) % 3), ((j + 1) % 3, (j + 2) % 3)
        return b.sub(b.mul(g[i1][j1], g[i2][j2]), b.mul(g[i1][j2], g[i2][j1]))

    cofactors = _build(3, cofactor)
    determinant = b.sum([b.mul(g[0][k], cofactors[0][k]) for k in range(3)])
    inverse = _over(b, const(trace.type, 1), determinant, b.abs(b.mul(trace, b.mul(trace, trace))))
    w = [b.mul(row[0], inverse) for row in _product(b, cofactors, [[x] for x in axial])]

    def entry(i: int, j: int) -> Value:
        return ds[i][j] if i == j else (b.sub if (j - i) % 3 == 1 else b.add)(ds[i][j], w[3 - i - j])

    return _flat(_product(b, r, _build(3, entry)))


def _eigenvectors(b: Builder, a: Matrix) -> Matrix:
    """As columns, in Taichi's order: by falling eigenvalue in 2D, and by rising eigenvalue in 3D."""
    if len(a) == 2:
        angle = b.mul(b.atan2(b.add(a[0][1], a[1][0]), b.sub(a[0][0], a[1][1])), 0.5)
        cosine, sine = b.cos(angle), b.sin(angle)
        return [[cosine, b.neg(sine)], [sine, cosine]]
    # No eigenvalue of 3 I - A / max|A| is negative, so its singular vectors are eigenvectors.
    magnitude = _largest(b, _flat(a))
    scale = b.select(b.eq(magnitude, 0), 0, b.div(1, magnitude))
    shifted = _build(3, lambda i, j: b.sub(3 * (i == j), b.mul(a[i][j], scale)))
    return _matrices(b.svd(_flat(shifted), _JACOBI_SWEEPS)[9:18], 3)[0]


def _sym_eig(b: Builder, matrix: Values, factors: Values, adjoints: Values) -> list[Value]:
    """The gradient is symmetric, as the input is taken to be."""
    size = math.isqrt(len(matrix))
    [q], [dq] = _matrices(factors[size:], size), _matrices(adjoints[size:], size)

    def turned_back(vectors: Matrix, off_diagonal: Callable[[int, int], Value]) -> list[Value]:
        middle = _build(size, lambda i, j: adjoints[i] if i == j else off_diagonal(i, j))
        return _flat(_product(b, _product(b, vectors, middle), _transposed(vectors)))

    def of_values() -> list[Value]:
        # Taichi's eigenvectors are NaN or wrong for many diagonal matrices whose eigenvalues it gets right.
        [a] = _matrices([b.cast(entry, factors[0].type) for entry in matrix], size)
        return turned_back(_eigenvectors(b, a), lambda i, j: const(factors[0].type, 0))

    def of_both() -> list[Value]:
        turn, magnitude = _product(b, _transposed(q), dq), _largest(b, factors[:size])

        def entry(i: int, j: int) -> Value:
            spin = b.mul(b.sub(turn[i][j], turn[j][i]), 0.5)
            return _over(b, spin, b.sub(factors[j], factors[i]), magnitude)

        return turned_back(q, entry)

    return b.branch(b.all([b.eq(entry, 0) for entry in _flat(dq)]), of_values, of_both)


RULES = {KnownRule.SVD: _svd, KnownRule.POLAR: _polar, KnownRule.SYM_EIG: _sym_eig}
