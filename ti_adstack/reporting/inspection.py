"""What the gradient of a launch takes: as it was logged, or worked out with no launch and no field changed."""

from typing import Any, NamedTuple

import taichi as ti

from ti_adstack.compile import sizing
from ti_adstack.compile.derivative import Derivative
from ti_adstack.compile.instance import Instance
from ti_adstack.compile.model import Model
from ti_adstack.compile.runnable import Runnable
from ti_adstack.errors import OptionError, calling_line
from ti_adstack.host import fields, frontend, kernels, state, storage
from ti_adstack.ir.nodes import LoopSource, Op, Program
from ti_adstack.ir.ops import Custom
from ti_adstack.launch import records
from ti_adstack.launch.backward import AdjointStats, Backward
from ti_adstack.launch.forward import Forward
from ti_adstack.launch.launch import Launch
from ti_adstack.memory.scratch import Scratch
from ti_adstack.passes.analysis import depths, flow, needs
from ti_adstack.passes.transforms.counting import Tally, counting_program
from ti_adstack.passes.transforms.randomness import SEEDS
from ti_adstack.session.dispatch import dispatcher

# Names a loop in every copy of a program: what the user wrote, and which of its axes.
Axis = tuple[LoopSource, int]


class Inspection(NamedTuple):
    stats: AdjointStats
    launches: int
    counts: dict[Axis, int]  # the longest run of each loop that was measured
    knows_stack_bytes: bool = True
    knows_record_bytes: bool = True


def axes_of(program: Program) -> dict[Op, Axis]:
    return {op: (source, k) for source, loop in depths.user_loops(program).items() for k, op in enumerate(loop.ops)}


def inspect_all() -> list[Inspection]:
    """Inspects every adjoint that has run. It touches nothing of Taichi's, so it serves after `ti.reset`."""
    metrics = dispatcher.metrics
    return [
        Inspection(stats, metrics.launches[instance], _measured_counts(stats))
        for instance, stats in metrics.kernels.items()
    ]


def inspect_call(kernel: Any, args: tuple, keywords: dict[str, Any]) -> Inspection:
    """Inspects a call as if it were under a Tape, with the data that the fields hold now."""
    primal, bound = kernels.unwrap(kernel)
    try:
        args = kernels.bind_arguments(primal, (*bound, *args), keywords)
    except ti.TaichiSyntaxError as error:
        fix = "Pass the kernel and then its arguments, as in ti_adstack.report(kernel, 10)."
        raise OptionError(f"`{primal.func.__name__}`: {error}", calling_line(), fix) from None
    with kernels.unobserved():
        launch = Launch(_instance(primal, args), args)
        forward = Forward(launch, is_taped=True)
        budget = launch.instance.options.budget
        backward, counts = Backward(launch, forward, budget), _count_trips(launch)
    stats, axes = backward.stats(backward.sizing), axes_of(forward.derivative.program)
    knows_stacks = True
    if stats.sizing and backward.counts_trips:
        measured = {loop: counts[axes[loop]] for loop in stats.sizing.trips if axes.get(loop) in counts}
        knows_stacks = len(measured) == len(forward.derivative.tally.positions)
        sized = sizing.with_counts(stats.sizing, launch.case.numbers, measured, budget)
        stats = stats._replace(sizing=sized, stack_bytes=sized.total)
    record_bytes = _record_bytes(launch, forward.derivative, counts)
    return Inspection(stats._replace(record_bytes=record_bytes or 0), 0, counts, knows_stacks, record_bytes is not None)


def _measured_counts(stats: AdjointStats) -> dict[Axis, int]:
    if not stats.sizing:
        return {}
    axes = axes_of(stats.sizing.derivative.program)
    return {axes[loop]: stats.sizing.trips[loop] for loop in stats.sizing.counted if loop in axes}


def _instance(kernel: Any, args: tuple) -> Instance:
    if not dispatcher.is_attached:
        state.require_supported_taichi()
        fields.forget_catalogues()  # a tree may have been destroyed while nobody was looking
    elif dispatcher.differentiates(kernel):
        return dispatcher.instance_for(kernel, args)
    scratch = Scratch(storage.allocator(state.device()), storage.allocator(state.device(), zeroed=True))
    return Instance(kernel, None, dispatcher.options_for(kernel), scratch, frontend.capture(kernel, args))


def _count_trips(launch: Launch) -> dict[Axis, int]:
    """Counts trips, by running the loops that depend on data without their effects."""
    model = launch.case.model
    axes = {loop: axis for loop, axis in axes_of(model.program).items() if _can_count(loop, model)}
    if not axes:
        return {}
    tally = Tally([loop.body.params[0] for loop in axes])
    run = Runnable(counting_program(model.program, tally), model.context).at(launch.case.numbers)
    command, read = run.command({**launch.with_gradients(), **dict.fromkeys(SEEDS, 0)})
    command()
    return dict(zip(axes.values(), read(tally.buffer), strict=True))


def _can_count(loop: Op, model: Model) -> bool:
    """Whether a loop's trips need counting, and can be counted without the kernel's own writes."""
    around = (*model.activity.around[loop], loop)
    if model.intervals.is_counted(loop.body.params[0]) or any(isinstance(op, Custom) for op in around):
        return False
    deciding = {*around, *(value.op for value in flow.closure(v for op in around for v in flow.controls(op)))}
    return not any(op.has_effect or needs.is_unrepeatable(op) or op.buffer in model.written for op in deciding if op)


def _record_bytes(launch: Launch, derivative: Derivative, counts: dict[Axis, int]) -> int | None:
    kept, intervals = derivative.records, launch.case.intervals
    trips = {counter: intervals.most_trips(counter) for counter in kept.capacities if intervals.is_counted(counter)}
    trips |= {loop.body.params[0]: counts[axis] for loop, axis in axes_of(kept.program).items() if axis in counts}
    if not trips.keys() >= kept.capacities.keys():
        return None
    return sum(records.record_sizes(derivative, trips).values())
