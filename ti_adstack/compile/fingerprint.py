"""Tells whether a kernel, in another process, is the same program on memory of the same form."""

import dataclasses
import enum
import functools
import hashlib
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from ti_adstack.errors import Location
from ti_adstack.host.fields import FieldHandle, Tree
from ti_adstack.ir.nodes import Buffer, Const, LoopSource, Op, Param, Region, Value
from ti_adstack.ir.types import Type

_PACKAGE = Path(__file__).parents[1]


class NotPortableError(Exception):
    """A model holds something that means nothing in another process."""


@functools.cache
def of_compiler() -> bytes:
    files = sorted(path for pattern in ("*.py", "*.bc") for path in _PACKAGE.rglob(pattern))
    stamps = [(str(path), (status := path.stat()).st_size, status.st_mtime_ns) for path in files]
    return hashlib.sha256(repr((stamps, sys.version, metadata.version("llvmlite"))).encode()).digest()


class Fingerprint:
    """A digest of some IR, plain values, or dataclasses of those."""

    def __init__(self, *things: Any) -> None:
        """They are IR, plain values, or dataclasses of those."""
        self.anchors: list[Any] = []  # the buffers, parameters and loop sources, which each process has its own of
        self._numbers: dict[Any, int] = {}
        self.digest = hashlib.sha256(repr(self._describe(things)).encode()).digest()

    def _describe(self, thing: Any) -> Any:
        if thing is None or isinstance(thing, (int, float, str, enum.Enum, Type, Location)):
            return thing
        if isinstance(thing, Const):
            return thing.type, thing.value
        if isinstance(thing, (list, tuple)):
            return [self._describe(part) for part in thing]
        if isinstance(thing, (dict, frozenset)):
            return self._describe(list(thing.items()) if isinstance(thing, dict) else sorted(thing))
        if isinstance(thing, (Value, Buffer, LoopSource, Tree)):
            if thing in self._numbers:
                return self._numbers[thing]
            self._numbers[thing] = len(self._numbers)
            if isinstance(thing, (Param, Buffer, LoopSource)):
                self.anchors.append(thing)
        return type(thing).__name__, self._describe(_contents(thing))


def _contents(thing: Any) -> list[Any]:
    if isinstance(thing, Value):
        return [thing.type, thing.name]
    if isinstance(thing, Region):
        return [thing.params, thing.ops, thing.yields]
    if isinstance(thing, FieldHandle):
        return [thing.tree, thing.byte_offset, thing.offsets]
    if isinstance(thing, Tree):
        return []
    if not dataclasses.is_dataclass(thing):
        raise NotPortableError(thing)
    names = [
        field.name for field in dataclasses.fields(thing) if not (field.name == "key" and isinstance(thing, LoopSource))
    ]
    names += ["args", "results", "regions", "where"] if isinstance(thing, Op) else []
    return [getattr(thing, name) for name in names]
