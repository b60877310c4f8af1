"""The draws and records of launches whose bare `grad` call may be still to come."""

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Hashable

from ti_adstack import limits
from ti_adstack.compile.instance import Instance
from ti_adstack.errors import AdstackError, BudgetError, calling_line
from ti_adstack.launch.launch import Launch
from ti_adstack.launch.records import Recorded
from ti_adstack.options import format_size

_USE_A_TAPE = "Launch the kernel inside `with ti.ad.Tape(loss):`, which pairs each launch with its gradient."


@dataclasses.dataclass
class _PendingRun:
    recorded: Recorded
    is_replayed: bool  # a Tape that may replay a launch records other values
    launches: int  # with these arguments, since the last `grad`
    is_spare: bool  # its records serve a Tape, which keeps them itself and within its budget
    gradients: int = 0


class Pending:
    """The latest runs of each kernel that left draws or records, by their arguments."""

    def __init__(self) -> None:
        self._runs: dict[Instance, OrderedDict[Hashable, _PendingRun]] = defaultdict(OrderedDict)
        self._differentiated: set[Instance] = set()

    def allowance(self, instance: Instance) -> int:
        """Bytes for the records of one kernel. Until a `grad` call comes, the program may never make one."""
        options = instance.options
        is_wanted = instance in self._differentiated or options.memory_budget is not None
        return options.budget if is_wanted else limits.RECORD_ALLOWANCE

    def keep(self, launch: Launch, recorded: Recorded, is_spare: bool = False) -> None:
        runs, key = self._runs[launch.instance], _arguments(launch)
        earlier = runs.pop(key, None)
        launches = earlier.launches + 1 if earlier and not earlier.gradients else 1
        if runs and next(reversed(runs.values())).is_spare:
            runs.popitem()
        size = 0 if recorded.is_dropped else recorded.nbytes
        runs[key] = _PendingRun(recorded, launch.is_replayed, launches, is_spare and size > 0)
        room = min(self.allowance(launch.instance) // max(size, 1), limits.MAX_PENDING_LAUNCHES)
        while len(runs) > max(room, 1):
            runs.popitem(last=False)

    def make_latest(self, runs: list[tuple[Launch, Recorded]]) -> None:
        """Makes these runs the latest, so that the `grad` calls of a `grad_for` meet its own block's launches."""
        for launch, _ in runs:
            self._differentiated.add(launch.instance)
            self._runs[launch.instance].pop(_arguments(launch), None)
        for launch, recorded in runs:
            if not recorded.is_dropped:
                self.keep(launch, recorded)

    def take(self, launch: Launch) -> tuple[Launch, Recorded]:
        """The records of the last run with the same arguments, and the launch in the form in which it ran."""
        instance = launch.instance
        run, allowance = self._runs[instance].get(_arguments(launch)), self.allowance(instance)
        self._differentiated.add(instance)
        if run is None:
            raise AdstackError(
                f"the gradient of `{instance.name}` needs the random draws or atomic results of a forward launch "
                "with the same arguments, and there is none on record.",
                calling_line(),
                f"Launch the kernel first, with ti_adstack switched on, and give a memory_budget if the records of "
                f"its waiting launches pass {format_size(allowance)}. {_USE_A_TAPE}",
            )
        if run.recorded.is_dropped:
            sizes = run.recorded.sizes
            raise BudgetError(
                f"the gradient of `{instance.name}` needs values that this line must record. They were not kept, "
                f"since they take more than the {format_size(allowance)} allowed outside a Tape.",
                max(sizes, key=sizes.__getitem__).handle.where,
                f"A memory_budget of {run.recorded.nbytes} bytes would do. {_USE_A_TAPE}",
            )
        run.gradients += 1
        if run.gradients > 1 and run.launches > 1:
            reason = f"`{instance.name}` ran several times with these arguments; each `grad` call takes the last run."
            instance.warn(reason, calling_line(), _USE_A_TAPE)
        return launch.replayed() if run.is_replayed else launch, run.recorded


def _arguments(launch: Launch) -> Hashable:
    numbers = [repr(launch.bindings[param]) for param in launch.instance.trace.scalars]
    return (*numbers, *((array.key, array.shape) for array in launch.arrays.values()))
