"""Every saved case, under every setting."""

from pathlib import Path

import pytest

from .settings import FORWARD, SETTINGS

CASES = sorted(Path(__file__).with_name("cases").glob("*.py"))


@pytest.mark.parametrize("setting", [FORWARD, *SETTINGS])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(worker, path, setting):
    outcome = worker.check(path, [setting])[0]
    assert outcome.status in ("passed", "refused"), str(outcome)
