"""A short, repeatable run of `last_bits.py`."""

import taichi as ti

from .last_bits import Checker
from .settings import SETTINGS

RUNS = {3: "any-lanes", 4: "any-lanes-avx2", 1: "workers-llvm", 11: "budget-workers", 6: "workers-taichi"}


def test_both_passes_pick_the_same_weights(tmp_path):
    checker = Checker(ti.f32, tmp_path)
    failures = {seed: checker.failure(seed, setting) for seed, setting in RUNS.items() if setting in SETTINGS}
    ti.reset()
    assert not any(failures.values()), failures
