"""The user's memory, as something whose parts can be saved and put back."""

import abc
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from ti_adstack.executor.commands import Command, nothing, run_each
from ti_adstack.executor.interrupts import run_and_clean_up
from ti_adstack.ir.nodes import Buffer, Space
from ti_adstack.memory.heap import Heap
from ti_adstack.memory.spans import Span
from ti_adstack.passes.analysis.boxes import Box


class Store(abc.ABC):
    """A scalar field, an array, or the set of active cells of a sparse tree. `host.stores` makes them."""

    is_external = False  # Python can write to it unseen

    def __init__(self, buffer: Buffer, whole: Box) -> None:
        self.buffer, self.whole = buffer, whole
        self.is_structure = buffer.space is Space.STRUCTURE
        self.is_sparse = self.is_structure or buffer.container is not None  # so that its cost depends on data
        self.is_gradient = buffer.is_gradient  # or, later, an array that is found to be the gradient of another
        self.has_other_views = False

    @property
    def inside(self) -> Sequence["Store"]:
        """The fields and gradients in the cells of a structure. Any other store has none."""
        return ()

    @property
    @abc.abstractmethod
    def is_destroyed(self) -> bool: ...

    @abc.abstractmethod
    def cost(self, box: Box) -> int:
        """The bytes that a copy takes. For a sparse tree, the most that one has taken so far."""

    @abc.abstractmethod
    def copy(self, box: Box, heap: Heap | None = None) -> "Copy":
        """Room for the values in a box. Nothing is read before the copy's `save` runs."""

    def aside(self, box: Box, heap: Heap | None = None) -> "Copy":
        """As `copy`, for a gradient whose cells are about to change. It goes back once, and activates no cell."""
        return self.copy(box, heap)

    @property
    @abc.abstractmethod
    def restores_from_spans(self) -> bool:
        """Whether `restore_box` and `restore_elements` serve, so that a kernel may do the saving."""

    @property
    def restores_elements(self) -> bool:
        """Whether `restore_elements` serves, even if `restore_box` does not."""
        return self.restores_from_spans

    def effort(self, box: Box) -> int:
        """The bytes that a copy would now have to go through."""
        return self.cost(box)

    @abc.abstractmethod
    def restore_box(self, box: Box, values: Span) -> Command:
        """The command that puts row-major `values` back into a box."""

    @abc.abstractmethod
    def restore_elements(self, values: Span, indices: Span, count: int) -> Command:
        """The command that puts scattered values back.

        `indices` has a row for each value, whose first entry is negative if there is no value.
        """

    def save(self, box: Box) -> "Copy":
        """A copy of what a box holds now."""
        copy = self.copy(box)
        copy.save()
        return copy


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


class Room(NamedTuple):
    """The memory behind a copy: its size, and the leases that keep it."""

    nbytes: int
    leases: Any


class Copy(NamedTuple):
    """Old values of elements in a box."""

    store: Store
    box: Box
    room: Sized  # holds them
    save: Command  # `nothing`, if a kernel fills the copy as it runs
    restore: Command

    @property
    def follows_data(self) -> bool:
        """Whether its size depends on which cells are active."""
        return self.store.is_sparse and isinstance(self.room, LateRoom)


class Saved(Sized, Protocol):
    """Values that a `LateRoom` has saved."""

    def restore(self) -> None:
        """Puts them back. It may be called any number of times."""


class LateRoom:
    """Room that is found only when the values are saved, since its size depends on them."""

    def __init__(self, take: Callable[[], Saved]) -> None:
        self._take = take
        self._saved: Saved | None = None

    @property
    def nbytes(self) -> int:
        return self._saved.nbytes if self._saved else 0

    def save(self) -> None:
        self._saved = self._take()

    def restore(self) -> None:
        assert self._saved
        self._saved.restore()


def sparing(copy: Copy, with_own: bool = False) -> Copy:
    """For the way down: a copy of active cells whose `restore` drops no gradient of a field that lies elsewhere.

    Nor, `with_own`, of a field in those cells. That is the gradient of a starting value, if a step activated the cell.
    """
    inside = copy.store.inside
    own = () if with_own else {store.buffer.grad for store in inside if not store.buffer.is_apart_from_grad}
    gradients = [store for store in inside if store.is_gradient and store.buffer not in own]

    def restore() -> None:
        aside = [gradient.aside(gradient.whole) for gradient in gradients]
        run_each(saved.save for saved in aside)
        copy.restore()
        run_each(restoring(aside))

    return copy._replace(restore=restore) if gradients else copy


def restoring(copies: Iterable[Copy]) -> list[Command]:
    """The commands that put copies back, in order, except that cells come before the values in them."""
    ordered = sorted(copies, key=lambda copy: not copy.store.is_structure)
    return [copy.restore for copy in ordered if not copy.store.is_destroyed]


def restore(copies: Iterable[Copy]) -> None:
    """All of them, even through Ctrl-C."""
    run_and_clean_up(nothing, functools.partial(run_each, restoring(copies)))
