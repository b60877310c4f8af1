"""Keeps models on disk with all that has been compiled from them, so that a later process skips the passes.

Models are written when the process ends, by which time their adjoints exist. One that holds anything particular to its
process is not written.
"""

import array
import atexit
import copyreg
import dataclasses
import io
import pickle
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ti_adstack.capture.lowering import Lowered
from ti_adstack.compile import fingerprint
from ti_adstack.compile.fingerprint import Fingerprint, NotPortableError
from ti_adstack.compile.model import Model
from ti_adstack.compile.runnable import Context, Progress
from ti_adstack.executor import cache
from ti_adstack.executor.availability import has_machine_code
from ti_adstack.host.hidden_fields import stored_factors
from ti_adstack.ir.nodes import Buffer, LoopSource, Param, Value
from ti_adstack.memory.scratch import Scratch
from ti_adstack.memory.spans import Span


class _Open(NamedTuple):
    """A model of this process, with the objects that another process has its own of."""

    key: list[bytes]
    anchors: list[Any]
    model: Model


_open: deque[_Open] = deque(maxlen=1024)


def model_of(lowered: Lowered, repeatable: bool, context: Context) -> Model:
    try:
        key, anchors = _identify(lowered, repeatable, context)
    except (NotPortableError, RecursionError):
        return Model(lowered, repeatable, context)
    entry = cache.read(key)
    model = _Reader(io.BytesIO(entry), anchors).read() if entry else Model(lowered, repeatable, context)
    if _open and _open[0].model.context.scratch is not context.scratch:
        _open.clear()  # of an earlier `ti.init`, whose memory they would keep
    _open.append(_Open(key, anchors, model))
    return model


@atexit.register
def write_all() -> None:
    for key, anchors, model in _open:
        if model.context.progress.has_compiled and not model.leaves_factors:
            file = io.BytesIO()
            try:
                _Writer(file, anchors).write(model)
            except (NotPortableError, pickle.PicklingError, AttributeError, TypeError, RecursionError):
                continue
            cache.write(key, file.getvalue())
            model.context.progress.has_compiled = False


def _identify(lowered: Lowered, repeatable: bool, context: Context) -> tuple[list[bytes], list[Any]]:
    settings = dataclasses.replace(context, scratch=None, progress=None)  # type: ignore[arg-type]
    found = Fingerprint(lowered, repeatable, settings, _processor() if context.device.is_cpu else None)
    # How such a kernel is compiled depends on the kernels before it.
    if any(stored_factors().holds(anchor) for anchor in found.anchors):
        raise NotPortableError
    return [fingerprint.of_compiler(), found.digest], [lowered, context.scratch, context.progress, *found.anchors]


def _processor() -> Any:
    if not has_machine_code():
        return None
    from ti_adstack.executor import jit  # llvmlite is slow to load, and a GPU does without it

    return jit.target()


def _anchor(position: int) -> Any:
    """Stands in a pickle for the function that a `_Reader` finds its anchors with."""
    raise NotPortableError


def _constant(module: str, name: str, position: int | None) -> Any:
    value = getattr(__import__(module, fromlist=[name]), name)
    return value if position is None else value[position]


def _constants() -> dict[int, tuple]:
    """The buffers and parameters that all programs share, such as the seeds, by id."""
    found: dict[int, tuple] = {}
    for module in [module for name, module in sys.modules.items() if name.startswith("ti_adstack.passes")]:
        for name, value in vars(module).items():
            for position, member in enumerate(value) if isinstance(value, tuple) else [(None, value)]:
                if isinstance(member, (Buffer, Param)):
                    found[id(member)] = module.__name__, name, position
    return found


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, anchors: Sequence[Any]) -> None:
        self._positions = {id(anchor): position for position, anchor in enumerate(anchors)}
        self._constants = _constants()
        self._values: list[Value] = []
        shared = (Buffer, Param, LoopSource, Lowered, Scratch, Progress, Span, array.array)
        self.dispatch_table = {**copyreg.dispatch_table, **dict.fromkeys(shared, self._shared), Value: self._value}
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def write(self, model: Model) -> None:
        """Values are linked to their operations afterwards, or a long chain of them would be a deep recursion."""
        self.dump(model)
        while values := self._values:
            self._values = []
            self.dump([(value, value.op) for value in values])
        self.dump(None)

    def _value(self, value: Value) -> tuple:
        self._values.append(value)
        return _value, (value.type, value.depth, value.name, value.index, value.is_param)

    def _shared(self, thing: Any) -> Any:
        if id(thing) in self._positions:
            return _anchor, (self._positions[id(thing)],)
        if id(thing) in self._constants:
            return _constant, self._constants[id(thing)]
        if isinstance(thing, Param) or (isinstance(thing, Buffer) and not _is_bound_to_memory(thing)):
            return thing.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        raise NotPortableError(thing)


def _is_bound_to_memory(buffer: Buffer) -> bool:
    """Whether it is the user's own buffer, and not a back end's view that has one for its handle."""
    return buffer.is_users and not isinstance(buffer.handle, Buffer)


def _value(type: Any, depth: int, name: str | None, index: int, is_param: bool) -> Value:
    value = Value(type, depth, name)
    value.index, value.is_param = index, is_param
    return value


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, anchors: Sequence[Any]) -> None:
        super().__init__(file)
        self._anchors = anchors

    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        return (
            self._anchors.__getitem__ if (module, name) == (__name__, "_anchor") else super().find_class(module, name)
        )

    def read(self) -> Model:
        model = self.load()
        while links := self.load():
            for value, op in links:
                value.op = op
        return model
