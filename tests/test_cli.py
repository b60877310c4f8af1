"""The command line. Whatever runs a script has a process of its own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ti_adstack import cli

ROOT = Path(__file__).resolve().parents[1]

# Stock Taichi overruns its stack on this.
GRADIENT = """
import os, signal, sys
import taichi as ti

ti.init(arch=ti.cpu, offline_cache=False)
x, y = ti.field(ti.f32, 8, needs_grad=True), ti.field(ti.f32, 8, needs_grad=True)

@ti.kernel
def climb():
    for i in x:
        a = x[i]
        for _ in range(500):  # \N{GREEK SMALL LETTER PI}
            a = ti.sin(a)
        y[i] = a

y.grad.fill(1)
climb()
climb.grad()
print("gradient", x.grad[0])
"""

SURROUNDINGS = """
import atexit, pickle, sys
import neighbour

class Defined: ...

atexit.register(lambda: print("seen", len(pickle.dumps(Defined()))))
print("seen", sys.argv, sys.path, __name__, __file__, __package__, __spec__, __doc__, type(__builtins__))
sys.exit(7)
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments, **variables):
        path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
        environment = {**os.environ, "PYTHONPATH": path, **variables}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)

    return run


@pytest.fixture
def ti_adstack_on(python, tmp_path):
    """Runs the script above, with some more lines at its end."""

    def run(ending, *arguments, **variables):
        (tmp_path / "script.py").write_text(GRADIENT + ending, encoding="utf-8")
        return python("-m", "ti_adstack", *arguments, "script.py", **variables)

    return run


def reported_kernel(path):
    [kernel] = json.loads(path.read_text())["kernels"]
    return kernel


def test_a_script_sees_what_python_gives_it(python, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "neighbour.py").touch()
    (tmp_path / "folder" / "script.py").write_text(SURROUNDINGS)
    command = [os.path.join("folder", "script.py"), "--", "--strategy", "nonsense", "-h", "two words"]
    plain, ours = python(*command), python("-m", "ti_adstack", "run", *command)
    assert ours.returncode == plain.returncode == 7
    assert [line for line in ours.stdout.splitlines() if line.startswith("seen")] == plain.stdout.splitlines()


def test_run_switches_our_adjoints_on_and_prints_no_report(ti_adstack_on):
    done = ti_adstack_on("import ti_adstack; print(ti_adstack.report().to_json())", "run", "--backend", "taichi")
    assert done.returncode == 0, done.stderr
    assert "gradient 1.0" in done.stdout
    assert '"backend": "taichi"' in done.stdout
    assert "Kernel climb" not in done.stdout


def test_report_writes_its_files_after_a_chdir_and_an_exit(ti_adstack_on, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    files = ["--json", "r.json", "--html", "r.html", "--adjoint", "r.py"]
    flags = [*files, "--strategy", "checkpoint", "--max-stack-bytes", "1MB"]
    ending = "os.chdir('elsewhere'); sys.stdout = open(os.devnull, 'w'); ti.reset(); sys.exit()"
    done = ti_adstack_on(ending, "report", *flags, PYTHONIOENCODING="ascii")
    assert done.returncode == 0, done.stderr
    assert "Kernel climb" in done.stdout
    assert reported_kernel(tmp_path / "r.json")["loops"][0]["strategy"] == "checkpoint"
    assert "\N{GREEK SMALL LETTER PI}" in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "a = ti.sin(a)" in (tmp_path / "r.py").read_text(encoding="utf-8")


def test_report_follows_an_exception_whose_status_wins(ti_adstack_on, tmp_path):
    done = ti_adstack_on("raise ValueError('mine')", "report", "--json", "r.json", "--max-stack-bytes", "0")
    assert done.returncode == 1
    assert "ValueError: mine" in done.stderr
    assert "cli.py" not in done.stderr
    assert reported_kernel(tmp_path / "r.json")["loops"][0]["trips"] == 500


def test_report_follows_an_interrupt(ti_adstack_on, tmp_path):
    ending = "signal.signal(signal.SIGINT, signal.default_int_handler); signal.raise_signal(signal.SIGINT)"
    done = ti_adstack_on(ending, "report", "--json", "r.json")
    assert done.returncode == -signal.SIGINT if os.name == "posix" else done.returncode
    assert "Kernel climb" in done.stdout
    assert reported_kernel(tmp_path / "r.json")["name"] == "climb"


def test_stacks_over_the_limit_fail_the_run(ti_adstack_on):
    done = ti_adstack_on("", "report", "--max-stack-bytes", "1KB")
    assert done.returncode == cli.OVER_THE_LIMIT
    assert "`climb`" in done.stderr
    assert "1,000" in done.stderr


def test_a_file_that_fails_late_does_not_cost_the_others(ti_adstack_on, tmp_path):
    (tmp_path / "gone").mkdir()
    done = ti_adstack_on("os.rmdir('gone')", "report", "--json", "gone/r.json", "--html", "r.html")
    assert done.returncode == 1
    assert "cannot write" in done.stderr
    assert "climb" in (tmp_path / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "{run,report}"),
        ("run", "required: script"),
        ("run missing.py", "cannot read the script 'missing.py'"),
        ("run --strategy stak script.py", "checkpoint"),
        ("run --memory-budget lots script.py", "'lots' is not a size"),
        ("run --determinstic script.py", "--determinstic"),
        ("report --max-stack-bytes 1XB script.py", "'1XB' is not a size"),
        ("report --json new.json --html missing/r.html script.py", "cannot write --html"),
        ("report --json . script.py", "cannot write --json"),
        ("report --json script.py script.py", "would overwrite the script"),
        ("report --json r --html r script.py", "would overwrite the file of --json"),
    ],
)
def test_a_wrong_command_line_is_named_before_the_script_runs(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text("open('ran', 'w').close()")
    with pytest.raises(SystemExit) as refusal:
        cli.main(arguments.split())
    assert refusal.value.code == 2
    assert message in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["script.py"]
