"""What the functions of both frameworks have in common: which bridge serves them, and how they are copied and saved."""

import pickle
import sys
import uuid
import weakref
from typing import Any

from ti_adstack.errors import AdstackError, calling_line
from ti_adstack.interop.kernel import BridgedKernel
from ti_adstack.interop.operations import Bridge
from ti_adstack.interop.simulation import BridgedSimulation

by_handle: "weakref.WeakValueDictionary[str, BridgedFunction]" = weakref.WeakValueDictionary()
_saved: list["BridgedFunction"] = []  # those that only this process can load


class BridgedFunction:
    """The base of `TorchFunction` and `JaxFunction`. It has no state of its own, so a copy is the function itself."""

    def __init__(self, function: Any, inputs: Any = None, outputs: Any = None) -> None:
        is_kernel = inputs is None and outputs is None
        self.bridge: Bridge = BridgedKernel(function) if is_kernel else BridgedSimulation(function, inputs, outputs)
        self.handle, self._function = uuid.uuid4().hex, function
        self.__name__, self.__doc__ = self.bridge.name, getattr(function, "__doc__", None)
        by_handle[self.handle] = self

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.__name__}>"

    def __deepcopy__(self, memo: dict) -> "BridgedFunction":
        return self

    def __copy__(self) -> "BridgedFunction":
        return self

    def __reduce__(self) -> tuple:
        """Like a Python function, it is saved by name: its kernel, or its function and fields, as global variables."""
        names = self._names()
        if names is None and self not in _saved:
            _saved.append(self)
        return _load, (type(self), self.handle, self.__name__, names)

    def _names(self) -> tuple | None:
        module = sys.modules.get(getattr(self._function, "__module__", None) or "")
        known = {id(value): name for name, value in vars(module).items()} if module else {}
        bridge = self.bridge
        ports: tuple = (bridge.inputs, bridge.outputs) if isinstance(bridge, BridgedSimulation) else ()
        if not module or any(id(value) not in known for listed in ([self._function], *ports) for value in listed):
            return None
        return module.__name__, known[id(self._function)], *[[known[id(port)] for port in listed] for listed in ports]


def _load(kind: type, handle: str, name: str, names: tuple | None) -> Any:
    if handle in by_handle:
        return by_handle[handle]
    if names is None:
        return _Missing(name)
    module, function, *ports = names
    try:
        __import__(module)
        found = vars(sys.modules[module])
        arguments = [found[function], *([found[port] for port in listed] for listed in ports)]
    except KeyError as error:
        raise pickle.UnpicklingError(f"`{name}` needs the variable {error} of the module {module}.") from None
    return kind(*arguments)


class _Missing:
    """Stands for a function that another process saved, so that the rest of a saved module can load."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        reason = f"`{self._name}` was saved by another process, where its kernel or fields were not global variables."
        raise AdstackError(reason, calling_line(), "Make the function again, and assign it to the loaded module.")
