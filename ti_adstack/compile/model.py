"""A kernel's IR and what the analyses find in it: first for every launch, then for one launch's numbers."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from ti_adstack.capture.lowering import Lowered
from ti_adstack.compile.derivative import Derivative
from ti_adstack.compile.runnable import Context
from ti_adstack.host.hidden_fields import stored_factors
from ti_adstack.ir.nodes import Buffer, Op, Param, Program, written_buffers
from ti_adstack.ir.ops import Accumulate, Atomic, Foreign, Loop, Parallel, Print, Store
from ti_adstack.passes.analysis import needs
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.combs import Comb
from ti_adstack.passes.analysis.footprint import BufferPart, Footprint, Footprints
from ti_adstack.passes.analysis.hazards import Hazards, Resolution
from ti_adstack.passes.analysis.influence import influence
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.analysis.races import Race, Races
from ti_adstack.passes.analysis.shifts import Offsets, Origin, Shifts, shifted
from ti_adstack.passes.pipeline import prepare
from ti_adstack.passes.transforms.randomness import SEEDS

# A time step in the arguments makes a case of each step. This many are remembered, for the next rollout.
_MOST_CASES = 32_768

T = TypeVar("T")


class Model:
    """A kernel's simplified IR, and its analyses.

    Each analysis is made when it is first asked for, so a kernel that is only run forward pays for few.
    """

    def __init__(
        self, lowered: Lowered, repeatable: bool, context: Context, prepared: tuple[Program, bool] | None = None
    ) -> None:
        """If `repeatable`, no result may depend on the order of the threads' atomics.

        `prepared` takes the place of what `prepare` would give.
        """
        self.lowered, self.context = lowered, context
        factors = stored_factors()
        self.program, fixes_order = prepared or prepare(
            lowered.program, repeatable, context.check_bounds, context.options, factors
        )
        self.leaves_factors = bool(factors) and any(map(factors.holds, self.program.buffers()))  # for later kernels
        self.fixes_order = fixes_order or lowered.fixes_order  # where Taichi's own forward pass would not
        self.activity, self.intervals = Activity(self.program), Intervals(Affine(self.program))
        self._params = list(self.intervals.params)
        self._cases: dict[Any, Case] = {}
        self._origins: dict[tuple, tuple[Case, Origin | None]] = {}  # by family
        self._remembered: dict[Hashable, Any] = {}

    def remember(self, key: Hashable, work_out: Callable[..., T], *args: Any) -> T:
        if key not in self._remembered:
            self._remembered[key] = work_out(*args)
        return self._remembered[key]

    def __getstate__(self) -> dict[str, Any]:
        """What goes to the disk cache.

        Cases, and whatever is remembered beside the derivatives, are cheap to make again.
        """
        derivatives = {key: known for key, known in self._remembered.items() if isinstance(known, Derivative)}
        kept = {name: value for name, value in vars(self).items() if name != "source_intervals"}
        return kept | {"_cases": {}, "_origins": {}, "_remembered": derivatives}

    def case(self, numbers: Mapping[Any, Any]) -> "Case":
        key = tuple([numbers[param] for param in self._params])
        if key not in self._cases:
            if len(self._cases) >= _MOST_CASES:
                self._cases.popitem()
            self._cases[key] = self._new_case({param: numbers[param] for param in self._params})
        return self._cases[key]

    def _new_case(self, numbers: dict[Param, int]) -> "Case":
        family = self._shifts.family(numbers) if self._cases else None
        if family is None:
            return Case(self, numbers)
        first, origin = self._origins.get(family, (None, None))
        if first and origin and (offsets := origin.offsets(numbers)):
            return Case(self, numbers, (first, offsets))
        case = Case(self, numbers)
        if not origin and len(self._origins) < _MOST_CASES:
            self._origins[family] = case, self._shifts.origin(numbers)
        return case

    @functools.cached_property
    def _shifts(self) -> Shifts:
        return Shifts(self.intervals)

    def derivative(self, recorded: frozenset[Op]) -> Derivative:
        """The derivative for which the forward pass records the results of these operations."""
        return self.remember(recorded, Derivative, self.activity, self.program, self.intervals, recorded, self.context)

    # What the kernel does

    @functools.cached_property
    def written(self) -> frozenset[Buffer]:
        return written_buffers(self.program.body)

    @functools.cached_property
    def read(self) -> set[Buffer]:
        return {op.buffer for op in self.activity.around if op.buffer and not isinstance(op, Store)}

    @functools.cached_property
    def touched(self) -> frozenset[Buffer]:
        return self.written | self.read

    @functools.cached_property
    def writes_gradients(self) -> bool:
        """Whether it writes to any of the user's memory that has a gradient."""
        return any(buffer.grad and buffer.is_users for buffer in self.written)

    @functools.cached_property
    def active_reads(self) -> set[Buffer]:
        """The buffers to which its adjoint gives a gradient."""
        return {op.buffer for op in self.activity.ops if op.buffer and not self.activity.values.isdisjoint(op.results)}

    @functools.cached_property
    def influence(self) -> dict[Buffer, frozenset[Buffer]]:
        return influence(self.activity.around)

    @functools.cached_property
    def changes_gradients(self) -> bool:
        """Whether it writes to a `.grad`."""
        return any(buffer.is_gradient for buffer in self.written)

    @functools.cached_property
    def foreign(self) -> Foreign | None:
        return next((op for op in self.activity.around if isinstance(op, Foreign)), None)

    @functools.cached_property
    def draws(self) -> bool:
        return SEEDS[0] in self.program.params()

    @functools.cached_property
    def prints(self) -> bool:
        return any(isinstance(op, Print) for op in self.activity.around)

    @functools.cached_property
    def sums_floats(self) -> bool:
        """Whether it sums floats in parallel, so that its last bits depend on how iterations are shared out."""
        sums = (op for op in self.activity.around if isinstance(op, (Accumulate, Atomic, Parallel)))
        return any(value.type.is_float for op in sums for value in (*op.results, *op.args[-1:]))

    @functools.cached_property
    def counters(self) -> list:
        return [op.body.params[0] for op in self.activity.around if isinstance(op, Loop)]

    # What its adjoint takes

    @property
    def is_native(self) -> bool:
        return bool(self.foreign) or self.context.options.strategy == "native"

    @functools.cached_property
    def needed(self) -> set:
        return needs.needed_values(self.activity)

    @functools.cached_property
    def hazards(self) -> Hazards:
        return Hazards(self.activity, self.needed, self.intervals)

    @functools.cached_property
    def always_recorded(self) -> frozenset[Op]:
        """The values that no state of memory would let the adjoint recompute."""
        ops = () if self.is_native else self.activity.around
        unrepeatable = (op for op in ops if needs.is_unrepeatable(op) and not self.needed.isdisjoint(op.results))
        return frozenset((*unrepeatable, *(self.hazards.contests if ops else ())))

    @functools.cached_property
    def leaves_records(self) -> bool:
        """Whether the adjoint needs anything of one particular run of the forward pass, its draws included."""
        return not self.is_native and (bool(self.always_recorded) or SEEDS[0] in self.needed)

    @functools.cached_property
    def footprints(self) -> Footprints:
        return Footprints(self.activity, self.hazards, self.intervals)

    @functools.cached_property
    def races(self) -> Races:
        return Races(self.activity, self.needed, self.intervals)

    @functools.cached_property
    def source_intervals(self) -> Intervals:
        return Intervals(Affine(self.lowered.program))


