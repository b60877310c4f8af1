"""What is known of the kernels of Taichi's current program, and of those that have been differentiated."""

from collections import Counter, deque
from typing import Any

from ti_adstack.capture.trace import Trace
from ti_adstack.host import kernels, state
from ti_adstack.runtime.backward import Backward, Usage
from ti_adstack.runtime.bare import Events
from ti_adstack.runtime.instance import Instance
from ti_adstack.runtime.launch import Seeds
from ti_adstack.runtime.notices import Warner
from ti_adstack.runtime.scratch import Arena
from ti_adstack.runtime.stores import Stores
from ti_adstack.runtime.tape.history import Statistics


class Registry:
    """It lasts until `ti.init` or `ti.reset`, so nothing in it can hold a stale address."""

    def __init__(self) -> None:
        self.runtime, is_cpu = state.runtime(), state.device().is_cpu
        self.arena, self.seeds, self.events = Arena(is_cpu), Seeds(), Events()
        self.fields, self.warn = Stores(is_cpu), Warner()
        # Both by the kernel that Taichi's front end built. None stands for a kernel that is not watched.
        self.instances: dict[Any, Instance | None] = {}
        self.traces: dict[Any, Trace] = {}


class Log:
    """For the report: of each kernel, the launch with the largest stacks; and the latest Tapes."""

    def __init__(self) -> None:
        self.kernels: dict[Instance, Usage] = {}
        self.launches: Counter[Instance] = Counter()
        self.tapes: deque[Statistics] = deque(maxlen=8)

    def note(self, backward: Backward) -> None:
        instance, case = backward.launch.instance, backward.launch.case
        known = self.kernels.get(instance)
        if known is None:
            if kernels.is_taichis_own(instance.kernel):
                return
            self._forget_forerunners(instance)
        self.launches[instance] += 1
        if known is None or (backward.stack_bytes, case.total_trips) > (known.stack_bytes, known.case.total_trips):
            self.kernels[instance] = backward.usage

    def _forget_forerunners(self, instance: Instance) -> None:
        """A program that calls `ti.init` again and again is reported as it last ran."""
        for old in [old for old in self.kernels if old.where == instance.where and old.arena is not instance.arena]:
            del self.kernels[old], self.launches[old]
