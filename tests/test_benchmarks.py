"""The benchmarks measure right answers. Nothing here asserts on a time."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"
OTHER_WORKLOADS = "row_reduce pairwise composite bias mpm3d ray_march splatting stencil mass_spring"
WORKLOADS = ["oscillator", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_WORKLOADS.split())]


def run_script(name, *flags):
    command = [sys.executable, str(BENCHMARKS / f"{name}.py"), *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def benchmark_results(tmp_path):
    def run(name, *flags):
        run_script(name, *flags, "--json", tmp_path / "results.json")
        return json.loads((tmp_path / "results.json").read_text())["results"]

    return run


@pytest.mark.parametrize("workload", WORKLOADS)
def test_hand_written_adjoint_matches_the_oracle_and_ti_adstack(benchmark_results, workload):
    results = benchmark_results("run", "--workloads", workload, "--scales", 0, "--repeats", 1, "--peers", "ti_adstack")
    assert [result["peer"] for result in results] == ["by_hand", "ti_adstack"]
    assert all(result["error"] < 1e-4 for result in results)


def test_a_whole_step_agrees_with_stock(benchmark_results):
    stock, ours = benchmark_results("step", "--programs", "springs", "--scale", 0, "--peers", "stock", "ti_adstack")
    assert ours["error"] < 1e-4
    assert stock["seconds_runs"] > 1


def test_the_report_from_a_gpu_claims_nothing_that_its_time_limit_cut_short(tmp_path):
    run_script("gpu", "--arch", "cpu", "--minutes", 1e-6, "--json", tmp_path / "results.json")
    document = json.loads((tmp_path / "results.json").read_text())
    assert [target["met"] for target in document["targets"].values()] == [None] * 4
    assert {result["status"] for kind in ("steps", "adjoints", "tests") for result in document[kind]} == {"timeout"}
    assert all((BENCHMARKS.parent / "tests" / f"{result['file']}.py").exists() for result in document["tests"])


def test_a_forward_kernel_agrees_with_stock(benchmark_results):
    _, ours = benchmark_results("forward", "--kernels", "histogram", "--scale", 0)
    assert ours["error"] == 0


@pytest.mark.slow
def test_the_gradient_of_a_sparse_simulation_matches_a_difference(benchmark_results):
    [ours] = benchmark_results("sparse", "--programs", "mpm_2d", "--scale", 0, "--repeats", 1, "--peers", "ti_adstack")
    assert ours["error"] < 1e-2


@pytest.mark.slow
def test_a_peer_that_is_wrong_or_refuses_is_shown_as_such(benchmark_results, tmp_path):
    results = benchmark_results("run", "--workloads", "composite", "ray_march", "--scales", 0, "--peers", "stock")
    assert [result["status"] for result in results if result["peer"] == "stock"] == ["wrong", "refused"]

    run_script("chart", tmp_path / "results.json", tmp_path / "chart.svg")
    labels = " ".join(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert "(wrong)" in labels
    assert "refused" in labels


@pytest.mark.slow
def test_mpm_in_place_matches_the_time_axis_on_stock(benchmark_results):
    size = ("--cells", 16, "--particles-per-side", 8, "--steps", 128, "--memory-budget", "256KB")
    _, in_place = benchmark_results("mpm_memory", *size, "--repeats", 0)
    assert in_place["error"] < 1e-3


def test_a_long_tape_is_right_within_its_budget(benchmark_results):
    [result] = benchmark_results("long_tape", "--count", 640, "--steps", 300, "--memory-budget", "200KB")
    assert result["error"] < 1e-4
    assert max(result["first_held_bytes"], result["third_held_bytes"]) <= 200_000
    assert 0 < result["third_passes"] <= result["first_passes"] <= 2


def test_the_hessian_of_a_mesh_matches_the_analytic_one(benchmark_results):
    results = benchmark_results(
        "solvers", "--count", 100, "--repeats", 1, "--parts", "assembly", "--peers", "ti_adstack"
    )
    assert results[0]["error"] < 1e-4
