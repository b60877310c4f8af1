"""The user's memory, whatever holds it, as something whose parts can be saved and put back."""

import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ti_adstack.errors import AdstackError
from ti_adstack.host import arrays, copies, fields
from ti_adstack.host.storage import Saved
from ti_adstack.ir.nodes import Buffer, Const, Space
from ti_adstack.passes.analysis import boxes
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.footprint import WHOLE_STRUCTURE


class Store:
    """A scalar field, an array, or the set of active cells of a sparse tree."""

    def __init__(self, buffer: Buffer, array: arrays.Array | None, is_cpu: bool) -> None:
        self.buffer, self.array = buffer, array
        self.is_structure = buffer.space is Space.STRUCTURE
        self.is_gradient = buffer.is_gradient  # or, later, an array that is found to be the gradient of another
        shape = array.shape if array else [extent.value for extent in buffer.shape if isinstance(extent, Const)]
        self.whole: Box = WHOLE_STRUCTURE if self.is_structure else tuple((0, extent) for extent in shape)
        self._is_cpu = is_cpu
        self._view: np.ndarray | bool | None = False  # False until it is looked for
        self.has_other_views = False
        self.leaves: dict[int, tuple[Buffer, Any]] = {}  # the arrays with a gradient that show this memory, by id
        self.members: list[Buffer] = []  # fields that share an exponent are one store
        self._sparse_bytes = 0
        self._tensor: Any = arrays.hold_tensor(array) if array else None

    @property
    def is_plain(self) -> bool:
        return not (self.is_structure or self.buffer.container or self.is_gradient or self.has_other_views)

    @property
    def view(self) -> np.ndarray | None:
        if isinstance(self._view, bool):
            self._view = arrays.view(self.array, self.buffer.type) if self.array else self._field_view()
        return self._view

    @property
    def is_destroyed(self) -> bool:
        return self.buffer.space is Space.FIELD and self.buffer.handle.tree.destroyed

    def element(self, index: tuple[int, ...]) -> Box:
        """`index` is the user's, and for a field is padded as Taichi's accessors take it."""
        offsets = (0,) * len(index) if self.array else self.buffer.handle.offsets
        return tuple((i - offset, i - offset + 1) for i, offset in zip(index, offsets, strict=False))

    def cost(self, box: Box) -> int:
        """The bytes that `save` takes. For a sparse tree, the most that it has taken so far."""
        is_sparse = self.is_structure or self.buffer.container
        return self._sparse_bytes if is_sparse else boxes.volume(box) * self.buffer.type.size * (len(self.members) or 1)

    def save(self, box: Box) -> Saved:
        if self.is_destroyed:
            return _Together([])
        if self.members:
            return _Together([copies.save_field(member, box) for member in self.members])
        if self.view is not None or (self.array and self.array.is_external):
            return Values(self, box, self.read(box))
        if self.array:
            return copies.save_ndarray(self.array.owner, box)
        saved = copies.save_structure(self.buffer) if self.is_structure else copies.save_field(self.buffer, box)
        self._sparse_bytes = max(self._sparse_bytes, saved.nbytes)
        return saved

    def read(self, box: Box) -> np.ndarray:
        """A copy. This and `write` serve what numpy can view, and tensors on any device."""
        return self.view[slices(box)].copy() if self.view is not None else self._tensor[slices(box)].cpu().numpy()

    def write(self, box: Box, values: np.ndarray) -> None:
        if self.view is not None:
            (self.view if self.view.flags.writeable else arrays.writable(self.view))[slices(box)] = values
        else:
            self._tensor[slices(box)] = self._tensor.new_tensor(values)

    def _field_view(self) -> np.ndarray | None:
        layout, type = self.buffer.layout, self.buffer.type
        if not self._is_cpu or layout is None or any(digit.divisor > 1 or digit.modulus for digit in layout):
            return None
        shape, strides = [end for _, end in self.whole], {digit.axis: digit.stride for digit in layout}
        count = 1 + sum((shape[axis] - 1) * stride for axis, stride in strides.items())
        memory = arrays.memory_at(self.buffer.handle.address, count, type)
        return np.lib.stride_tricks.as_strided(
            memory, shape, [strides.get(k, 0) * type.size for k in range(len(shape))]
        )


class Values(NamedTuple):
    store: Store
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
        """Twice, since the first round rounds each part to the exponent that the others still have."""
        for part in self.parts * 2:
            part.restore()


class Stores:
    """By the buffer of a field, or by the key of an array."""

    def __init__(self, is_cpu: bool) -> None:
        self.is_cpu = is_cpu
        self._fields: dict[Hashable, Store] = {}
        self._arrays: dict[Hashable, Store] = {}
        self._with_gradient: set[int] = set()

    def extended(self) -> "Stores":
        """It shares these fields. The arrays that it meets are its own, so that they live no longer than it does."""
        stores = Stores(self.is_cpu)
        stores._fields = self._fields
        return stores

    def get(self, key: Hashable) -> Store | None:
        return self._fields.get(key) or self._arrays.get(key)

    def of(self, buffer: Buffer, array: arrays.Array | None = None) -> Store:
        known, key = (self._arrays, array.key) if array else (self._fields, buffer)
        if key not in known:
            store = known[key] = Store(buffer, array, self.is_cpu)
            if store.is_structure:
                # Python activates cells through any field in them, even one that no kernel uses.
                with contextlib.suppress(AdstackError):
                    self.below(store)
            elif not array and not buffer.grad:
                store.members = fields.sharing_exponent(buffer)
                known.update(dict.fromkeys(store.members, store))
        store = known[key]
        if array and buffer.grad:
            if not store.buffer.grad:  # it was first met as a constant, such as `detach()`
                store.buffer, store.array = buffer, array
            store.leaves[id(array.owner)] = buffer.grad, array.owner
            if array.owner.grad is not None and id(array.owner) not in self._with_gradient:
                self._with_gradient.add(id(array.owner))
                self.of(buffer.grad, arrays.describe(array.owner.grad, self.is_cpu)).is_gradient = True
        return store

    def below(self, structure: Store) -> list[Store]:
        """The fields and gradients in the cells of a sparse tree."""
        return [self.of(field) for field in fields.fields_in(structure.buffer)]


def slices(box: Box) -> tuple:
    return (*[slice(start, end) for start, end in box], ...)


def restore_all(pieces: list[tuple[Store, Saved]]) -> None:
    """In order, but cells come back before the values in them."""
    for store, saved in sorted(pieces, key=lambda piece: not piece[0].is_structure):
        if not store.is_destroyed:
            saved.restore()
