import pytest
import taichi as ti

F64 = {"default_fp": ti.f64}


@pytest.fixture
def in_f64(start, backend):
    """in_f64(**options) starts Taichi in double precision, once for each back end."""
    return lambda **options: start(F64, backend=backend, **options)
