"""Where the cells of a sparse tree lie in the host's memory, for our own machine code. csrc/trees.h has the layout.

A tree has none unless all that Taichi says of it agrees with that layout. Taichi's kernels then serve it instead.
"""

import ctypes
import dataclasses
import functools
import weakref
from ctypes import c_int32, c_int64, c_uint64
from typing import Any

from ti_adstack.executor.availability import has_machine_code
from ti_adstack.host import block_pools, fields, state
from ti_adstack.host.block_pools import BlockPool, Runtime
from ti_adstack.host.sparse_cells import ALLOCATING, Level, level_of
from ti_adstack.ir.nodes import Buffer, Container

MOST_AXES = 12
_KINDS = ("dense", "bitmasked", "pointer", "dynamic", "place")
_FOR_KERNELS = ("find_cell", "reach_cell", "append", "release_cell", "release_list", "collect", "list_pieces")
_FOR_ANNEXES = ("move_gradients", "annex_saved")
_FOR_TAPES = ("save_structure", "restore_structure", "save_values", "clear_values", "restore_values", "restore_trail")


class _LevelStruct(ctypes.Structure):
    """`Level` of csrc/trees.h."""

    _fields_ = (
        *((name, c_int64) for name in ("kind", "cells", "cell_size", "chunk_cells", "offset")),
        *((name, c_uint64) for name in ("parent", "child", "sibling", "root", "pool", "allocate", "host_memory")),
        *(("has_structure", c_int64), ("rank", c_int64)),
        *(("extents", c_int32 * MOST_AXES), ("shape", c_int32 * MOST_AXES), ("lock", c_int64)),
    )


@dataclasses.dataclass(eq=False)
class LevelLayout:
    """The memory layout of one level of a sparse tree. A field is a level with one cell, its element."""

    level: Level
    parent: "LevelLayout | None"
    root: int
    offset: int  # of a node, in the cell above
    cell_size: int
    pool: BlockPool | None
    record: _LevelStruct = dataclasses.field(default_factory=_LevelStruct)

    @property
    def address(self) -> int:
        return ctypes.addressof(self.record)

    @property
    def top(self) -> "LevelLayout":
        return self.parent.top if self.parent else self

    @property
    def node_size(self) -> int:
        cells = self.level.cells
        sizes = {"pointer": 16 * cells, "dynamic": 16, "bitmasked": cells * self.cell_size + 4 * -(-cells // 32)}
        return sizes.get(self.level.kind, cells * self.cell_size)

    def bytes_to_search(self) -> int:
        """About how many bytes a walk over all of a field's elements reads, as the tree is now."""
        path = [self]
        while path[0].parent:
            path.insert(0, path[0].parent)
        nodes, pointers = 1, 0
        for layout in path:
            pointers += nodes * layout.level.cells * (layout.level.kind == "pointer")
            nodes = layout.pool.blocks_in_use * layout.pool.chunk_cells if layout.pool else nodes * layout.level.cells
        return pointers + nodes * self.cell_size  # null pointers are passed over eight at a time


@dataclasses.dataclass
class _Known:
    runtime: Runtime | None = None
    trees: dict[Buffer, dict[int, LevelLayout]] = dataclasses.field(default_factory=dict)  # by structure, then by node


_known: weakref.WeakKeyDictionary[fields.Catalogue, _Known] = weakref.WeakKeyDictionary()


@functools.cache
def library() -> Any:
    """The addresses of the functions of csrc/sparse.cpp."""
    from ti_adstack.executor import jit  # llvmlite is slow to load, and a GPU does without it

    return jit.load_helper("sparse", [f"adstack_{name}" for name in (*_FOR_KERNELS, *_FOR_TAPES, *_FOR_ANNEXES)])


def of_buffer(buffer: Buffer) -> LevelLayout | None:
    """The layout of a sparse field, or of the top sparse level of a structure."""
    node = buffer.handle.snode if buffer.container else buffer.handle.ptr
    return _layouts(buffer.structure or buffer).get(node.id)


def of_container(container: Container) -> LevelLayout | None:
    return _layouts(container.structure).get(container.handle.ptr.id)


def _layouts(structure: Buffer) -> dict[int, LevelLayout]:
    catalogue = fields.catalogue()
    known = _known.get(catalogue) or _known.setdefault(catalogue, _Known())
    if structure not in known.trees:
        is_direct = state.device().is_cpu and has_machine_code()
        known.trees[structure] = _lay_out(level_of(structure.handle.ptr), known) if is_direct else {}
    return known.trees[structure]


def _lay_out(top: Level, known: _Known) -> dict[int, LevelLayout]:
    levels, tree = [*top.path, top, *top.below], fields.catalogue().tree_of(top.node)
    if any(level.kind not in _KINDS or not (level.kind == "place" or level.below) for level in levels):
        return {}
    first = next((level for level in levels if level.kind in ALLOCATING), None)
    if first and not known.runtime:
        known.runtime = block_pools.find_runtime(first)
        if not known.runtime:
            return {}
    tree.address = root = tree.address or block_pools.root_of(first or top)
    layouts: dict[int, LevelLayout] = {}
    for level in levels:
        node, runtime = level.node, known.runtime
        pool = block_pools.pool_of(level, runtime) if runtime and level.kind in ALLOCATING else None
        size = state.ir_type(node.data_type()).size if level.kind == "place" else node.cell_size_bytes
        layout = LevelLayout(level, layouts.get(node.parent.id), root, node.offset_bytes_in_parent_cell, size, pool)
        if not _is_as_expected(layout):
            return {}
        layouts[level.id] = layout
        _fill_record(layout, runtime)
    return layouts


def _is_as_expected(layout: LevelLayout) -> bool:
    """Whether its node ends where the next begins, but for padding, and its bits can be read as words."""
    level, parent = layout.level, layout.level.node.parent
    starts = [parent.get_ch(k).offset_bytes_in_parent_cell for k in range(parent.get_num_ch())]
    room = min([start for start in starts if start > layout.offset], default=parent.cell_size_bytes) - layout.offset
    if level.kind in ALLOCATING and not layout.pool:
        return False
    is_aligned = level.kind != "bitmasked" or level.cells * layout.cell_size % 4 == 0
    return is_aligned and 0 <= room - layout.node_size < 16 and level.cells < 2**31


def _fill_record(layout: LevelLayout, runtime: Runtime | None) -> None:
    level, record = layout.level, layout.record
    record.kind, record.cells, record.cell_size = _KINDS.index(level.kind), level.cells, layout.cell_size
    record.offset, record.root, record.rank = layout.offset, layout.root, level.rank
    record.extents[: level.rank], record.shape[: level.rank] = level.extents, level.shape
    record.has_structure = any(inner.kind not in ("dense", "place") for inner in (level, *level.below))
    if layout.pool and runtime:
        record.pool, record.chunk_cells = layout.pool.address, layout.pool.chunk_cells
        record.allocate, record.host_memory = runtime.allocate, runtime.host_memory
    if above := layout.parent:
        record.parent, record.sibling, above.record.child = above.address, above.record.child, layout.address
