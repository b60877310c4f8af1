"""The facts of each inner loop: its trips, its mutation chains, its strategy and its stacks."""

import math
from collections import defaultdict
from collections.abc import Iterable

from ti_adstack.host.native import stacks
from ti_adstack.host.native.survey import survey
from ti_adstack.ir.nodes import LoopSource, Op, Region, Space
from ti_adstack.ir.ops import Foreign, Loop
from ti_adstack.launch.backward import source_trips
from ti_adstack.memory import spans
from ti_adstack.options import format_size
from ti_adstack.passes.analysis import depths
from ti_adstack.passes.analysis.depths import UserLoop
from ti_adstack.reporting import facts, sources
from ti_adstack.reporting.inspection import Inspection, axes_of

STOCK_STACK_SIZE = 32

_SUREST_FIRST: tuple[facts.Basis, ...] = ("computed", "measured", "bound", "unknown")


def overflows_default(size: int | None) -> bool | None:
    return None if size is None else size > STOCK_STACK_SIZE


class Loops:
    """A loop of the user's is one operation, or a nest of them, in the source and again in what is differentiated."""

    def __init__(self, inspection: Inspection) -> None:
        self._inspection, self._usage = inspection, inspection.stats
        self._model = model = inspection.stats.case.model
        self._written, self._axes = depths.user_loops(model.lowered.program), axes_of(model.lowered.program)
        self._most_trips = source_trips(model, self._usage.bindings)
        self._chains = depths.chain_depths(model.lowered.program, self._trips)
        self._planned: dict[LoopSource | None, list[Op]] = defaultdict(list)
        for op in self._usage.sizing.derivative.plans if self._usage.sizing else ():
            assert isinstance(op, Loop)
            self._planned[op.source].append(op)

    @property
    def native_stack_size(self) -> int | None:
        return stacks.stack_size(self._model.lowered.program, survey(self._usage.instance.trace), self._trips)

    def describe(self) -> list[facts.Loop]:
        return [self._describe(loop) for loop in self._written.values()]

    def _describe(self, loop: UserLoop) -> facts.Loop:
        source, planned = loop.source, self._planned[loop.source]
        counts = _all_known(map(self._trips, loop.ops))
        chains = _all_known(self._chains[source].values())
        levels = max(map(self._levels, planned), default=0)
        strategy, reason = self._strategy(planned, levels)
        total, per_thread = self._stack_bytes(planned)
        native_size = self._native_stack_size_of(loop)
        return facts.Loop(
            file=source.where.file,
            line=source.where.line,
            source=source.where.text,
            trip_expression=sources.trip_expression(source.where),
            trips=None if counts is None else math.prod(counts),
            trips_basis=max(map(self._basis, loop.ops), key=_SUREST_FIRST.index),
            depth=None if chains is None else max(chains, default=0),
            variables=[facts.Variable(name, depth) for name, depth in self._chains[source].items()],
            strategy=strategy,
            reason=reason,
            stack_levels=levels,
            stack_bytes=total,
            stack_bytes_per_thread=per_thread,
            native_ad_stack_size=native_size,
            native_default_overflows=overflows_default(native_size),
        )

    def _trips(self, op: Op) -> int | None:
        return self._inspection.counts.get(self._axes[op], self._most_trips(op))

    def _basis(self, op: Op) -> facts.Basis:
        if self._axes[op] in self._inspection.counts:
            return "measured"
        if self._model.source_intervals.is_counted(op.body.params[0]):
            return "computed"
        return "unknown" if self._most_trips(op) is None else "bound"

    def _levels(self, op: Op) -> int:
        return self._usage.sizing.levels.get(op, 0) if self._usage.sizing else 0

    def _strategy(self, planned: list[Op], levels: int) -> tuple[str, str]:
        model, sizing, options = self._model, self._usage.sizing, self._usage.instance.options
        if model.is_native and model.activity.ops:
            return "native", native_reason(model.foreign)
        if not sizing or not planned:
            return "recompute", "no gradient passes through this loop"
        deciding = (op for op in planned if self._levels(op) == levels)
        reason = "; ".join(dict.fromkeys(sizing.derivative.plans[op].reason for op in deciding))
        if levels <= 1:
            return "stack" if levels else "recompute", reason
        if not self._inspection.knows_stack_bytes and options.strategy == "auto":
            return "stack", f"{reason}; checkpoints take over if the launch has too many trips for the budget"
        if options.strategy == "auto":
            reason += f"; a plain stack would not fit its share of the {format_size(options.budget)} budget"
        return "checkpoint", reason

    def _stack_bytes(self, planned: list[Op]) -> tuple[int | None, int | None]:
        """The size of these loops' stacks in all, and for one thread or vector lane."""
        sizing = self._usage.sizing
        if not sizing:
            return (None, None) if self._usage.stack_bytes else (0, 0)  # Taichi's own are not split by loop
        own = [stack for stack in sizing.run.variant.scratch if stack.space is Space.STACK and stack.handle in planned]
        if own and not self._inspection.knows_stack_bytes:
            return None, None
        per_thread = sum(spans.elements(stack, sizing.run.numbers) * stack.type.size for stack in own)
        return sum(sizing.bytes[op] for op in planned), per_thread

    def _native_stack_size_of(self, loop: UserLoop) -> int | None:
        """Taichi's stack size if the kernel had only this loop, those around it and those inside it."""

        def trips(op: Op) -> int | None:
            assert isinstance(op, Loop) and op.source
            is_related = op.source in loop.path or loop.source in self._written[op.source].path
            return self._trips(op) if is_related else 0

        outermost = self._written[loop.path[0]].ops[0]
        alone = self._model.lowered.program.with_body(Region(ops=[outermost]))
        return stacks.stack_size(alone, survey(self._usage.instance.trace), trips)


def native_reason(foreign: Foreign | None) -> str:
    return f"{foreign.construct} is compiled by Taichi alone" if foreign else "strategy='native' was asked for"


def _all_known(numbers: Iterable[int | None]) -> list[int] | None:
    given = list(numbers)
    return None if None in given else [number for number in given if number is not None]
