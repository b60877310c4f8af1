"""Status words that stay on a GPU, since every look at one makes the host wait for the device.

Under a Tape they are read once, when it ends. Elsewhere they are read after each launch, or list of launches.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import taichi as ti

from ti_adstack.host import arrays, contents, state, storage
from ti_adstack.ir.types import I32
from ti_adstack.memory.spans import Span

_PAGE = 1024  # words

Fail = Callable[[int], None]  # given a word that is not zero


class StatusWords:
    """A word for each compiled program that has checks."""

    def __init__(self) -> None:
        self._pages: list[tuple[arrays.OwnNdarray, list[Fail]]] = []
        self._may_be_set = False
        self.waiting = 0  # how many backward passes are running

    def add(self, fail: Fail) -> Span:
        if not self._pages or len(self._pages[-1][1]) == _PAGE:
            self._pages.append((arrays.OwnNdarray(I32, _PAGE), []))
        page, fails = self._pages[-1]
        fails.append(fail)
        return Span(page, 0, len(fails) - 1)

    def after_launch(self) -> None:
        self._may_be_set = True
        self.check()

    def check(self, has_failed: bool = False) -> None:
        """Unless a Tape is still at work. After an exception faults are dropped, or a later launch would raise them."""
        if self._may_be_set and not self.waiting and state.runtime().target_tape is None:
            found = self._take()
            for fail, word in () if has_failed else found:
                fail(word)

    def _take(self) -> list[tuple[Fail, int]]:
        """Those that are set. They are zero afterwards."""
        found: list[tuple[Fail, int]] = []
        for page, fails in self._pages:
            if _any_is_set(page, len(fails)):
                words = np.zeros(_PAGE, np.int32)
                contents.export(page, words)
                _clear(page)
                found += [(fail, word) for fail, word in zip(fails, words.tolist(), strict=False) if word]
        self._may_be_set = False
        return found


def words() -> StatusWords:
    """Those of Taichi's current program."""
    known = vars(state.runtime())
    return known.get("adstack_status") or known.setdefault("adstack_status", StatusWords())


@contextlib.contextmanager
def read_afterwards() -> Iterator[None]:
    status, has_failed = words(), True
    status.waiting += 1
    try:
        yield
        has_failed = False
    finally:
        status.waiting -= 1
        status.check(has_failed)


@storage.launcher
def _any_is_set(page: storage.Array, count: storage.Int) -> storage.Int:
    bits = 0
    ti.loop_config(serialize=True)
    for k in range(count):
        bits |= page[k]
    return bits


@storage.launcher
def _clear(page: storage.Array):
    for k in range(_PAGE):
        page[k] = 0
