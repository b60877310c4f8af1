"""A short, repeatable run of the comparison with stock's forward results. `forward/campaign.py` does long ones."""

import pytest
import taichi as ti

from .forward.comparison import BACKENDS, difference, memory_for, run_on_stock, uses_fast_math
from .forward.programs import numbered_program


@pytest.mark.parametrize("config", ["default", "ieee"])
def test_random_programs_compute_what_stock_does(config, tmp_path):
    try:
        for number in range(2):
            path = tmp_path / f"program_{number}.py"
            path.write_text(numbered_program(f"test/{config}", number, uses_fast_math(config)))
            expected = run_on_stock(path, config)
            assert expected["integers"].any() or expected["floats"].any() or expected["returned"].any()
            for backend in BACKENDS:
                assert difference(path, config, backend, expected) is None, path
    finally:
        memory_for.cache_clear()
        ti.reset()
