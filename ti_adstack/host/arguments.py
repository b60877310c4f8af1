"""The arguments of a call: what a kernel sees of them, and when two calls are the same launch."""

import copy
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import taichi as ti
from taichi.lang.argpack import ArgPack, ArgPackType
from taichi.lang.kernel_impl import TaichiCallableTemplateMapper
from taichi.lang.matrix import MatrixType
from taichi.lang.struct import StructType
from taichi.types import annotations, primitive_types
from taichi.types.ndarray_type import NdarrayType

from ti_adstack.capture.trace import Trace
from ti_adstack.errors import OptionError, calling_line
from ti_adstack.host import arrays
from ti_adstack.ir.nodes import Buffer, Param
from ti_adstack.ir.types import BOOL, Type

Arrays = dict[Buffer, arrays.Array]

_MOST_ARGUMENTS = 64
_INTEGERS, _REALS = (int, np.integer), (int, float, np.integer, np.floating)


class Binder:
    """Turns the arguments of a call into numbers and addresses.

    It refuses whatever Taichi's own launch refuses, so that such a call can be left to raise Taichi's error.
    """

    def __init__(self, kernel: Any, trace: Trace, is_cpu: bool) -> None:
        self._name, self._arrays, self._is_cpu = trace.name, trace.arrays, is_cpu
        self._scalars = [(param, get, _converter(param.type)) for param, get in trace.scalars.items()]
        declared = [argument.annotation for argument in kernel.arguments]
        self._structs = [(k, type) for k, type in enumerate(declared) if isinstance(type, StructType)]
        self._templates = [k for k, type in enumerate(declared) if isinstance(type, annotations.template)]
        self.array_positions = [k for k, type in enumerate(declared) if isinstance(type, NdarrayType)]
        self._has_floats = any(param.type.is_float for param in trace.scalars)
        self._has_too_many = sum(map(_count_slots, declared)) > _MOST_ARGUMENTS

    def numbers(self, args: tuple) -> dict[Any, Any]:
        """The value of each scalar parameter."""
        if self._has_too_many or not all(isinstance(args[k], type) for k, type in self._structs):
            raise OptionError(f"Taichi does not take these arguments for `{self._name}`.", calling_line())
        bindings: dict[Any, Any] = {}
        for param, get, convert in self._scalars:
            try:
                bindings[param] = convert(get(args))
            except (TypeError, LookupError) as error:
                reason = f"argument `{param.name}` of `{self._name}` must be an {param.type}: {error}."
                raise OptionError(reason, calling_line()) from None
        return bindings

    def bind(self, args: tuple, borrow: bool = False) -> tuple[dict[Any, Any], Arrays]:
        """The number of each parameter and the span of each array, and the arrays."""
        bindings, found = self.numbers(args), {}
        for buffer, get in self._arrays.items():
            array = arrays.with_base(arrays.describe(get(args), self._is_cpu), self._is_cpu)
            array = found[buffer] = arrays.borrowed(array) if borrow and array.is_external else array
            bindings[buffer] = array.span
            bindings.update(pair for pair in zip(buffer.shape, array.shape, strict=True) if isinstance(pair[0], Param))
        return bindings, found

    def held_weakly(self, args: tuple) -> tuple:
        """Arguments that Taichi's launch takes for these, and that keep no array and no template alive."""
        held = list(args)
        for position in self.array_positions:
            held[position] = self._weakly(args[position])
        for position in self._templates:
            held[position] = None
        return tuple(held)

    def templates(self, args: tuple) -> list:
        return [args[position] for position in self._templates]

    def takes_floats(self, args: tuple) -> bool:
        return self._has_floats or any(isinstance(args[k], (float, np.floating)) for k in self._templates)

    def _weakly(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return arrays.borrowed(arrays.describe(value, self._is_cpu)).held
        return weakref.proxy(value)


def _count_slots(annotation: Any) -> int:
    members = annotation.members.values() if isinstance(annotation, ArgPackType) else ()
    return (not isinstance(annotation, annotations.template)) + sum(map(_count_slots, members))


def _converter(type: Type) -> Callable[[Any], Any]:
    classes = _REALS if type.is_float else _INTEGERS
    least, most = (-(2**63), 2**63 - 1) if type.is_signed else (0, 2**64 - 1)  # what Taichi's setters take
    low, high = (0, 0) if type.is_float else type.range

    def convert(value: Any) -> Any:
        if not isinstance(value, classes) or not (type.is_float or least <= value <= most):
            raise TypeError(f"it is {value!r}")
        if type.is_float:
            return float(value)
        return int(value != 0) if type is BOOL else (int(value) - low) % (high - low + 1) + low

    return convert


def as_it_is_now(value: Any) -> Any:
    """A copy of a vector, a matrix or a struct, which Python may go on to change after passing it."""
    if isinstance(value, ti.Struct):
        duplicate = copy.copy(value)
        duplicate._Struct__entries = {name: as_it_is_now(member) for name, member in value.items}
        return duplicate
    return ti.Matrix(value.to_numpy()) if isinstance(value, ti.Matrix) else value


# Argument packs


def note_sent(pack: Any, *names: str) -> None:
    """Remembers members of an argument pack as they are now.

    Taichi copies a member to the device when it is assigned, so kernels do not see what is later done to it.
    """
    sent = vars(pack).setdefault("adstack_sent", {})
    sent.update({name: as_it_is_now(pack[name]) for name in names})


def member(value: Any, key: Any) -> Any:
    if isinstance(value, ArgPack) and key in (sent := vars(value).get("adstack_sent", ())):
        return sent[key]
    return value[key]


# Keys


def key_function(kernel: Any) -> Callable[[tuple], Hashable]:
    """Calls with equal keys are the same launch. A call that has none raises a `TypeError`, here or when hashed."""
    readers = [_key_reader(argument.annotation) for argument in kernel.arguments]
    if all(reader is _integer_key for reader in readers):
        return lambda args: args
    if readers[0] is _template_key and all(reader is _integer_key for reader in readers[1:]):
        return lambda args: (_template_key(args[0]), args[1:])

    def key(args: tuple) -> Hashable:
        return (len(args), *[read(value) for read, value in zip(readers, args, strict=False)])

    return key


def has_few_keys(kernel: Any) -> bool:
    """Floats, such as a time or a learning rate, and ndarrays may well be new at every call."""
    return all(_key_reader(argument.annotation) in (_integer_key, _template_key) for argument in kernel.arguments)


def _key_reader(annotation: Any) -> Callable[[Any], Hashable]:
    if isinstance(annotation, annotations.template):
        return _template_key
    if isinstance(annotation, NdarrayType):
        return _ndarray_key
    if isinstance(annotation, MatrixType):
        return _matrix_key
    if id(annotation) in primitive_types.real_type_ids:
        return _float_key
    return _integer_key if id(annotation) in primitive_types.integer_type_ids else _no_key


def _integer_key(value: Any) -> Hashable:
    return value


def _float_key(value: Any) -> Hashable:
    if type(value) is not int and not isinstance(value, (float, np.number)):
        return _no_key(value)
    return value or ("zero", math.copysign(1, value))


def _template_key(value: Any) -> Hashable:
    if isinstance(value, ti.Field) or type(value) in (int, bool, float, str):
        return value
    if hasattr(type(value), "_data_oriented"):
        return weakref.ref(value)
    return TaichiCallableTemplateMapper.extract_arg(value, annotations.template(), "")


def _ndarray_key(value: Any) -> Hashable:
    if not isinstance(value, ti.Ndarray):
        return arrays.borrowing_key(value) if type(value) is np.ndarray else _no_key(value)
    return weakref.ref(value), value.grad and weakref.ref(value.grad)


def _matrix_key(value: Any) -> Hashable:
    entries = value.to_numpy() if isinstance(value, ti.Matrix) else np.asarray(value)
    if entries.dtype.kind not in "fiub":
        return _no_key(value)
    return entries.dtype, entries.shape, entries.tobytes()


def _no_key(value: Any) -> Hashable:
    raise TypeError(f"a {type(value).__name__} may change unseen")
