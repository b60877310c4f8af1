"""Lets the adjoint read a stored result back from memory, where it then needs nothing that the store overwrites.

    r = max(x[i], 0); x[i] = r   ->   r = max(x[i], 0); x[i] = r; the adjoint takes x[i] for r

The rules of `min`, `max`, `exp`, `sqrt`, `tan` and `tanh` read only their result, and perhaps a second operand. An
operand of `min` or `max` gets a gradient only where it is the result, so it is read back too. That serves a clamp.

A result cannot tell a tie from a loss. So the overwritten operand is put first, where it loses a tie.
"""

from collections import defaultdict
from collections.abc import Sequence

from ti_adstack.ir.nodes import Buffer, Op, Program, Space, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Custom, KnownRule, Load, Scalar, Store
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.passes.ad import rules
from ti_adstack.passes.analysis import flow, needs
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.hazards import Hazards
from ti_adstack.passes.analysis.intervals import Intervals


def read_results_back(program: Program) -> Program:
    stores = _updates_in_place(program)
    buffers = {op.buffer for op in stores}
    wanted = buffers & _needed_before_a_write(program) if stores else set()
    while wanted:
        rewritten = _ReadingBack(program, [op for op in stores if op.buffer in wanted]).run(program)
        unhelped = wanted & _needed_before_a_write(rewritten)
        if not unhelped:
            return rewritten
        wanted -= unhelped
    return program


def _updates_in_place(program: Program) -> list[Store]:
    """The stores to an element that was loaded, of a result that its own rule reads."""
    loaded, found = set(), []
    for op in program.body.walk():
        if isinstance(op, Load):
            loaded.add((op.buffer, *op.args))
        elif isinstance(op, Store) and (op.buffer, *op.indices) in loaded and op.buffer.grad:
            result, keeps_bits = op.args[-1], op.buffer.layout is not None or op.buffer.space is Space.ARRAY
            source = result.op
            if not (keeps_bits and isinstance(source, Scalar) and 0 in dict(rules.differentiable_operands(source))):
                continue
            if result in rules.values_read(source, 0):
                found.append(op)
    return found


def _needed_before_a_write(program: Program) -> set[Buffer]:
    activity, intervals = Activity(program), Intervals(Affine(program))
    overlaps = Hazards(activity, needs.needed_values(activity), intervals).resolve(intervals).overlaps
    return {overlap.read.buffer for overlap in overlaps if overlap.before}


class _ReadingBack(Rewriter):
    def __init__(self, program: Program, stores: Sequence[Store]) -> None:
        super().__init__()
        self.users: dict[Value, list[Op | None]] = defaultdict(list)  # in the order of their use; None for a yield
        for op in program.body.walk():
            for value in op.args:
                self.users[value].append(op)
        for value in (value for op in program.body.walk() for region in op.regions for value in region.yields):
            self.users[value].append(None)
        self.swapped: set[Op] = set()
        around = flow.nesting(program)
        # Whatever else uses the result must come after the store, and run only if the store has.
        self.chains = {
            op: self._chain(op.args[-1], op.buffer)
            for op in stores
            if self.users[op.args[-1]][0] is op and around[op] == around.get(op.args[-1].op or op)
        }

    def _chain(self, result: Value, buffer: Buffer) -> list[Value]:
        """`result`, and the operands that equal it wherever they get a gradient."""
        op = result.op
        assert op
        if op.operator not in (Operator.MIN, Operator.MAX):
            return [result]
        first, second = op.args
        if any(value.op and value.op.buffer is buffer for value in flow.closure([second])):
            self.swapped.add(op)
            first = second
        is_private = isinstance(first.op, Scalar) and self.users[first] == [op]
        return [result, *(self._chain(first, buffer) if is_private else ())]

    def visit_scalar(self, op: Scalar) -> Sequence[Value]:
        return [self.b(op.operator, *self.map(op.args[::-1]))] if op in self.swapped else self.copy(op)

    def visit_store(self, op: Store) -> Sequence[Value]:
        self.copy(op)
        if op in self.chains:
            stored = self.b.load(op.buffer, self.map(op.indices), detached=True)
            self.b.op(Custom(KnownRule.READ_BACK), [*self.map(self.chains[op]), stored], [stored.type])
        return ()
