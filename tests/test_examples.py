"""Each example, run at its small size as a user would run it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import taichi as ti

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


@pytest.fixture
def run_example(tmp_path):
    def run(name, *flags):
        environment = {**os.environ, "TI_ADSTACK_CACHE": str(tmp_path / "cache"), "TI_SKIP_VERSION_CHECK": "ON"}
        command = [sys.executable, str(EXAMPLES / f"{name}.py"), "--small", *flags]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def numbers_after(label, printed):
    numbers = [float(number) for number in re.findall(rf"{label} ([^\s,]+)", printed)]
    assert numbers, f"no {label!r} in:\n{printed}"
    return numbers


def test_quickstart_gets_the_gradient_right_and_reports_its_kernel(run_example):
    printed = run_example("quickstart")
    assert numbers_after("finite differences:", printed)[0] < 1e-4
    assert "swing" in printed
    assert "500" in printed


def test_mpm_gradient_matches_finite_differences_in_f64(run_example):
    assert numbers_after("finite differences:", run_example("mpm_optimise", "--check"))[0] < 1e-6


@pytest.mark.parametrize("flags", [(), ("--memory-budget", "256KB")], ids=["saved", "checkpointed"])
def test_mpm_loss_falls(run_example, flags):
    losses = numbers_after(": loss", run_example("mpm_optimise", *flags))
    assert losses[-1] < losses[0] / 10


def test_volume_render_recovers_the_density_with_early_exits(run_example, tmp_path):
    printed = run_example("volume_render", "--out", str(tmp_path / "pictures"))
    assert numbers_after("stopped early:", printed)[0] > 0
    assert numbers_after("error of the density:", printed)[0] < 0.4

    target, start, recovered = (
        ti.tools.imread(str(tmp_path / "pictures" / f"{name}.png")).astype(float)
        for name in ("target", "start", "recovered")
    )
    assert np.abs(recovered - target).mean() < np.abs(start - target).mean() / 10


def test_distance_field_is_fitted_from_points_alone(run_example, tmp_path):
    printed = run_example("distance_field", "--out", str(tmp_path / "pictures"))
    assert numbers_after("when fitted:", printed)[0] < 0.02
    assert ti.tools.imread(str(tmp_path / "pictures" / "fitted.png")).std() > 10


def test_learn_potential_recovers_it_from_paths(run_example, tmp_path):
    printed = run_example("learn_potential", "--out", str(tmp_path / "pictures"))
    assert numbers_after("error of the potential:", printed)[0] < 0.05

    true, start, learned = (
        ti.tools.imread(str(tmp_path / "pictures" / f"{name}.png")).astype(float)
        for name in ("true", "start", "learned")
    )
    assert np.abs(learned - true).mean() < np.abs(start - true).mean() / 5


def test_cloth_fit_recovers_the_stiffness(run_example, tmp_path):
    assert numbers_after("relative error:", run_example("cloth_fit", "--out", str(tmp_path / "cloth.png")))[0] < 0.02
    assert ti.tools.imread(str(tmp_path / "cloth.png")).min() < 128
