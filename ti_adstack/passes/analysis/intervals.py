"""Bounds on indices and trip counts: for every launch, or with one launch's arguments filled in."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ti_adstack.ir import semantics
from ti_adstack.ir.nodes import Const, Param, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import If, Loop, Scalar
from ti_adstack.passes.analysis import flow
from ti_adstack.passes.analysis.affine import Affine, Form
from ti_adstack.passes.transforms.randomness import SEEDS

Interval = tuple[int, int]  # both ends included

# Over a range of operands, these have bounds that are near their true extremes.
_TIGHT = frozenset(
    {
        Operator.ADD,
        Operator.SUB,
        Operator.MUL,
        Operator.NEG,
        Operator.MIN,
        Operator.MAX,
        Operator.ABS,
        Operator.CAST,
        Operator.SELECT,
    }
)


class Intervals:
    def __init__(self, affine: Affine) -> None:
        self.affine = affine
        self._known: dict[Value, Interval] = {}
        self._for_launch: dict[Value, Interval] = {}  # empty until it is narrowed
        accesses = [op for op in affine.around if op.buffer]
        asked = [value for op in accesses for value in (*op.indices, *op.buffer.shape)]
        asked += [flow.extent_of(index) for op in affine.around for index in flow.indices_of(op)]
        relevant = flow.closure(asked, self.operands)
        # The seeds of ti.random are new at every launch, so what follows from them counts as data.
        self.params = {value for value in relevant if isinstance(value, Param)}.difference(SEEDS)
        self._launch_dependent: dict[Value, Sequence[Value]] = {}  # with their operands
        self._unpredictable: set[Value] = set(SEEDS)
        for value in filter(relevant.__contains__, _in_order_of_evaluation(affine)):
            operands = self.operands(value)
            self._known[value] = self._evaluate(value, operands)
            if any(operand in self.params or operand in self._launch_dependent for operand in operands):
                self._launch_dependent[value] = operands
            if not operands or not self._unpredictable.isdisjoint(operands) or self._is_loosely_bounded(value):
                self._unpredictable.add(value)
        self._fixed = {value: known for value, known in self._known.items() if value not in self._launch_dependent}
        self._atoms = [value for value in self._launch_dependent if not affine.is_sum(value)]

    def at(self, numbers: Mapping[Any, Any]) -> "Intervals":
        return self.within({param: (numbers[param],) * 2 for param in self.params if param in numbers})

    def within(self, ranges: Mapping[Param, Interval]) -> "Intervals":
        """For every launch whose numbers lie in these ranges. Most sums are never asked for, so they wait."""
        narrowed = object.__new__(Intervals)
        vars(narrowed).update(vars(self))
        narrowed._known, narrowed._for_launch = self._fixed, dict(ranges.items())
        for value in self._atoms:
            narrowed._for_launch[value] = narrowed._evaluate(value, self._launch_dependent[value])
        return narrowed

    def __getitem__(self, value: Value) -> Interval:
        if known := self._for_launch.get(value) or self._known.get(value):
            return known
        if isinstance(value, Const):
            return value.value, value.value
        if value not in self._launch_dependent:
            return value.type.range
        known = self._for_launch[value] = self._evaluate(value, self._launch_dependent[value])
        return known

    def bounds(self, form: Form) -> Interval:
        low = high = form.constant
        for atom, coefficient in form.terms.items():
            least, most = self[atom]
            if coefficient < 0:
                least, most = most, least
            low, high = low + coefficient * least, high + coefficient * most
        return low, high

    def follows_launch(self, value: Value) -> bool:
        return value in self._launch_dependent or value in self.params

    def most_trips(self, index: Value) -> int:
        most = self[flow.extent_of(index)][1]
        return most if most > 0 else 0

    def is_counted(self, index: Value) -> bool:
        """Whether a loop's trip count follows from the launch alone, so that `most_trips` is more than a bound."""
        assert index.op
        is_guarded = isinstance(index.op, Loop) and index.op.guarded
        return not is_guarded and flow.extent_of(index) not in self._unpredictable

    def _is_loosely_bounded(self, value: Value) -> bool:
        op = value.op
        assert op
        if value.is_param:
            return isinstance(op, Loop) and op.guarded
        if isinstance(op, If):
            return False
        if op.operator in (Operator.DIV, Operator.FLOORDIV, Operator.MOD):
            return bool(self.affine.changes_with(op.args[1]))
        return op.operator not in _TIGHT and value.type.bits > 1 and bool(self.affine.changes_with(value))

    def operands(self, value: Value) -> Sequence[Value]:
        """Empty for a value of which only the type is known."""
        op = value.op
        if op is None or value.type.is_float:
            return ()
        if value.is_param:
            return [flow.extent_of(value)] if value in flow.indices_of(op) else ()
        if isinstance(op, If) or op.operator is Operator.SELECT:
            return flow.data_sources(value)
        is_understood = isinstance(op, Scalar) and not op.args[0].type.is_float
        return op.args if is_understood else ()

    def _evaluate(self, value: Value, operands: Sequence[Value]) -> Interval:
        op, limits = value.op, value.type.range
        if op is None or not operands:
            return limits
        bounds = [] if self.affine.is_sum(value) else [self[operand] for operand in operands]
        result: Interval | None = None
        if value.is_param:
            result = 0, max(bounds[0][1] - 1, 0)
        elif not bounds:
            result = self.bounds(self.affine[value])
        elif isinstance(op, Scalar) and all(low == high for low, high in bounds):
            number = int(semantics.evaluate(op.operator, operands[-1].type, value.type, [low for low, _ in bounds]))
            result = number, number
        elif isinstance(op, If):
            result = _hull(*bounds)
        elif op.operator in _RULES:
            result = _RULES[op.operator](*bounds)
        return result if result and limits[0] <= result[0] and result[1] <= limits[1] else limits


