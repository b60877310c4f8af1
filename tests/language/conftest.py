import warnings

import pytest
import taichi as ti

import ti_adstack

from .bench import Bench


@pytest.fixture(autouse=True)
def no_false_alarms():
    """Every kernel here is sound, so a warning of ours is a fault. Taichi's own are about the cases' shortcuts."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", ti_adstack.AdstackWarning)
        yield


@pytest.fixture(scope="module")
def program(start_for_module):
    """One `ti.init` for a module. Literals are f64, so that finite differences can be matched closely."""
    start_for_module({"default_fp": ti.f64})


@pytest.fixture
def each(program, backend):
    ti_adstack.install(backend=backend)


@pytest.fixture
def auto(program):
    """For what only the Taichi back end serves."""
    ti_adstack.install()


@pytest.fixture(scope="module")
def shared_bench(program):
    return Bench()


@pytest.fixture
def bench(shared_bench, each):
    return shared_bench
