"""Memory of our own in the shape of the user's fields and arrays, for tangents and for nested gradients."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import gc
import math
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import taichi as ti
from taichi._lib import core

from ti_adstack.errors import AdstackError, LimitError, calling_line
from ti_adstack.executor.commands import Command
from ti_adstack.host import arrays, copies, fields, state, storage
from ti_adstack.host.stores import HostStore
from ti_adstack.ir.nodes import Buffer
from ti_adstack.memory.dense import Direction
from ti_adstack.memory.spans import Span
from ti_adstack.passes.analysis.boxes import Box

# The twin of a sparse field is dense.
_MOST_SPARSE_ELEMENTS = 2**28


class Twins:
    """The twins of a program. Each layer has at most one of a field or an array, and a new one holds zeros."""

    def __init__(self) -> None:
        self.fields: dict[tuple[Buffer, Hashable], Buffer] = {}
        self.arrays: dict[tuple[Hashable, Hashable], arrays.Array] = {}  # by the key of the user's array
        self._owners: dict[tuple[Hashable, Hashable], Any] = {}
        self._external: list[tuple[Hashable, Hashable]] = []
        self._duals: dict[int, tuple[Any, Any]] = {}  # a field's expression and its dual's, by the first's address

    def make_fields(self, wanted: Iterable[tuple[Buffer, Hashable]]) -> None:
        """Makes the missing twins and those of their neighbours, in one tree, since a program can have few."""
        missing = [key for key in wanted if key not in self.fields]
        with_neighbours = [(other, layer) for buffer, layer in missing for other in fields.neighbours(buffer)]
        groups: dict[tuple, list[Buffer]] = defaultdict(list)
        for buffer, layer in dict.fromkeys([*missing, *with_neighbours]):
            if (buffer, layer) not in self.fields:
                groups[buffer.handle.snode.parent.id, buffer.is_gradient, layer].append(buffer)
        if not groups:
            return
        for first, *_ in groups.values():
            if first.container and math.prod(fields.shape_of(first.handle.snode)) > _MOST_SPARSE_ELEMENTS:
                reason = f"this derivative needs a dense copy of the sparse field `{first.name}`, which is too large."
                raise LimitError(reason, calling_line(), f"Keep it to {_MOST_SPARSE_ELEMENTS:,} elements.")
        builder, made = fields.new_builder(), {}
        for (*_, layer), group in groups.items():
            shape = fields.shape_of(group[0].handle.snode)
            node = builder.dense(ti.axes(*range(len(shape))), shape)
            for buffer in sorted(group, key=lambda buffer: buffer.handle.byte_offset):
                made[buffer, layer] = ti.field(state.taichi_type(buffer.type))
                node.place(made[buffer, layer])
        fields.finalize(builder)
        for (buffer, layer), field in made.items():
            [twin] = fields.buffers_of(field)
            twin.name, twin.is_hidden = f"{buffer.name}.{layer}", True
            self.fields[buffer, layer] = twin

    def array(self, array: arrays.Array, layer: Hashable) -> arrays.Array:
        """The twin of a tensor or an ndarray. An ndarray's twins go when it does."""
        key = (array.key, layer)
        if key not in self.arrays:
            if array.is_external:
                self._external.append(key)
                owner = array.owner.detach().new_zeros(array.shape)
            else:
                weakref.finalize(array.owner, self._forget, key).atexit = False
                owner = _TwinNdarray(array.owner)
            self._owners[key] = owner
            self.arrays[key] = arrays.describe(owner, state.device().is_cpu)
        return self.arrays[key]

    def forget_external_arrays(self) -> None:
        """Drops the twins of tensors, since they go by an address which another tensor may get next."""
        while self._external:
            self._forget(self._external.pop())

    def dual_of(self, buffer: Buffer) -> Buffer | None:
        """A field's dual, if any. It is searched for, since Taichi shows it only on the object that `ti.field` made."""
        snode = buffer.handle.snode
        if not snode.has_dual():
            return None
        address = snode.get_expr().get_underlying_ptr_address()
        if address not in self._duals:
            owners = (
                x for x in gc.get_objects() if type(x) in (ti.ScalarField, ti.MatrixField) and vars(x).get("dual")
            )
            pairs = (pair for owner in owners for pair in zip(owner.vars, owner.dual.vars, strict=True))
            self._duals = {x.ptr.get_underlying_ptr_address(): (x, dual) for x, dual in pairs}
        if address not in self._duals:
            fix = "Keep a reference to the field that ti.field made."
            raise AdstackError(f"the dual of `{buffer.name}` cannot be found.", calling_line(), fix)
        return fields.catalogue().buffer(self._duals[address][1].ptr.snode())

    def _forget(self, key: tuple[Hashable, Hashable]) -> None:
        del self.arrays[key], self._owners[key]