def _in_order_of_evaluation(affine: Affine) -> list[Value]:
    """The results of a branch come after the values in its arms."""
    values: list[Value] = []
    unfinished: list[Sequence[Value]] = []
    for op, outer in affine.around.items():
        while len(unfinished) > len(outer):
            values += unfinished.pop()
        values += [param for region in op.regions for param in region.params]
        unfinished.append(op.results)
    return values + [value for results in reversed(unfinished) for value in results]


def _corners(function: Callable[[int, int], int]) -> Callable[[Interval, Interval], Interval]:
    def bound(a: Interval, b: Interval) -> Interval:
        corners = [function(x, y) for x in a for y in b]
        return min(corners), max(corners)

    return bound


def _hull(a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), max(a[1], b[1])


def _quotient(operator: Operator) -> Callable[[Interval, Interval], Interval | None]:
    return lambda a, b: _corners(semantics.INTEGER[operator])(a, b) if b[0] > 0 else None


_RULES: dict[Operator, Callable[..., Interval | None]] = {
    **{
        operator: _corners(semantics.INTEGER[operator])
        for operator in (Operator.ADD, Operator.SUB, Operator.MUL, Operator.MIN, Operator.MAX)
    },
    **{operator: _quotient(operator) for operator in (Operator.DIV, Operator.FLOORDIV)},
    Operator.MOD: lambda a, b: None if b[0] <= 0 else a if a[0] >= 0 and a[1] < b[0] else (0, b[1] - 1),
    Operator.REM: lambda a, b: (0, b[1] - 1) if a[0] >= 0 and b[0] > 0 else None,
    Operator.AND: lambda a, b: (0, b[1]) if b[0] >= 0 else None,
    Operator.SHR: lambda a, b: (a[0] >> b[0], a[1] >> b[0]) if 0 <= b[0] == b[1] < 8 else None,
    Operator.ABS: lambda a: (max(a[0], -a[1], 0), max(-a[0], a[1])),
    Operator.CAST: lambda a: a,
    Operator.SELECT: lambda condition, a, b: a if condition[0] else _hull(a, b) if condition[1] else b,
}
