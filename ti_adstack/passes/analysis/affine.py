"""Integer values as sums of multiples of other values, and the loop counters that each value changes with."""

from typing import NamedTuple

from ti_adstack.ir.nodes import Const, Op, Program, Value, written_buffers
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Load, Loop, Scalar, Worker
from ti_adstack.passes.analysis import flow

# A longer sum is left opaque, which keeps the analysis linear in the size of a kernel.
_MOST_TERMS = 12
_DEEPEST_GUESS = 5
_SMALLEST_BLOCK = 8  # iterations
_QUOTIENTS = (Operator.DIV, Operator.FLOORDIV, Operator.SHR)


class Form(NamedTuple):
    terms: dict[Value, int]
    constant: int

    def plus(self, other: "Form", factor: int = 1) -> "Form":
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * coefficient
        return Form({atom: c for atom, c in terms.items() if c}, self.constant + factor * other.constant)


_ZERO = Form({}, 0)


class Affine:
    def __init__(self, program: Program) -> None:
        self.around = flow.nesting(program)
        self._forms: dict[Value, Form] = {}
        self._changes: dict[Value, frozenset[Value]] = {}
        self.written = {op: written_buffers(op.body) for op in self.around if flow.indices_of(op)}
        for op in self.around:
            if op.results and not op.results[0].type.is_float and op.results[0].type.bits >= 32:
                form = self._combine(op)
                if form and len(form.terms) <= _MOST_TERMS:
                    self._forms[op.results[0]] = form
            self._note_changes(op)

    def __getitem__(self, value: Value) -> Form:
        if isinstance(value, Const):
            return Form({}, value.value)
        return self._forms.get(value) or Form({value: 1}, 0)

    def is_sum(self, value: Value) -> bool:
        """Whether its form is made of other values."""
        return value in self._forms

    def changes_with(self, value: Value) -> frozenset[Value]:
        return self._changes.get(value, frozenset())

    def counters_around(self, op: Op) -> list[Value]:
        return [index for outer in self.around[op] for index in flow.indices_of(outer)]

    def stride(self, value: Value, index: Value) -> int | None:
        """How much `value` grows from one iteration to the next, if that is a constant."""
        terms = self[value].terms
        is_regular = all(atom is index or index not in self.changes_with(atom) for atom in terms)
        return terms.get(index, 0) if is_regular else None

    def likely_stride(self, value: Value, index: Value, depth: int = _DEEPEST_GUESS) -> int | None:
        """The same, but away from where an index is clamped, wraps around, or passes from one block to the next."""
        strides = [(self._likely_stride(atom, index, depth), factor) for atom, factor in self[value].terms.items()]
        known = [stride * factor for stride, factor in strides if stride is not None]
        return sum(known) if len(known) == len(strides) else None

    def block_size(self, op: Op, index: Value) -> int:
        """For how many iterations a quotient is likely to stay the same; 0 unless `op` is one, by a constant."""
        is_quotient = op.operator in _QUOTIENTS and isinstance(op.args[1], Const) and not op.args[1].type.is_float
        if not is_quotient or self.likely_stride(op.args[0], index) != 1:
            return 0
        return divisor_of(op) or 0

    def _likely_stride(self, atom: Value, index: Value, depth: int) -> int | None:
        if atom is index or index not in self.changes_with(atom):
            return int(atom is index)
        op = atom.op
        assert op
        if isinstance(op, Loop) and atom is op.body.params[0]:
            return 0
        if not depth or not isinstance(op, (Scalar, Load)) or any(arg.type.is_float for arg in op.args):
            return None
        operands = op.args[1:] if op.operator is Operator.SELECT else op.args
        strides = [self.likely_stride(operand, index, depth - 1) for operand in operands]
        moving = set(strides) - {0}
        if not moving:
            return 0
        if op.operator in _QUOTIENTS:
            return 0 if strides == [1, 0] and (divisor_of(op) or _SMALLEST_BLOCK) >= _SMALLEST_BLOCK else None
        if op.operator in (Operator.MOD, Operator.REM, Operator.AND):
            is_wide = not isinstance(op.args[1], Const) or op.args[1].value >= _SMALLEST_BLOCK - 1
            return strides[0] if is_wide and strides[1] == 0 else None
        is_choice = op.operator in (Operator.MIN, Operator.MAX, Operator.SELECT)
        return moving.pop() if is_choice and len(moving) == 1 else None

    def _combine(self, op: Op) -> Form | None:
        last = op.args[-1] if op.args else None
        match op.operator:
            case Operator.ADD | Operator.SUB:
                return self[op.args[0]].plus(self[op.args[1]], 1 if op.operator is Operator.ADD else -1)
            case Operator.NEG:
                return _ZERO.plus(self[op.args[0]], -1)
            case Operator.MUL if isinstance(last, Const):
                return _ZERO.plus(self[op.args[0]], last.value)
            case Operator.CAST if last and last.type.name == "i32" and op.results[0].type.name == "i64":
                return self[last]
        return None

    def _note_changes(self, op: Op) -> None:
        if isinstance(op, (Scalar, Load)):
            changes = frozenset[Value]().union(*map(self.changes_with, op.args))
            if isinstance(op, Load):
                writers = [outer for outer in self.around[op] if op.buffer in self.written.get(outer, ())]
                changes = changes.union(*map(flow.indices_of, writers))
            self._changes[op.results[0]] = changes
            return
        # Only scheduled programs ask for the worker, and what they ask of this is what its lanes do.
        outer = frozenset(() if isinstance(op, Worker) else self.counters_around(op))
        self._changes.update(dict.fromkeys(op.results, outer))
        for region in op.regions:
            self._changes.update(dict.fromkeys(region.params, outer.union(flow.indices_of(op))))
        self._changes.update({index: frozenset({index}) for index in flow.indices_of(op)})


def divisor_of(quotient: Op) -> int | None:
    last = quotient.args[1]
    if not isinstance(last, Const):
        return None
    return 2 ** (last.value % last.type.bits) if quotient.operator is Operator.SHR else last.value
