"""Adds the splits, in two passes of forward mode: one that turns the vectors, and one that splits the values."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from ti_adstack.ir.builder import Builder
from ti_adstack.ir.formulas import Formula
from ti_adstack.ir.nodes import Const, Op, Program, Value, const
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Custom, KnownRule, Load, Parallel, Scalar, Store
from ti_adstack.passes.ad.rules import Differential
from ti_adstack.passes.ad.tangents import Tangents
from ti_adstack.passes.analysis import flow
from ti_adstack.passes.analysis.activity import differentiable_sources
from ti_adstack.passes.spectral.factors import Factors, Pair, StoredFactors, is_decomposition, pairs
from ti_adstack.passes.spectral.turning import Turning
from ti_adstack.passes.transforms.cleanup import simplify

Shears = dict[Op, Pair]  # each an identity on (y, its tangent as a pair turns, y), which stands for y until the split


def split_repeated_values(program: Program, stored: StoredFactors | None = None, again: bool = False) -> Program:
    """`again` is for a program whose tangent will be differentiated."""
    known = stored.entries.keys() | stored.values.keys() if stored else set()
    if not any(is_decomposition(op) or op.buffer in known for op in program.body.walk()):
        return program
    turn = _Turn(Factors(program, stored))
    turned = turn.run(program)
    return simplify(_Split(Factors(turned, stored), turn.shears, again and turn.is_whole).run(turned))


def _with_gradient_of(b: Builder, source: Value, value: Value) -> Value:
    return b.op(Custom(KnownRule.IDENTITY), [source, value], [value.type])[0]


class _Turn(Tangents):
    def __init__(self, factors: Factors) -> None:
        self.turnings = {pair: Turning(factors, pair) for pair in pairs(3)}
        super().__init__({pair: turning.moving for pair, turning in self.turnings.items()}, Formula)
        self.factors = factors
        self.shears: Shears = {}
        self.is_whole = True  # every use of the vectors is seen to put them together again

    def visit(self, op: Op) -> Sequence[Value]:
        # Tangents end at these. The same values may still go on to other uses.
        ending = op.args[-1:] if op.writes else op.args[: -len(op.results)] if isinstance(op, Custom) else []
        plain = {value: self[value] for value in ending}
        self.values.update({value: self._ended(value) for value in plain})
        results = super().visit(op)
        self.values.update(plain)
        for result in op.results:
            if result in self.factors.entries:
                self._seed(op, result, results)
        return results

    def _seed(self, op: Op, entry: Value, results: Sequence[Value]) -> None:
        b, (row, column) = self.b, self.factors.entries[entry]
        for i, j in (pair for pair in pairs(len(row)) if column in pair):
            other = row[i + j - column]
            partner = b.load(other, self.map(op.args), detached=True) if op.buffer else results[other.index]
            self.tangents[entry, (i, j)] = b.cast(partner if column == i else b.neg(partner), entry.type)

    def visit_scalar(self, op: Scalar) -> Sequence[Value]:
        # Plain products are most of the work, and only other operations have slopes that are not finite.
        self.differential = Formula if op.operator is Operator.MUL else Differential
        [result], [copy] = op.results, super().visit_scalar(op)
        for pair, turning in self.turnings.items():
            if result in turning.whole:
                copy = self._marked(copy, self.tangents.pop((result, pair)), pair)
        return [copy]

    def visit_parallel(self, op: Parallel) -> Sequence[Value]:
        def body(*index: Value) -> list[Value]:
            self.inline(op.body, index)
            return [self._ended(value) for value in op.body.yields]

        return self.b.parallel(self.map(op.args), body, op)

    def _ended(self, value: Value) -> Value:
        copy = self[value]
        self.is_whole &= not any((value, pair) in self.tangents for pair in self.turnings)
        for pair in self.turnings:
            if (value, pair) in self.tangents and value not in self.factors.entries:
                copy = self._marked(copy, self.tangents[value, pair], pair)
        return copy

    def _marked(self, value: Value, shear: Value, pair: Pair) -> Value:
        [marked] = self.b.op(Custom(KnownRule.IDENTITY), [value, shear, value], [value.type])
        assert marked.op
        self.shears[marked.op] = pair
        return marked


class _Split(Tangents):
    def __init__(self, factors: Factors, shears: Shears, is_smooth: bool) -> None:
        self.factors, self.shears, self.is_smooth = factors, shears, is_smooth
        # A custom rule gives the slope at the values as they are, and not how that slope changes.
        self.is_smooth &= not any(isinstance(op, Custom) and op.rule is None for op in factors.ops)
        # The limit that stands in for a quotient has the right first derivative, and no more.
        self.is_smooth &= not any(isinstance(op, Custom) and op.is_smooth for op in factors.ops)
        self.splits = factors.stored.splits if factors.stored else {}
        super().__init__({pair: self._moving(pair) for pair in pairs(3)}, Differential)

    def _moving(self, pair: Pair) -> set[Value]:
        """The values on a path from the pair to a shear, or to a field whose split is stored."""
        ends = [op.args[1] for op, turned in self.shears.items() if turned == pair]
        ends += [op.args[-1] for op in self.factors.ops if op.writes and pair in self.splits.get(op.buffer, ())]

        def sources(value: Value) -> Sequence[Value]:
            op = value.op
            if op in self.shears:
                return op.args[:1] if self.shears[op] != pair else ()
            if isinstance(op, Parallel) or value in self.factors.values or value in self.factors.entries:
                return ()
            return differentiable_sources(value)

        users: dict[Value, list[Value]] = defaultdict(list)
        for value in flow.closure(ends, sources):
            for source in sources(value):
                users[source].append(value)
        seeds = (
            value for value, (position, size) in self.factors.values.items() if position in pair and pair[1] < size
        )
        return flow.closure(seeds, users.__getitem__)

    def operand(self, value: Value) -> Value:
        """The splits are zero, so a gradient through their slopes would only be work. Their tangents are not zero."""
        is_plain = self.is_smooth or not value.type.is_float or isinstance(value, Const)
        return value if is_plain else self.b.detach(value)

    def visit_custom(self, op: Custom) -> Sequence[Value]:
        b, args = self.b, self.map(op.args)
        if op in self.factors.decompositions:
            return self._decomposition(op)
        if op.rule is not KnownRule.IDENTITY:
            return self._through_rule(op)
        results = super().visit_custom(op)
        if op not in self.shears:
            return results
        term = b.mul(self.tangent(op.args[1], self.shears[op]), 0.5)
        return [args[0] if self.factors.is_zero(term) else _with_gradient_of(b, b.add(args[0], term), args[0])]

    def _decomposition(self, op: Custom) -> Sequence[Value]:
        values = [result for result in op.results if result in self.factors.values]
        zeros = [const(values[0].type, 0)] * len(pairs(len(values)))
        like = dataclasses.replace(op, is_followed=not self.factors.are_lost, is_smooth=self.is_smooth)
        results = self.b.op(like, self.map(op.args) + zeros, [value.type for value in (*op.results, *zeros)])
        for pair, split in zip(pairs(len(values)), results[len(op.results) :], strict=True):
            self.tangents[values[pair[0]], pair], self.tangents[values[pair[1]], pair] = split, self.b.neg(split)
        return results[: len(op.results)]

    def _through_rule(self, op: Custom) -> Sequence[Value]:
        """Such a rule gives only adjoints. A copy of the operation hands it those of the tangents, which are zero."""
        b, inputs, types = self.b, op.args[: -len(op.results)], [result.type for result in op.results]
        for pair in dict.fromkeys(pair for _, pair in self.slots(op.results)):
            moved = [b.add(self.operand(self[value]), self.tangent(value, pair)) for value in inputs]
            outputs = [self.operand(self[value]) for value in op.args[len(inputs) :]]
            copies = b.op(op, moved + outputs, types, self.copy_regions(op))
            for result, copy, output in zip(op.results, copies, outputs, strict=True):
                self.tangents[result, pair] = _with_gradient_of(b, copy, const(output.type, 0))
        return self.copy(op)

    def visit_load(self, op: Load) -> Sequence[Value]:
        b, [value] = self.b, op.results
        for pair, hidden in self.splits[op.buffer].items() if value in self.factors.values else ():
            self.tangents[value, pair] = _with_gradient_of(b, b.load(hidden, self.map(op.args)), const(value.type, 0))
        return self.copy(op)

    def visit_store(self, op: Store) -> Sequence[Value]:
        b, value = self.b, op.args[-1]
        for pair, hidden in self.splits.get(op.buffer, {}).items():
            b.store(hidden, self.map(op.indices), _with_gradient_of(b, self.tangent(value, pair), const(value.type, 0)))
        return self.copy(op)
