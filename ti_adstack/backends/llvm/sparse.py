"""Turns what a program does with sparse trees into loads and stores at addresses. csrc/trees.h has the layout.

    x[i]               ->   block = blocks[i // 8] or zeros; block[i % 8]
    x[i] = v           ->   if not blocks[i // 8]: allocate it; blocks[i // 8][i % 8] = v
    parallel i in x    ->   list the pieces of active cells; parallel piece, k: ...

Look-ups are ordinary loads, so they are shared and run across lanes like any other. Only allocating, freeing, listing
and walking along a long list are calls.
"""

import dataclasses
import math
from collections import ChainMap
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ti_adstack.backends.llvm.addressing import Flattening
from ti_adstack.backends.llvm.sparse_ops import FixedAddress, OverPieces, TreeCall
from ti_adstack.host import tree_layouts
from ti_adstack.host.tree_layouts import LevelLayout
from ti_adstack.ir import recipes
from ti_adstack.ir.nodes import TRUE, Buffer, Container, Op, Program, Region, Space, Value, const, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Cell, CellAction, Load, Loop, MemoryOp, Parallel
from ti_adstack.ir.types import I32, I64, Type
from ti_adstack.passes.transforms.cleanup import remove_dead_code

Index = tuple[Value, ...]  # of a cell, among all those of its level, on every axis of the tree

_ACTIONS = {
    "dense": {CellAction.NO_ACTIVATE},
    "pointer": set(CellAction) - {CellAction.LENGTH, CellAction.APPEND},
    "bitmasked": set(CellAction) - {CellAction.LENGTH, CellAction.APPEND},
    "dynamic": set(CellAction) - {CellAction.IS_ACTIVE, CellAction.ACTIVATE},
}
_CELLS_IN_PIECE = {"pointer": 1, "bitmasked": 32, "dynamic": 16}


def can_lower(op: Op, buffer: Buffer) -> bool:
    """`buffer` is a sparse field or a structure."""
    if not isinstance(op, Cell):
        return tree_layouts.of_buffer(buffer) is not None
    layout = tree_layouts.of_container(op.container)
    if layout is None or op.action not in _ACTIONS[layout.level.kind]:
        return False
    axes = _axes_of(layout)
    return op.action is CellAction.NO_ACTIVATE or not axes or op.rank == len(axes)


def lower_addresses(program: Program) -> Program:
    """Gives every access one flat offset, in sparse fields too."""
    return remove_dead_code(_Lowering(program).run(program))


class _Memory(NamedTuple):
    """The handle of a buffer whose offsets count from address zero."""

    tree: Hashable
    address: int = 0
    byte_offset: int = 0


class _Address(NamedTuple):
    """In bytes. The terms are kept apart, so that the analyses see which elements are neighbours."""

    base: Value
    terms: tuple[tuple[Value, int], ...] = ()
    constant: int = 0

    def plus(self, count: Value | int, size: int = 1) -> "_Address":
        if isinstance(count, int):
            return self._replace(constant=self.constant + count * size)
        return self._replace(terms=(*self.terms, (count, size)))


def _axes_of(layout: LevelLayout) -> list[int]:
    """Those by which an operation on the cells of this level is indexed."""
    return layout.level.list_axes if layout.level.kind == "dynamic" else layout.level.axes


def _laid_out(container: Container) -> LevelLayout:
    layout = tree_layouts.of_container(container)
    assert layout
    return layout


def _deactivated_in(op: Op) -> list[LevelLayout]:
    ops = (inner for inner in (op, *op.nested()) if isinstance(inner, Cell) and inner.action is CellAction.DEACTIVATE)
    return list(dict.fromkeys(_laid_out(inner.container) for inner in ops))


