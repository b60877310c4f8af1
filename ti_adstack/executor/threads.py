"""The process-wide thread pool that parallel commands share. csrc/pool.cpp hands out the work."""

import ctypes
import functools
import os
import sys
import threading

from ti_adstack.executor import jit

_MOST_HELPERS = 1023


class _Helper(ctypes.Structure):
    _fields_ = (("lock", ctypes.c_void_p), ("is_asleep", ctypes.c_uint64))


class _State(ctypes.Structure):
    """The layout of `Pool` in csrc/pool.cpp."""

    _fields_ = (
        ("acquire", ctypes.c_void_p),
        ("release", ctypes.c_void_p),
        ("wanted_helpers", ctypes.c_uint64),
        ("job", ctypes.c_uint64 * 29),
        ("helpers", _Helper * _MOST_HELPERS),
    )


_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))


class Pool:
    """The helper threads, and the state that they share.

    Generated code calls `run_address` as `void (i8* address, void (i8*, i32)* task, i8* env, i32 slots)`.
    """

    def __init__(self) -> None:
        self._library = jit.load_helper("pool", ("adstack_pool_run", "adstack_pool_serve"))
        self._state = _State()
        self.address = ctypes.addressof(self._state)
        self.run_address: int = self._library["adstack_pool_run"]
        self._starting = threading.Lock()
        self._reset()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._reset)

    def use_threads(self, count: int) -> None:
        """From now on, jobs run on up to `count` threads, the caller's included."""
        state, wanted = self._state, min(count - 1, _MOST_HELPERS)
        if wanted == state.wanted_helpers:
            return
        with self._starting:
            for index in range(self._started, wanted):
                state.helpers[index].lock = _new_lock()
                _acquire(state.helpers[index].lock, 0)
                threading.Thread(target=self._serve, args=(index,), name="ti_adstack-helper", daemon=True).start()
                self._started += 1
            state.wanted_helpers = wanted

    def _reset(self) -> None:
        """A forked child has no helpers. The state is cleared in place, since commands keep its address."""
        ctypes.memset(self.address, 0, ctypes.sizeof(self._state))
        self._state.acquire = ctypes.cast(_acquire, ctypes.c_void_p)
        self._state.release = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p)
        self._started = 0

    def _serve(self, index: int) -> None:
        serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32)(self._library["adstack_pool_serve"])
        serve(self.address, index)


@functools.cache
def pool() -> Pool:
    return Pool()
