"""What users are told when a gradient cannot be right, and where in their source."""

import functools
import linecache
import sys
from types import FrameType
from typing import NamedTuple

_LIBRARIES = ("taichi", "ti_adstack", "contextlib", "torch", "jax")


class Location(NamedTuple):
    """A line of the user's source."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def calling_line() -> Location | None:
    """The innermost line on the Python stack that is not ours, Taichi's or a bridged framework's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_library(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else None


@functools.lru_cache(maxsize=1024)  # every write from Python asks
def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def describe(reason: str, where: Location | None, fix: str | None) -> str:
    """The common shape of every error and warning: the place, the reason, the line itself and the remedy."""
    lines = [f'File "{where.file}", line {where.line}: {reason}' if where else reason]
    if where and where.text:
        lines.append(f"    {where.text}")
    if fix:
        lines.append(fix)
    return "\n".join(lines)


class AdstackError(Exception):
    """The base of every error that ti_adstack raises."""

    def __init__(self, reason: str, where: Location | None = None, fix: str | None = None) -> None:
        super().__init__(describe(reason, where, fix))
        self.reason, self.where, self.fix = reason, where, fix


class NotFiniteError(AdstackError):
    """Under `check_finite`, the backward pass made a NaN or an infinity."""


class OptionError(AdstackError, ValueError):
    """An option or argument that makes no sense."""


class UnsupportedError(AdstackError):
    """A construct that the chosen strategy or back end cannot differentiate."""


class BudgetError(AdstackError):
    """The gradient does not fit `memory_budget`."""


class OverwriteError(AdstackError):
    """A value that the gradient needs is gone, or a race leaves it undefined."""


class LimitError(AdstackError):
    """A kernel or launch past a stated limit."""


class SingularError(AdstackError):
    """The equations of a solve do not decide its solution, which so has no gradient."""


class FreezeError(AdstackError):
    """A frozen function does something that a replay could not do in the same way."""


class AdstackWarning(UserWarning):
    """The gradient may not be what the user expects."""
