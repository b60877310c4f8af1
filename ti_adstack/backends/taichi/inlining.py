"""Which values are written where they are used, instead of being given a variable."""

from collections import Counter

from ti_adstack.ir.nodes import Op, Region, Value
from ti_adstack.ir.ops import Accumulate, Atomic, Load, Loop, Parallel, Scalar


def count_uses(body: Region) -> Counter[Value]:
    """How often the generated text mentions each value."""
    uses: Counter[Value] = Counter()
    for op in body.walk():
        uses.update([*op.args, *_repeated(op), *(value for region in op.regions for value in region.yields)])
    return uses


def _repeated(op: Op) -> list[Value]:
    if isinstance(op, Parallel):
        return op.args
    if isinstance(op, Loop) and op.reverse:
        return op.args[:1]
    if (isinstance(op, Accumulate) and op.exclusive) or isinstance(op, Atomic):
        return op.indices
    return []


def launch_integers(body: Region) -> set[Value]:
    """What the top level computes from the integers of the launch alone, which every thread can do for itself."""
    found: set[Value] = set()
    for op in body.ops:
        is_integer = isinstance(op, Scalar) and not any(value.type.is_float for value in (*op.args, *op.results))
        if is_integer and all(arg.op is None or arg in found for arg in op.args):
            found.update(op.results)
    return found


def inlinable(region: Region, uses: Counter[Value]) -> set[Value]:
    """Nameless values of this region with one use, on the same line of source, that no load passes a write to reach."""
    users: dict[Value, Op | None] = dict.fromkeys(region.yields)
    writes_before: dict[Op | None, int] = {}
    writes = 0
    for op in region.ops:
        users.update(dict.fromkeys(op.args, op))
        writes_before[op] = writes
        writes += op.writes or any(inner.writes for inner in op.nested())
    writes_before[None] = writes

    chosen: set[Value] = set()
    reading: set[Value] = set()
    for op in region.ops:
        if not isinstance(op, (Load, Scalar)):
            continue
        [value] = op.results
        if uses[value] != 1 or value not in users:
            continue
        user, reads = users[value], isinstance(op, Load) or not reading.isdisjoint(op.args)
        if user and (value.name or user.where != op.where):
            continue
        if not reads or writes_before[user] == writes_before[op]:
            chosen.add(value)
            reading.update([value] * reads)
    return chosen
