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
    command = [sys.executable, EXAMPLES / "torch_distributed.py", "--small", "--save", tmp_path / "first.pt"]
    command += ["--init-method", (tmp_path / "store").as_uri()]
    shared = os.environ | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "TI_ADSTACK_CACHE": str(tmp_path / "cache"), "TI_OFFLINE_CACHE": "0"}
    processes = [subprocess.Popen(command, env=shared | {"RANK": k}, stdout=subprocess.PIPE, text=True) for k in "01"]
    try:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert losses_in(printed[0])[-1] < losses_in(printed[0])[0] / 10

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
