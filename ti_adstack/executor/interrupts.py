"""Ctrl-C can raise between any two calls, also in the code that clears up after an exception."""

import contextlib
import traceback
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def run_and_clean_up(run: Callable[[], T], clean_up: Callable[[], object]) -> T:
    """As `try` and `finally`, but an interrupt in `clean_up` waits until that has been begun again and finished."""
    try:
        return run()
    finally:
        interrupt = None
        while True:
            try:
                clean_up()
                break
            except (KeyboardInterrupt, SystemExit) as error:
                interrupt = error
        if interrupt:
            raise interrupt


def finish_context_managers(interrupt: BaseException) -> None:
    """One that was interrupted at its edge would clean up only when the traceback is dropped, in some later step."""
    for frame, _ in traceback.walk_tb(interrupt.__traceback__):
        if frame.f_globals is vars(contextlib):
            frame.clear()
