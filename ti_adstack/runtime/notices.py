"""What users are told along the way, short of an error."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator

from ti_adstack.errors import AdstackWarning, Location, describe

_PATIENCE = 3.0  # seconds


class Warner:
    """Gives each warning once."""

    def __init__(self) -> None:
        self.given: dict[tuple[str, Location | None], None] = {}

    def __call__(self, reason: str, where: Location | None, fix: str | None = None) -> None:
        if (reason, where) not in self.given:
            self.given[reason, where] = None
            file, line = where or ("ti_adstack", 0)
            warnings.warn_explicit(describe(reason, where, fix), AdstackWarning, file, line)


@contextlib.contextmanager
def compiling(name: str, where: Location) -> Iterator[None]:
    message = f"[ti_adstack] Compiling the gradient of `{name}` ({where}) ..."
    timer = threading.Timer(_PATIENCE, lambda: print(message, file=sys.stderr, flush=True))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
