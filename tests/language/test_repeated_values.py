"""`U f(S) V^T` and its like, at and near repeated values, against finite differences of numpy's decompositions."""

import re
import warnings

import numpy as np
import pytest
import taichi as ti
from differences import central_differences

import ti_adstack
from ti_adstack.errors import NotFiniteError

from .bench import close, filled, scalar
from .test_linear_algebra import MIX, signed_svd, with_values

LOW, HIGH = 0.9, 1.2
VALUES = [
    *((1 + 2 * gap, 1 + gap, 1) for gap in (0, 1e-12, 1e-7, 3e-6, 1e-4, 3e-3, 3e-2)),
    (1.5, 1.1, 1.1),
    (1.1, 1.1, 0.7),
    (1.4, 0.8, 0.8),
    (1.3, 1.3, 1.3),
    (1.1, LOW + 4e-3, LOW - 1e-3),  # a kink between two that are close
]
# Taichi's 2x2 SVD ignores a shear below 1e-5, so it decomposes a matrix that far from the given one.
TOLERANCES = {(2, ti.f64): 1e-4, (3, ti.f64): 1e-6, (2, ti.f32): 3e-4, (3, ti.f32): 3e-4}

pytestmark = pytest.mark.usefixtures("auto")


@ti.func
def diagonal(values):
    result = ti.Matrix.identity(ti.f32, values.n) * values[0]
    for k in ti.static(range(values.n)):
        result[k, k] = values[k]
    return result


@ti.func
def values_of(sigma):
    return ti.Vector([sigma[k, k] for k in ti.static(range(sigma.n))])


@ti.func
def plasticity(u, sigma, v):
    """A return to the yield surface in Hencky strain, the stress after it, and a corotated stress."""
    strain, result = ti.log(values_of(sigma)), u @ v.transpose()
    deviator = strain - strain.sum() / sigma.n
    if deviator.norm_sqr() > 0.05:
        strain -= deviator * (1 - ti.sqrt(0.05 / deviator.norm_sqr()))
        result += u @ diagonal(ti.exp(strain)) @ v.transpose()
    else:
        result += u @ sigma @ v.transpose()
    stress = u @ diagonal(2 * strain + 3 * strain.sum()) @ u.transpose()
    return result + stress @ result / sigma.determinant()


def plasticity_twin(u, sigma, v):
    strain = np.log(sigma)
    deviator = strain - strain.mean()
    if deviator @ deviator > 0.05:
        strain -= deviator * (1 - np.sqrt(0.05 / (deviator @ deviator)))
    result = u * (1 + np.exp(strain)) @ v.T
    return result + u * (2 * strain + 3 * strain.sum()) @ u.T @ result / sigma.prod()


@ti.func
def clamped(u, sigma, v):
    for k in ti.static(range(sigma.n)):
        sigma[k, k] = ti.min(ti.max(sigma[k, k], LOW), HIGH)
    return u @ sigma @ v.transpose() + v @ sigma @ sigma @ v.transpose()


def clamped_twin(u, sigma, v):
    sigma = np.clip(sigma, LOW, HIGH)
    return u * sigma @ v.T + v * sigma**2 @ v.T


@ti.func
def cube(x):
    return x * x * x


@ti_adstack.custom_derivative(cube)
@ti.func
def cube_derivative(x, y, dy):
    return 3 * x * x * dy


@ti.func
def looped(u, sigma, v):
    """Newton's square root, a rule of the user's, and a sum of outer products with an index that is not static."""
    root, result = values_of(sigma), sigma * 0
    for _ in range(5):
        root = (root + values_of(sigma) / root) / 2
    for k in range(sigma.n):
        result += cube(root[k]) * u[:, k].outer_product(v[:, k])
    return result


USES = {
    "plasticity": (plasticity, plasticity_twin),
    "clamped": (clamped, clamped_twin),
    "looped": (looped, lambda u, sigma, v: u * sigma**1.5 @ v.T),
}


class Problem:
    def __init__(self, size, dtype, symmetric=False):
        self.size, self.dtype, self.matrices = size, dtype, with_values(size, *VALUES, symmetric=symmetric)
        self.a, self.loss = filled(self.matrices, dtype, 2), scalar(dtype)
        self.mix = ti.Matrix(MIX[:size, :size].tolist())

    def factor_fields(self):
        return [filled(self.matrices * 0, self.dtype, 2) for _ in range(3)]

    def check(self, twin, *kernels):
        with ti.ad.Tape(self.loss):
            for kernel in kernels:
                kernel()
        mix = MIX[: self.size, : self.size]
        expected = [central_differences(lambda a: (twin(a) * mix).sum(), a, 1e-5) for a in self.matrices]
        close(self.a.grad.to_numpy(), expected, TOLERANCES[self.size, self.dtype])


@pytest.mark.parametrize(
    ("name", "size", "dtype"), [("plasticity", 3, ti.f32), ("clamped", 3, ti.f64), ("looped", 2, ti.f32)], ids=str
)
def test_in_one_kernel(name, size, dtype):
    p, (use, twin) = Problem(size, dtype), USES[name]

    @ti.kernel
    def project():
        for i in p.a:
            u, sigma, v = p.a[i] * 0, p.a[i] * 0, p.a[i] * 0
            if i >= 0:
                u, sigma, v = ti.svd(p.a[i], dtype)
            p.loss[None] += (use(u, sigma, v) * p.mix).sum()

    p.check(lambda a: twin(*signed_svd(a)), project)


