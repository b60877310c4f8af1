"""Taichi's fields and ndarrays, numpy arrays and tensors as stores."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ti_adstack.errors import AdstackError
from ti_adstack.executor.commands import Command
from ti_adstack.host import annexes, arrays, contents, copies, direct_copies, fields, state, storage
from ti_adstack.host.state import Device
from ti_adstack.host.tree_layouts import LevelLayout
from ti_adstack.ir.nodes import Buffer, Const, Space
from ti_adstack.memory.dense import DenseMemory, Direction, row_major
from ti_adstack.memory.heap import Heap, Lease
from ti_adstack.memory.parts import Part
from ti_adstack.memory.spans import Span
from ti_adstack.memory.stores import Copy, LateRoom, Room, Saved, Store
from ti_adstack.passes.analysis import boxes
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.footprint import WHOLE_STRUCTURE


class HostStore(Store):
    """A store whose memory is a Taichi field, a sparse structure, an ndarray, a numpy array or a tensor."""

    def __init__(self, buffer: Buffer, array: arrays.Array | None, stores: "Stores") -> None:
        shape = array.shape if array else [extent.value for extent in buffer.shape if isinstance(extent, Const)]
        super().__init__(buffer, WHOLE_STRUCTURE if buffer.space is Space.STRUCTURE else tuple((0, n) for n in shape))
        self.array, self._device, self._runtime = array, stores.device, state.runtime()
        self.key: Hashable = array.key if array else buffer
        self.is_external = bool(array and array.is_external)
        self._stores = None if array else stores  # with an array, a cycle would outlive its Tape
        self.leaves: dict[int, tuple[Buffer, Any]] = {}  # the tensors with a gradient that show this memory, by id
        self.members: list[Buffer] = []  # fields that share an exponent are one store
        self._sparse_bytes = 0
        self._tensor: Any = arrays.hold_tensor(array) if array else None

    @functools.cached_property
    def inside(self) -> Sequence["HostStore"]:
        if not (self.is_structure and self._stores):
            return ()
        return [self._stores.of(field) for field in fields.fields_in(self.buffer)]

    @property
    def is_destroyed(self) -> bool:
        if self._runtime.prog is None:
            return not self.is_external
        return self.buffer.space is Space.FIELD and self.buffer.handle.tree.destroyed

    def element(self, index: tuple[int, ...]) -> Box:
        """The box of one element. `index` is the user's, and for a field is padded as Taichi's accessors take it."""
        offsets = (0,) * len(index) if self.array else self.buffer.handle.offsets
        return tuple((i - offset, i - offset + 1) for i, offset in zip(index, offsets, strict=False))

    # Saving

    def cost(self, box: Box) -> int:
        if self.is_sparse:
            return self._sparse_bytes
        return boxes.volume(box) * self.buffer.type.size * (len(self.members) or 1)

    def copy(self, box: Box, heap: Heap | None = None) -> Copy:
        if not self.restores_from_spans:
            room = LateRoom(functools.partial(self._save_now, box))
            return Copy(self, box, room, room.save, room.restore)
        type, count = self.buffer.type, boxes.volume(box)
        lease = heap.lease(type, count) if heap else Lease(storage.allocator(self._device)(type, count))
        save, restore = (self._transfer(way, box, lease.span) for way in (Direction.SAVE, Direction.RESTORE))
        return Copy(self, box, Room(count * type.size, lease), save, restore)

    def aside(self, box: Box, heap: Heap | None = None) -> Copy:
        if not self.buffer.container:
            return self.copy(box, heap)
        room = LateRoom(functools.partial(self._save_now, box, annexes.GradientAside))
        return Copy(self, box, room, room.save, room.restore)

    @functools.cached_property
    def restores_from_spans(self) -> bool:
        if self.array:
            return self.array.is_writable and (self.array.is_direct or not self.array.is_external) and self._is_near
        return self.buffer.layout is not None

    @property
    def restores_elements(self) -> bool:
        return self.restores_from_spans or self._leaf is not None

    def effort(self, box: Box) -> int:
        if self._leaf is None:
            return self.cost(box)
        return min(self._leaf.bytes_to_search(), boxes.volume(box) * self.buffer.type.size)

    @functools.cached_property
    def _leaf(self) -> LevelLayout | None:
        return direct_copies.layout_of(self.buffer) if self.buffer.container else None

    def restore_box(self, box: Box, values: Span) -> Command:
        return self._transfer(Direction.RESTORE, box, values)

    def restore_elements(self, values: Span, indices: Span, count: int) -> Command:
        if self._leaf:
            return direct_copies.scatter(self._leaf, values, indices, count)
        if self._device.is_cpu:
            return self.dense.scatter(values, indices, count)
        return copies.scatter(self.buffer, self.array, values, indices, count)

    @functools.cached_property
    def dense(self) -> DenseMemory:
        """Its memory, for native copies. Only a store on the CPU has it."""
        shape, size, threads = [end for _, end in self.whole], self.buffer.type.size, self._device.threads
        if self.array:
            return DenseMemory(self.array.start, size, shape, row_major(shape), threads)
        return DenseMemory(self.buffer.handle.address, size, shape, self.buffer.layout or (), threads)

    @property
    def _is_near(self) -> bool:
        """Whether the array is on the device that Taichi runs on, in a form that Taichi takes without copying it."""
        return self._device.is_cpu or not (self.array and self.array.is_external)

    def _transfer(self, direction: Direction, box: Box, packed: Span) -> Command:
        if self._device.is_cpu:
            return self.dense.copy(direction, box, packed)
        return copies.transfer(self.buffer, self.array, box, packed, direction is Direction.RESTORE)

    def _save_now(self, box: Box, save_field: Callable[[Buffer, Box], Saved] = copies.save_field) -> Saved:
        if self.is_destroyed:
            return _Together([])
        if self.members:
            return _Together([copies.save_field(member, box) for member in self.members])
        if self.array:
            return SavedBox(self, box, self.read(box))
        saved = copies.save_structure(self.buffer) if self.is_structure else save_field(self.buffer, box)
        self._sparse_bytes = max(self._sparse_bytes, saved.nbytes)
        return saved

    # Through numpy

    @functools.cached_property
    def view(self) -> np.ndarray | None:
        if self.array:
            return arrays.view(self.array, self.buffer.type)
        layout, type = self.buffer.layout, self.buffer.type
        if not self._device.is_cpu or layout is None or any(digit.divisor > 1 or digit.modulus for digit in layout):
            return None
        shape, strides = [end for _, end in self.whole], {digit.axis: digit.stride for digit in layout}
        count = 1 + sum((shape[axis] - 1) * stride for axis, stride in strides.items())
        memory = arrays.memory_at(self.buffer.handle.address, count, type)
        return np.lib.stride_tricks.as_strided(
            memory, shape, [strides.get(k, 0) * type.size for k in range(len(shape))]
        )

    def read(self, box: Box) -> np.ndarray:
        """A copy of a box. This and `write` serve what numpy can view, and tensors on any device."""
        return self.view[slices(box)].copy() if self.view is not None else self._tensor[slices(box)].cpu().numpy()

    def contents(self) -> np.ndarray:
        """A copy of the whole of a field or an array, of any layout and on any device."""
        if self.view is not None or self.is_external:
            return self.read(self.whole)
        values = np.zeros([end for _, end in self.whole], self.buffer.type.numpy)
        contents.export(self.array.owner if self.array else self.buffer.handle.field, values)
        return values

    def write(self, box: Box, values: np.ndarray) -> None:
        if self.view is not None:
            (self.view if self.view.flags.writeable else arrays.writable(self.view))[slices(box)] = values
        else:
            self._tensor[slices(box)] = self._tensor.new_tensor(values)


class SavedBox(NamedTuple):
    """What a box held, as a numpy array."""

    store: HostStore
    box: Box
    values: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def restore(self) -> None:
        self.store.write(self.box, self.values)


class _Together(NamedTuple):
    parts: list[Saved]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def restore(self) -> None:
        """Restores the parts twice, since the first round rounds each to the exponent that the others still have."""
        for part in self.parts * 2:
            part.restore()


class Stores:
    """The store of each field and array, by the buffer of the field or the key of the array."""

    def __init__(self, device: Device, lasting: "Stores | None" = None) -> None:
        """It shares the fields and ndarrays of `lasting`. Other arrays are its own, and live as long as it does."""
        self.device, self._lasting = device, lasting
        self._shared: dict[Hashable, HostStore] = lasting._shared if lasting else {}
        self._external: dict[Hashable, HostStore] = {}
        # They hold no memory, and serve every round whose launches borrow the same.
        self._borrowed: MutableMapping[Hashable, HostStore] = (
            lasting._borrowed if lasting else weakref.WeakValueDictionary()
        )

    def get(self, key: Hashable) -> HostStore | None:
        return self._shared.get(key) or self._external.get(key)

    def of(self, buffer: Buffer, array: arrays.Array | None = None) -> HostStore:
        buffer = buffer.original or buffer
        store = self.get(array.key if array else buffer) or self._add(buffer, array)
        if array and buffer.grad:
            owner = array.owner
            if not store.buffer.grad:  # it was first met as a constant, such as `detach()`
                store.buffer, store.array = buffer, array
            if array.is_external:
                store.leaves[id(owner)] = buffer.grad, owner
            if owner.grad is not None:
                self.of(buffer.grad, arrays.describe(owner.grad, self.device.is_cpu)).is_gradient = True
        return store

    def gradient_of(self, store: HostStore) -> HostStore | None:
        """The store of its `.grad`, if its buffer has one. A tensor's is made on first use."""
        buffer = store.buffer.grad
        if buffer is None or store.array is None:
            return self.of(buffer) if buffer else None
        gradient = arrays.gradient_of(store.array.owner)
        return None if gradient is None else self.of(buffer, arrays.describe(gradient, self.device.is_cpu))

    def part(self, buffer: Buffer, array: arrays.Array | None, box: Box, op: Any) -> Part:
        """The part for a box of a buffer.

        A view's box becomes one of its base, so all views of an array are one store.
        """
        if array is None or not array.is_external or (array.key in self._external and not array.is_borrowed):
            return self.of(buffer, array), box, op
        in_base = array.base and arrays.box_in_base(array, box, buffer.type.size)
        whole = array.base if array.base and in_base else array
        if whole.is_borrowed:
            store = self._borrowed.get(whole.key)
            if store is None:
                store = self._borrowed[whole.key] = HostStore(buffer, whole, self)
        else:
            store = self.of(buffer, whole)
        store.has_other_views |= whole.key != array.key
        return store, in_base or box, op

    def _add(self, buffer: Buffer, array: arrays.Array | None) -> HostStore:
        store = HostStore(buffer, array, self._lasting or self)
        if array and array.is_external:
            self._external[array.key] = store
        elif array:
            self._shared[array.key] = store
            _when_collected(array.owner, functools.partial(self._shared.pop, array.key, None))
        else:
            self._shared[buffer] = store
            if store.is_structure:
                # Python activates cells through any field in them, even one that no kernel uses.
                with contextlib.suppress(AdstackError):
                    _ = store.inside
            elif not buffer.grad:
                store.members = fields.sharing_exponent(buffer)
                self._shared.update(dict.fromkeys(store.members, store))
        return store


def _when_collected(owner: Any, forget: Callable[[], Any]) -> None:
    weakref.finalize(owner, forget).atexit = False


def slices(box: Box) -> tuple:
    return (*[slice(start, end) for start, end in box], ...)
