"""Which values of a program are the factors of a decomposition: computed there, or stored by an earlier kernel."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ti_adstack.ir import semantics
from ti_adstack.ir.nodes import Buffer, Const, Op, Program, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Custom, If, KnownRule, Load, Scalar, Store
from ti_adstack.passes.analysis import flow
from ti_adstack.passes.analysis.activity import Activity, differentiable_sources

Pair = tuple[int, int]


def pairs(size: int) -> list[Pair]:
    return list(itertools.combinations(range(size), 2))


def is_decomposition(op: Op) -> bool:
    return isinstance(op, Custom) and op.rule in (KnownRule.SVD, KnownRule.SYM_EIG)


def _can_split(op: Op) -> bool:
    return isinstance(op, Custom) and is_decomposition(op) and not op.is_spent


class FactorEntry(NamedTuple):
    """Of U or V."""

    row: tuple  # of values, or of the buffers that hold them
    column: int


class Spectral(NamedTuple):
    """A singular value or an eigenvalue, or a function that stands in its place."""

    position: int
    size: int


class StoredFactors:
    """The fields in which kernels have left factors, for the kernels that are compiled after them.

    Beside each field of spectral values are hidden ones for their splits. Those hold zeros, and their gradients carry
    the limits from the kernel that uses the factors back to the kernel that found them.
    """

    def __init__(self, hidden_field: Callable[[Buffer], Buffer]) -> None:
        """`hidden_field` makes a field with a gradient, of the shape and type of a given one."""
        self._hidden_field = hidden_field
        self.entries: dict[Buffer, FactorEntry] = {}
        self.values: dict[Buffer, Spectral] = {}
        self.zeros: set[Buffer] = set()  # off the diagonal of S
        self.splits: dict[Buffer, dict[Pair, Buffer]] = {}

    def add_value(self, buffer: Buffer, value: Spectral) -> None:
        if buffer not in self.values:
            own = (pair for pair in pairs(value.size) if value.position in pair)
            self.splits[buffer] = {pair: self._hidden_field(buffer) for pair in own}
            self.values[buffer] = value

    def holds(self, buffer: object) -> bool:
        return buffer in self.entries or buffer in self.values or buffer in self.zeros

    def __len__(self) -> int:
        return len(self.entries) + len(self.values)


class Factors:
    def __init__(self, program: Program, stored: StoredFactors | None) -> None:
        activity = Activity(program)
        self.body, self.ops, self.stored = program.body, list(activity.around), stored
        self.entries: dict[Value, FactorEntry] = {}
        self.values: dict[Value, Spectral] = {}
        self.zeros: set[Value] = set()
        self.decompositions = [op for op in self.ops if _can_split(op) and op in activity.ops]
        for op in self.decompositions:
            self._note_results(op)
        self._loads = [op for op in self.ops if isinstance(op, Load) and op in activity.ops]
        self._stores = [op for op in self.ops if isinstance(op, Store) and op.args[-1] in activity.values]
        self.are_lost = False  # vectors and values go to memory in which they cannot be followed
        known = None
        # A later loop of this kernel may load what an earlier one stores.
        while known != len(stored or ()):
            known = len(stored or ())
            if stored:
                self._note_loads(stored)
            self._note_zeros()
            self._note_stores()

    def _note_results(self, op: Op) -> None:
        size = math.isqrt(len(op.args) - len(op.results))
        rows = [tuple(op.results[k : k + size]) for k in range(0, len(op.results), size)]
        if len(rows) == 1 + size:
            values, rows = rows[0], rows[1:]
        else:
            diagonal, rows = rows[size : 2 * size], rows[:size] + rows[2 * size :]
            values = tuple(row[k] for k, row in enumerate(diagonal))
            self.zeros.update(entry for row in diagonal for entry in row if entry not in values)
        self.values.update({value: Spectral(k, size) for k, value in enumerate(values)})
        self.entries.update({entry: FactorEntry(row, k) for row in rows for k, entry in enumerate(row)})

    def _note_loads(self, stored: StoredFactors) -> None:
        for op in self._loads:
            if entry := stored.entries.get(op.buffer):
                self.entries[op.results[0]] = entry
            elif value := stored.values.get(op.buffer):
                self.values[op.results[0]] = value
            elif op.buffer in stored.zeros:
                self.zeros.update(op.results)

    def is_zero(self, value: Value) -> bool:
        return value in self.zeros or (isinstance(value, Const) and value.value == 0)

    def _note_zeros(self) -> None:
        """What is computed from the zeros of S, as in `S @ S` or `2 * S`."""
        for op in self.ops:
            if not isinstance(op, Scalar) or self.zeros.isdisjoint(op.args) or not op.results[0].type.is_float:
                continue
            operands = op.args[1:] if op.operator is Operator.SELECT else op.args
            if op.operator is Operator.MUL or (op.operator is Operator.DIV and self.is_zero(operands[0])):
                self.zeros.update(op.results)
            elif all(map(self.is_zero, operands)):
                type = operands[0].type
                if semantics.evaluate(op.operator, type, type, [0] * len(op.args)) == 0:
                    self.zeros.update(op.results)

    def _note_stores(self) -> None:
        vectors, values = [op for op in self._stores if self._entries_in(op.args[-1])], []
        # Values matter only beside their vectors, which an earlier kernel may have stored.
        if start := {x: spectral for x, spectral in self.values.items() if vectors or isinstance(x.op, Load)}:
            positions = self._positions(start)
            values = [(op, positions[op.args[-1]]) for op in self._stores if op.args[-1] in positions]
        if self.stored is None or any(op.buffer.layout is None for op in (*vectors, *dict(values))):
            self.are_lost = bool(vectors and values)
            return
        for row in self._stored_rows(vectors):
            self.stored.entries.update({buffer: FactorEntry(row, k) for k, buffer in enumerate(row)})
        for op, value in values:
            self.stored.add_value(op.buffer, value)
        lines = {op.where for op, _ in values}
        beside = (op for op in self.ops if isinstance(op, Store) and op.where in lines)
        self.stored.zeros.update(op.buffer for op in beside if self.is_zero(op.args[-1]))

    def _stored_rows(self, stores: Sequence[Store]) -> Iterator[tuple[Buffer, ...]]:
        """The buffers to which whole rows of vectors go."""
        found: dict[tuple, dict[int, Buffer]] = defaultdict(dict)
        for op in stores:
            for row, column in self._entries_in(op.args[-1]):
                columns = found[row, tuple(op.indices)]
                columns[column] = op.buffer
                if len(columns) == len(row):
                    del found[row, tuple(op.indices)]
                    if len({buffer.shape for buffer in columns.values()}) == 1:
                        yield tuple(columns[k] for k in range(len(row)))

    def _entries_in(self, value: Value) -> list[FactorEntry]:
        """Those of which `value` may be a copy, but for its sign."""

        def copied(value: Value) -> Sequence[Value]:
            op = value.op
            is_copy = op and (isinstance(op, If) or op.operator in (Operator.CAST, Operator.NEG, Operator.SELECT))
            return differentiable_sources(value) if is_copy else ()

        return [self.entries[source] for source in flow.closure([value], copied) if source in self.entries]

    def _positions(self, start: dict[Value, Spectral]) -> dict[Value, Spectral]:
        """A function of the values stands in the place of the one from which most paths lead to it."""
        paths = {value: Counter([spectral]) for value, spectral in start.items()}
        mixed = set(self.entries)
        for value in flow.in_order(self.body):
            sources = () if value in start else differentiable_sources(value)
            if not mixed.isdisjoint(sources):
                mixed.add(value)
            elif reached := [paths[source] for source in sources if source in paths]:
                paths[value] = sum(reached, Counter())
        ranked = {value: counts.most_common(2) for value, counts in paths.items()}
        return {value: top[0][0] for value, top in ranked.items() if len(top) == 1 or top[0][1] > top[1][1]}
