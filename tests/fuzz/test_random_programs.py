"""A short, repeatable run of each mode, and every saved case. `campaign.py` does long runs."""

from pathlib import Path

import pytest

from .checker import Case
from .modes import MODES
from .settings import ARCH

# The numbers of the programs, which also pick their settings.
SAMPLES = {
    "dense": (0, 1, 5, 10, 25, 40, 60, 75, 76),
    "arrays": (0, 1, 2, 5, 6, 35, 75, 76),
    "sparse": (0, 1, 2, 5, 6, 75),
    "nested": (0, 1, 5),
    "higher": (0, 2),
    "between": range(4) if ARCH == "cpu" else (),
    "forward": (0, 1),
    "last-bits": (8, 12, 13, 17),
}


@pytest.mark.parametrize("mode", [mode for mode, numbers in SAMPLES.items() if numbers])
def test_random_programs(checker, mode):
    outcomes = {number: checker.check(Case.numbered(mode, 0, number)) for number in SAMPLES[mode]}
    assert not {number: str(outcome) for number, outcome in outcomes.items() if outcome.status == "failed"}
    assert 2 * sum(outcome.status == "passed" for outcome in outcomes.values()) >= len(outcomes)


def test_saved_cases(checker):
    """In one test, so that they share a process."""
    paths = sorted(Path(__file__).with_name("cases").glob("*.py"))
    cases = {path.stem: Case.read(path) for path in paths}
    outcomes = {name: checker.check(case) for name, case in cases.items() if MODES[case.mode].knows(case.setting)}
    assert not {name: str(outcome) for name, outcome in outcomes.items() if outcome.status != "passed"}