def test_factors_that_one_kernel_stores_and_others_change_and_use():
    size = 2
    p = Problem(size, ti.f32)
    (u, sigma, v), logs = p.factor_fields(), filled(np.zeros((len(p.matrices), size)), ti.f32, 1)

    @ti.kernel
    def decompose():
        for i in p.a:
            u[i], sigma[i], v[i] = ti.svd(p.a[i], ti.f32)

    @ti.kernel
    def take_logs():
        for i in p.a:
            logs[i] = ti.log(values_of(sigma[i])) + sigma[i].trace()

    @ti.kernel
    def recombine():
        for i in p.a:
            p.loss[None] += (
                (clamped(u[i], sigma[i], v[i]) + u[i] @ diagonal(logs[i]) @ u[i].transpose()) * p.mix
            ).sum()

    def twin(a):
        u, sigma, v = signed_svd(a)
        return clamped_twin(u, sigma, v) + u * (np.log(sigma) + sigma.sum()) @ u.T

    for _ in range(2):
        p.check(twin, decompose, take_logs, recombine)


@pytest.mark.parametrize(("size", "dtype"), [(2, ti.f32), (3, ti.f32)], ids=str)
def test_functions_of_a_symmetric_matrix(size, dtype):
    p = Problem(size, dtype, symmetric=True)

    @ti.kernel
    def logarithm():
        for i in p.a:
            values, vectors = ti.sym_eig((p.a[i] + p.a[i].transpose()) / 2, dtype)
            p.loss[None] += (vectors @ diagonal(ti.log(values)) @ vectors.transpose() * p.mix).sum()

    def twin(a):
        values, vectors = np.linalg.eigh((a + a.T) / 2)
        return vectors * np.log(values) @ vectors.T

    p.check(twin, logarithm)
    assert p.loss[None] == pytest.approx(sum((twin(a) * MIX[:size, :size]).sum() for a in p.matrices), abs=1e-4)


def test_check_finite_tells_a_use_with_no_derivative_from_one_that_has():
    ti_adstack.install(check_finite=True)
    p, first_weight = Problem(2, ti.f32), filled(1, ti.f32, needs_grad=False)

    @ti.kernel
    def project():
        for i in p.a:
            u, sigma, v = ti.svd(p.a[i], ti.f32)
            sigma[0, 0] *= first_weight[None]
            p.loss[None] += (u @ sigma @ v.transpose() * p.mix).sum()

    p.check(lambda a: a, project)
    first_weight[None] = 2
    with pytest.raises(NotFiniteError, match=r"(?s)no derivative there.*ti\.svd"), ti.ad.Tape(p.loss):
        project()


@pytest.mark.parametrize("is_checked", [False, True])
def test_it_is_said_where_factors_cannot_be_followed(is_checked):
    ti_adstack.install(check_finite=is_checked)
    p = Problem(2, ti.f32)
    u, sigma = (ti.ndarray(ti.types.matrix(2, 2, ti.f32), len(p.matrices), needs_grad=True) for _ in range(2))

    @ti.kernel
    def decompose(u: ti.types.ndarray(), sigma: ti.types.ndarray()):
        for i in p.a:
            u[i], sigma[i], _ = ti.svd(p.a[i], ti.f32)

    decompose(u, sigma)
    u.grad.from_numpy(u.to_numpy())
    told = pytest.raises(NotFiniteError) if is_checked else pytest.warns(ti_adstack.AdstackWarning)
    with told as caught:
        decompose.grad(u, sigma)
    assert re.search(r"(?s)stored in dense fields.*ti\.svd", str(caught.value if is_checked else caught[0].message))

    p.a.from_numpy(np.broadcast_to(np.diag([2, 1]), p.a.to_numpy().shape).astype(np.float32))
    decompose(u, sigma)
    u.grad.from_numpy(u.to_numpy())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        decompose.grad(u, sigma)


def test_gradcheck_near_the_identity_passes_what_is_right_and_not_what_is_wrong():
    a = filled([[[1, 2e-6], [-1e-6, 1]], [[1, 1e-4], [0, 1 + 1e-4]]], element_rank=2)
    u, sigma, v = (filled(np.zeros((2, 2, 2)), element_rank=2) for _ in range(3))
    loss, cut, mix = scalar(), filled(0, needs_grad=False), ti.Matrix(MIX[:2, :2].tolist())

    @ti.kernel
    def decompose():
        for i in a:
            u[i], sigma[i], v[i] = ti.svd(a[i])

    @ti.kernel
    def recombine(leak: ti.f64):
        for i in a:
            cut[None] = sigma[0][0, 0] * sigma[0][1, 1]
            loss[None] += (clamped(u[i], sigma[i], v[i]) * mix).sum() + leak * cut[None]

    def both(leak):
        decompose()
        recombine(leak)

    ti_adstack.gradcheck(both, 0, loss=loss)
    with pytest.raises(ti_adstack.AdstackError, match="the gradient is"):
        ti_adstack.gradcheck(both, 0.1, loss=loss)
    decompose()
    assert "split" not in str(ti_adstack.gradcheck(recombine, 0, loss=loss))
