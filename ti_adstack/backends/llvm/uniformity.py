"""Which values differ between the lanes of a vector."""

from collections import defaultdict
from typing import NamedTuple

from ti_adstack.ir.nodes import Const, Op, Space, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Atomic, Loop
from ti_adstack.passes.analysis import flow
from ti_adstack.passes.analysis.affine import Affine, divisor_of


class Uniformity(NamedTuple):
    varying: set[Value]
    # A vector starts at a multiple of its width, so it lies within one block of any size that the width divides.
    # These are the block's number, which the lanes share, and places in the block, which count up from lane 0's.
    blocks: set[Value]
    places: set[Value]


def find_uniformity(loop: Op, counter: Value, width: int, affine: Affine) -> Uniformity:
    """With `counter` across the lanes."""
    blocks: set[Value] = set()
    places: set[Value] = set()

    def is_aligned(value: Value) -> bool:
        terms, constant = affine[value]
        counting = [atom for atom in terms if atom is counter or atom in places]
        others = (
            factor % width == 0 and (atom in blocks or counter not in affine.changes_with(atom))
            for atom, factor in terms.items()
            if atom not in counting
        )
        return [terms[atom] for atom in counting] == [1] and constant % width == 0 and all(others)

    users: dict[Value, list[Value]] = defaultdict(list)
    start = [counter, *loop.body.params[1:]] if isinstance(loop, Loop) else [counter]
    for op in loop.nested():
        if _block_size(op) % width == 0 and is_aligned(op.args[0]):
            (places if op.operator in (Operator.MOD, Operator.AND) else blocks).update(op.results)
        if isinstance(op, Atomic) or (op.buffer and op.buffer.space is Space.STACK):
            start += op.results
        for value in flow.defined_values(op):
            for source in () if value in blocks else flow.sources(value):
                users[source].append(value)
        if isinstance(op, Loop):
            for param, result in zip(op.body.params[1:], op.results, strict=True):
                users[result].append(param)
    return Uniformity(flow.closure(start, users.__getitem__), blocks, places)


def _block_size(op: Op) -> int:
    """1 unless the operation finds a block, or a place in one."""
    last = op.args[-1] if op.operator else None
    if not isinstance(last, Const) or last.type.is_float or last.value <= 0:
        return 1
    if op.operator in (Operator.FLOORDIV, Operator.SHR, Operator.MOD):
        return divisor_of(op) or 1
    return last.value + 1 if op.operator is Operator.AND else 1
