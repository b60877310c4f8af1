"""Gives gradients to inactive cells.

An adjoint must not activate a cell, or the adjoint of an earlier loop over active cells would visit it. So what an
inactive cell is due goes to an annex: a tree of our own, shaped like the user's. After the backward pass the annex is
handed over, which activates the cells whose gradient is not zero.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import ctypes
import enum
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import taichi as ti

from ti_adstack.host import copies, direct_copies, fields, sparse_copies
from ti_adstack.host.sparse_cells import Level, cell_of, element, has_memory, is_active, level_of, store
from ti_adstack.host.storage import Axes, Int, Static, in_kernels, launcher, per_axis
from ti_adstack.ir.nodes import Buffer
from ti_adstack.ir.types import F16
from ti_adstack.memory.stores import Saved
from ti_adstack.passes.ad.reverse.memory import Annexed
from ti_adstack.passes.analysis.boxes import Box


class Move(enum.IntFlag):
    """For each cell of an annex. csrc/sparse.cpp has the same."""

    TAKE = 1  # the gradient of the user's cell
    GIVE = 2  # all that the annex then has, unless that is zero
    ONLY_TO_ACTIVE = 4


class Annex:
    def __init__(self, structure: Buffer) -> None:
        self.structure, top = structure, level_of(structure.handle.ptr)
        builder, self._flag = fields.new_builder(), ti.field(ti.i32)
        builder.place(self._flag)
        self._pairs: tuple[tuple[Any, Level], ...] = ()  # a field of the annex, and the gradient that it stands for
        nodes: dict[Level, Any] = {}
        for leaf in (leaf for leaf in top.below if leaf.kind == "place" and fields.is_gradient(leaf.node)):
            parent: Any = builder
            for level in leaf.path:
                parent = nodes[level] = nodes.get(level) or _node_like(level, parent)
            parent.place(field := ti.field(leaf.node.data_type()))
            self._pairs += ((field, leaf),)
        self._top, self._tree = nodes[top], fields.catalogue().tree_of(top.node)
        self._tree.dependants.append(fields.finalize(builder))
        self.is_used = _hidden(self._flag, "has_annexed")
        self.buffers = {leaf.id: _hidden(field, "annex") for field, leaf in self._pairs}
        self._before: Saved | None = None  # the active cells, before bare calls added to them
        gradients = (fields.catalogue().buffer(leaf.node) for _, leaf in self._pairs)
        pairs = [
            (direct_copies.layout_of(own), direct_copies.layout_of(gradient))
            for own, gradient in zip(self.buffers.values(), gradients, strict=True)
            if own.type is not F16
        ]
        self._direct = [(own, gradient) for own, gradient in pairs if own and gradient]
        self._direct = self._direct if len(self._direct) == len(self._pairs) else []
        self._no_cells = direct_copies.SavedStructure(self._direct[0][0]) if self._direct else None

    @property
    def is_empty(self) -> bool:
        if self._tree.destroyed:
            return True
        return not (self._flag_on_host.value if self._direct else _read(self._flag))

    @property
    def _flag_on_host(self) -> ctypes.c_int32:
        return ctypes.c_int32.from_address(self.is_used.handle.address)

    def change_element(self, gradient: Buffer, index: Sequence[int], addend: float, takes: bool) -> float:
        """Does for one element what an adjoint would. `index` counts from zero. Returns the gradient that it had."""
        own, leaf = next(pair for pair in self._pairs if pair[1].id == gradient.handle.snode.id)
        return _change_element(own, leaf, self._flag, per_axis(index), addend, takes)

    def note_use(self) -> None:
        if self._direct:
            self._flag_on_host.value = 1
        else:
            _raise(self._flag)

    def hand_over(self) -> None:
        self._move(Move.TAKE | Move.GIVE)

    def empty(self) -> None:
        self._before = None
        if self._no_cells:
            self._flag_on_host.value = 0
            for own, _ in self._direct:
                direct_copies.clear(own)
            self._no_cells.restore()
        else:
            _zero(self._pairs, self._flag)
            _deactivate_all(level_of(self._top.ptr))

    def lend(self) -> None:
        """Hands over in a way that can be taken back."""
        self._before = copies.save_structure(self.structure)
        self.hand_over()

    def take_back(self) -> None:
        assert self._before
        self._move(Move.TAKE)
        self._before.restore()
        self._move(Move.GIVE | Move.ONLY_TO_ACTIVE)  # the annex of a list starts with entries that the list has

    def _move(self, move: Move) -> None:
        for own, gradient in self._direct:
            direct_copies.move_gradients(own, gradient, move)
        if not self._direct:
            _move(self._pairs, Move.TAKE in move, Move.GIVE in move, Move.ONLY_TO_ACTIVE in move)


class GradientAside:
    """A sparse gradient, saved while the way down changes its cells. What then has no cell goes to the annex."""

    def __init__(self, gradient: Buffer, box: Box) -> None:
        leaf = None if gradient.type is F16 else direct_copies.layout_of(gradient)  # the C++ adds no halves
        self._gradient = gradient
        self._values = (
            direct_copies.SavedValues(leaf, box) if leaf else sparse_copies.SavedValues(gradient.handle.snode, box)
        )
        self.nbytes = self._values.nbytes

    def restore(self) -> None:
        if not self._values.restore_where_there_is_memory():
            return
        if annex := annex_of(self._gradient):
            self._values.add_rest_to(annex.buffers[self._gradient.handle.snode.id])
            annex.note_use()
        else:
            self._values.restore()


def _node_like(level: Level, parent: Any) -> Any:
    extents = level.extents
    if level.growing_axis is not None:
        count = extents[level.growing_axis]
        return parent.dynamic(ti.axes(level.growing_axis), count, min(count, 256))
    return getattr(parent, level.kind)(ti.axes(*level.axes), [extents[axis] for axis in level.axes])


def _hidden(field: Any, name: str) -> Buffer:
    [buffer] = fields.buffers_of(field)
    buffer.name, buffer.is_hidden, buffer.is_gradient = name, True, True
    return buffer


_annexes: weakref.WeakKeyDictionary[fields.Catalogue, dict[Buffer, Annex]] = weakref.WeakKeyDictionary()


def annex_of(gradient: Buffer) -> Annex | None:
    """None if its tree holds nothing but gradients, so that no loop of the forward pass goes over it."""
    annexes, structure = _annexes.setdefault(fields.catalogue(), {}), gradient.structure
    assert structure
    if structure not in annexes:
        leaves = (level for level in level_of(structure.handle.ptr).below if level.kind == "place")
        if all(fields.is_gradient(leaf.node) for leaf in leaves):
            return None
        annexes[structure] = Annex(structure)
    return annexes[structure]


def annexed(gradient: Buffer) -> Annexed | None:
    annex = annex_of(gradient)
    return Annexed(annex.buffers[gradient.handle.snode.id], annex.is_used) if annex else None


def _in_use() -> list[Annex]:
    return [annex for annex in _annexes.get(fields.catalogue(), {}).values() if not annex.is_empty] if _annexes else []


def hand_over() -> None:
    """At the end of a Tape's backward pass."""
    for annex in _in_use():
        annex.hand_over()


