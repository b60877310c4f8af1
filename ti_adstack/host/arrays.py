"""The arrays that kernels take as arguments: Taichi's ndarrays, numpy arrays and torch tensors."""

import contextlib
import ctypes
import functools
import math
import types
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import taichi as ti

from ti_adstack.errors import AdstackError, OptionError, calling_line
from ti_adstack.host import state
from ti_adstack.ir.nodes import Buffer, Space
from ti_adstack.ir.types import BY_NAME, Type
from ti_adstack.memory.spans import Span, out_of_memory
from ti_adstack.passes.analysis.boxes import Box

# A Tape may reserve addresses for a copy of a whole base, which for a data set on disk could fail.
_MOST_BASE_BYTES = 2**30


class Array(NamedTuple):
    """An ndarray, a numpy array or a tensor, with its address and shape."""

    held: Any  # the array, or a weak reference to an ndarray
    key: Hashable  # the same for every object that shows these elements in this shape
    shape: tuple[int, ...]  # with the axes of the elements
    start: int  # the address on whichever device holds it
    is_direct: bool  # row-major in the host's memory
    base: "Array | None" = None  # the row-major array that it is a view of
    is_borrowed: bool = False  # `held` shows the memory of a numpy array, and does not keep that alive

    @property
    def owner(self) -> Any:
        return self.held if self.is_external else self.held()

    @property
    def is_external(self) -> bool:
        """Whether it is a numpy array or a tensor, which Python can write to without Taichi's knowing."""
        return not isinstance(self.held, weakref.ref)

    @property
    def is_writable(self) -> bool:
        return not isinstance(self.held, np.ndarray) or self.held.flags.writeable

    @property
    def span(self) -> Span:
        return Span(self.held if self.is_external else weakref.proxy(self.owner), self.start)

    @property
    def has_moved(self) -> bool:
        """Whether it is a tensor that has been given other memory, as by assigning its `data`."""
        return hasattr(self.owner, "data_ptr") and self.owner.data_ptr() != self.start

    @property
    def version(self) -> int | None:
        """How often torch has written to a tensor. Slices are left out, since they count their neighbours' writes."""
        owner = self.owner
        is_whole = hasattr(owner, "untyped_storage") and owner.untyped_storage().nbytes() == owner.nbytes
        return owner._version if is_whole and not owner.is_inference() else None

    def address_range(self, type: Type) -> tuple[int, int]:
        return self.start, self.start + math.prod(self.shape) * type.size


def is_ndarray(value: Any) -> bool:
    return isinstance(value, ti.Ndarray)


def describe(owner: Any, is_cpu: bool) -> Array:
    if isinstance(owner, ti.Ndarray):
        start = state.runtime().prog.get_ndarray_data_ptr_as_int(owner.arr)
        return Array(weakref.ref(owner), id(owner.arr), tuple(owner.arr.total_shape()), start, is_cpu)
    if isinstance(owner, np.ndarray):
        start, is_direct, is_packed = owner.ctypes.data, owner.flags.c_contiguous, owner.flags.forc
    elif hasattr(owner, "data_ptr"):
        start, is_direct, is_packed = owner.data_ptr(), owner.device.type == "cpu", owner.is_contiguous()
    else:
        raise OptionError(f"A {type(owner).__name__} is not a Taichi ndarray, a numpy array or a torch tensor.")
    if not is_packed:
        raise OptionError("Kernels take contiguous arrays only.", fix="Call np.ascontiguousarray() or .contiguous().")
    return Array(owner, (start, tuple(owner.shape), owner.dtype, is_direct), tuple(owner.shape), start, is_direct)


def buffer_for(owner: Any, name: str) -> Buffer:
    """A buffer for an array that is not a kernel's argument. It has a gradient if the array has or needs one."""
    buffer = Buffer(name, _element_type(owner), (), Space.ARRAY)
    if getattr(owner, "requires_grad", False) or getattr(owner, "grad", None) is not None:
        buffer.grad = Buffer(f"{name}.grad", buffer.type, (), Space.ARRAY, is_gradient=True)
    return buffer


def _element_type(owner: Any) -> Type:
    if isinstance(owner, ti.Ndarray):
        return state.ir_type(owner.dtype)
    name = str(owner.dtype).removeprefix("torch.")
    if type := next((type for type in BY_NAME.values() if type.numpy.name == name), None):
        return type
    raise OptionError(f"Taichi has no type for an array of {name}.", calling_line(), "Convert it to float32.")


def numpy_shape(memory: Any) -> tuple[int, ...]:
    """The shape of `to_numpy()` of a field, an ndarray or a tensor."""
    return (*memory.shape, *element_shape(memory))


def element_shape(memory: Any) -> tuple[int, ...]:
    if isinstance(memory, ti.MatrixField):
        return (memory.n, memory.m)[: memory.ndim]
    return tuple(getattr(memory, "element_shape", ()))


def with_base(array: Array, is_cpu: bool) -> Array:
    base = _base_of(array.owner) if array.is_external and array.is_direct else None
    return array if base is None else array._replace(base=describe(base, is_cpu))


