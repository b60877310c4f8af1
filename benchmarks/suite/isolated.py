"""Runs one measurement in a fresh process with cold caches, and survives its crash."""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parents[1]


def run_isolated(target, arguments, *, timeout, python=sys.executable, environment=None):
    """Calls the generator `module:function` in a child and merges the dicts that it yields.

    What was yielded before a crash or a timeout is kept, and `status` and `detail` then say what happened.
    """
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.jsonl")
        results.touch()
        variables = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(BENCHMARKS), *_inherited_python_path()]),
            "TI_ADSTACK_CACHE": str(Path(folder, "cache")),
            "TI_SKIP_VERSION_CHECK": "ON",
            **(environment or {}),
        }
        # Not resolved: following a virtual environment's symlink would leave the environment.
        python = os.path.abspath(python) if os.sep in python else python
        command = [python, "-m", __name__, target, json.dumps(arguments), str(results)]
        ending = {}
        try:
            child = subprocess.run(command, cwd=folder, env=variables, timeout=timeout, capture_output=True)
            if code := child.returncode:
                detail = signal.Signals(-code).name if code < 0 else f"exit status {code}"
                ending = {"status": "crashed", "detail": detail, "log": child.stderr.decode(errors="replace")[-2000:]}
        except subprocess.TimeoutExpired:
            ending = {"status": "timeout", "detail": f"stopped after {timeout:g} s"}
        merged = {"status": "ok"}
        for line in results.read_text().splitlines():
            merged.update(json.loads(line))
        return {**merged, **ending}


def failure(status, error):
    """The result that stands for the exception being handled."""
    message = " ".join(str(error).split())
    return {"status": status, "detail": f"{type(error).__name__}: {message[-200:]}", "log": traceback.format_exc()}


def _inherited_python_path():
    return [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def _run_child(target, arguments, results):
    module, function = target.split(":")
    with open(results, "w") as file:
        try:
            for result in getattr(importlib.import_module(module), function)(**json.loads(arguments)):
                print(json.dumps(result), file=file, flush=True)
        except Exception as error:
            print(json.dumps(failure("failed", error)), file=file, flush=True)


if __name__ == "__main__":
    _run_child(*sys.argv[1:])
