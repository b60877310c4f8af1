"""Lines of Python, and the names in them. Whatever comes from the user's program stays text."""

import builtins
import contextlib
import keyword
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from ti_adstack.errors import LimitError, Location

# Taichi wraps very long lines, which would turn the tail of a comment or a string into code.
_LONGEST_NAME, _LONGEST_QUOTE, _LONGEST_STRING = 40, 200, 60
_DEEPEST_INDENT = 99  # that Python can parse


class Names:
    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = {*reserved, *keyword.kwlist, *dir(builtins)}
        self._counts: Counter[str] = Counter()

    def fresh(self, wish: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wish)[:_LONGEST_NAME].strip("_")
        name = stem = stem if stem[:1].isalpha() else f"v{stem}"
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


class Listing:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.where: Location | None = None  # what the next statement comes from
        self._quoted: Location | None = None
        self._indent = "    "

    def add(self, statement: str) -> None:
        if self.where and self.where != self._quoted:
            self._quoted = self.where
            quote = f"{str(self.where)[-_LONGEST_QUOTE:]}: {self.where.text[:_LONGEST_QUOTE]}"
            self.lines.append(f"{self._indent}# {''.join(c if c.isprintable() else ' ' for c in quote)}".rstrip())
        self.lines.append(self._indent + statement)

    @contextlib.contextmanager
    def block(self, heading: str, remark: str = "") -> Iterator[None]:
        self.add(f"{heading}:  # {remark}" if remark else f"{heading}:")
        outer, length = self._indent, len(self.lines)
        self._indent += "    "
        if len(self._indent) > 4 * _DEEPEST_INDENT:
            raise LimitError(
                f"this is nested more than {_DEEPEST_INDENT} blocks deep in the generated kernel.",
                self.where,
                "Flatten the nest, for instance with ti.ndrange or ti.select.",
            )
        yield
        if len(self.lines) == length:
            self.lines.append(f"{self._indent}pass")
        self._indent = outer


def string_literals(text: str) -> list[str]:
    """`text`, in pieces that each fit a line."""
    return [repr(text[start : start + _LONGEST_STRING]) for start in range(0, len(text), _LONGEST_STRING)]
