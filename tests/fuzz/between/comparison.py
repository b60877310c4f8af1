"""Our gradient must agree with the oracle's, with no error. Where stock's agrees too, there must be no warning."""

import contextlib
import functools
import warnings

import numpy as np
import taichi as ti

import ti_adstack

from ..outcome import Outcome
from .machines import OnTaichi, Oracle

OPTIONS = {"auto": {}, "taichi": {"backend": "taichi"}, "budget": {"memory_budget": 2000}}


@functools.lru_cache(maxsize=1)
def _machine(setting=None):
    """With no `setting`, stock Taichi."""
    if setting:
        ti_adstack.install(**OPTIONS[setting])
    ti.init(arch=ti.cpu, default_fp=ti.f64, offline_cache=False, cpu_max_num_threads=1, log_level=ti.ERROR)
    return OnTaichi()


def on_stock(path, setting):
    with contextlib.suppress(RuntimeError):  # It refuses a kernel that sums into a local.
        return _machine().gradients(path.read_text())


def _agree(gradients, expected):
    return gradients is not None and np.allclose(gradients, expected, rtol=1e-8, atol=1e-10)


def check(path, setting, stocks):
    program = path.read_text()
    expected = Oracle.gradients(program)
    is_easy = _agree(stocks, expected)
    with warnings.catch_warnings():
        warnings.simplefilter("error" if is_easy else "ignore", ti_adstack.AdstackWarning)
        ours = _machine(setting).gradients(program)
    if not _agree(ours, expected):
        return Outcome("failed", "wrong gradient", f"{np.array(ours).tolist()} is not {np.array(expected).tolist()}")
    return Outcome("passed", "stock is right too" if is_easy else "")
