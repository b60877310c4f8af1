"""The fields and arrays that a derivative is given, as stores and as flat vectors."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import taichi as ti

from ti_adstack import limits
from ti_adstack.errors import LimitError, OptionError, calling_line
from ti_adstack.host import arrays, fields, state
from ti_adstack.host.elements import Element
from ti_adstack.host.stores import HostStore, Stores, slices
from ti_adstack.ir.nodes import Buffer, Space
from ti_adstack.memory.parts import Part
from ti_adstack.passes.analysis import boxes
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.footprint import ACTIVE_CELLS
from ti_adstack.session.dispatch import dispatcher


class Vector:
    """A flat vector made of boxes of stores, end to end.

    The stores of one group are components, and are interleaved.
    """

    def __init__(self, groups: Iterable[tuple[Sequence[HostStore], Box]]) -> None:
        self.size = 0
        self._groups: list[tuple[Sequence[HostStore], Box, int]] = []
        for stores, box in groups:
            self._groups.append((stores, box, self.size))
            self.size += boxes.volume(box) * len(stores)
        self.stores = [store for stores, _, _ in self._groups for store in stores]
        if self.size > limits.MAX_FOLLOWED_ELEMENTS:
            reason = f"these fields span {self.size:,} elements, and the limit is {limits.MAX_FOLLOWED_ELEMENTS:,}."
            raise LimitError(reason, calling_line(), "Use ti_adstack.hvp.")

    @property
    def parts(self) -> Iterator[tuple[HostStore, Box, np.ndarray]]:
        """Each store and box, with the positions of its elements in the vector."""
        for stores, box, first in self._groups:
            shape = boxes.extents(box)
            for component, store in enumerate(stores):
                yield store, box, (first + component + len(stores) * np.arange(math.prod(shape))).reshape(shape)

    @property
    def shapes(self) -> list[tuple[int, Box]]:
        return [(len(stores), box) for stores, box, _ in self._groups]

    def cells(self) -> np.ndarray:
        """For each entry, the position of the first component of its vector or matrix."""
        found = np.empty(self.size, int)
        for stores, box, first in self._groups:
            array, count = stores[0].array, boxes.volume(box) * len(stores)
            rank = len(getattr(array.owner, "element_shape", ())) if array else 0
            width = len(stores) * boxes.volume(box[len(box) - rank :])
            found[first : first + count] = first + np.arange(count) // width * width
        return found

    def read(self) -> np.ndarray:
        values = np.empty(self.size)
        for store, box, positions in self.parts:
            values[positions] = read(store, box)
        return values

    def read_gradients(self, stores: Stores) -> np.ndarray:
        values = np.zeros(self.size)
        for store, box, positions in self.parts:
            if gradient := gradient_of(store, stores):
                values[positions] = read(gradient, box)
        return values

    def write_gradients(self, values: np.ndarray, stores: Stores) -> None:
        for store, box, positions in self.parts:
            if gradient := gradient_of(store, stores):
                write(gradient, box, values[positions])


@contextlib.contextmanager
def aside_from_tapes() -> Iterator[Stores]:
    """Runs a block with ti_adstack switched on and no Tape listening. Yields the stores to use."""
    state.config()
    if dispatcher.script:
        dispatcher.script.refuse_read("takes a derivative")
    with contextlib.nullcontext() if dispatcher.is_attached else dispatcher.on_trial(), dispatcher.suspended():
        dispatcher.note_gradients()
        yield Stores(state.device(), dispatcher.registry.stores)


def groups_of(memory: Any, stores: Stores) -> list[list[HostStore]]:
    """The components of a field, an ndarray or a tensor. A struct field has a group for each member."""
    if isinstance(memory, ti.StructField):
        return [group for key in memory.keys for group in groups_of(memory.get_member_field(key), stores)]
    if isinstance(memory, ti.Field):
        state.runtime().materialize()
        return [[stores.of(buffer) for buffer in fields.buffers_of(memory)]]
    array, buffer = arrays.describe(memory, stores.device.is_cpu), arrays.buffer_for(memory, "array")
    buffer.grad = None  # only a launch that takes the array says whether its gradient is in use
    return [[stores.of(buffer, array)]]


def stores_of(memory: Any, stores: Stores) -> list[HostStore]:
    return [store for group in groups_of(memory, stores) for store in group]


def checked_groups(memories: Any, name: str, stores: Stores, needs_grad: bool = True) -> list[list[HostStore]]:
    if not isinstance(memories, (list, tuple)) or not memories:
        raise OptionError(f"`{name}` must be a list of fields or ndarrays.", calling_line(), f"Write {name}=[x].")
    found = []
    for position, memory in enumerate(memories):
        is_memory = isinstance(memory, (ti.Field, ti.Ndarray)) or getattr(memory, "requires_grad", False)
        groups = [g for g in (groups_of(memory, stores) if is_memory else ()) if g[0].buffer.type.is_float]
        if not groups or (needs_grad and not all(map(_has_gradient, (group[0] for group in groups)))):
            reason = (
                f"entry {position} of `{name}` is not a field or an ndarray of floats" + " with a gradient" * needs_grad
            )
            raise OptionError(f"{reason}.", calling_line(), "Create it with needs_grad=True.")
        found += groups
    if len({store for group in found for store in group}) < sum(map(len, found)):
        raise OptionError(f"`{name}` has the same field twice.", calling_line(), "Give it once.")
    return found


def vector_of(memories: Any, name: str, stores: Stores, needs_grad: bool = True) -> Vector:
    """Checks some fields or ndarrays, and joins them in the order of each one's `to_numpy().ravel()`."""
    return Vector((group, group[0].whole) for group in checked_groups(memories, name, stores, needs_grad))


