"""The replayed SVD against Taichi's own."""

import itertools

import numpy as np
import pytest
import taichi as ti

from ti_adstack.executor import jit

TYPES = {"f32": ("float", np.float32, ti.f32, 5, 2e-4), "f64": ("double", np.float64, ti.f64, 8, 1e-9)}


def matrices():
    random = np.random.default_rng(0)
    general = random.normal(size=(256, 3, 3))  # half have a negative determinant
    near_identity = np.eye(3) + 0.1 * random.normal(size=(64, 3, 3))
    diagonal = [np.diag(entries) for entries in itertools.product([-2, -1, 0, 1, 3], repeat=3)]
    rank_two = random.normal(size=(64, 3, 2)) @ random.normal(size=(64, 2, 3))
    one_column = random.normal(size=(3, 3, 1)) * np.eye(3)[:, None, :]
    return np.concatenate([general, near_identity, diagonal, rank_two, one_column])


@pytest.fixture(scope="module", params=TYPES)
def reference(request):
    _, dtype, ti_type, _, _ = TYPES[request.param]
    ti.init(arch=ti.cpu, default_fp=ti_type, offline_cache=False, advanced_optimization=False)

    @ti.kernel
    def decompose(a: ti.types.ndarray(), out: ti.types.ndarray()):
        for n in range(a.shape[0]):
            u, sigma, v = ti.svd(ti.Matrix([[a[n, i, j] for j in ti.static(range(3))] for i in ti.static(range(3))]))
            for i, j in ti.static(ti.ndrange(3, 3)):
                out[n, 3 * i + j] = u[i, j]
                out[n, 9 + 3 * i + j] = v[i, j]
                out[n, 18 + i] = sigma[i, i]

    a = matrices().astype(dtype)
    out = np.zeros((len(a), 21), dtype)
    decompose(a, out)
    ti.reset()
    return request.param, a, out


@pytest.mark.parametrize("lanes", [1, 4, 64])
def test_matches_taichi(reference, lanes, call):
    tag, a, expected = reference
    element, dtype, _, sweeps, tolerance = TYPES[tag]
    symbol = f"adstack_svd3_{tag}x{lanes}"
    text = f"""
        declare void @{symbol}({element}*, {element}*, i32)
        define void @svd({element}* %out, {element}* %a) {{
          call void @{symbol}({element}* %out, {element}* %a, i32 {sweeps})
          ret void
        }}"""
    compiled = jit.compile_module(text, "svd", helpers=[f"svd_{tag}x{lanes}"])
    batches = np.ascontiguousarray(a.reshape(-1, lanes, 9).transpose(0, 2, 1))
    out = np.empty((len(batches), 21, lanes), dtype)
    for result, batch in zip(out, batches, strict=True):
        call(compiled, result, batch)
    np.testing.assert_allclose(out.transpose(0, 2, 1).reshape(-1, 21), expected, rtol=0, atol=tolerance)