class _Lowering(Flattening):
    def __init__(self, program: Program) -> None:
        super().__init__()
        cells = [op for op in program.body.walk() if isinstance(op, Cell)]
        self.never_activated = {_laid_out(op.container) for op in cells if op.action is CellAction.NO_ACTIVATE}
        self.deactivates = any(op.action is CellAction.DEACTIVATE for op in cells)
        # The addresses of the cells that are known to be active here, by level and index.
        self.active: ChainMap[tuple[LevelLayout, Index], _Address] = ChainMap()
        self.words: dict[tuple[LevelLayout, str], Buffer] = {}
        self.addresses: dict[int, FixedAddress] = {}

    def inline(self, region: Region, params: Sequence[Value] = ()) -> list[Value]:
        self.active = self.active.new_child()
        yields = super().inline(region, params)
        self.active = self.active.parents
        return yields

    def visit(self, op: Op) -> Sequence[Value]:
        deactivated = _deactivated_in(op) if self.deactivates else []
        if deactivated and isinstance(op, (Loop, Parallel)):
            self.forget_active_cells()
        if isinstance(op, Cell):
            results = [self.act(op)]
        elif isinstance(op, Parallel) and op.cells:
            results = self.over_pieces(op, _laid_out(op.cells))
        elif isinstance(op, MemoryOp) and op.buffer.container:
            results = self.access(op)
        else:
            results = list(super().visit(op))
        for layout in deactivated if self.b.depth == 0 else ():
            self.call("collect", layout)
        return results

    def forget_active_cells(self) -> None:
        for known in self.active.maps:
            known.clear()

    def flattened(self, buffer: Buffer) -> Buffer:
        if buffer.container and buffer not in self.flat:
            self.flat[buffer] = _anywhere(buffer.name, buffer.type, buffer.structure)
        return super().flattened(buffer)

    def written_in(self, op: Op) -> frozenset:
        written = set(super().written_in(op))
        for inner in op.nested():
            layout = None
            if isinstance(inner, Cell) and inner.writes:
                layout = _laid_out(inner.container)
            elif inner.writes and inner.buffer.container:
                layout = _laid_out(inner.buffer.container)
            while layout:
                written.add(self.gates(layout))
                layout = layout.parent
        return frozenset(written)

    # Elements and cells

    def access(self, op: MemoryOp) -> list[Value]:
        leaf = tree_layouts.of_buffer(op.buffer)
        assert leaf
        address = self.node(leaf, self.spread(leaf, leaf.level.axes, op.indices), op.writes)
        flat = self.flattened(op.buffer)
        args = [self.in_units(address, flat.type.size), *self.map(op.args[len(op.indices) :])]
        if isinstance(op, Load):
            return [self.b.load(flat, args)]
        return self.b.op(dataclasses.replace(op, buffer=flat), args, [result.type for result in op.results])

    def act(self, op: Cell) -> Value:
        b, layout, action = self.b, _laid_out(op.container), op.action
        if action is CellAction.NO_ACTIVATE:
            return i32(0)
        index, kind = self.spread(layout, _axes_of(layout), op.args[: op.rank]), layout.level.kind
        if kind == "dynamic":
            node = self.node_below(layout, index, action is CellAction.APPEND)
            if action is CellAction.LENGTH:
                return self.length(layout, node)
            if action is CellAction.APPEND:  # stores of its values follow it
                return b.cast(self.ask("append", layout, node), I32)
            b.when(b.ne(self.length(layout, node), 0), lambda: self.call("release_list", layout, node))
            self.forget_active_cells()
            return i32(0)
        node, number = self.node(layout, index, False), self.number(layout, index)
        if action is CellAction.ACTIVATE:  # as in Taichi, the cells above stay as they are
            self.activate(layout, node, number)
        elif action is CellAction.IS_ACTIVE:
            return b.cast(self.is_active(layout, node, number), I32)
        elif kind == "pointer":
            b.when(self.is_active(layout, node, number), lambda: self.call("release_cell", layout, node, number))
        else:
            word, bit = self.bit(layout, node, number)
            b.atomic(Operator.AND, self.gates(layout), [word], b.xor(bit, -1))
        if action is CellAction.DEACTIVATE:
            self.forget_active_cells()
        return i32(0)

    def spread(self, layout: LevelLayout, axes: Sequence[int], index: Sequence[Value]) -> Index:
        given = dict(zip(axes, self.map(index), strict=False))
        return tuple(given.get(axis, i32(0)) for axis in range(layout.level.rank))

    def above(self, layout: LevelLayout, index: Index) -> Index:
        """The index of the cell that holds this one's node."""
        extents, shape = layout.level.extents, layout.level.shape
        pairs = zip(index, extents, shape, strict=True)
        return tuple(self.b.floordiv(i, extent) if extent < whole else i32(0) for i, extent, whole in pairs)

    def number(self, layout: LevelLayout, index: Index) -> Value:
        """Of a cell within its node."""
        b, level = self.b, layout.level
        axes = [axis for axis, extent in enumerate(level.extents) if extent > 1]
        digits = [b.mod(index[a], level.extents[a]) if level.extents[a] < level.shape[a] else index[a] for a in axes]
        return recipes.flat_index(b, digits, [i32(level.extents[axis]) for axis in axes])

    def node(self, layout: LevelLayout, index: Index, activates: bool) -> _Address:
        return self.node_below(layout, self.above(layout, index), activates)

    def node_below(self, layout: LevelLayout, above: Index, activates: bool) -> _Address:
        cell = self.cell(layout.parent, above, activates) if layout.parent else _Address(self.fixed(layout.root))
        return cell.plus(layout.offset)

    def cell(self, layout: LevelLayout, index: Index, activates: bool) -> _Address:
        """That of an inactive cell may be the address of zeros."""
        if known := self.active.get((layout, index)):
            return known
        node, number = self.node(layout, index, activates), self.number(layout, index)
        if not activates or layout in self.never_activated:
            return self.look_up(layout, node, number)
        address = self.activate(layout, node, number)
        if self.is_settled(layout):
            self.active[layout, index] = address
        return address

    def is_settled(self, layout: LevelLayout | None) -> bool:
        """Whether a write gives a cell an address that later activations cannot change."""
        return layout is None or (
            not (layout.pool and layout in self.never_activated) and self.is_settled(layout.parent)
        )

    def look_up(self, layout: LevelLayout, node: _Address, number: Value) -> _Address:
        b, pool = self.b, layout.pool
        if pool is None:
            return node.plus(number, layout.cell_size)
        if layout.level.kind == "pointer":
            address = self.block(layout, node, number)
        else:
            near, is_near = self.in_first_chunk(layout, node, number)
            address = b.select(is_near, near, const(I64, 0))
            if pool.chunk_cells < layout.level.cells:
                is_far = b.and_(b.le(pool.chunk_cells, number), b.lt(number, self.length(layout, node)))
                [address] = b.branch(is_far, lambda: [self.ask("find_cell", layout, node, number)], lambda: [address])
        return _Address(b.select(b.eq(address, 0), self.fixed(pool.zeros), address))

    def activate(self, layout: LevelLayout, node: _Address, number: Value) -> _Address:
        b, kind = self.b, layout.level.kind
        if kind == "pointer":

            def allocate() -> list[Value]:
                self.call("reach_cell", layout, node, number)
                return [self.block(layout, node, number)]

            block = self.block(layout, node, number)
            return _Address(b.branch(b.eq(block, 0), allocate, lambda: [block])[0])
        if kind == "dynamic":
            near, is_near = self.in_first_chunk(layout, node, number)
            [address] = b.branch(is_near, lambda: [near], lambda: [self.ask("reach_cell", layout, node, number)])
            return _Address(address)
        if kind == "bitmasked":
            word, bit = self.bit(layout, node, number)
            is_clear = b.eq(b.and_(b.load(self.gates(layout), [word]), bit), 0)
            b.when(is_clear, lambda: b.atomic(Operator.OR, self.gates(layout), [word], bit))
        return node.plus(number, layout.cell_size)

    # What each kind of node keeps beside its cells

    def is_active(self, layout: LevelLayout, node: _Address, number: Value) -> Value:
        if layout.level.kind == "pointer":
            return self.b.ne(self.block(layout, node, number), 0)
        word, bit = self.bit(layout, node, number)
        return self.b.ne(self.b.and_(self.b.load(self.gates(layout), [word]), bit), 0)

    def block(self, layout: LevelLayout, node: _Address, number: Value) -> Value:
        return self.word(self.gates(layout), node.plus(layout.level.cells, 8).plus(number, 8))

    def bit(self, layout: LevelLayout, node: _Address, number: Value) -> tuple[Value, Value]:
        b, bits = self.b, node.plus(layout.level.cells, layout.cell_size)
        return self.in_units(bits.plus(b.shr(number, 5), 4), 4), b.shl(i32(1), b.and_(number, 31))

    def length(self, layout: LevelLayout, node: _Address) -> Value:
        return self.b.cast(self.b.shr(self.word(self.gates(layout), node), 32), I32)

    def in_first_chunk(self, layout: LevelLayout, node: _Address, number: Value) -> tuple[Value, Value]:
        """The address that a cell of a list would have there, and whether it is there."""
        assert layout.pool
        b, chunk = self.b, self.word(self.gates(layout), node.plus(8))
        is_there = recipes.within(b, number, b.min(self.length(layout, node), layout.pool.chunk_cells))
        return self.in_units(_Address(chunk).plus(8).plus(number, layout.cell_size), 1), b.and_(
            is_there, b.ne(chunk, 0)
        )

    # Loops over active cells

    def over_pieces(self, op: Parallel, layout: LevelLayout) -> list[Value]:
        """`list_pieces` in csrc/sparse.cpp says what a piece is."""
        b, level, listed = self.b, layout.level, self.buffer(layout, "pieces", I64)
        pieces = _Address(self.ask("list_pieces", layout, buffer=listed))
        size = min(level.cells, _CELLS_IN_PIECE.get(level.kind, level.cells))

        def body(piece: Value, k: Value) -> Sequence[Value]:
            record = pieces.plus(8).plus(piece, 8 * (4 + level.rank))
            first, block, *rest = (self.word(listed, record.plus(word, 8)) for word in range(4 + level.rank))
            bits, start, *corner = (b.cast(word, I32) for word in rest)
            # Where a piece is all of a node, or starts at a multiple of 32, the lanes are seen to share a row.
            starts = {"dense": i32(0), "bitmasked": b.mul(start, 32) if level.cells > 32 else i32(0)}
            number, steps, index = b.add(starts.get(level.kind, start), k), level.cells, []
            for at, extent, whole in zip(corner, level.extents, level.shape, strict=True):
                is_first, steps = steps == level.cells, steps // extent
                digit = b.floordiv(number, steps) if extent > 1 else i32(0)
                index.append(b.add(at if extent < whole else i32(0), digit if is_first else b.mod(digit, extent)))
            self.active = self.active.new_child()
            self.note_own_cell(layout, tuple(index), _Address(first).plus(k, layout.cell_size), block)
            is_active = TRUE if level.kind in ("dense", "pointer") else b.ne(b.and_(b.shr(bits, k), 1), 0)
            b.when(is_active, lambda: self.inline(op.body, [index[axis] for axis in level.axes]))
            self.active = self.active.parents
            return ()

        like = OverPieces(workers=op.workers, exact=op.exact, in_order=op.in_order)
        return b.parallel([b.cast(self.word(listed, pieces), I32), i32(size)], body, like)

    def note_own_cell(self, layout: LevelLayout, index: Index, address: _Address, block: Value) -> None:
        """Fields in the cell, or beside it in the same block, need no look-up."""
        self.active[layout, index] = address
        while layout.parent:
            layout, index = layout.parent, self.above(layout, index)
            if layout.pool:
                self.active[layout, index] = _Address(block)
                return

    # Addresses and calls

    def in_units(self, address: _Address, size: int) -> Value:
        b = self.b
        terms = [b.mul(b.cast(count, I64), stride // size) for count, stride in address.terms]
        return b.sum([b.shr(address.base, int(math.log2(size))), *terms, const(I64, address.constant // size)])

    def word(self, buffer: Buffer, address: _Address) -> Value:
        return self.b.load(buffer, [self.in_units(address, 8)])

    def fixed(self, address: int) -> Value:
        return self.addresses.setdefault(address, FixedAddress("address", address))

    def buffer(self, layout: LevelLayout, name: str, type: Type) -> Buffer:
        if (layout, name) not in self.words:
            self.words[layout, name] = _anywhere(name, type, (layout, name))
        return self.words[layout, name]

    def gates(self, layout: LevelLayout) -> Buffer:
        """The words that tell which cells of a level are active."""
        return self.buffer(layout, "gates", I32 if layout.level.kind == "bitmasked" else I64)

    def ask(self, function: str, layout: LevelLayout, *args: Any, buffer: Buffer | None = None) -> Value:
        buffer = self.buffer(layout, "chunks", I64) if function == "find_cell" else buffer  # which changes no gate
        return self.call(function, layout, *args, buffer=buffer, types=[I64])[0]

    def call(
        self,
        function: str,
        layout: LevelLayout,
        node: _Address | None = None,
        number: Value | None = None,
        *,
        buffer: Buffer | None = None,
        types: Sequence[Type] = (),
    ) -> list[Value]:
        b, zero, code = self.b, const(I64, 0), tree_layouts.library()[f"adstack_{function}"]
        args = [self.in_units(node, 1) if node else zero, b.cast(number, I64) if number else zero]
        like = TreeCall(buffer or self.gates(layout), Operator.EXCHANGE)
        return b.op(like, [*args, self.fixed(layout.address), self.fixed(code)], types)


def _anywhere(name: str, type: Type, tree: Hashable) -> Buffer:
    """A flat buffer that spans all memory."""
    return Buffer(name, type, (i32(0),), Space.FIELD, handle=Buffer(name, type, (), Space.FIELD, handle=_Memory(tree)))
