"""Keeps other threads away from Taichi while one has it."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import taichi as ti
from taichi.lang._ndarray import NdarrayHostAccessor
from taichi.lang.field import SNodeHostAccessor

from ti_adstack.host.patches import Patches

# Held for each launch, each compilation and each call from PyTorch or JAX. With one lock, no order can go wrong.
ONE_AT_A_TIME = threading.RLock()

if sys.platform != "win32":  # a child would wait for ever for a thread that it does not have
    os.register_at_fork(
        before=ONE_AT_A_TIME.acquire, after_in_parent=ONE_AT_A_TIME.release, after_in_child=ONE_AT_A_TIME.release
    )


@contextlib.contextmanager
def others_wait() -> Iterator[None]:
    """Also before they open a Tape or touch an element. The caller holds the lock, and the hooks are in place."""

    def in_turn(original: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        with ONE_AT_A_TIME:
            return original(*args, **keywords)

    patches = Patches()
    patches.around(ti.ad.Tape, "__enter__", in_turn)
    for accessor in (SNodeHostAccessor, NdarrayHostAccessor):
        for name in ("getter", "setter"):
            hook = getattr(accessor, name)
            patches.replace(accessor, name, hook.getter(lambda owner, get=hook.fget: in_turn(get, owner)))
    try:
        yield
    finally:
        patches.undo()
