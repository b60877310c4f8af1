import ctypes
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import taichi as ti

from ti_adstack.executor import jit, threads

Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32)
Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32)

COUNT_SLOT = """
define void @count(i32* %counts, i32 %slot) {
  %count = getelementptr i32, i32* %counts, i32 %slot
  %old = atomicrmw add i32* %count, i32 1 monotonic
  ret void
}"""


def launch_and_check(task, slots, helpers):
    pool = threads.pool()
    counts = np.zeros(slots + 1, np.int32)
    pool.use_threads(helpers + 1)
    Run(pool.run_address)(pool.address, task.address, counts.ctypes.data, slots)
    assert counts.tolist() == [1] * slots + [0]


def on_two_threads(function):
    """Runs function() on the caller and on a helper: neither slot can finish until the other has started."""
    pool, both_started, results = threads.pool(), threading.Barrier(2), {}

    @Task
    def task(env, slot):
        both_started.wait(timeout=30)
        results[threading.get_ident()] = function()

    pool.use_threads(2)
    Run(pool.run_address)(pool.address, task, None, 2)
    return list(results.values())


@pytest.mark.parametrize("helpers", [0, 1, 7])
def test_each_slot_runs_once(helpers):
    task = jit.compile_module(COUNT_SLOT, "count")
    for slots in [0, 1, 2, 3, 64, 5000] * 30:
        launch_and_check(task, slots, helpers)


def test_one_slot_needs_no_pool():
    task, counts = jit.compile_module(COUNT_SLOT, "count"), np.zeros(1, np.int32)
    Run(threads.pool().run_address)(None, task.address, counts.ctypes.data, 1)
    assert counts[0] == 1


def test_concurrent_callers():
    task = jit.compile_module(COUNT_SLOT, "count")
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(lambda _: launch_and_check(task, 5000, 2), range(200)))


def test_helpers_take_the_flush_to_zero_mode_of_the_caller():
    def underflow():
        return (np.float32(1e-30) * np.float32(1e-10)).tobytes()

    on_two_threads(underflow)
    ti.init(arch=ti.cpu)  # turns on flush-to-zero, in this thread only
    assert on_two_threads(underflow) == [underflow()] * 2
    ti.reset()


def fork_and_exit():
    assert len(on_two_threads(int)) == 2
    child = os.fork()
    assert len(on_two_threads(int)) == 2
    launch_and_check(jit.compile_module(COUNT_SLOT, "count"), 64, 3)
    if child:
        assert os.waitpid(child, 0)[1] == 0
    launch_and_check(jit.compile_module(COUNT_SLOT, "count"), 64, 3)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_fork_and_exit_with_helpers_awake():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], env=environment, check=True, timeout=120)


if __name__ == "__main__":
    fork_and_exit()