def _base_of(owner: Any) -> Any:
    """A tensor with a gradient has none here, since the gradient of each view is an array of its own."""
    if isinstance(owner, np.ndarray):
        base: Any = owner.base
        is_plain = isinstance(base, np.ndarray) and base.flags.c_contiguous
        is_plain = is_plain and (base.flags.writeable or not owner.flags.writeable)
    else:
        base = owner._base
        is_plain = base is not None and base.is_contiguous() and not (owner.requires_grad or base.requires_grad)
    return base if is_plain and base.dtype == owner.dtype and base.nbytes <= _MOST_BASE_BYTES else None


def borrowing_key(owner: np.ndarray) -> Hashable:
    """A key that is equal for arrays for which `borrowed` is. Raises `TypeError` if it cannot be borrowed."""
    if not (owner.flags.c_contiguous and owner.flags.writeable):
        raise TypeError("Taichi copies it, or it cannot be written")
    base = _base_of(owner)
    return owner.ctypes.data, owner.shape, owner.dtype, base is not None and (base.ctypes.data, base.shape)


def borrowed(array: Array) -> Array:
    """A writable numpy array's memory without its owner. What is made from it serves any later array there."""
    if array.is_borrowed:
        return array
    held = _ownerless(array.start, array.shape, array.held.dtype)
    return Array(held, array.key, array.shape, array.start, True, array.base and borrowed(array.base), True)


@functools.lru_cache(maxsize=8)  # each view of an array asks for its base again
def _ownerless(start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    interface = {"data": (start, False), "shape": shape, "typestr": dtype.str, "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def place_of(array: Array, type: Type, box: Box) -> np.ndarray:
    """The addresses of a box, on whichever device, as an array that must not be read."""
    order: Any = "F" if isinstance(array.held, np.ndarray) and not array.is_direct else "C"
    whole = memory_at(array.start, math.prod(array.shape), type).reshape(array.shape, order=order)
    index: Any = (*(slice(start, end) for start, end in box), ...)
    return whole[index]


def box_in_base(array: Array, box: Box, size: int) -> Box | None:
    """A box of a view as a box of its base, or for a flat base the range around it. None if it makes no box.

    `size` is that of an element, in bytes.
    """
    assert array.base
    outer, (offset, misfit) = array.base.shape, divmod(array.start - array.base.start, size)
    if misfit or not 0 <= offset <= math.prod(outer) - math.prod(array.shape):
        return None
    if len(outer) == 1:
        first = last = 0
        for (start, end), extent in zip(box, array.shape, strict=True):
            first, last = first * extent + start, last * extent + end - 1
        return ((offset + first, offset + last + 1),)
    axis = len(outer) - len(box)  # that of the base which the view's first axis runs along
    if not box or axis < 0 or outer[axis + 1 :] != array.shape[1:]:
        return None
    corner = [int(i) for i in np.unravel_index(offset, outer)]
    if any(corner[axis + 1 :]) or corner[axis] + array.shape[0] > outer[axis]:
        return None
    return (*((i, i + 1) for i in corner[:axis]), (corner[axis] + box[0][0], corner[axis] + box[0][1]), *box[1:])


def gradient_of(owner: Any) -> Any:
    """An array's `.grad`, or None. A tensor's is made on first use, as Taichi does."""
    if getattr(owner, "requires_grad", False) and owner.grad is None:
        owner.grad = owner.detach().new_zeros(owner.shape)
    return getattr(owner, "grad", None)


def view(array: Array, type: Type) -> np.ndarray | None:
    """A numpy view of its memory, if numpy can reach that. The view does not keep its owner alive."""
    if isinstance(array.owner, np.ndarray):
        return array.owner
    if not array.is_direct:
        return None
    return memory_at(array.start, math.prod(array.shape), type).reshape(array.shape)


def writable(values: np.ndarray) -> np.ndarray:
    """A writable alias of a read-only view, which changes when its base does and must then be put back."""
    alias = values.view()
    try:
        alias.flags.writeable = True
    except ValueError:
        reason = "a read-only array has changed since a launch on this Tape used it, and cannot be put back."
        raise AdstackError(reason, calling_line(), "Pass a copy of it to the kernel.") from None
    return alias


def memory_at(address: int, count: int, type: Type) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_uint8 * (count * type.size)).from_address(address)).view(type.numpy)


def hold_tensor(array: Array) -> Any:
    """An alias that keeps a tensor's memory alive, whatever becomes of the tensor. None for any other array."""
    return array.owner.detach() if hasattr(array.owner, "detach") else None


@contextlib.contextmanager
def allocating(size: int) -> Iterator[None]:
    """Turns a failed allocation into a `BudgetError`.

    Taichi reports a failure on the device as a plain `RuntimeError`, and a size past 32 bits as a `TypeError`.
    """
    try:
        yield
    except (RuntimeError, TypeError, MemoryError) as error:
        raise out_of_memory(size) from error


class OwnNdarray(ti.ScalarNdarray):
    """An ndarray that may safely outlive its program.

    Taichi's own would then free whichever array of the next program has its address.
    """

    def __init__(self, type: Type, *shape: int) -> None:
        self._runtime = state.runtime()
        with allocating(math.prod(shape) * type.size):
            super().__init__(state.taichi_type(type), shape)

    def __del__(self) -> None:
        if self._runtime.prog is not None and self.arr is not None:
            self._runtime.prog.delete_ndarray(self.arr)
