"""Launches outside a Tape, and the `kernel.grad()` calls that follow them."""

import dataclasses
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

from ti_adstack import limits
from ti_adstack.errors import AdstackError
from ti_adstack.host import kernels
from ti_adstack.host.arrays import Array
from ti_adstack.ir.nodes import Buffer
from ti_adstack.passes.transforms.randomness import SEEDS
from ti_adstack.runtime import checks
from ti_adstack.runtime.backward import Backward
from ti_adstack.runtime.instance import Instance
from ti_adstack.runtime.launch import Launch
from ti_adstack.runtime.model import Case
from ti_adstack.runtime.recording import Recorded
from ti_adstack.runtime.stores import Store

_USE_A_TAPE = "Launch the kernel inside `with ti.ad.Tape(loss):`, which pairs each launch with its gradient."


class Events(deque[tuple[Any, Any]]):
    """The latest launches, each with the ids of its arguments, and the latest writes from Python, by key.

    They are searched in a copy, since another thread may launch meanwhile.
    """

    def __init__(self) -> None:
        super().__init__(maxlen=256)

    def still_overwritten(self, launch: Launch, buffer: Buffer) -> bool | None:
        """Whether nothing has written to `buffer` since the kernel last ran. Users do put values back by hand."""
        array = launch.arrays.get(buffer)
        # An array in an argument pack leaves no id, and a tensor may be one of several aliases.
        is_own_argument = array and not array.is_external and any(array.owner is arg for arg in launch.args)
        for source, ids in list(self)[::-1]:
            if source is launch.instance and (not is_own_argument or _was_passed(array, ids)):
                return True
            if source == (array.key if array else buffer):
                return False
            if isinstance(source, Instance) and (_was_passed(array, ids) if array else source.may_write(buffer)):
                return None if array else False
        return None if launch.instance.has_run and (not is_own_argument or len(self) == self.maxlen) else False

    def may_have_written(self, store: Store, since: object) -> bool:
        """`since` is the source of an earlier event."""
        array, buffer = store.array, store.buffer
        for source, ids in list(self)[::-1]:
            if source is since:
                return False
            if source == (array.key if array else buffer):
                return True
            if isinstance(source, Instance) and (_was_passed(array, ids) if array else source.may_write(buffer)):
                return True
        return True


def _was_passed(array: Array | None, ids: Any) -> bool:
    return array is not None and id(array.owner) in (ids or ())


@dataclasses.dataclass
class _Pending:
    seeds: dict[Any, int]
    records: Recorded
    case: Case  # whose model the records belong to: a Tape that may replay a launch uses another
    launches: int  # with these arguments, since the last `grad`
    is_spare: bool  # its records serve a Tape, which keeps them itself and within its budget
    gradients: int = 0


def keep_for_adjoint(launch: Launch, is_taped: bool = False) -> None:
    """Keep what a forward pass of our own drew and recorded."""
    instance, model = launch.instance, launch.case.model
    if not model.leaves_records or launch.derivative is not model.derivative():
        return
    pending, key = instance.pending, _arguments(launch)
    earlier = pending.pop(key, None)
    if launch.derivative.records.buffers and not launch.records.memory:
        return  # a Tape has dropped them
    launches = earlier.launches + 1 if earlier and not earlier.gradients else 1
    if pending and next(reversed(pending.values())).is_spare:
        pending.popitem()
    seeds = {seed: launch.bindings.get(seed, 0) for seed in SEEDS}
    pending[key] = _Pending(seeds, launch.records, launch.case, launches, is_taped and launch.records.nbytes > 0)
    room = min(instance.options.budget // max(launch.records.nbytes, 1), limits.MAX_PENDING_LAUNCHES)
    while len(pending) > max(room, 1):
        pending.popitem(last=False)


def make_latest(launches: Sequence[Launch]) -> None:
    """So that the `grad` calls of a `grad_for` function meet the launches of its own block."""
    for launch in launches:
        launch.instance.pending.pop(_arguments(launch), None)
    for launch in launches:
        keep_for_adjoint(launch)


def prepare_adjoint(instance: Instance, args: tuple, events: Events) -> Backward:
    launch = Launch(instance, args)
    if launch.case.resolution.overlaps and not launch.case.model.is_native:
        checks.check_overwrites(launch, lambda buffer: events.still_overwritten(launch, buffer))
    if launch.case.model.leaves_records:
        _take_records(launch)
    backward = Backward(launch, instance.options.budget)
    backward.count_trips()
    backward.require_fit()
    backward.compile()
    return backward


def _take_records(launch: Launch) -> None:
    instance, pending = launch.instance, launch.instance.pending.get(_arguments(launch))
    if pending is None:
        raise AdstackError(
            f"the gradient of `{instance.name}` needs the random draws or atomic results of a forward launch "
            "with the same arguments, and there is none on record.",
            kernels.calling_line(),
            f"Launch the kernel first, with ti_adstack switched on. {_USE_A_TAPE}",
        )
    pending.gradients += 1
    if pending.gradients > 1 and pending.launches > 1:
        reason = (
            f"`{instance.name}` ran several times with these arguments; each `grad` call differentiates the last run."
        )
        instance.warn(reason, kernels.calling_line(), _USE_A_TAPE)
    launch.bindings.update(pending.seeds)
    launch.records, launch.case, launch.derivative = pending.records, pending.case, pending.case.model.derivative()


def _arguments(launch: Launch) -> Hashable:
    assert launch.instance.trace
    numbers = [repr(launch.bindings[param]) for param in launch.instance.trace.scalars]
    return (*numbers, *((array.key, array.shape) for array in launch.arrays.values()))