def empty() -> None:
    """Cells that were handed over stay active."""
    for annex in _in_use():
        annex.empty()


def run_bare(adjoint: Callable[[], None], touched: Iterable[Buffer], goes_on: Callable[[], bool]) -> bool:
    """Any bare call may be the last, so each hands over. If the next `goes_on` with that backward pass, it takes back.

    Returns whether there is anything to take back.
    """
    lent = _in_use()
    if lent and not goes_on():
        empty()
        lent = []
    structures = (
        {part.structure or part for buffer in touched for part in (buffer, buffer.grad or buffer)} if lent else set()
    )
    for annex in lent:
        if annex.structure in structures:
            annex.take_back()
    try:
        adjoint()
    finally:
        in_use = _in_use()
        for annex in in_use:
            if annex not in lent or annex.structure in structures:
                annex.lend()
    return bool(in_use)


@launcher
def _read(flag: Static) -> Int:
    return flag[None]


@launcher
def _raise(flag: Static):
    flag[None] = 1


def _deactivate_all(top: Level) -> None:
    for level in reversed([top, *top.below]):
        if level.kind in ("pointer", "bitmasked", "dynamic"):
            _deactivate(level)


@launcher
def _deactivate(level: Static):
    if ti.static(level.kind != "dynamic"):
        for index in ti.grouped(level.snode):
            ti.deactivate(level.snode, index)
    elif ti.static(len(level.path) > 0):
        for index in ti.grouped(level.path[-1].snode):
            ti.deactivate(level.snode, index)
    else:
        ti.deactivate(level.snode, [])


@in_kernels
def _even_share(leaf: Level) -> int:
    """Taichi skips the last cells of a node that it cannot cut into equal parts."""
    return math.gcd(leaf.path[-1].cells, 128)


@launcher
def _move(pairs: Static, takes: Static, gives: Static, only_to_active: Static):
    """In two loops, since Taichi would reuse the look-up of a cell from before it was activated."""
    for field, leaf in ti.static(pairs):
        if ti.static(takes):
            ti.loop_config(block_dim=_even_share(leaf))
            for index in ti.grouped(field):
                gradient = element(leaf, cell_of(leaf, index))
                if gradient != 0:
                    field[index] += gradient
                    store(element(leaf, cell_of(leaf, index)), 0)
        if ti.static(gives):
            ti.loop_config(block_dim=_even_share(leaf))
            for index in ti.grouped(field):
                if field[index] != 0 and (not only_to_active or is_active(leaf, cell_of(leaf, index))):
                    store(element(leaf, cell_of(leaf, index)), field[index])
                    field[index] = 0


@launcher
def _change_element(own: Static, leaf: Static, flag: Static, at: Axes, addend: ti.f64, takes: Static) -> ti.f64:
    """A bitmasked cell that was deactivated keeps its gradient, for the write that filled it."""
    for mask in ti.static(leaf.masks):
        ti.no_activate(mask.snode)
    index = ti.Vector([at[axis] for axis in ti.static(range(len(leaf.axes)))])
    cell, is_there = cell_of(leaf, index), has_memory(leaf, cell_of(leaf, index))
    in_cell, in_annex = ti.f64(element(leaf, cell)), ti.f64(own[index])
    if is_there:
        store(element(leaf, cell), 0 if ti.static(takes) else in_cell + addend)
    if ti.static(takes):
        if in_annex != 0:
            own[index] = 0
    elif not is_active(leaf, cell):
        store(own[index], in_annex + (0 if is_there else addend))
        flag[None] = 1
    return in_cell + in_annex


@launcher
def _zero(pairs: Static, flag: Static):
    flag[None] = 0
    for field, leaf in ti.static(pairs):
        ti.loop_config(block_dim=_even_share(leaf))
        for index in ti.grouped(field):
            field[index] = 0
