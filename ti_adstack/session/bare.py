"""Launches outside a Tape, and the `kernel.grad()` calls that follow them."""

import functools
from typing import Any

from ti_adstack.executor.commands import Command
from ti_adstack.host import annexes
from ti_adstack.host.stores import Stores
from ti_adstack.ir.nodes import Buffer
from ti_adstack.launch import checks, records
from ti_adstack.launch.backward import Backward
from ti_adstack.launch.forward import Forward
from ti_adstack.launch.launch import Launch
from ti_adstack.launch.records import NOTHING, Recorded
from ti_adstack.session.metrics import Metrics
from ti_adstack.session.registry import Registry
from ti_adstack.session.relevance import matters_now


def forward_command(launch: Launch, registry: Registry, metrics: Metrics) -> Command:
    """The command that runs a launch outside a Tape, and returns the kernel's result."""
    forward = Forward.of(launch, is_taped=False)
    if forward.is_recording:
        metrics.note_forward(launch.instance, forward.choice)
        return functools.partial(_run_recording, launch, registry)
    command = forward.command(launch)
    metrics.note_forward(launch.instance, forward.choice)
    return command if launch.instance.kernel.return_type is None else functools.partial(_returning, command, forward)


def _returning(command: Command, forward: Forward) -> Any:
    command()
    return forward.result


def _run_recording(launch: Launch, registry: Registry) -> Any:
    forward, model = Forward.of(launch, is_taped=False), launch.case.model
    allowance = registry.pending.allowance(launch.instance)
    sizes = records.record_sizes(forward.derivative, records.likely_room(forward.derivative, launch.case))
    is_too_large = sum(sizes.values()) > allowance
    if is_too_large:
        forward = Forward(launch, is_taped=False, keeps_records=False)
    seeds = registry.seeds.next() if model.draws else {}
    recorded = forward.recorder(launch, (), None)[0](seeds, True, allowance)
    if model.leaves_records:
        registry.pending.keep(launch, Recorded(seeds, {}, sizes) if is_too_large else recorded)
    return forward.result


def _matters(registry: Registry, launch: Launch, buffer: Buffer) -> bool:
    return matters_now(launch, Stores(registry.device, registry.stores), buffer)


def run_adjoint(launch: Launch, args: tuple, registry: Registry, metrics: Metrics, is_under_tape: bool) -> None:
    """Carries out `kernel.grad()`: checks that memory is still fit for the adjoint, and runs it."""
    instance, recorded = launch.instance, NOTHING
    if launch.case.resolution.overlaps and not launch.case.model.is_native:
        still_overwritten = functools.partial(registry.events.still_overwritten, launch, args)
        checks.check_overwrites(launch, still_overwritten, matters=functools.partial(_matters, registry))
    # A Tape puts values back unseen.
    is_told = not is_under_tape and registry.overwrites.check(launch, functools.partial(_matters, registry))
    call = registry.overwrites.call_of(launch)
    if launch.case.model.leaves_records:
        launch, recorded = registry.pending.take(launch)
    if checks.races_of(launch):
        checks.check_races(launch, functools.partial(_matters, registry))
    if registry.leftovers:
        gradients = (launch.array_of(buffer.grad) for buffer in launch.arrays if buffer.grad)
        registry.leftovers.forget([array.key for array in gradients if array])
    backward = Backward.of(launch, Forward.of(launch, is_taped=False), instance.options.budget)
    backward.compile()
    adjoint = backward.command(recorded, is_under_tape, metrics.note_adjoint)
    if (part := registry.spot_checks.spoiled(launch, call, adjoint)) and not is_told:
        registry.overwrites.warn_of_change(launch, part)
    if is_under_tape:
        adjoint()
    elif annexes.run_bare(adjoint, launch.case.model.touched, lambda: registry.events.leave_cells_alone(since=annexes)):
        registry.events.append((annexes, ()))
    metrics.launches[instance] += 1
