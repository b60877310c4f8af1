"""Second and third derivatives through decompositions, where their values repeat and where they do not."""

import numpy as np
import pytest
import taichi as ti
from func_checks import check, derivative

import ti_adstack
from ti_adstack import func

rng = np.random.default_rng(1)


def matrices(n):
    q, r = (np.linalg.qr(rng.normal(size=(n, n)))[0] for _ in range(2))
    q, r = q * np.sign(np.linalg.det(q)) ** (np.arange(n) == 0), r * np.sign(np.linalg.det(r)) ** (np.arange(n) == 0)
    spectra = [[1.3, 1.3, 0.8], [1.2, 1.2 + 1e-9, 1.2 - 1e-7], [1.5, 1.1, 0.7]]
    return [np.eye(n).ravel(), *((q @ np.diag(values[:n]) @ r).ravel() for values in spectra)]


@pytest.fixture(scope="module", autouse=True)
def in_f64(start_for_module):
    start_for_module({"default_fp": ti.f64})


@ti.func
def square(p):
    n = ti.static(2 if p.n == 4 else 3)
    return ti.Matrix([[p[n * i + j] for j in ti.static(range(n))] for i in ti.static(range(n))])


def singular_values(p):
    return np.linalg.svd(p.reshape(round(len(p) ** 0.5), -1), compute_uv=False)


@ti.func
def hencky(p):
    _, s, _ = ti.svd(square(p))
    logs = ti.Vector([ti.log(s[k, k]) for k in ti.static(range(s.n))])
    return logs.norm_sqr() + 0.7 * logs.sum() ** 2


def hencky_twin(p):
    logs = np.log(singular_values(p))
    return logs @ logs + 0.7 * logs.sum() ** 2


@ti.func
def corotated(p):
    u, _, v = ti.svd(square(p))
    return (square(p) - u @ v.transpose()).norm_sqr()


def corotated_twin(p):
    return ((singular_values(p) - 1) ** 2).sum()


@ti.func
def by_eigenvalues(p):
    values, _ = ti.sym_eig(square(p).transpose() @ square(p))
    logs = ti.log(values) * 0.5
    return logs.norm_sqr() + 0.7 * logs.sum() ** 2


@ti.func
def weighted_logarithm(p):
    u, s, v = ti.svd(square(p))
    for k in ti.static(range(s.n)):
        s[k, k] = ti.log(s[k, k]) + s[k, k] ** 3
    return ti.sin((u @ s @ v.transpose())[0, 1] + 0.3)


def weighted_logarithm_twin(p):
    u, s, vt = np.linalg.svd(p.reshape(round(len(p) ** 0.5), -1))
    return np.sin((u * (np.log(s) + s**3) @ vt)[0, 1] + 0.3)


ENERGIES = {
    "hencky": (hencky, hencky_twin),
    "eigenvalues": (by_eigenvalues, hencky_twin),
    "logarithm": (weighted_logarithm, weighted_logarithm_twin),
}


@pytest.mark.parametrize(("name", "n"), [("hencky", 3), ("eigenvalues", 2), ("logarithm", 2)])
def test_stress_and_its_gradient(name, n):
    energy, twin = ENERGIES[name]
    check(func.grad(energy), twin, 1, matrices(n), 1e-5)


def test_the_hessian_of_an_energy_of_singular_values():
    check(func.hessian(hencky), hencky_twin, 2, matrices(3), 1e-5, and_next=False)


def test_a_derivative_beyond_what_the_limits_give_is_an_error_at_repeated_values():
    @ti.func
    def of_shear(p):
        return corotated(ti.Vector([1.0, p[0], 0.0, 1.0]))

    def twin(p):
        return corotated_twin(np.array([1, p[0], 0, 1]))

    backward = check(func.hessian(of_shear), twin, 2, [[0.0], [0.3]], 1e-4, and_next=False)
    with pytest.raises(ti_adstack.AdstackError, match=r"(?s)all but equal.*ti\.svd"):
        backward()


def test_a_hessian_vector_product_through_a_stress():
    x, loss = ti.Vector.field(4, ti.f64, 2, needs_grad=True), ti.field(ti.f64, (), needs_grad=True)
    points, vectors = np.array(matrices(2)[::3]), rng.normal(size=(2, 4))

    @ti.kernel
    def score():
        for i in x:
            loss[None] += func.grad(hencky)(x[i])[1]

    x.from_numpy(points)
    [product] = ti_adstack.hvp(score, loss=loss, inputs=[x], vectors=[vectors])
    expected = [derivative(hencky_twin, point, 3)[1] @ vector for point, vector in zip(points, vectors, strict=True)]
    np.testing.assert_allclose(product, expected, atol=1e-4)
