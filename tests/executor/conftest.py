import os

import pytest

os.environ["TI_SKIP_VERSION_CHECK"] = "ON"


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("TI_ADSTACK_CACHE", str(folder))
    return folder


@pytest.fixture(params=["host", "avx2", "sse2"])
def cpu(request, monkeypatch):
    """Runs the test once for each target that this machine can execute."""
    import llvmlite.binding as llvm

    if request.param != "host" and not llvm.get_host_cpu_features().get(request.param):
        pytest.skip(f"this CPU has no {request.param}")
    monkeypatch.setenv("TI_ADSTACK_CPU", "" if request.param == "host" else request.param)
    return request.param


@pytest.fixture
def call():
    """call(compiled, *arguments), where each argument is an array or a 64-bit integer."""
    import ctypes

    def call(compiled, *arguments):
        words = [argument if isinstance(argument, int) else argument.ctypes.data for argument in arguments]
        ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * len(words))(compiled.address)(*words)

    return call
