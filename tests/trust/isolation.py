"""Runs a script in a process of its own, where a crash or a runaway allocation cannot take the tests with it."""

import os
import subprocess
import sys
import textwrap

PREAMBLE = "import numpy as np\nimport taichi as ti\nimport ti_adstack\n"


def run_script(folder, source, timeout=180, **environment):
    path = folder / "script.py"
    path.write_text(PREAMBLE + textwrap.dedent(source))
    done = subprocess.run(
        [sys.executable, str(path)], env=os.environ | environment, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
