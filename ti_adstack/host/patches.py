"""Replaces attributes of Taichi's modules and classes, and puts them back exactly."""

import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._originals: list[tuple[Any, str, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._originals)

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        self._originals.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, replacement)

    def around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper(original, *args)` is called in place of the function or method."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **keywords: Any) -> Any:
            return wrapper(original, *args, **keywords)

        self.replace(owner, name, staticmethod(wrapped) if isinstance(vars(owner)[name], staticmethod) else wrapped)

    def undo(self) -> None:
        while self._originals:
            owner, name, original = self._originals[-1]
            if original is not _ABSENT:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)
            self._originals.pop()  # last, so that a second call finishes what Ctrl-C cut short
