"""Fixtures for every test folder. `TI_ADSTACK_TEST_ARCH=cuda` (or `vulkan`) runs their kernels on a GPU."""

import os

os.environ["TI_SKIP_VERSION_CHECK"] = "ON"  # read when Taichi is imported

import pytest
import taichi as ti

import ti_adstack

ARCH = os.environ.get("TI_ADSTACK_TEST_ARCH", "cpu")
BACKENDS = ["llvm", "taichi"] if ARCH == "cpu" else ["taichi"]


def pytest_runtest_setup(item):
    if ARCH != "cpu" and item.get_closest_marker("cpu_only"):
        pytest.skip("it is about the CPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if ARCH == "cpu" and item.get_closest_marker("slow_on_taichi") and "[taichi" in item.name:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def temporary_compile_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TI_ADSTACK_CACHE", str(tmp_path_factory.mktemp("compile_cache")))
        yield


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


def starter():
    def start(config=None, **options):
        ti.init(arch=getattr(ti, ARCH), enable_fallback=False, offline_cache=False, **(config or {}))
        ti_adstack.install(**options)

    yield start
    ti_adstack.uninstall()
    ti.reset()


@pytest.fixture
def start():
    """start(**options) gives a fresh Taichi with ti_adstack installed. `config` holds keywords for `ti.init`."""
    yield from starter()


@pytest.fixture(scope="module")
def start_for_module():
    """The same, for module fixtures. A module uses one of the two."""
    yield from starter()


@pytest.fixture
def installed(start):
    """A fresh Taichi, and `install()` with its defaults."""
    start()


@pytest.fixture
def each_backend(start, backend):
    """The same, once for each back end."""
    start(backend=backend)


@pytest.fixture
def in_f64(start, backend):
    """in_f64(**options) starts Taichi in double precision, once for each back end."""
    return lambda **options: start({"default_fp": ti.f64}, backend=backend, **options)
