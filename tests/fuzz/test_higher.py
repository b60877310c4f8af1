"""A short, repeatable run of `campaign.py --higher`."""

from contextlib import closing

from . import higher
from .generator import numbered_program
from .settings import select
from .worker import Worker


def test_tangents_and_hessian_vector_products_of_random_programs(tmp_path):
    statuses = []
    with closing(Worker(120, higher.check)) as worker:
        for number in range(3):
            path = tmp_path / f"program_{number}.py"
            path.write_text(numbered_program(0, number))
            [outcome] = worker.check(path, select("rotate", number))
            assert outcome.status != "failed", f"{path}: {outcome}"
            statuses.append(outcome.status)
    assert statuses.count("passed") >= 2