class _TwinNdarray(arrays.OwnNdarray):
    """An ndarray like another, with any element type, although its class is that of scalars."""

    def __init__(self, like: Any) -> None:
        dtype, element, shape = like.dtype, list(like.element_shape), tuple(like.shape)
        ti.Ndarray.__init__(self)
        self._runtime, self._element = state.runtime(), tuple(element)
        self.dtype, self.shape = dtype, shape
        self.element_type = core.get_type_factory_instance().get_tensor_type(element, dtype) if element else dtype
        layout = core.Layout.AOS if element else core.Layout.NULL
        self.arr = self._runtime.prog.create_ndarray(self.element_type, shape, layout, zero_fill=True)

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self._element


class ArrayPair(NamedTuple):
    """As much of an ndarray with a gradient as an `Element` uses."""

    arr: Any
    grad: Any


def clearing(store: HostStore) -> Command:
    array = store.array
    if state.device().is_cpu and store.restores_from_spans:
        return store.dense.copy(Direction.CLEAR, store.whole, None)
    return lambda: clear_array(array) if array else _clear_field(store.buffer.handle.field)


def clear_array(array: arrays.Array) -> None:
    if array.is_external:
        array.owner.zero_()
    elif array.is_direct:
        arrays.memory_at(array.start, math.prod(array.shape), state.ir_type(array.owner.dtype)).fill(0)
    else:
        _clear_array(array.owner)


@storage.launcher
def _clear_field(field: storage.Static):
    for index in ti.grouped(field):
        field[index] = 0


@storage.launcher
def _clear_array(array: storage.Array):
    for index in ti.grouped(array):
        array[index] = ti.zero(array[index])


def copying(source: HostStore, target: HostStore) -> Command:
    """The command that copies between dense stores of one shape. It takes room only while the values move."""

    def copy() -> None:
        saved = source.save(source.whole)
        target.restore_box(target.whole, saved.room.leases.span)()  # type: ignore[attr-defined]

    return copy


def read_element(store: HostStore, box: Box) -> float:
    """Reads one element, unseen by the hooks, as `write_element` writes one."""
    accessors, index = _accessors(store, box)
    return accessors.read_float(index)


def write_element(store: HostStore, box: Box, value: float) -> None:
    accessors, index = _accessors(store, box)
    accessors.write_float(index, value)


def _accessors(store: HostStore, box: Box) -> tuple[Any, list[int]]:
    index = [start for start, _ in box]
    if store.array:
        return store.array.owner.arr, index
    shifted = [i + offset for i, offset in zip(index, store.buffer.handle.offsets, strict=True)]
    return store.buffer.handle.snode, shifted + [0] * (core.get_max_num_indices() - len(index))


def write_all(store: HostStore, values: np.ndarray) -> None:
    """Writes the whole of a dense store."""
    if store.view is not None or store.is_external:
        return store.write(store.whole, values)
    packed = np.ascontiguousarray(values, store.buffer.type.numpy).reshape(-1)
    copies.transfer(store.buffer, store.array, store.whole, Span(packed, packed.ctypes.data), restoring=True)()
