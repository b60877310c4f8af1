"""The Python variables that a function can be seen to use, so that a frozen one notices when they change."""

import collections
import dis
import functools
import inspect
import io
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import taichi as ti

_MOST_ENTRIES = 16_384  # of a container that is compared entry by entry
_MOST_FOLLOWED = 64  # of those entries, apart from numbers and strings
_MOST_BYTES = 4 * 2**20  # of an array whose contents are compared
_MOST_VARIABLES = 4096
_LIBRARIES = ("taichi", "ti_adstack", "numpy", "torch")
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_PLAIN = (int, float, str, bytes)
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_UNSET = object()


class _Variable(NamedTuple):
    name: str  # by which the code reaches it
    read: Callable[[], Any]
    owner: Any = None  # if it is the contents of an array or the state of a generator


class Variables:
    """Globals, closure variables and attributes that its code names, and those of the functions that it may call."""

    def __init__(self, function: Callable[..., Any], args: Iterable[Any]) -> None:
        self.is_complete = True  # nothing that it reaches is too large to compare
        self.running: str | None = None  # the name of one that moves on with every call, and may decide a later one
        self._variables: list[_Variable] = []
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set()
        self._loads = collections.Counter[str]()
        self._owners: list[tuple[Any, set[str]]] = []  # with the names that are watched already
        self._pending = [("an argument", value) for value in (function, *args)]
        while self._pending and len(self._variables) < _MOST_VARIABLES:
            while self._pending:
                self._visit(*self._pending.pop())
            for owner, watched in self._owners:
                for name in self._names - watched:
                    self._watch_attribute(owner, name)
                watched |= self._names
        if "random" in self._names:
            self._visit("np.random", np.random.random.__self__)  # type: ignore[attr-defined]
        self._values = [variable.read() for variable in self._variables]

    def reaches(self, value: Any) -> bool:
        return id(value) in self._seen

    def settle(self, passed: Sequence[Any]) -> None:
        """After a run. Kernels read the arrays that were `passed` to them afresh, so those may change.

        So may what the function changes itself and uses nowhere else, such as a count of its calls.
        """
        kept, live = [], {id(whole) for array in passed for whole in (array, base_of(array))}
        for variable, value in zip(self._variables, self._values, strict=True):
            if id(variable.owner) in live:
                continue
            is_generator = isinstance(variable.owner, _GENERATORS)
            if not _are_same(value, variable.read()):
                self.running = variable.name if is_generator or self._loads[variable.name] > 1 else self.running
            elif not is_generator:  # one that the run left alone is unused, or is seeded by the function
                kept.append((variable, value))
        self._variables, self._values = [variable for variable, _ in kept], [value for _, value in kept]

    def have_changed(self) -> bool:
        return not all(map(_are_same, self._values, (variable.read() for variable in self._variables)))

    def _watch(self, name: str, read: Callable[[], Any]) -> None:
        self._variables.append(_Variable(name, read))
        self._pending.append((name, read()))

    def _watch_attribute(self, owner: Any, name: str) -> None:
        if name in getattr(owner, "__dict__", ()):
            self._watch(name, functools.partial(vars(owner).get, name, _UNSET))
        elif isinstance(found := inspect.getattr_static(owner, name, _UNSET), types.MemberDescriptorType):
            self._watch(name, functools.partial(getattr, owner, name, _UNSET))
        elif found is not _UNSET:
            self._watch(name, functools.partial(inspect.getattr_static, owner, name, _UNSET))

    def _visit(self, name: str, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)], inside = value, list[Any]()
        if isinstance(value, (Iterator, random.SystemRandom)) and not isinstance(value, io.IOBase):
            self.running = name
        elif isinstance(value, _GENERATORS):
            self._variables.append(_Variable(name, functools.partial(pickle.dumps, value), value))
        elif read := self._contents(value):
            self._variables.append(_Variable(name, read, value))
        elif isinstance(value, (types.MethodType, types.BuiltinMethodType)):
            inside = [getattr(value, "__func__", None), value.__self__]
        elif isinstance(value, functools.partial):
            inside = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, (property, staticmethod, classmethod)):
            inside = [value.fget if isinstance(value, property) else value.__func__]
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, _CONTAINERS) and len(value) > _MOST_ENTRIES:
            self.is_complete = False
        elif isinstance(value, _CONTAINERS):
            inside = [entry for entry in _entries(value) if type(entry) not in _PLAIN]
            self.is_complete &= len(inside) <= _MOST_FOLLOWED
            inside = inside[:_MOST_FOLLOWED]
            self._variables.append(_Variable(name, functools.partial(_entries, value)))
        elif isinstance(value, (ti.Matrix, ti.Struct)):
            inside = [value.entries]
        elif hasattr(value, "__wrapped__") and not hasattr(value, "_primal"):
            inside = [value.__wrapped__]
        elif (hasattr(value, "__dict__") or hasattr(value, "__slots__")) and not _is_from_library(value):
            self._owners.append((value, set()))
            self._names.add("__call__")
        self._pending += [(name, entry) for entry in inside]

    def _contents(self, value: Any) -> Callable[[], Any] | None:
        """What reads those of a numpy array or a tensor."""
        is_tensor = _is_from_library(type(value)) and hasattr(value, "data_ptr")
        if not (is_tensor or isinstance(value, np.ndarray)):
            return None
        if value.nbytes > _MOST_BYTES or (is_tensor and value.device.type != "cpu"):
            self.is_complete = False
            return None
        return (lambda: value.detach().double().numpy().tobytes()) if is_tensor else value.tobytes

    def _visit_function(self, function: types.FunctionType) -> None:
        if hasattr(function, "_is_wrapped_kernel") or hasattr(function, "_is_taichi_function"):
            return  # Taichi has compiled their variables in
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._watch(name, functools.partial(_cell_contents, cell))
        if _is_from_library(function) or str(function.__module__).partition(".")[0] in sys.stdlib_module_names:
            return
        self._pending += [("a default", x) for x in (function.__defaults__, function.__kwdefaults__)]
        names, loads = _names_in(function.__code__)
        self._names |= names
        self._loads.update(loads)
        for name in names & function.__globals__.keys():
            self._watch(name, functools.partial(function.__globals__.get, name, _UNSET))


def _is_from_library(value: Any) -> bool:
    module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(module).partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], tuple[str, ...]]:
    """Those of globals and attributes, with the strings that `getattr` may take. Then the name of each load."""
    names, loads = set(code.co_names), [op.argval for op in dis.get_instructions(code) if op.opname in _LOADS]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _names_in(constant)[0]
            loads += _names_in(constant)[1]
        elif isinstance(constant, str) and "getattr" in names:
            names.add(constant)
    return frozenset(names), tuple(loads)


def base_of(array: Any) -> Any:
    """What a numpy array or a tensor is a view of, or itself."""
    base = array.base if isinstance(array, np.ndarray) else array._base
    return array if base is None else base


def _cell_contents(cell: types.CellType) -> Any:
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
        return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(_are_same, old, new)))
    return old is new or (type(old) is type(new) and type(old) in _PLAIN and old == new)
