"""What one check of one program comes to."""

import textwrap
from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    status: str  # "passed", "refused", "discarded" or "failed"
    kind: str = ""  # Stays the same while a case is shrunk.
    detail: str = ""

    def __str__(self):
        return ": ".join(part for part in (self.status, self.kind, self.detail) if part)


def raised(status, error):
    return Outcome(status, type(error).__name__, textwrap.shorten(str(error), 1000))