class Case:
    """The launches of a model that agree in every number that decides an index or a trip count."""

    def __init__(self, model: Model, numbers: dict[Param, int], shift: "tuple[Case, Offsets] | None" = None) -> None:
        """`shift` gives another case, and how far this one is moved from it."""
        self.model, self.numbers, self._shift = model, numbers, shift
        self.resolution: Resolution = shift[0].resolution if shift else model.hazards.resolve(self.intervals)
        self.is_checked = False
        self.races: list[Race] | None = None  # once they have been looked for
        self._remembered: dict[Hashable, Any] = {}

    @functools.cached_property
    def intervals(self) -> Intervals:
        return self.model.intervals.at(self.numbers)

    @property
    def unshifted(self) -> "Case":
        return self._shift[0] if self._shift else self

    def remember(self, key: Hashable, work_out: Callable[..., T], *args: Any) -> T:
        if key not in self._remembered:
            if len(self._remembered) >= 16:
                self._remembered.clear()
            self._remembered[key] = work_out(*args)
        return self._remembered[key]

    def derivative(self, is_taped: bool) -> Derivative:
        """The derivative for this case. `is_taped` promises that the adjoint will find memory as `resolution` asks."""
        model = self.model
        is_resolved = is_taped and not model.is_native
        return model.derivative(
            model.always_recorded | self.resolution.recorded if is_resolved else model.always_recorded
        )

    @functools.cached_property
    def total_trips(self) -> int:
        return self.unshifted.total_trips if self._shift else sum(map(self.intervals.most_trips, self.model.counters))

    @functools.cached_property
    def combs(self) -> list[Mapping[Buffer, Comb]]:
        """Those that hold its writes, and those that hold what its adjoint needs."""
        if self._shift:
            first, offsets = self._shift
            return [{b: comb.shifted(offsets.get(b)) for b, comb in combs.items()} for combs in first.combs]
        return [combs.at(self.intervals) for combs in self.model.footprints.combs]

    @functools.cached_property
    def footprint(self) -> Footprint:
        if self._shift:
            first, offsets = self._shift
            moved = (
                [BufferPart(b, shifted(box, offsets.get(b)), op) for b, box, op in parts] for parts in first.footprint
            )
            return Footprint(*moved)
        resolution = self.resolution
        if self.model.is_native:
            resolution = resolution._replace(recorded=frozenset(), on_entry=frozenset())
        return self.model.footprints.at(self.intervals, resolution)
