"""What is generated for a GPU also runs on Taichi's CPU back end, all but the shuffles of a warp's sum."""

import gc

import pytest
import taichi as ti

from ti_adstack.backends.taichi import library
from ti_adstack.host import generated, state

THREADS = 4096


@pytest.fixture
def start_gpu(start, monkeypatch):
    """Like `start`. Where the tests run on the CPU, ti_adstack takes it for a GPU."""

    def start_gpu(config=None, **options):
        gc.collect()  # a CPU program that is collected late frees memory of the next, for each ndarray that it had
        start(config, **options)
        if state.config().arch != ti.cuda:
            monkeypatch.setattr(state, "device", lambda: state.Device("cuda", False, True, THREADS))
            monkeypatch.setitem(library.NAMESPACE, "warp_sum", generated.macro(lambda key, term: (term, True)))
        return state.device()

    return start_gpu
