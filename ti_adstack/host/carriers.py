"""Lets a special kind of float pass through Taichi's vectors, matrices, structs and `fill` in Python.

Taichi turns their entries into plain numbers. So a matrix keeps the special ones beside its own, by index.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import taichi as ti
from taichi.lang import ops
from taichi.lang.matrix import MatrixType, VectorType
from taichi.lang.struct import StructType

from ti_adstack.host import arrays, state
from ti_adstack.host.patches import Patches

Original = Callable[..., Any]


class Carriers:
    def __init__(self, is_special: Callable[[Any], bool]) -> None:
        """A special float has a method `rounded(value)`, which gives another with the same meaning."""
        self._is_special = is_special

    def attach(self, patches: Patches) -> None:
        patches.around(ti.Matrix, "__init__", self._construct)
        patches.around(ti.Matrix, "__getitem__", self._get)
        patches.around(ti.Matrix, "__setitem__", self._set)
        patches.around(ti.Matrix, "_set_entries", self._set_all)
        patches.around(ti.Matrix, "to_list", self._to_list)
        for type in (MatrixType, VectorType):
            patches.around(type, "_instantiate_in_python_scope", self._instantiate)
        patches.around(StructType, "cast", self._cast)
        for name in ("_unary_operation", "_binary_operation"):
            patches.around(ops, name, self._operate)

    def _entries(self, value: Any) -> list:
        """Flat, in row-major order."""
        value = value.to_list() if isinstance(value, ti.Matrix) else value
        if isinstance(value, (list, tuple)):
            return [entry for part in value for entry in self._entries(part)]
        return list(value.ravel()) if isinstance(value, np.ndarray) else [value]

    def _keep(self, matrix: Any, entries: Sequence[Any]) -> None:
        vars(matrix).pop("adstack_floats", None)
        if not matrix.is_host_access and matrix.entries.dtype.kind == "f" and any(map(self._is_special, entries)):
            pairs = zip(np.ndindex(matrix.entries.shape), entries, strict=False)
            matrix.adstack_floats = {
                index: entry.rounded(matrix.entries[index]) for index, entry in pairs if self._is_special(entry)
            }

    def _kept(self, matrix: Any, index: Any, value: Any) -> Any:
        """Numpy may have changed the entry since."""
        kept = vars(matrix).get("adstack_floats")
        if not kept or not isinstance(value, np.floating):
            return value
        special = kept.get(self._index(matrix, index))
        return special if self._is_special(special) and special == value else value

    def _index(self, matrix: Any, index: Any) -> tuple:
        indices = index if isinstance(index, (list, tuple)) else [index]
        return tuple(
            i % n if isinstance(i, (int, np.integer)) else None
            for i, n in zip(indices, matrix.entries.shape, strict=True)
        )

    def _construct(self, original: Original, matrix: Any, arr: Any, *rest: Any, **keywords: Any) -> None:
        original(matrix, arr, *rest, **keywords)
        if not isinstance(arr, np.ndarray):
            self._keep(matrix, self._entries(arr))

    def _get(self, original: Original, matrix: Any, index: Any) -> Any:
        return self._kept(matrix, index, original(matrix, index))

    def _set(self, original: Original, matrix: Any, index: Any, value: Any) -> None:
        original(matrix, index, value)
        if not matrix.is_host_access and matrix.entries.dtype.kind == "f":
            index, kept = self._index(matrix, index), vars(matrix).setdefault("adstack_floats", {})
            kept[index] = (
                value.rounded(matrix.entries[index]) if self._is_special(value) and None not in index else None
            )

    def _set_all(self, original: Original, matrix: Any, value: Any) -> None:
        original(matrix, value)
        if not matrix.is_host_access:
            self._keep(matrix, self._entries(value))

    def _to_list(self, original: Original, matrix: Any) -> list:
        entries = original(matrix)
        for index in vars(matrix).get("adstack_floats", ()):
            if None not in index and self._is_special(entry := matrix[index]):
                row = entries[index[0]] if len(index) == 2 else entries
                row[index[-1]] = entry.rounded(row[index[-1]])
        return entries

    def _instantiate(self, original: Original, type: Any, entries: Sequence[Any]) -> Any:
        self._keep(matrix := original(type, entries), entries)
        return matrix

    def _cast(self, original: Original, type: Any, struct: Any) -> Any:
        cast = original(type, struct)
        members = cast._Struct__entries if isinstance(cast, ti.Struct) else {}
        for name, value in members.items():
            if isinstance(value, float) and self._is_special(given := struct._Struct__entries[name]):
                members[name] = given.rounded(value)
        return cast

    def _operate(self, original: Original, taichi_op: Any, python_op: Any, *operands: Any) -> Any:
        result = original(taichi_op, python_op, *operands)
        if isinstance(result, ti.Matrix) and result.entries.dtype.kind == "f":
            columns = [self._entries(operand) for operand in operands]
            count = result.entries.size
            if all(len(column) in (1, count) for column in columns) and any(
                any(map(self._is_special, c)) for c in columns
            ):
                rows = zip(*(column * (count // len(column)) for column in columns), strict=True)
                self._keep(result, [_quietly(python_op, row) for row in rows])
        return result

    def fill(self, original: Original, memory: Any, val: Any) -> None:
        """A `fill` that passes a special float as an argument, where Taichi would compile the value in."""
        entries = self._entries(val)
        count = getattr(memory, "n", 1) * getattr(memory, "m", 1)
        is_carried = any(map(self._is_special, entries)) and len(entries) in (1, count) and memory.grad is not None
        if not is_carried or state.runtime().inside_kernel:
            return original(memory, val)
        is_field = isinstance(memory, ti.Field)
        shape = arrays.element_shape(memory)
        entries *= count // len(entries)
        rows = [entries[k : k + shape[1]] for k in range(0, count, shape[1])] if len(shape) == 2 else entries
        _filler(is_field, state.ir_type(memory.dtype), shape)(memory, rows if shape else entries[0])


def attach_to_fill(current: Callable[[], Carriers | None], patches: Patches) -> None:
    """Hooks `fill` for good, since `x.fill(y[0])` looks the method up before the first special float is made."""

    def fill(original: Original, memory: Any, val: Any) -> None:
        carriers = current()
        carriers.fill(original, memory, val) if carriers else original(memory, val)

    for memory in (ti.ScalarField, ti.MatrixField, ti.Ndarray):
        patches.around(memory, "fill", fill)


def _quietly(function: Any, operands: Sequence[Any]) -> Any:
    """The result of `function`, or None where Python raises and numpy would give an infinity."""
    with contextlib.suppress(ArithmeticError), np.errstate(all="ignore"):
        return function(*operands)
    return None


@functools.cache
def _filler(is_field: bool, type: Any, shape: tuple[int, ...]) -> Any:
    scalar = state.taichi_type(type)
    Memory: Any = ti.template() if is_field else ti.types.ndarray()
    Entry: Any = (ti.types.matrix if len(shape) == 2 else ti.types.vector)(*shape, scalar) if shape else scalar

    def fill(memory: Memory, value: Entry):  # type: ignore[no-untyped-def]
        for index in ti.grouped(memory):
            memory[index] = value

    kernel = ti.kernel(fill)
    kernel._primal.adstack_options = {}
    return kernel
