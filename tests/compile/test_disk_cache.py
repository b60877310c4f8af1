"""A model that another process wrote serves in place of the passes, and only for the very same kernel."""

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose
from simulations import complex_step, field

import ti_adstack
from ti_adstack.compile import disk_cache

X = np.linspace(0.3, 1.2, 6)


def check_gradient(gain=0.5, size=6):
    x, loss, w = field(X[:size]), field(0.0), ti.ndarray(ti.f64, 1)
    w.fill(2)

    @ti.kernel
    def iterate(w: ti.types.ndarray(), n: ti.i32):
        for i in x:
            for _ in range(n):
                x[i] = gain * ti.sin(x[i] * w[0]) + 0 * ti.random(ti.f64)
            loss[None] += x[i]

    def twin(x):
        for _ in range(7):
            x = gain * np.sin(2 * x)
        return x.sum()

    with ti.ad.Tape(loss):
        iterate(w, 7)
    assert_allclose(x.grad.to_numpy(), complex_step(twin, X[:size]))


@pytest.fixture
def written(in_f64, monkeypatch, tmp_path):
    """As a process leaves the cache. What follows sees a new Taichi program, with its fields elsewhere."""
    monkeypatch.setenv("TI_ADSTACK_CACHE", str(tmp_path))
    in_f64()
    check_gradient()
    disk_cache.write_all()
    in_f64()
    ti.field(ti.f32, 1000).fill(1)


def test_a_warm_start_runs_no_pass_and_still_reports(written, monkeypatch):
    for stage in ("model.prepare", "derivative.differentiate", "runnable.apply_schedule"):
        monkeypatch.setattr(f"ti_adstack.compile.{stage}", None)
    check_gradient()
    [kernel] = ti_adstack.report().to_dict()["kernels"]
    assert [(loop["strategy"], loop["trips"]) for loop in kernel["loops"]] == [("stack", 7)]


@pytest.mark.cpu_only
def test_another_constant_or_shape_is_another_kernel(written):
    check_gradient(gain=0.4)
    check_gradient(size=5)


def test_a_damaged_entry_is_compiled_again(written, tmp_path):
    for path in tmp_path.glob("*/*"):
        path.write_bytes(path.read_bytes()[:-9])
    check_gradient()
