"""A short, repeatable run of `between/campaign.py`."""

import pytest

from .between.campaign import check
from .between.programs import numbered_program


@pytest.mark.cpu_only
def test_never_worse_than_stock():
    failures, stock_is_right = check([numbered_program("test", number) for number in range(4)])
    assert not failures
    assert 0 < stock_is_right < 4
