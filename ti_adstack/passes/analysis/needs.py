"""Which values of the forward pass the adjoint reads."""

from collections.abc import Iterable, Sequence

from ti_adstack.ir.nodes import Op, Value
from ti_adstack.ir.ops import Atomic, Cell, CellAction, Custom, Keep, KnownRule, Loop
from ti_adstack.passes.ad import rules
from ti_adstack.passes.analysis import flow
from ti_adstack.passes.analysis.activity import Activity


def is_unrepeatable(op: Op) -> bool:
    """Whether its results cannot be computed again, so that the forward pass has to record them."""
    return isinstance(op, (Atomic, Keep)) or (isinstance(op, Cell) and op.action is CellAction.APPEND)


def needed_values(activity: Activity) -> set[Value]:
    return flow.closure(_demands(activity.ops, activity), lambda value: _recomputed_from(value, activity))


def history_needed(loop: Loop, activity: Activity) -> list[Value]:
    """The carried values that the adjoint of one trip reads."""
    carried = loop.body.params[1:]
    depth = loop.body.params[0].depth

    def within_trip(value: Value) -> Sequence[Value]:
        return () if value.depth < depth or value.op is loop else _recomputed_from(value, activity)

    reached = flow.closure(_demands((op for op in loop.nested() if op in activity.ops), activity), within_trip)
    return [value for value in carried[loop.guarded :] if value in reached]


def _recomputed_from(value: Value, activity: Activity) -> Sequence[Value]:
    op = value.op
    if value in activity.read_back:
        return [activity.read_back[value]]
    if isinstance(op, Custom) and not value.is_param:
        return [op.args[value.index - len(op.results)]]
    return () if op and is_unrepeatable(op) else flow.sources(value)


def _demands(ops: Iterable[Op], activity: Activity) -> Iterable[Value]:
    for op in ops:
        if isinstance(op, Custom):
            if op.rule is not KnownRule.IDENTITY:
                yield from op.args
                yield from (value for region in op.regions for value in region.yields)
        elif op.regions:
            yield from flow.controls(op)
        elif op.buffer:
            yield from op.args if isinstance(op, Cell) else op.indices
        else:
            for position, operand in rules.differentiable_operands(op):
                if operand in activity.values:
                    yield from rules.values_read(op, position)
