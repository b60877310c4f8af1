"""A user's kernel with its template arguments filled in."""

import copy
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable
from typing import Any

from ti_adstack.backends.interface import Memory
from ti_adstack.capture.lowering import lower
from ti_adstack.capture.miscompiled import caches_an_element_twice
from ti_adstack.capture.trace import Trace
from ti_adstack.errors import AdstackError, OptionError
from ti_adstack.host import arrays, frontend, kernels, state
from ti_adstack.host.launching import ForwardLauncher
from ti_adstack.ir.nodes import Buffer, Param, written_buffers
from ti_adstack.ir.types import Type
from ti_adstack.options import Options
from ti_adstack.runtime import notices
from ti_adstack.runtime.model import Model
from ti_adstack.runtime.runnable import Context
from ti_adstack.runtime.scratch import Arena

Arrays = dict[Buffer, arrays.Array]


class Instance:
    def __init__(self, kernel: Any, compiled: Any, options: Options | None, arena: Arena, seen: Trace | None) -> None:
        """With no `options` the gradient is Taichi's own, and the kernel is only watched for what it overwrites."""
        self.kernel, self.arena = kernel, arena
        self.launch_stock = ForwardLauncher(kernel, compiled, not (seen and caches_an_element_twice(seen)))
        self.is_ours, self.options, self.device = options is not None, options or Options(), state.device()
        self.name, self.where = kernel.func.__name__, kernels.location_of(kernel)
        self.warn = notices.Warner()
        self.trace: Trace | None = None
        self.failure: AdstackError | None = None
        self.is_plain = False  # known to need nothing but Taichi's own launch, outside a Tape
        self.has_run = False
        self.takes_arrays = kernels.may_take_arrays(kernel)
        self.pending: OrderedDict[Hashable, Any] = OrderedDict()  # launches that wait for a bare `grad`
        self._seen, self._models = seen, dict[tuple, Model | AdstackError]()

    def capture(self, args: tuple) -> Trace:
        if self.failure:
            raise copy.copy(self.failure) from self.failure.__cause__
        if self.trace is None:
            try:
                self.trace = frontend.capture(self.kernel, args, self._seen)
            except Exception as error:
                self.failure = _as_ours(error, self)
                return self.capture(args)
        return self.trace

    def bind(self, args: tuple) -> tuple[dict[Any, Any], Arrays]:
        """The number of each parameter, and the memory of each array."""
        trace = self.trace or self.capture(args)
        bindings: dict[Any, Any] = {}
        for param, get, convert in self._scalars:
            try:
                bindings[param] = convert(get(args))
            except (TypeError, LookupError) as error:
                reason = f"argument `{param.name}` of `{self.name}` must be an {param.type}: {error}."
                raise OptionError(reason, kernels.calling_line()) from None
        found = {}
        for buffer, get in trace.arrays.items():
            array = found[buffer] = arrays.describe(get(args), self.device.is_cpu)
            bindings[buffer] = Memory(array.owner, array.start)
            bindings.update(pair for pair in zip(buffer.shape, array.shape, strict=True) if isinstance(pair[0], Param))
        return bindings, found

    def model(self, found: Arrays, repeatable: bool) -> Model:
        key: tuple = (repeatable or self.options.deterministic, True)
        if found:
            key = (key[0], all(array.is_direct for array in found.values()), *_aliases(found))
        model = self._models.get(key)
        if model is None:
            model = self._models[key] = self._analyse(*key)
        if isinstance(model, AdstackError):
            raise copy.copy(model) from model.__cause__
        return model

    def may_write(self, field: Buffer) -> bool:
        if self.trace is None or self.trace.refusal:
            return True
        return field in self.trace.fields and field in self._written

    @functools.cached_property
    def _written(self) -> Container[Buffer]:
        assert self.trace
        return written_buffers(lower(self.trace).program.body)

    def _analyse(self, repeatable: bool, is_direct: bool, *aliases: tuple[Buffer, Buffer]) -> Model | AdstackError:
        assert self.trace
        context = Context(self.options, self.device, self.arena, self.trace.check_bounds, is_direct)
        if any(field.handle.tree.destroyed for field in self.trace.fields):
            return AdstackError(f"`{self.name}` uses a field whose SNode tree was destroyed.", self.where)
        try:
            with notices.compiling(self.name, self.where):
                return Model(self.trace, dict(aliases), repeatable, context)
        except Exception as error:
            return _as_ours(error, self)

    @functools.cached_property
    def _scalars(self) -> list[tuple[Param, Callable[[tuple], Any], Callable[[Any], Any]]]:
        assert self.trace
        return [(param, get, _converter(param.type)) for param, get in self.trace.scalars.items()]


def _converter(type: Type) -> Callable[[Any], Any]:
    if type.is_float:
        return lambda value: float(+value)
    low, high = type.range
    return lambda value: (operator.index(value) - low) % (high - low + 1) + low


def _aliases(found: Arrays) -> list[tuple[Buffer, Buffer]]:
    """Arrays that were passed more than once, each with the first of its names."""
    first: dict[tuple, Buffer] = {}
    pairs = []
    for buffer, array in found.items():
        original = first.setdefault((array.key, buffer.grad and id(array.owner)), buffer)
        if original is not buffer:
            pairs += [(buffer, original), *([(buffer.grad, original.grad)] if buffer.grad and original.grad else [])]
    return pairs


def _as_ours(error: Exception, instance: Instance) -> AdstackError:
    """A fault of the compiler must not stop a forward launch, so it is kept until a gradient is asked for."""
    if isinstance(error, AdstackError):
        return error.with_traceback(None)  # whose frames would keep the user's arrays alive
    failure = AdstackError(
        f"internal error while analysing `{instance.name}`: {error!r}.", instance.where, "Please report this kernel."
    )
    failure.__cause__ = error
    return failure
