"""Integer values as sums of multiples of other values, and the loop counters that each value changes with."""

from typing import NamedTuple

from ti_adstack.ir.nodes import Const, Op, Program, Value, written_buffers
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Load, Scalar
from ti_adstack.passes.analysis import flow

# A longer sum is left opaque, which keeps the analysis linear in the size of a kernel.
_MOST_TERMS = 12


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

    def changes_with(self, value: Value) -> frozenset[Value]:
        return self._changes.get(value, frozenset())

    def counters_around(self, op: Op) -> list[Value]:
        return [index for outer in self.around[op] for index in flow.indices_of(outer)]

    def stride(self, value: Value, index: Value) -> int | None:
        """How much `value` grows from one iteration to the next, if that is a constant."""
        terms = self[value].terms
        is_regular = all(atom is index or index not in self.changes_with(atom) for atom in terms)
        return terms.get(index, 0) if is_regular else None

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
        outer = frozenset(self.counters_around(op))
        self._changes.update(dict.fromkeys(op.results, outer))
        for region in op.regions:
            self._changes.update(dict.fromkeys(region.params, outer.union(flow.indices_of(op))))
        self._changes.update({index: frozenset({index}) for index in flow.indices_of(op)})
