"""A kernel's IR and what the analyses find in it: first for every launch, then for one launch's numbers."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from ti_adstack.capture.lowering import lower
from ti_adstack.capture.trace import Trace
from ti_adstack.errors import UnsupportedError
from ti_adstack.host.hidden_fields import stored_factors
from ti_adstack.ir.nodes import Buffer, Op, Param, written_buffers
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Atomic, Cell, CellAction, Foreign, Load, Loop, Parallel, Print, Store
from ti_adstack.passes.analysis import needs
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.footprint import Footprint, Footprints
from ti_adstack.passes.analysis.hazards import Hazards
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.analysis.races import Races
from ti_adstack.passes.pipeline import prepare
from ti_adstack.passes.transforms.randomness import SEEDS
from ti_adstack.runtime.derivative import Derivative
from ti_adstack.runtime.runnable import Context

# A time step in the arguments makes a case of each step. This many are remembered, for the next rollout.
_MOST_CASES = 32_768

T = TypeVar("T")


class Model:
    def __init__(self, trace: Trace, aliases: Mapping[Buffer, Buffer], repeatable: bool, context: Context) -> None:
        """If `repeatable`, running the forward pass again on the same data must give the same result."""
        if trace.refusal:
            construct, where = trace.refusal
            fix = "Move it to a kernel under ti.ad.no_grad, or supply that kernel's gradient with ti.ad.grad_replaced."
            raise UnsupportedError(f"{construct} cannot be differentiated.", where, fix)
        self.trace, self.context, lowered = trace, context, lower(trace, aliases)
        self.source, self.returned = lowered.program, lowered.returned
        self.program, fixes_order = prepare(
            self.source, repeatable, context.check_bounds, context.options, stored_factors()
        )
        self.activity, self.intervals = Activity(self.program), Intervals(Affine(self.program))
        self.needed = needs.needed_values(self.activity)
        self.hazards = Hazards(self.activity, self.needed, self.intervals)
        self.written = written_buffers(self.program.body)
        ops = self.activity.around
        self.counters = [op.body.params[0] for op in ops if isinstance(op, Loop)]
        self.foreign = next((op for op in ops if isinstance(op, Foreign)), None)
        self.is_native = bool(self.foreign) or context.options.strategy == "native"
        backend = "taichi" if context.options.backend == "taichi" else "auto"
        self.forward_context = dataclasses.replace(
            context, options=dataclasses.replace(context.options, backend=backend)
        )
        unrepeatable = (op for op in ops if needs.is_unrepeatable(op) and not self.needed.isdisjoint(op.results))
        self.always_recorded = frozenset(() if self.is_native else (*unrepeatable, *self.hazards.contests))
        self.draws = SEEDS[0] in self.program.params()
        self.read = {op.buffer for op in ops if op.buffer and not isinstance(op, Store)}
        self.can_replay = not self.foreign and not any(buffer.is_gradient for buffer in self.read)
        self.arrays = [part for array in trace.arrays if array not in aliases for part in (array, array.grad) if part]
        self.leaves_records = not self.is_native and (bool(self.always_recorded) or SEEDS[0] in self.needed)
        self.native: Any = None  # Taichi's own adjoint, once it is asked for
        # Whether Taichi's own forward pass would leave too little for the adjoint, or for a second run.
        ordered = fixes_order or lowered.fixes_order
        for_adjoint = self.leaves_records or (ordered and bool(self.activity.ops) and not self.is_native)
        for_replay = repeatable and (ordered or self.draws or any(isinstance(op, Print) for op in ops))
        for_bits = context.options.deterministic and any(map(_sums_floats, ops))
        # Taichi aborts on an atomic product that it can turn into a plain one.
        for_taichi = any(op.operation is Operator.MUL for op in self.source.body.walk() if isinstance(op, Atomic))
        self.runs_forward = not self.foreign and (for_replay or for_bits or for_adjoint or for_taichi)
        wanted = context.options.forward == "always" or (context.options.forward == "auto" and bool(self.activity.ops))
        self.prefers_forward = wanted and not self.is_native
        self._params = list(self.intervals.params)
        self._key = operator.itemgetter(*self._params) if self._params else lambda _: ()
        self._cases: dict[Any, Case] = {}
        self._derivatives: dict[frozenset[Op], Derivative] = {}

    def case(self, numbers: Mapping[Any, Any]) -> "Case":
        key = self._key(numbers)
        if key not in self._cases:
            if len(self._cases) >= _MOST_CASES:
                self._cases.popitem()
            self._cases[key] = Case(self, {param: numbers[param] for param in self._params})
        return self._cases[key]

    def derivative(self, recorded: frozenset[Op] = frozenset()) -> Derivative:
        if recorded not in self._derivatives:
            sites = self.always_recorded | recorded
            self._derivatives[recorded] = Derivative(
                self.activity, self.program, self.intervals, sites, self.context, self.forward_context
            )
        return self._derivatives[recorded]

    @functools.cached_property
    def source_intervals(self) -> Intervals:
        return Intervals(Affine(self.source))

    @functools.cached_property
    def footprints(self) -> Footprints:
        return Footprints(self.activity, self.hazards, self.intervals)

    @functools.cached_property
    def races(self) -> Races:
        return Races(self.activity, self.needed, self.intervals)

    @functools.cached_property
    def loses_gradients(self) -> Op | None:
        """A deactivation that frees the cells in which this same kernel's adjoint has to leave a gradient."""
        loaded = {op.buffer.structure for op in self.activity.ops if isinstance(op, Load)}
        freeing = (op for op in self.activity.around if isinstance(op, Cell) and op.action is CellAction.DEACTIVATE)
        return next((op for op in freeing if op.buffer in loaded), None)


class Case:
    """The launches of a model that agree in every number that decides an index or a trip count."""

    def __init__(self, model: Model, numbers: dict[Param, int]) -> None:
        self.model, self.numbers = model, numbers
        self.intervals = model.intervals.at(numbers)
        self.resolution = model.hazards.resolve(self.intervals)
        self.is_checked = False
        self._remembered: dict[Hashable, Any] = {}

    def remember(self, key: Hashable, work_out: Callable[..., T], *args: Any) -> T:
        if key not in self._remembered:
            if len(self._remembered) >= 8:
                self._remembered.clear()
            self._remembered[key] = work_out(*args)
        return self._remembered[key]

    @functools.cached_property
    def total_trips(self) -> int:
        return sum(self.intervals.most_trips(counter) for counter in self.model.counters)

    @functools.cached_property
    def footprint(self) -> Footprint:
        resolution = self.resolution
        if self.model.is_native:
            resolution = resolution._replace(recorded=frozenset(), on_entry=frozenset())
        return self.model.footprints.at(self.intervals, resolution)


def _sums_floats(op: Op) -> bool:
    adds = isinstance(op, (Accumulate, Atomic)) and op.buffer.type.is_float
    return adds or (isinstance(op, Parallel) and any(result.type.is_float for result in op.results))
