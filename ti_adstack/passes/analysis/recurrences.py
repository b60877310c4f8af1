"""How the next value of a loop's variable depends on its last one."""

import enum
from collections.abc import Sequence

from ti_adstack.ir.nodes import Op, Region, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Custom, If, Keep, KnownRule, Loop
from ti_adstack.passes.analysis.activity import Activity, differentiable_sources


class Slope(enum.IntEnum):
    """The derivative of a value with respect to a carried one. Each kind includes those before it."""

    SUM = 1  # one
    SELECTION = 2  # one or zero
    PRODUCT = 3  # a factor that does not depend on the carried value
    NONLINEAR = 4


Slopes = dict[Value, Slope]


def classify(loop: Op, activity: Activity) -> dict[Value, Slope | None]:
    """For each active carried value. None if its gradient also flows to memory or to another carried value."""
    carried = [param for param in loop.body.params[1:] if param in activity.values]
    tracker = _Tracker({param: {param: Slope.SUM} for param in carried}, activity)
    tracker.region(loop.body)
    kinds = {}
    for param in carried:
        slopes = tracker.of(loop.body.yields[param.index - 1])
        tracker.escaped.update(other for other in slopes if other is not param)
        kinds[param] = slopes.get(param, Slope.SELECTION)
    overwritten = [r for r in loop.results if r in activity.values and loop.body.params[r.index + 1] not in kinds]
    for result in overwritten:
        tracker.escaped.update(tracker.of(loop.body.yields[result.index]))
        kinds[loop.body.params[result.index + 1]] = Slope.SELECTION
    return {param: None if param in tracker.escaped else kind for param, kind in kinds.items()}


class _Tracker:
    def __init__(self, slopes: dict[Value, Slopes], activity: Activity) -> None:
        self.slopes, self.activity = slopes, activity
        self.escaped: set[Value] = set()

    def of(self, value: Value) -> Slopes:
        return self.slopes.get(value, {})

    def region(self, region: Region) -> None:
        for op in region.ops:
            if op not in self.activity.ops:
                continue
            if op.writes:
                self.escaped.update(self.of(op.args[-1]))
            elif isinstance(op, Loop):
                self.loop(op)
            else:
                for arm in op.regions if isinstance(op, If) else ():
                    self.region(arm)
                for result in op.results:
                    self.slopes[result] = _combine(op, [self.of(source) for source in differentiable_sources(result)])

    def loop(self, op: Op) -> None:
        params, current = op.body.params[1:], [self.of(init) for init in op.args[1:]]
        while True:
            self.slopes.update(zip(params, current, strict=True))
            self.region(op.body)
            widened = [_either([old, self.of(new)]) for old, new in zip(current, op.body.yields, strict=True)]
            if widened == current:
                self.slopes.update(zip(op.results, current, strict=True))
                return
            current = widened


def _either(options: Sequence[Slopes]) -> Slopes:
    return {key: max(option.get(key, Slope.SELECTION) for option in options) for option in options for key in option}


def _combine(op: Op, operands: Sequence[Slopes]) -> Slopes:
    if isinstance(op, If) or op.operator is Operator.SELECT:
        return _either(operands)
    combined = {}
    for key in {key for operand in operands for key in operand}:
        positions = [k for k, operand in enumerate(operands) if key in operand]
        combined[key] = max(_least_slope(op, positions), *(operands[k][key] for k in positions))
    return combined


def _least_slope(op: Op, positions: list[int]) -> Slope:
    if isinstance(op, Keep) or (isinstance(op, Custom) and op.rule is KnownRule.IDENTITY):
        return Slope.SUM
    match op.operator, positions:
        case (Operator.ADD | Operator.CAST, [_]) | (Operator.SUB, [0]):
            return Slope.SUM
        case Operator.MIN | Operator.MAX, _:
            return Slope.SELECTION
        case (
            (Operator.ADD | Operator.SUB | Operator.NEG, _) | (Operator.MUL | Operator.SCALE, [_]) | (Operator.DIV, [0])
        ):
            return Slope.PRODUCT
    return Slope.NONLINEAR
