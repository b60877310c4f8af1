"""Runs one program on stock Taichi and on each back end, and compares all that it wrote and returned."""

import functools
import runpy
import types
import warnings
from unittest import mock

import numpy as np
import taichi as ti
from taichi._lib import core

import ti_adstack

from ..outcome import Outcome
from ..settings import ARCH
from .expressions import FLOATS, INTEGERS, SIZE, WIDE
from .programs import OUTPUTS, SHARED_UPDATES

# Keywords for `ti.init`.
CONFIGS = {
    "default": {},
    "ieee": {"fast_math": False},
    "wide": {"default_fp": ti.f64, "default_ip": ti.i64},
    "unoptimised": {"advanced_optimization": False},
}
BACKENDS = ("auto", "taichi") if ARCH == "cpu" else ("taichi",)
ARGUMENTS = (7, 201, 0.3)


def uses_fast_math(config):
    return CONFIGS[config].get("fast_math", True)


def _inputs(random, type, fast_math):
    """Small numbers, and those at which something wraps or stops being ordered."""
    if type == "u1":
        return random.integers(0, 2, SIZE).astype(bool)
    dtype = np.dtype(f"{type[0]}{int(type[1:]) // 8}")
    if dtype.kind == "f":
        edges = [0.0, 1.0, -2.5, 0.5, 0.3, *([] if fast_math else [-0.0, np.nan, np.inf, -np.inf])]
        return random.permutation([*edges, *random.integers(-90, 90, SIZE - len(edges)) * 0.1]).astype(dtype)
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, limits.max // 2 + 1, 0, 1], dtype)
    large, small = random.integers(limits.min, limits.max, 6, dtype), random.integers(-9, 9, SIZE - 11).astype(dtype)
    return random.permutation(np.concatenate([edges, large, small]))


class Memory:
    """The fields that all programs of one configuration share, since each new field costs several compilations."""

    def __init__(self, config):
        ti.init(getattr(ti, ARCH), enable_fallback=False, offline_cache=False, log_level="error", **CONFIGS[config])
        self.fast_math, random = uses_fast_math(config), np.random.default_rng(0)
        inputs = {type: _inputs(random, type, self.fast_math) for type in (*INTEGERS, *FLOATS)}
        self.start = {
            **{f"own_{type}": inputs[type][::-1].copy() for type in (*WIDE, "f32", "f64")},
            **{f"total_{type}": inputs[type][: len(SHARED_UPDATES)] for type in WIDE},
            "integers": np.zeros((SIZE, OUTPUTS), np.int64),
            "floats": np.zeros((SIZE, OUTPUTS), np.float64),
        }
        arrays = {**inputs, **self.start}
        fields = {name: ti.field(ti.lang.util.to_taichi_type(a.dtype), a.shape) for name, a in arrays.items()}
        fields["shifted"] = ti.field(ti.i32, SIZE, offset=-5)
        fields["vectors"], fields["matrices"] = ti.Vector.field(3, ti.i16, SIZE), ti.Matrix.field(3, 3, ti.i32, SIZE)
        inputs["vectors"] = random.integers(-300, 300, (SIZE, 3), np.int16)
        inputs["matrices"] = random.integers(-9, 9, (SIZE, 3, 3), np.int32)
        for name, values in inputs.items():
            fields[name].from_numpy(values)
        self.fields = types.SimpleNamespace(**fields)

    def results(self, path, backend=None):
        """With no `backend`, stock's."""
        kernel = runpy.run_path(str(path))["program"](self.fields)
        for name, values in self.start.items():
            getattr(self.fields, name).from_numpy(values)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of casts that lose precision
            returned = _launch_ours(kernel, backend) if backend else kernel(*ARGUMENTS)
        written = {name: getattr(self.fields, name).to_numpy() for name in self.start}
        return {**written, "returned": np.array([returned])}


def _launch_ours(kernel, backend):
    launched, make_context = [], core.Kernel.make_launch_context
    ti_adstack.install(forward="always", backend=backend)
    try:
        with mock.patch.object(core.Kernel, "make_launch_context", lambda k: launched.append(k) or make_context(k)):
            returned = kernel(*ARGUMENTS)
    finally:
        ti_adstack.uninstall()
    assert not set(launched) & set(kernel._primal.compiled_kernels.values()), "Taichi ran the forward pass"
    return returned


memory_for = functools.lru_cache(maxsize=1)(Memory)


def on_stock(path, config):
    return memory_for(config).results(path)


def check(path, config, expected):
    for backend in BACKENDS:
        if found := _difference(path, config, backend, expected):
            return Outcome("failed", f"differs on {backend}", found)
    return Outcome("passed")


def _difference(path, config, backend, expected):
    """Describes the first result that is not stock's, if there is one."""
    memory = memory_for(config)
    for name, got in memory.results(path, backend).items():
        wanted = expected[name]
        same = got == wanted
        if got.dtype.kind == "f" and not memory.fast_math:
            same = (same & (np.signbit(got) == np.signbit(wanted))) | (np.isnan(got) & np.isnan(wanted))
        if got.dtype.kind != wanted.dtype.kind or not same.all():
            at = tuple(np.argwhere(~same)[0].tolist()) if not same.all() else 0
            return f"{name}[{at}] is {got[at]!r}, and on stock {wanted[at]!r} ({(~same).sum()} differ)"
    return None
