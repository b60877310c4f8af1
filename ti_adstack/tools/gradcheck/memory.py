"""The memory that a check has met: its names, its values as float64, and what to put back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import taichi as ti

from ti_adstack.errors import LimitError, calling_line
from ti_adstack.host import arrays, fields, kernels, state
from ti_adstack.host.stores import HostStore, Stores, slices
from ti_adstack.ir.nodes import Buffer
from ti_adstack.memory.snapshots import Snapshot
from ti_adstack.memory.stores import restore
from ti_adstack.passes.analysis import boxes
from ti_adstack.passes.analysis.boxes import Box

# A sparse field is read as a dense array.
_MOST_SPARSE_ELEMENTS = 2**27


class TouchedMemory:
    def __init__(self) -> None:
        self.stores = Stores(state.device())
        self.gradients: dict[HostStore, HostStore] = {}
        self.is_busy = False  # the launches and accesses of the moment are the check's own
        self.ignores_new_arrays = False  # once the function is known: each run makes its temporaries anew
        self._originals = Snapshot()
        self._changed: set[HostStore] = set()  # since the last `restore`
        self._array_names: dict[HostStore, str] = {}
        self._owners: dict[int, Any] = {}  # kept alive, since stores hold ndarrays weakly
        self._tensors_without_gradient: list[Any] = []

    @contextlib.contextmanager
    def privately(self) -> Iterator[None]:
        was_busy, self.is_busy = self.is_busy, True
        try:
            with kernels.unobserved():
                yield
        finally:
            self.is_busy = was_busy

    def meet(self, buffer: Buffer, array: arrays.Array | None, may_change: bool) -> HostStore:
        """Keep the present values of whatever the user's code, or the check itself, may change."""
        if array and self.ignores_new_arrays and not self.stores.get(array.key):
            return HostStore(buffer, array, self.stores)
        store = self.stores.of(buffer, array)
        if array:
            self._owners[id(array.owner)] = array.owner
        if array and buffer.name:
            self._array_names.setdefault(store, buffer.name)
        if buffer.grad and store not in self.gradients:
            self._meet_gradient(store, buffer.grad)
        if may_change:
            self._changed.add(store)
            if buffer.structure:
                self._changed.add(self.stores.of(buffer.structure))
        if (may_change or store in self.gradients) and store not in self._originals.covered:
            if buffer.structure:
                self.meet(buffer.structure, None, may_change=True)
            with self.privately():
                self._originals.save(store, store.whole)
            for field in store.inside:
                self.meet(field.buffer, None, may_change=True)
        return store

    def meet_object(self, memory: Any) -> list[HostStore]:
        """The stores of a field, an ndarray or a tensor."""
        if isinstance(memory, ti.StructField):
            return [store for key in memory.keys for store in self.meet_object(memory.get_member_field(key))]
        if isinstance(memory, ti.Field):
            state.runtime().materialize()
            return [self.meet(buffer, None, may_change=True) for buffer in fields.buffers_of(memory)]
        array = arrays.describe(memory, self.stores.device.is_cpu)
        buffer = arrays.buffer_for(memory, "")
        if buffer.grad:
            buffer.grad.name = ""  # both are named by the first kernel that takes them
        return [self.meet(buffer, array, may_change=True)]

    def _meet_gradient(self, store: HostStore, buffer: Buffer) -> None:
        array = None
        if store.array:
            owner = store.array.owner
            if getattr(owner, "requires_grad", False) and owner.grad is None:
                self._tensors_without_gradient.append(owner)
            if (gradient := arrays.gradient_of(owner)) is None:
                return
            array = arrays.describe(gradient, self.stores.device.is_cpu)
        self.gradients[store] = self.stores.of(buffer, array)
        self.meet(buffer, array, may_change=True)

    def name(self, store: HostStore) -> str:
        return self._array_names.get(store) or store.buffer.name

    def read(self, store: HostStore, box: Box | None = None) -> np.ndarray:
        where = slices(store.whole if box is None else box)
        if store.view is not None:
            return np.array(store.view[where], np.float64)
        if store.is_external:
            return np.array(store.read(store.whole)[where], np.float64)
        with self.privately():
            return np.array(self._owner(store).to_numpy()[where], np.float64)

    def write(self, store: HostStore, values: np.ndarray | float) -> None:
        """Writes a whole store. Of a sparse field, only the active cells are written."""
        shape = [end for _, end in store.whole]
        self._changed.add(store)
        if store.view is not None or (store.is_external):
            store.write(store.whole, np.full(shape, values, store.buffer.type.numpy))
        else:
            with self.privately():
                self._owner(store).from_numpy(np.full(shape, values, store.buffer.type.numpy))

    def clear(self, store: HostStore) -> None:
        if store.array or store.view is not None:
            self.write(store, 0.0)
        else:
            self._changed.add(store)
            with self.privately():
                store.buffer.handle.field.fill(0)

    def restore(self) -> None:
        changed, self._changed = self._changed, set()
        # Putting cells back can drop the values in them.
        changed.update([field for store in changed for field in store.inside])
        with self.privately():
            restore(copy for copy in self._originals.copies if copy.store in changed)

    def release(self) -> None:
        with self.privately():
            restore(reversed(self._originals.copies))
        for tensor in self._tensors_without_gradient:
            tensor.grad = None

    def _owner(self, store: HostStore) -> Any:
        if store.array:
            return store.array.owner
        if store.buffer.container and boxes.volume(store.whole) > _MOST_SPARSE_ELEMENTS:
            raise LimitError(
                f"the sparse field `{self.name(store)}` spans more than {_MOST_SPARSE_ELEMENTS:,} elements, "
                "which is more than gradcheck can read.",
                calling_line(),
                "Check the same kernels on a smaller grid.",
            )
        return store.buffer.handle.field
