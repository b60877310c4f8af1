"""Which values carry a gradient: those that depend on a field with one, and that reach a field with one."""

from collections import defaultdict
from collections.abc import Sequence

from ti_adstack.ir.nodes import Op, Program, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Atomic, Cell, Custom, Keep, KnownRule, Load, MemoryOp, Write
from ti_adstack.passes.ad import rules
from ti_adstack.passes.analysis import flow


def differentiable_sources(value: Value) -> Sequence[Value]:
    op = value.op
    if op is None or not value.type.is_float:
        return ()
    if isinstance(op, Custom):
        return () if value.is_param else op.args[: -len(op.results)]
    if op.regions or isinstance(op, Keep):
        return flow.data_sources(value)
    return [operand for _, operand in rules.differentiable_operands(op)]


class Activity:
    def __init__(self, program: Program) -> None:
        self.around = flow.nesting(program)
        sinks = [op for op in self.around if isinstance(op, Write) and op.buffer.grad]
        self.useful = flow.closure((op.args[-1] for op in sinks), differentiable_sources)
        users: dict[Value, list[Value]] = defaultdict(list)
        for value in self.useful:
            for source in differentiable_sources(value):
                users[source].append(value)
        self.values = flow.closure(filter(_reads_differentiable_memory, self.useful), users.__getitem__)
        # Values that the adjoint takes from memory, each with the loaded value that stands for it.
        marks = (op for op in self.around if isinstance(op, Custom) and op.rule is KnownRule.READ_BACK)
        self.read_back = {value: op.args[-1] for op in marks for value in op.args[:-1]}
        # Operations that have an adjoint, and the loops and branches around them.
        self.ops: set[Op] = set()
        for op, outer in self.around.items():
            if not self.values.isdisjoint(op.results) or self._writes_with_adjoint(op):
                self.ops.update(outer, [op])

    def _writes_with_adjoint(self, op: Op) -> bool:
        if isinstance(op, Cell):
            return any(field.grad for field in op.cleared)
        if not op.writes or not op.buffer.grad:
            return False
        only_adds = isinstance(op, Accumulate) or (isinstance(op, Atomic) and op.operation is Operator.ADD)
        return not only_adds or op.args[-1] in self.values

    def is_active_memory(self, op: Op) -> bool:
        return op in self.ops and isinstance(op, MemoryOp)


def _reads_differentiable_memory(value: Value) -> bool:
    op = value.op
    return (isinstance(op, Atomic) or (isinstance(op, Load) and not op.detached)) and op.buffer.grad is not None
