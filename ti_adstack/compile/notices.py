"""What users are told along the way, short of an error."""

import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Iterator

from ti_adstack.errors import AdstackWarning, Location, describe

_PATIENCE = 2.0  # seconds
_shown: dict = {}


class Warner:
    """Gives each warning once."""

    def __init__(self) -> None:
        self.given: dict[tuple[str, Location | None], None] = {}

    def __call__(self, reason: str, where: Location | None, fix: str | None = None) -> None:
        if (reason, where) not in self.given:
            self.given[reason, where] = None
            file, line = where or ("ti_adstack", 0)
            warnings.warn_explicit(describe(reason, where, fix), AdstackWarning, file, line)


def warn(reason: str, where: Location | None) -> None:
    """Warns of something that may happen at every launch. Python's filters decide how often it is shown."""
    file, line = where or ("ti_adstack", 0)
    warnings.warn_explicit(describe(reason, where, None), AdstackWarning, file, line, registry=_shown)


@functools.lru_cache(maxsize=1)  # one kernel goes through several stages
def _announce(name: str, where: Location) -> None:
    print(f"[ti_adstack] Compiling the gradient of `{name}` ({where}) ...", file=sys.stderr, flush=True)


@contextlib.contextmanager
def compiling(name: str, where: Location) -> Iterator[None]:
    """Prints a notice if the block takes more than a moment."""
    timer = threading.Timer(_PATIENCE, _announce, (name, where))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
