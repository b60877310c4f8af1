from contextlib import closing

import pytest

from .worker import Worker


@pytest.fixture(scope="module")
def worker():
    with closing(Worker(timeout=120)) as opened:
        yield opened
