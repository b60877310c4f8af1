"""The process-wide thread pool that parallel launches share. csrc/pool.cpp hands out the work."""

import ctypes
import functools
import os
import queue
import threading

from ti_adstack.executor import jit


class _State(ctypes.Structure):
    """`Pool` in csrc/pool.cpp."""

    _fields_ = (("serving", ctypes.c_uint32), ("announcements", ctypes.c_uint32), ("rest", ctypes.c_uint64 * 31))


class Pool:
    """Generated code calls `run_address` as `void (i8* address, void (i8*, i32)* task, i8* env, i32 slots)`."""

    def __init__(self) -> None:
        self._library = jit.load_helper("pool", ("adstack_pool_run", "adstack_pool_serve"))
        self._state = _State()
        self.address = ctypes.addressof(self._state)
        self.run_address: int = self._library["adstack_pool_run"]
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def wake(self, helpers: int) -> None:
        """Gets `helpers` threads ready for a launch that is about to start. It does not wait for them."""
        state = self._state
        state.announcements += 1
        if state.serving >= helpers:
            return
        while len(self._threads) < helpers:
            thread = threading.Thread(target=self._serve, name="ti_adstack-helper", daemon=True)
            self._threads.append(thread)
            thread.start()
        for _ in range(helpers - state.serving - self._wakeups.qsize()):
            self._wakeups.put(None)

    def _reset(self) -> None:
        """A forked child has no helpers. The state is cleared in place, since launchers keep its address."""
        ctypes.memset(self.address, 0, ctypes.sizeof(self._state))
        self._threads: list[threading.Thread] = []
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def _serve(self) -> None:
        serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library["adstack_pool_serve"])
        while True:
            self._wakeups.get()
            serve(self.address)


@functools.cache
def pool() -> Pool:
    return Pool()
