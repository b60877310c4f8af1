"""Keeps other threads away from Taichi while one has it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import taichi as ti
from taichi.lang._ndarray import NdarrayHostAccessor
from taichi.lang.field import SNodeHostAccessor
from taichi.lang.kernel_impl import Kernel

from ti_adstack.host.patches import Patches


@contextlib.contextmanager
def others_wait_for(lock: Any) -> Iterator[None]:
    """Before they launch, open a Tape or touch an element. The caller holds the lock, and the hooks are in place."""

    def in_turn(original: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        with lock:
            return original(*args, **keywords)

    patches = Patches()
    patches.around(Kernel, "__call__", in_turn)
    patches.around(ti.ad.Tape, "__enter__", in_turn)
    for accessor in (SNodeHostAccessor, NdarrayHostAccessor):
        for name in ("getter", "setter"):
            hook = getattr(accessor, name)
            patches.replace(accessor, name, hook.getter(lambda owner, get=hook.fget: in_turn(get, owner)))
    try:
        yield
    finally:
        patches.undo()
