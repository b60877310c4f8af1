"""Finds the pools from which Taichi takes the blocks of pointers and the chunks of lists, on the CPU.

Taichi shows Python neither its pools nor the runtime that holds them. But it will give the address of the zeros that
stand in for an inactive cell, and it allocates those straight after the last array of that level's pool. The array ends
with the address of the runtime. Nothing is followed before the numbers beside it have been found to be as expected.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import ctypes
from ctypes import c_int32, c_uint64
from typing import Any, NamedTuple

import taichi as ti
from taichi.lang import expr, impl

from ti_adstack.host.sparse_cells import Level
from ti_adstack.host.storage import Static, in_kernels, launcher

_PAGE, _ARRAY_END = 4096, 128  # an array starts a page, and the zeros start this far into the one that it ends in
_MOST_TREES, _MOST_NODES, _MOST_CHUNKS = 512, 1024, 128 * 1024


class _ArrayEnd(ctypes.Structure):
    _fields_ = (
        *(("element_size", c_uint64), ("chunk_length", c_uint64)),
        *(("chunk_bits", c_int32), ("lock", c_int32), ("length", c_int32), ("runtime", c_uint64)),
    )

    def holds(self, size: int) -> bool:
        return self.element_size == size and 0 <= self.chunk_bits < 32 and self.chunk_length == 1 << self.chunk_bits


class _Pool(ctypes.Structure):
    _fields_ = (
        *(("runtime", c_uint64), ("lock", c_int32), ("block_size", c_int32), ("chunk_length", c_int32)),
        *(("taken", c_int32), ("free", c_uint64), ("released", c_uint64), ("blocks", c_uint64)),
    )


class Runtime(ctypes.Structure):
    _fields_ = (
        *(("reserves", c_uint64 * 5), ("reserved_bytes", c_uint64), ("allocate", c_uint64), ("printing", c_uint64 * 3)),
        *(("host_memory", c_uint64), ("roots", c_uint64 * _MOST_TREES), ("sizes", c_uint64 * _MOST_TREES)),
        *(("threads", c_uint64 * 2), ("lists", c_uint64 * _MOST_NODES)),
        *(("pools", c_uint64 * _MOST_NODES), ("zeros", c_uint64 * _MOST_NODES)),
    )


class BlockPool(NamedTuple):
    address: int
    zeros: int  # the address of what an inactive cell reads as
    chunk_cells: int  # 1 for a pointer

    @property
    def blocks_in_use(self) -> int:
        pool = _Pool.from_address(self.address)
        return _end_of(pool.blocks).length - max(_end_of(pool.free).length - pool.taken, 0)


def root_of(level: Level) -> int:
    """The address of the tree. Nothing above the level allocates."""
    return int(_addresses(level)[0]) - _offset_of(level)


def find_runtime(level: Level) -> Runtime | None:
    """Finds Taichi's runtime by way of a level that allocates, and has no such level above it."""
    node, child = map(int, _addresses(level))
    # A list has its length and its first chunk where a pointer has its locks and its blocks.
    is_list, offset = level.kind == "dynamic", level.node.get_ch(0).offset_bytes_in_parent_cell
    gate = c_int32.from_address(node + 4) if is_list else c_uint64.from_address(node + 8 * level.cells)
    if held := gate.value:
        if child - offset != (c_uint64.from_address(node + 8).value + 8 if is_list else held):
            return None
        gate.value = 0  # the first cell is inactive for as long as Taichi is being asked
        try:
            child = int(_addresses(level)[1])
        finally:
            gate.value = held
    zeros = child - offset
    if zeros % _PAGE != _ARRAY_END or level.id >= _MOST_NODES:
        return None
    end = _ArrayEnd.from_address(zeros - _ARRAY_END)
    if not (_cells_in(level, end.element_size) and end.holds(end.element_size) and end.runtime):
        return None
    runtime = Runtime.from_address(end.runtime)
    is_right = runtime.zeros[level.id] == zeros and node - _offset_of(level) in runtime.roots
    return runtime if is_right and not runtime.reserved_bytes else None  # a reserve would replace `allocate`


def pool_of(level: Level, runtime: Runtime) -> BlockPool | None:
    if level.id >= _MOST_NODES or not (address := runtime.pools[level.id]):
        return None
    pool, owner = _Pool.from_address(address), ctypes.addressof(runtime)
    if pool.runtime != owner or not (cells := _cells_in(level, pool.block_size)):
        return None
    arrays = ((_end_of(pool.free), 4), (_end_of(pool.released), 4), (_end_of(pool.blocks), pool.block_size))
    is_right = all(end.runtime == owner and end.holds(size) for end, size in arrays)
    return BlockPool(address, runtime.zeros[level.id], cells) if is_right else None


def _end_of(array: int) -> _ArrayEnd:
    return _ArrayEnd.from_address(array + 8 * _MOST_CHUNKS)


def _cells_in(level: Level, block_size: int) -> int:
    """0 if no block of the level can have this size."""
    size = level.node.cell_size_bytes
    if level.kind == "pointer":
        return int(block_size == size)
    return (block_size - 8) // size if size and block_size > 8 and (block_size - 8) % size == 0 else 0


def _offset_of(level: Level) -> int:
    return sum(above.node.offset_bytes_in_parent_cell for above in (*level.path, level))


@in_kernels
def _first_address(node: Any) -> Any:
    index = expr.make_expr_group([0] * node.parent.num_active_indices())
    return expr.Expr(impl.get_runtime().compiling_callable.ast_builder().expr_snode_get_addr(node, index))


@launcher
def _addresses(level: Static) -> ti.types.vector(2, ti.u64):  # type: ignore[valid-type]
    """The addresses of the first node of a level, and of the first thing in its first cell."""
    return ti.Vector([_first_address(level.node), _first_address(level.node.get_ch(0))])
