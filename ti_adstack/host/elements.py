"""Single elements of fields and ndarrays, as Python reads and writes them."""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np
import taichi as ti
from taichi.lang._ndarray import NdarrayHostAccessor
from taichi.lang.field import SNodeHostAccessor

from ti_adstack.errors import AdstackError
from ti_adstack.host import annexes, fields, state
from ti_adstack.host.patches import Patches
from ti_adstack.ir.nodes import Buffer


class Element(NamedTuple):
    """One element of a field or an ndarray."""

    memory: Any  # a field's buffer, or an ndarray
    indices: tuple[int, ...]  # the user's, which for a field are padded as Taichi's accessors take them

    @property
    def key(self) -> Hashable:
        return key_of(self.memory)

    @property
    def has_gradient(self) -> bool:
        return self.memory.grad is not None

    @property
    def is_destroyed(self) -> bool:
        return isinstance(self.memory, Buffer) and self.memory.handle.tree.destroyed

    def holds(self, value: Any) -> bool:
        """Whether writing this float would leave it as it is."""
        memory = self.memory
        is_field = isinstance(memory, Buffer)
        type = memory.type if is_field else state.ir_type(memory.dtype)
        with np.errstate(over="ignore"):
            return (memory.handle.snode if is_field else memory.arr).read_float(self.indices) == type.numpy.type(value)

    def gradient(self) -> float:
        accessors, index = self._gradient()
        return accessors.read_float(index)

    def set_gradient(self, gradient: float) -> None:
        accessors, index = self._gradient()
        accessors.write_float(index, gradient)

    def add_gradient(self, gradient: float) -> None:
        """On the way down, as is `take_gradient`. Neither may activate a cell, which earlier loops would then visit."""
        if self._change_in_tree(gradient, takes=False) is None:
            self.set_gradient(self.gradient() + gradient)

    def take_gradient(self) -> float:
        """Leaves zero."""
        if (taken := self._change_in_tree(0.0, takes=True)) is not None:
            return taken
        if gradient := self.gradient():
            self.set_gradient(0.0)
        return gradient

    def _change_in_tree(self, addend: float, takes: bool) -> float | None:
        """None unless the gradient has an annex."""
        memory = self.memory
        if not (isinstance(memory, Buffer) and memory.grad and memory.grad.container):
            return None
        index = [i - offset for i, offset in zip(self.indices, memory.handle.offsets, strict=False)]
        annex = annexes.annex_of(memory.grad)
        return annex.change_element(memory.grad, index, addend, takes) if annex else None

    def _gradient(self) -> tuple[Any, tuple[int, ...]]:
        """The accessors of its gradient, which SNodes and ndarrays both have, and its index there."""
        memory, index = self
        if not isinstance(memory, Buffer):
            return memory.grad.arr, index
        assert memory.grad
        # `lazy_grad` places a gradient without its field's offset.
        shifts = [b - a for a, b in zip(memory.handle.offsets, memory.grad.handle.offsets, strict=True)]
        shifted = [i + shift for i, shift in zip(index, shifts, strict=False)]
        return memory.grad.handle.snode, (*shifted, *index[len(shifts) :])


def key_of(memory: Any) -> Hashable:
    """The key of the store of a field's buffer, a scalar field or an ndarray."""
    if isinstance(memory, ti.Field):
        return fields.buffers_of(memory)[0]
    return id(memory.arr) if isinstance(memory, ti.Ndarray) else memory


class ElementListener(Protocol):
    script: Any
    mode: Any

    def read_element(self) -> Callable[[Element, float], float] | None:
        """What a float with a gradient is to pass through on its way to the user, if anything."""

    def write_element(self, element: Element, value: Any, write: Callable[[], None]) -> None: ...


def attach(listener: ElementListener, patches: Patches) -> None:
    """Hooks reads and writes of elements.

    Each accessor makes its own getter and setter, perhaps before the hooks are in place, so properties go in front.
    """
    for_field, for_ndarray = ti.Field._initialize_host_accessors, ti.Ndarray._initialize_host_accessor
    attachment = object()  # the catalogue may be another by the next one

    def introduce_field(field: Any) -> None:
        for_field(field)
        if vars(field).get("adstack_attachment") is not attachment:
            field.adstack_attachment = attachment
            with contextlib.suppress(AdstackError):
                fields.buffers_of(field)

    def introduce_ndarray(array: Any) -> None:
        for_ndarray(array)
        array.host_accessor.adstack_owner = weakref.ref(array)

    patches.replace(ti.Field, "_initialize_host_accessors", introduce_field)
    patches.replace(ti.Ndarray, "_initialize_host_accessor", introduce_ndarray)
    for accessor, memory_of in ((SNodeHostAccessor, _buffer_of), (NdarrayHostAccessor, _ndarray_of)):
        patches.replace(accessor, "getter", _watched_getter(listener, memory_of))
        patches.replace(accessor, "setter", _watched_setter(listener, memory_of))


def _buffer_of(accessor: Any) -> Buffer | None:
    attributes = vars(accessor)
    if "adstack_snode" not in attributes:
        attributes["adstack_snode"] = inspect.getclosurevars(attributes["setter"]).nonlocals["snode"]
    return fields.known_buffer(attributes["adstack_snode"])


def _ndarray_of(accessor: Any) -> Any:
    return accessor.adstack_owner()


def _watched_getter(listener: ElementListener, memory_of: Callable[[Any], Any]) -> property:
    def get(accessor: Any) -> Callable[..., Any]:
        track, getter = listener.read_element(), vars(accessor)["getter"]
        if track is None or (memory := memory_of(accessor)) is None:
            return getter
        if memory.grad is None:
            stand_in = listener.mode and listener.mode.stand_in(memory)
            return (lambda *index: track(stand_in(index), getter(*index))) if stand_in else getter
        return lambda *index: track(Element(memory, index), getter(*index))

    return property(get, lambda accessor, getter: vars(accessor).update(getter=getter))


def _watched_setter(listener: ElementListener, memory_of: Callable[[Any], Any]) -> property:
    def get(accessor: Any) -> Callable[..., None]:
        setter, memory = vars(accessor)["setter"], memory_of(accessor)

        def write(value: Any, *index: int) -> None:
            if listener.script:
                listener.script.note_write(lambda: accessor.setter(value, *index), accessor, index, value)
            if memory is None:
                return setter(value, *index)
            listener.write_element(Element(memory, index), value, lambda: setter(value, *index))

        return write

    return property(get, lambda accessor, setter: vars(accessor).update(setter=setter))
