"""What the kernels that save and restore memory share: where copies live, and how boxes reach a kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import taichi as ti
from taichi.lang import impl

from ti_adstack.host import arrays, kernels, state
from ti_adstack.ir import types
from ti_adstack.ir.types import Type
from ti_adstack.memory.spans import Allocate, Span, allocate_on_host, zeros_on_host

# Taichi allows twelve axes, and an element of an ndarray two more.
_MOST_AXES = 14

# Annotations of kernel arguments.
Static: Any = ti.template()
Array: Any = ti.types.ndarray(needs_grad=False)
Axes: Any = ti.types.vector(_MOST_AXES, ti.i32)
Int: Any = ti.i32


class Storage:
    """Zeroed memory on the current device."""

    def __init__(self, type: Type, count: int, *row: int) -> None:
        shape = (max(count, 1), *row)  # Taichi takes no empty array
        self.count, self.nbytes = count, count * int(np.prod(row, initial=type.size))
        with arrays.allocating(self.nbytes):
            self.array = np.zeros(shape, type.numpy) if is_on_host() else arrays.OwnNdarray(type, *shape)


def allocator(device: state.Device, zeroed: bool = False) -> Allocate:
    if device.is_cpu:
        return zeros_on_host if zeroed else allocate_on_host
    return lambda type, count: Span(arrays.OwnNdarray(types.BY_NAME["i8"] if type is types.BOOL else type, count))


def is_on_host() -> bool:
    return state.device().is_cpu


def holding_type(dtype: Any) -> Type:
    """A type that holds every value of `dtype` exactly."""
    type = state.ir_type(dtype)
    if type is types.BOOL:
        return types.BY_NAME["u8"]
    is_quantised = dtype.element_type().to_string() not in types.BY_NAME
    if is_quantised and state.device().has_f64:
        return types.BY_NAME["f64" if type.is_float else "i64"]
    return type


def per_axis(numbers: Sequence[int]) -> list[int]:
    """The value of an `Axes` argument."""
    return [*numbers, *[0] * (_MOST_AXES - len(numbers))]


def launcher(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `ti.kernel`, for a kernel that no Tape sees."""
    kernel = functools.cache(lambda: kernels.new_kernel(function))
    return lambda *args: kernels.run_unobserved(kernel(), *args)


def quick_launcher(function: Callable[..., Any]) -> Callable[..., None]:
    """The same, for one that returns nothing and takes only what is annotated above.

    Taichi's own launch takes a third of a millisecond over two `Axes`.
    """
    kernel = functools.cache(lambda: kernels.new_kernel(function))
    kinds = list(function.__annotations__.values())

    def launch(*args: Any) -> None:
        passed = [(kind, arg) for kind, arg in zip(kinds, args, strict=True) if kind is not Static]
        is_current = kernel().runtime is state.runtime()
        if not (is_current and all(isinstance(arg, ti.Ndarray) for kind, arg in passed if kind is Array)):
            return kernels.run_unobserved(kernel(), *args)
        compiled, program = kernels.compiled_for(kernel(), args), state.runtime().prog
        context = compiled.make_launch_context()
        for slot, (kind, arg) in enumerate(passed):
            if kind is Array:
                context.set_arg_ndarray((slot,), arg.arr)
            elif kind is Int:
                context.set_arg_int((slot,), arg)
            else:
                for axis, number in enumerate(arg):
                    context.set_struct_arg_int((slot, axis), number)
        program.launch_kernel(program.compile_kernel(program.config(), program.get_device_caps(), compiled), context)

    return launch


def in_kernels(function: Callable[..., Any]) -> Callable[..., Any]:
    """Plain Python that kernels call to build expressions. Taichi warns of a call to a function without this mark."""
    function._is_taichi_function = False  # type: ignore[attr-defined]
    return function


@in_kernels
def at(value: Any, *index: Any) -> Any:
    """`value[index]`, which Taichi's values support only in source that it has compiled."""
    return impl.subscript(None, value, *index)


@in_kernels
def unflatten(flat: Any, start: Any, extents: Any, rank: int) -> list[Any]:
    """The index that is `flat` steps, in row-major order, into a box."""
    index = []
    for axis in reversed(range(rank)):
        index.append(at(start, axis) + flat % at(extents, axis))
        flat = flat // at(extents, axis)
    return index[::-1]


@in_kernels
def pick(index: Any, first: int, end: int) -> Any:
    """Some axes of an index, as a subscript."""
    return ti.Vector([at(index, axis) for axis in range(first, end)]) if first < end else None


@in_kernels
def cast_like(value: Any, place: Any) -> Any:
    """Casts a value to the type of `place`, since Taichi warns of an implicit conversion that might lose bits."""
    return ti.cast(value, place.ptr.get_rvalue_type())
