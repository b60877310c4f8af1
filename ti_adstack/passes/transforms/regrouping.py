"""Regroups float arithmetic as stock Taichi's LLVM does under `fast_math`, so that cells and walls fall as on stock.

    (x * a) * b      ->   x * (a * b)      where a and b change less often than x; sums likewise
    (x + c) * d      ->   x * d + c * d    for constants c and d
    (x / y) * z      ->   (x * z) / y
    x * z + y * z    ->   (x + y) * z      and with / for *

Each takes apart only a value that has no other use, but two constants always combine. A longer sum or product of values
that change together stays as it was written: stock's order for that depends on the processor.

This runs once, before anything is differentiated. No later pass regroups a forward value.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ti_adstack.ir.nodes import Const, Op, Program, Region, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Parallel, Scalar, defined_by
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.passes.transforms.cleanup import remove_dead_code

_DEEPEST = 4  # how far into a chain an operand sinks


def regroup(program: Program) -> Program:
    """A copy. `program` must have no dead code, whose uses would count."""
    return remove_dead_code((_Regrouping(program) if program.fast_math else Rewriter()).run(program))


class _Rank(NamedTuple):
    """LLVM combines the operands of lowest rank first."""

    loops: int  # how many of those around it can change the value; -1 for a constant
    order: int


class _Term(NamedTuple):
    value: Value
    is_negated: bool = False


class _Regrouping(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.uses: Counter[Value] = Counter()
        for op in program.body.walk():
            self.uses.update(op.args)
            for region in op.regions:
                self.uses.update(region.yields)
        self.shared: set[Value] = set()  # in the copy, those that are not to be taken apart
        self.ranks: dict[Value, _Rank] = {}
        self.loops, self.orders = 0, itertools.count()

    def inline(self, region: Region, params: Sequence[Value] = ()) -> list[Value]:
        self.loops += bool(params)
        for param in params:
            self.rank(param)
        yields = super().inline(region, params)
        self.loops -= bool(params)
        return yields

    def visit(self, op: Op) -> Sequence[Value]:
        if isinstance(op, Parallel):  # which Taichi compiles by itself
            self.shared.update(self.values.values())
        results = self.arithmetic(op) if isinstance(op, Scalar) and op.results[0].type.is_float else self.copy(op)
        for old, new in zip(op.results, results, strict=True):
            self.rank(new)
            if self.uses[old] > 1:
                self.shared.add(new)
        return results

    def arithmetic(self, op: Scalar) -> Sequence[Value]:
        x, y = self[op.args[0]], self[op.args[-1]]
        if op.operator is Operator.MUL:
            return [self.product(x, y, _DEEPEST)]
        if op.operator in (Operator.ADD, Operator.SUB):
            return [self.signed(self.sum(_Term(x), _Term(y, op.operator is Operator.SUB), _DEEPEST))]
        return self.copy(op)

    def rank(self, value: Value) -> _Rank:
        if value not in self.ranks:
            if isinstance(value, Const):
                self.ranks[value] = _Rank(-1, 0)
            elif isinstance(value.op, Scalar):
                loops, order = max(map(self.rank, value.op.args))
                self.ranks[value] = _Rank(loops, order + 1)
            else:
                self.ranks[value] = _Rank(self.loops if value.depth else 0, next(self.orders))
        return self.ranks[value]

    def operands(self, value: Value, operator: Operator) -> Sequence[Value]:
        """Those of `value`, if `operator` made it and nothing else uses it."""
        op = defined_by(value, operator)
        return op.args if op and value not in self.shared else ()

    def sinks_past(self, operand: Value, other: Value) -> bool:
        return self.rank(operand).loops < self.rank(other).loops

    def product(self, x: Value, y: Value, depth: int) -> Value:
        b = self.b
        if isinstance(x, Const):
            x, y = y, x
        if depth == 0 or isinstance(x, Const):
            return b.mul(x, y)
        if isinstance(y, Const) and (scaled := self.scaled(x, y, depth - 1)):
            return scaled
        for one, other in ((x, y), (y, x)):
            if negated := self.operands(one, Operator.NEG):
                return b.neg(self.product(negated[0], other, depth - 1))
            if quotient := self.operands(one, Operator.DIV):
                return b.div(self.product(quotient[0], other, depth - 1), quotient[1])
        for one, other in ((x, y), (y, x)):
            if factors := self.operands(one, Operator.MUL):
                low, high = sorted(factors, key=self.rank)
                if low is not high and self.sinks_past(other, high):
                    return self.product(high, self.product(low, other, depth - 1), depth - 1)
        return b.mul(x, y)

    def scaled(self, x: Value, constant: Const, depth: int) -> Value | None:
        """`x * constant`, if `x` has a constant operand too."""
        b, inner = self.b, defined_by(x, Operator.MUL)
        if inner and isinstance(inner.args[1], Const):
            return b.mul(inner.args[0], b.mul(inner.args[1], constant))
        if (inner := defined_by(x, Operator.DIV)) and isinstance(inner.args[1], Const) and inner.args[1].value:
            return b.mul(inner.args[0], b.div(constant, inner.args[1]))
        terms = () if x in self.shared else _terms(_Term(x))
        if not any(isinstance(term.value, Const) for term in terms) or not math.isfinite(constant.value):
            return None
        first, second = (term._replace(value=self.product(term.value, constant, depth)) for term in terms)
        return self.signed(self.sum(first, second, depth))

    def sum(self, x: _Term, y: _Term, depth: int) -> _Term:
        if depth == 0:
            return self.added(x, y)
        if factored := self.factored(x, y, depth - 1):
            return factored
        for one, other in ((x, y), (y, x)):
            if terms := _terms(one):
                low, high = sorted(terms, key=lambda term: self.rank(term.value))
                if isinstance(low.value, Const) and isinstance(other.value, Const):
                    return self.added(high, self.added(low, other))
                if one.value not in self.shared and self.sinks_past(other.value, high.value):
                    return self.added(high, self.sum(low, other, depth - 1))
        return self.added(x, y)

    def factored(self, x: _Term, y: _Term, depth: int) -> _Term | None:
        for operator, orders in ((Operator.MUL, (1, -1)), (Operator.DIV, (1,))):
            left, right = self.operands(x.value, operator), self.operands(y.value, operator)
            for one, other in itertools.product(orders, repeat=2) if left and right else ():
                (p, common), (q, same) = left[::one], right[::other]
                if common is same:
                    total = self.sum(x._replace(value=p), y._replace(value=q), depth)
                    return total._replace(value=self.b(operator, total.value, common))
        return None

    def added(self, x: _Term, y: _Term) -> _Term:
        if x.is_negated == y.is_negated:
            return _Term(self.b.add(x.value, y.value), x.is_negated)
        return _Term(self.b.sub(y.value, x.value) if x.is_negated else self.b.sub(x.value, y.value))

    def signed(self, term: _Term) -> Value:
        return self.b.neg(term.value) if term.is_negated else term.value


def _terms(term: _Term) -> Sequence[_Term]:
    """The two that it is the sum of, if it is one."""
    op = defined_by(term.value, Operator.ADD) or defined_by(term.value, Operator.SUB)
    if op is None:
        return ()
    return _Term(op.args[0], term.is_negated), _Term(op.args[1], term.is_negated != (op.operator is Operator.SUB))
