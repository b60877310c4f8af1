"""Which values carry a gradient: those that depend on a field with one, and that reach a field with one."""

from collections import defaultdict
from collections.abc import Sequence

from ti_adstack.ir.nodes import Op, Program, Value
from ti_adstack.passes.ad import rules
from ti_adstack.passes.analysis import flow


def differentiable_sources(value: Value) -> Sequence[Value]:
    op = value.op
    if op is None or not value.type.is_float:
        return ()
    if op.kind == "custom":
        return () if value.is_param else op.args[: -len(op.results)]
    if op.regions or op.kind == "keep":
        return flow.data_sources(value)
    return [operand for _, operand in rules.differentiable_operands(op)]


class Activity:
    def __init__(self, program: Program) -> None:
        self.around = flow.nesting(program)
        sinks = [op for op in self.around if op.kind in ("store", "accumulate", "atomic") and op.buffer.grad]
        self.useful = flow.closure((op.args[-1] for op in sinks), differentiable_sources)
        users: dict[Value, list[Value]] = defaultdict(list)
        for value in self.useful:
            for source in differentiable_sources(value):
                users[source].append(value)
        self.values = flow.closure(filter(_reads_differentiable_memory, self.useful), users.__getitem__)
        # Operations that have an adjoint, and the loops and branches around them.
        self.ops: set[Op] = set()
        for op, outer in self.around.items():
            if not self.values.isdisjoint(op.results) or self._writes_with_adjoint(op):
                self.ops.update(outer, [op])

    def _writes_with_adjoint(self, op: Op) -> bool:
        if op.kind == "cell":
            return any(field.grad for field in op.attr.cleared)
        if not op.writes or not op.buffer.grad:
            return False
        only_adds = op.kind == "accumulate" or op.attr == "add"
        return not only_adds or op.args[-1] in self.values

    def is_active_memory(self, op: Op) -> bool:
        return op in self.ops and op.kind in ("load", "store", "accumulate", "atomic")


def _reads_differentiable_memory(value: Value) -> bool:
    op = value.op
    return bool(op and op.kind in ("load", "atomic") and op.buffer.grad and op.attr is not True)
