"""Decompositions, inverses and determinants, at general matrices and where their values repeat."""

import numpy as np
import pytest
import taichi as ti
from differences import central_differences

from .bench import close, filled

pytestmark = [pytest.mark.usefixtures("each"), pytest.mark.parametrize("size", [2, 3]), pytest.mark.slow_on_taichi]

MIX = np.array([[0.3, -1.1, 0.7], [0.9, 0.4, -0.2], [-0.6, 0.8, 1.3]])


def rotation(size, seed):
    q = np.linalg.qr(np.random.default_rng(seed).normal(size=(size, size)))[0]
    return q * np.array([np.linalg.det(q), 1, 1])[:size]


def with_values(size, *rows, symmetric=False):
    """For each row of singular values: the diagonal matrix, and a turned one."""
    left, right = rotation(size, 1), rotation(size, 1 if symmetric else 2)
    diagonals = [np.diag(row[-size:]) for row in np.array(rows, float)]
    return np.array(diagonals + [left @ diagonal @ right.T for diagonal in diagonals])


DISTINCT = (2.1, 1.3, 0.6), (0.5, 0.8, 1.7), (0.9, 1.4, 0.3)
REPEATED = (1, 1, 1), (2, 0.7, 0.7), (1.5, 1.5, 0.4), (1 + 2e-7, 1 + 1e-7, 1), (1 + 2e-4, 1 + 1e-4, 1)
INVERTED = ((1.8, 1.1, -0.4),)


def gradients(function, matrices, dtype=ti.f64):
    a, out = filled(matrices, dtype, 2), filled(np.zeros(len(matrices)), dtype)
    mix = ti.Matrix(MIX[: a.n, : a.n].tolist())
    compiled = ti.func(function)

    @ti.kernel
    def apply():
        for i in a:
            out[i] = compiled(a[i], mix, dtype)

    apply()
    out.grad.fill(1)
    apply.grad()
    return a.grad.to_numpy()


def check(function, twin, matrices, dtype=ti.f64):
    mix = MIX[: len(matrices[0]), : len(matrices[0])]
    expected = [central_differences(lambda a: twin(a, mix), matrix) for matrix in matrices]
    close(gradients(function, matrices, dtype), expected, 1e-6 if dtype == ti.f64 else 2e-4)


def signed_svd(a):
    """Taichi's form: U and V are rotations, and the last singular value takes the sign."""
    u, sigma, vt = np.linalg.svd(a)
    for factor in (u, vt.T):
        if np.linalg.det(factor) < 0:
            factor[:, -1] *= -1
            sigma[-1] *= -1
    return u, sigma, vt.T


def test_inverse_and_determinant(size):
    def function(a, mix, dtype: ti.template()):
        return (a.inverse() * mix).sum() + a.determinant() + ti.solve(a, mix[0, :], dtype).sum()

    def twin(a, mix):
        return (np.linalg.inv(a) * mix).sum() + np.linalg.det(a) + np.linalg.solve(a, mix[0]).sum()

    check(function, twin, with_values(size, *DISTINCT, *INVERTED))


@pytest.mark.parametrize("dtype", [ti.f32, ti.f64], ids=str)
def test_polar_decomposition_is_right_at_repeated_singular_values(size, dtype):
    def function(a, mix, dtype: ti.template()):
        r, s = ti.polar_decompose(a, dtype)
        return (r * mix).sum() + (s * s * mix).sum() + ((a - r) ** 2).sum()

    def twin(a, mix):
        u, _, v = signed_svd(a)
        r = u @ v.T
        return (r * mix).sum() + ((r.T @ a) ** 2 * mix).sum() + ((a - r) ** 2).sum()

    check(function, twin, with_values(size, *DISTINCT, *REPEATED, *(INVERTED if size == 3 else ())), dtype)


def test_svd_factors(size):
    def function(a, mix, dtype: ti.template()):
        u, sigma, v = ti.svd(a, dtype)
        return (u * u * mix).sum() + (sigma * mix).sum() + (v * v * mix.transpose()).sum() + u[0, 0] * v[1, 0]

    def twin(a, mix):
        u, sigma, v = signed_svd(a)
        return (u * u * mix).sum() + sigma @ np.diag(mix) + (v * v * mix.T).sum() + u[0, 0] * v[1, 0]

    check(function, twin, with_values(size, *DISTINCT, *(INVERTED if size == 3 else ())))


@pytest.mark.parametrize("dtype", [ti.f32, ti.f64], ids=str)
def test_svd_is_right_for_the_rotation_and_symmetric_functions_at_repeated_values(size, dtype):
    def function(a, mix, dtype: ti.template()):
        u, sigma, v = ti.svd(a, dtype)
        return ((u @ v.transpose()) * mix).sum() + ((sigma - 0.5) ** 2).trace() + sigma.determinant()

    def twin(a, mix):
        u, sigma, v = signed_svd(a)
        return (u @ v.T * mix).sum() + ((sigma - 0.5) ** 2).sum() + sigma.prod()

    check(function, twin, with_values(size, *REPEATED), dtype)


@pytest.mark.parametrize("dtype", [ti.f32, ti.f64], ids=str)
def test_svd_stays_bounded_where_it_has_no_derivative(size, dtype):
    def function(a, mix, dtype: ti.template()):
        u, sigma, v = ti.svd(a, dtype)
        return ((u + 2 * sigma - 3 * v.transpose()) * mix).sum()

    matrices = with_values(size, *REPEATED[:3], (0, 0, 0), (1, 0, 0), (1, 1, -1))
    assert np.abs(gradients(function, matrices, dtype)).max() < 100


def test_symmetric_eigendecomposition(size):
    def function(a, mix, dtype: ti.template()):
        values, vectors = ti.sym_eig((a + a.transpose()) / 2, dtype)
        return _spectral(values, vectors, mix)

    def twin(a, mix):
        values, vectors = np.linalg.eigh((a + a.T) / 2)
        return (vectors * np.sin(values) @ vectors.T * mix).sum()

    check(function, twin, with_values(size, *DISTINCT, *INVERTED, symmetric=True)[4:])  # Taichi fails on diagonals


@ti.func
def _spectral(values, vectors, mix):
    total = 0.0
    for k in ti.static(range(values.n)):
        total += ti.sin(values[k]) * vectors[:, k].dot(mix @ vectors[:, k])
    return total


def test_eigenvalues_of_diagonal_matrices_and_repeated_ones(size):
    def function(a, mix, dtype: ti.template()):
        return ti.sin(ti.sym_eig((a + a.transpose()) / 2, dtype)[0]).sum()

    def twin(a, mix):
        return np.sin(np.linalg.eigvalsh((a + a.T) / 2)).sum()

    diagonal = with_values(size, *DISTINCT, *REPEATED[:3], (0, 0, 0))[:7]
    check(function, twin, [*diagonal, *with_values(size, *DISTINCT, *INVERTED, symmetric=True)[4:]])


def test_decomposition_inside_a_recurrence(size):
    def function(a, mix, dtype: ti.template()):
        f = a
        for _ in range(3):
            f = 0.7 * f + 0.3 * ti.polar_decompose(f, dtype)[0] + 0.05 * mix
        return (f * mix).sum()

    def twin(f, mix):
        for _ in range(3):
            u, _, v = signed_svd(f)
            f = 0.7 * f + 0.3 * u @ v.T + 0.05 * mix
        return (f * mix).sum()

    check(function, twin, with_values(size, DISTINCT[0], REPEATED[0]))
