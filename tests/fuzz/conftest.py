from contextlib import closing

import pytest

from .checker import Checker


@pytest.fixture(scope="session")
def checker(tmp_path_factory):
    with closing(Checker(tmp_path_factory.mktemp("fuzz"), timeout=300)) as opened:
        yield opened
