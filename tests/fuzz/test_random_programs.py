"""A short, repeatable run of the random-program tester. `campaign.py` does long ones."""

import itertools
import zlib

from hypothesis import HealthCheck, Phase, assume, given, settings

from .generator import programs
from .settings import select


def test_random_programs(worker, tmp_path):
    paths = (tmp_path / f"program_{number}.py" for number in itertools.count())

    # Each step of shrinking is a compilation, so that is left to `campaign.py --case FILE --shrink`.
    @settings(
        max_examples=80,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(programs())
    def agrees_with_oracle(source):
        path = next(paths)
        path.write_text(source)
        # The setting follows from the program, so hypothesis's replay of a failure is the same check.
        outcome = worker.check(path, select("rotate", zlib.crc32(source.encode())))[0]
        assume(outcome.status != "discarded")
        assert outcome.status != "failed", f"{path}: {outcome}"

    agrees_with_oracle()