def loss_of(loss: Any, stores: Stores, needs_grad: bool = True) -> Vector:
    vector = vector_of([loss], "loss", stores, needs_grad)
    if vector.size != 1:
        raise OptionError(
            f"`loss` must have one element, and has {vector.size:,}.", calling_line(), "Give it shape ()."
        )
    return vector


def require_apart(first: Vector, second: Vector, reason: str) -> None:
    if not set(first.stores).isdisjoint(second.stores):
        raise OptionError(reason, calling_line())


def require_function(function: Any) -> None:
    if not callable(function):
        raise OptionError(f"{function!r} is not a function.", calling_line(), "Pass the function, with no call.")


def element_parts(element: Element, stores: Stores) -> list[Part]:
    """What a write from Python may change."""
    memory, index = element
    store = stores.of(memory) if isinstance(memory, Buffer) else stores_of(memory, stores)[0]
    cells = [(stores.of(store.buffer.structure), ACTIVE_CELLS, None)] if store.buffer.structure else []
    return [*cells, (store, store.element(index), None)]


def gradient_of(store: HostStore, stores: Stores) -> HostStore | None:
    if not _has_gradient(store):
        return None
    if not store.array:
        return stores.of(store.buffer.grad)  # type: ignore[arg-type]
    buffer = Buffer(f"{store.buffer.name}.grad", store.buffer.type, (), Space.ARRAY, is_gradient=True)
    return stores.of(buffer, arrays.describe(arrays.gradient_of(store.array.owner), stores.device.is_cpu))


def read(store: HostStore, box: Box) -> np.ndarray:
    if store.view is not None or store.is_external:
        return store.read(box)
    with dispatcher.suspended():
        return _owner(store).to_numpy()[slices(box)]


def write(store: HostStore, box: Box, values: Any) -> None:
    """Writes a box, unseen by the Tape. Of a sparse field, only the active cells are written."""
    if store.view is not None or store.is_external:
        return store.write(box, values)
    whole = read(store, store.whole)
    whole[slices(box)] = values
    with dispatcher.suspended():
        _owner(store).from_numpy(whole)


def _owner(store: HostStore) -> Any:
    return store.array.owner if store.array else store.buffer.handle.field


def _has_gradient(store: HostStore) -> bool:
    if not store.array:
        return store.buffer.grad is not None
    return getattr(store.array.owner, "grad", None) is not None or getattr(store.array.owner, "requires_grad", False)
