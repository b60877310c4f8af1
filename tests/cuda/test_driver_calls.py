"""What a steady Tape asks of CUDA's driver, and the PTX that it gives it. The driver is a mock that runs no kernel."""

import json
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

HERE = Path(__file__).parent

pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(sys.platform != "linux", reason="the mock is for Linux")]


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mock_driver")
    flags = ["-O1", "-shared", "-fPIC", "-nostdlib", "-fno-stack-protector", "-o", folder / "libcuda.so"]
    subprocess.run([sys.executable, "-m", "ziglang", "cc", *flags, HERE / "driver.c"], check=True)
    libraries = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    command, variables = [sys.executable, HERE / "on_mock_driver.py"], {**os.environ, "LD_LIBRARY_PATH": libraries}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "measured.json").read_text())


def test_a_steady_tape_asks_little_more_than_stocks(measured):
    """One test, since each process of pytest-xdist would measure again."""
    print(*((system, *row) for system in ("stock", "ours") for row in measured[system].items()), sep="\n")
    for program, stock in measured["stock"].items():
        ours = measured["ours"][program]
        assert 200 <= ours["launches"] <= 1.25 * stock["launches"] + 4, program
        assert ours["allocations"] <= 1.25 * stock["allocations"] + 4, program
    for program, ours in measured["ours"].items():
        assert ours["blocks"] <= 2, program
        assert ours["bytes_allocated"] == ours["bytes_zeroed"] == 0, program
    assert measured["ours"]["while_loop"]["launches"] <= 210

    forward, adjoint = map(deciding_instructions, measured["ptx"])
    assert forward == adjoint
    assert forward["div.approx.ftz.f32"] == 1 and forward["add.ftz.f32"] >= 2  # none fused or regrouped
    assert not any(re.match(r"(sin|cos|lg2)\.approx", instruction) for instruction in forward)


def deciding_instructions(ptx):
    """The arithmetic behind the comparison with 0.25: each instruction on floats, with its constants."""
    writers, before = defaultdict(list), ptx[: ptx.index("0f3E800000")]
    for name, target, operands in re.findall(r"^\s+([a-z][\w.]+)\s+(%\w+), (.*);", before, re.MULTILINE):
        writers[target].append((name, operands))
    pending, seen, found = re.findall(r"%\w+", before)[-1:], set(), Counter()
    while pending:
        if (register := pending.pop()) not in seen:
            seen.add(register)
            for name, operands in writers[register]:
                if "f32" in name and not name.startswith(("mov", "ld")):
                    found[" ".join([name, *re.findall(r"0f\w{8}", operands)])] += 1
                pending += re.findall(r"%\w+", operands)
    return found
