"""The two operations that `sparse` adds to a program, and how they are emitted."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ti_adstack.backends.llvm.text import Operand, constant
from ti_adstack.ir.nodes import Param
from ti_adstack.ir.ops import Atomic, Parallel
from ti_adstack.ir.types import I64

_OPERATIONS_PER_WORKER = 50_000  # fewer take less time than handing them to a thread does


class FixedAddress(Param):
    """It is the same at every launch. It stays out of the code, which later processes load from the disk."""

    def __init__(self, name: str, address: int) -> None:
        super().__init__(I64, name, address)


@dataclasses.dataclass(eq=False)
class TreeCall(Atomic):
    """(node, cell, level, function) -> its answer, if wanted. Calls csrc/sparse.cpp for each lane.

    The analyses take it for an atomic update of its buffer, which it is.
    """

    name = "tree_call"


@dataclasses.dataclass(eq=False)
class OverPieces(Parallel):
    """(pieces, cells in each). A loop over active cells, which only at run time knows how many workers would pay."""

    name = "over_pieces"


def emit_call(emitter: Any, op: TreeCall) -> Sequence[Operand]:
    f, (node, cell, level, function) = emitter.f, op.args
    is_varying = emitter.mask is not None and any(value in emitter.varying for value in (node, cell, *op.results))
    arrays = [f.scratch("i64", 64, slot) for slot in range(2)]
    for array, value in zip(arrays, (node, cell), strict=True):
        f.store(array, emitter.vector(value) if is_varying else emitter[value])
    lanes = f.bits(emitter.mask) if is_varying else constant("i64", 1)
    code = f.convert("inttoptr", emitter[function], "void (i64, i64, i64*, i64*)*")
    f.lines.append(f"call void {code.name}({emitter[level]}, {lanes}, {arrays[0]}, {arrays[1]})")
    return [f.load(arrays[0], emitter.mask.lanes if is_varying else 0) for _ in op.results]


def emit_over_pieces(emitter: Any, op: OverPieces) -> Sequence[Operand]:
    """The workers read their number from the frame, so it is lowered there while they run."""
    f, most = emitter.f, emitter[op.workers]
    pieces, cells = (f.convert("sext", emitter[extent], "i64") for extent in op.args)
    per_worker = max(_OPERATIONS_PER_WORKER // emitter.chooser.operations(op), 1)
    if op.in_order:  # `serialize=True` gives such a loop one of Taichi's threads, and users rely on that
        per_worker = 2**62
    wanted = f.intrinsic("smax", f.binary("udiv", f.binary("mul", pieces, cells), per_worker), constant("i64", 1))
    workers = f.convert("trunc", f.intrinsic("smin", wanted, f.convert("sext", most, "i64")), "i32")
    emitter.values[op.workers] = workers
    emitter.frame.write(f, op.workers, workers)
    emitter.emit_parallel(op)
    emitter.values[op.workers] = most
    emitter.frame.write(f, op.workers, most)
    return ()
