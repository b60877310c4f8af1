"""The options of `install` and `differentiable`, checked when they are given."""

import dataclasses
import decimal
import difflib
import numbers
import re
from collections.abc import Mapping
from typing import Any

from ti_adstack.errors import OptionError

STRATEGIES = ("auto", "recompute", "stack", "checkpoint", "native")
BACKENDS = ("auto", "llvm", "taichi")
FORWARDS = ("auto", "always", "taichi")
DEFAULT_BUDGET = 256 * 2**20

_SIZE = re.compile(r"\s*(\d[\d_]*\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:([kmgt])(i?)b?|b|bytes?)?\s*", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Options:
    strategy: str = "auto"
    backend: str = "auto"
    forward: str = "auto"
    memory_budget: int | None = None  # None: DEFAULT_BUDGET, exceeded only where nothing smaller would do
    deterministic: bool = False
    check_finite: bool = False
    check_races: bool = False

    @property
    def budget(self) -> int:
        return DEFAULT_BUDGET if self.memory_budget is None else self.memory_budget


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's keywords as fields of `Options`."""
    names = [field.name for field in dataclasses.fields(Options)]
    for name in given:
        _require_choice("option", name, names)
    result = dict(given)
    for name, choices in (("strategy", STRATEGIES), ("backend", BACKENDS), ("forward", FORWARDS)):
        if name in given:
            _require_choice(name, given[name], list(choices))
    for name in ("deterministic", "check_finite", "check_races"):
        if given.get(name, False) not in (True, False):
            raise OptionError(f"{name} must be True or False, not {given[name]!r}.")
    if given.get("memory_budget") is not None:
        result["memory_budget"] = parse_size(given["memory_budget"])
    return result


def _require_choice(what: str, value: object, choices: list[str]) -> None:
    if value not in choices:
        guesses = difflib.get_close_matches(str(value).lower(), choices, n=1)
        hint = f" Did you mean {guesses[0]!r}?" if guesses else ""
        raise OptionError(f"Unknown {what} {value!r}.{hint} The choices are: {', '.join(choices)}.")


def parse_size(size: object) -> int:
    """Bytes, from a number or from text such as `512MB` (powers of 1000) or `0.5 GiB` (powers of 1024)."""
    count: Any = 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        digits, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = float(digits.replace("_", "")) * (1024 if binary else 1000) ** power
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = size
    if not 1 <= count < 2**63:
        shown = f"{decimal.Decimal(size):.1e}" if isinstance(size, int) and abs(size) >= 2**63 else repr(size)
        raise OptionError(
            f"memory_budget={shown} is not a size.",
            fix="Give a positive number of bytes, or text such as '512MB', '512 mb' or '0.5GiB'. "
            "The units are B, KB, MB, GB, TB, KiB, MiB, GiB and TiB.",
        )
    return round(count if isinstance(count, int) else float(count))


def format_size(count: int) -> str:
    for power, unit in ((3, "GB"), (2, "MB"), (1, "KB")):
        if count >= 1000**power:
            return f"{count / 1000**power:.1f} {unit}"
    return f"{count} B"
