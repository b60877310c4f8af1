"""The Python variables that a function can be seen to use, so that a frozen one notices when they change."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_MOST_ENTRIES = 64  # of a list or a dict that is compared entry by entry
_MOST_VARIABLES = 4096
_LIBRARIES = ("taichi", "ti_adstack", "numpy", "torch")
_UNSET = object()


class Variables:
    """Globals, closure variables and attributes that its code names, and those of the functions that it may call."""

    def __init__(self, function: Callable[..., Any], args: Iterable[Any]) -> None:
        self._readers: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set()
        self._owners: list[tuple[Any, set[str]]] = []  # with the names that are watched already
        self._pending = [function, *args]
        while self._pending and len(self._readers) < _MOST_VARIABLES:
            while self._pending:
                self._visit(self._pending.pop())
            for owner, watched in self._owners:
                for name in self._names - watched:
                    self._watch_attribute(owner, name)
                watched |= self._names
        self._values = [read() for read in self._readers]

    def forget_changed(self) -> None:
        """After a run. What the function changes itself, such as a count of its calls, is for a second run to judge."""
        kept = [pair for pair in zip(self._readers, self._values, strict=True) if _are_same(pair[1], pair[0]())]
        self._readers, self._values = [read for read, _ in kept], [value for _, value in kept]

    def have_changed(self) -> bool:
        return not all(map(_are_same, self._values, (read() for read in self._readers)))

    def _watch(self, read: Callable[[], Any]) -> None:
        self._readers.append(read)
        self._pending.append(read())

    def _watch_attribute(self, owner: Any, name: str) -> None:
        if name in vars(owner):
            self._watch(functools.partial(vars(owner).get, name, _UNSET))
        elif inspect.getattr_static(owner, name, _UNSET) is not _UNSET:
            self._watch(functools.partial(inspect.getattr_static, owner, name, _UNSET))

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, types.MethodType):
            self._pending += [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            self._pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, (property, staticmethod, classmethod)):
            self._pending.append(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, (list, tuple, dict)) and len(value) <= _MOST_ENTRIES:
            self._pending += _entries(value)
            if not isinstance(value, tuple):
                self._readers.append(functools.partial(_entries, value))
        elif hasattr(value, "__wrapped__") and not hasattr(value, "_primal"):
            self._pending.append(value.__wrapped__)
        elif hasattr(value, "__dict__") and not _is_from_library(value):
            self._owners.append((value, set()))
            self._names.add("__call__")

    def _visit_function(self, function: types.FunctionType) -> None:
        if hasattr(function, "_is_wrapped_kernel") or hasattr(function, "_is_taichi_function"):
            return  # Taichi has compiled their variables in
        for cell in function.__closure__ or ():
            self._watch(functools.partial(_contents, cell))
        if not _is_from_library(function):
            names = set(_names(function.__code__))
            self._names |= names
            for name in names & function.__globals__.keys():
                self._watch(functools.partial(function.__globals__.get, name, _UNSET))


def _is_from_library(value: Any) -> bool:
    module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(module).partition(".")[0] in _LIBRARIES


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


class _Entries(tuple):
    pass


def _entries(container: Any) -> _Entries:
    return _Entries((*container, *container.values()) if isinstance(container, dict) else container)


def _are_same(old: Any, new: Any) -> bool:
    if isinstance(old, _Entries):
        return len(old) == len(new) and all(map(_are_same, old, new))
    return old is new or (type(old) is type(new) and type(old) in (int, float, str) and old == new)
