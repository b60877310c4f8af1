"""The examples that train through a bridge, on one process and on two."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import taichi as ti

import ti_adstack
from ti_adstack.session.dispatch import dispatcher

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"

# It stands for torchrun, and forks so that the slow imports are done once.
TWO_RANKS = """
import faulthandler, multiprocessing, os, runpy, sys
import taichi, torch._dynamo, ti_adstack

def run(rank):
    faulthandler.enable()
    faulthandler.dump_traceback_later(200, exit=True)
    os.environ["RANK"], sys.argv = str(rank), sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")

ranks = [multiprocessing.get_context("fork").Process(target=run, args=[rank], daemon=True) for rank in range(2)]
for rank in ranks:
    rank.start()
for rank in ranks:
    rank.join()
sys.exit(any(rank.exitcode != 0 for rank in ranks))
"""

pytestmark = pytest.mark.cpu_only


def losses_in(printed):
    return [float(loss) for loss in re.findall(r": loss ([^\s,]+)", printed)]


@pytest.mark.parametrize("name", ["torch_training", "jax_identification"])
def test_an_example_learns(installed, name, monkeypatch, capsys):
    pytest.importorskip(name.partition("_")[0])
    ti_adstack.uninstall()
    monkeypatch.setattr(sys, "argv", [name, "--small"])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    losses = losses_in(capsys.readouterr().out)
    assert losses[-1] < losses[0] / 20


@pytest.mark.skipif(sys.platform != "linux", reason="it names the loopback interface")
def test_two_processes_with_one_cold_cache_get_the_gradient_of_the_whole_batch(tmp_path):
    torch = pytest.importorskip("torch")
    command = [sys.executable, "-c", TWO_RANKS, EXAMPLES / "torch_distributed.py", "--small"]
    command += ["--save", tmp_path / "first.pt", "--init-method", (tmp_path / "store").as_uri()]
    shared = os.environ | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "TI_ADSTACK_CACHE": str(tmp_path / "cache"), "TI_OFFLINE_CACHE": "0"}
    done = subprocess.run(command, env=shared, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert losses_in(done.stdout)[-1] < losses_in(done.stdout)[0] / 10

    targets, parameters, gradients = torch.load(tmp_path / "first.pt")
    angle = rate = torch.zeros_like(targets)
    for _ in range(5):
        hidden = torch.nn.functional.linear(torch.stack([angle, rate, targets], 1), *parameters[:2]).tanh()
        torque = 5 * torch.nn.functional.linear(hidden, *parameters[2:])[:, 0]
        for _ in range(10):
            rate = rate + 0.02 * (torque - 9.8 * angle.sin())
            angle = angle + 0.02 * rate
    expected = torch.autograd.grad((angle - targets).square().mean(), parameters)
    torch.testing.assert_close(tuple(gradients), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("processes", "given", "expected"), [(1, 8, 8), (2, 8, 4), (16, 8, 1), (4, 3, 3)])
def test_processes_share_the_cores_unless_told_otherwise(start, monkeypatch, processes, given, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    start({"cpu_max_num_threads": given})
    assert dispatcher.registry.device.threads == ti.cfg.cpu_max_num_threads == expected
