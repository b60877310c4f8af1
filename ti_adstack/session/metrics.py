"""What the report is made from."""

import dataclasses
from collections import Counter, deque

from ti_adstack.compile.instance import Instance
from ti_adstack.errors import Location
from ti_adstack.host import kernels
from ti_adstack.launch.backward import AdjointStats
from ti_adstack.launch.choice import Choice
from ti_adstack.tape.history import Statistics


@dataclasses.dataclass
class Round:
    """One `with ti.ad.Tape` block and its backward pass."""

    where: Location | None
    launches: int
    statistics: Statistics
    is_frozen: bool  # most of its launches came from frozen functions
    is_repeat: bool  # it ran the commands of an earlier round
    is_on_cpu: bool
    seconds: float = 0.0
    command_seconds: float = 0.0  # the rest is Python's


class Metrics:
    """What has run: each kernel's largest adjoint and who compiled its forward pass, and the latest Tapes."""

    def __init__(self) -> None:
        self.kernels: dict[Instance, AdjointStats] = {}
        self.launches: Counter[Instance] = Counter()  # of its adjoint
        self.choices: dict[tuple[str, Location], Choice] = {}  # by name and place
        self.tapes: deque[Round] = deque(maxlen=8)

    def note_adjoint(self, stats: AdjointStats) -> None:
        instance = stats.instance
        known = self.kernels.get(instance)
        if known is None:
            if kernels.is_taichis_own(instance.kernel):
                return
            self._forget_forerunners(instance)
        if known is None or (stats.stack_bytes, stats.case.total_trips) > (known.stack_bytes, known.case.total_trips):
            self.kernels[instance] = stats

    def note_forward(self, instance: Instance, choice: Choice) -> None:
        if not kernels.is_taichis_own(instance.kernel):
            self.choices[instance.name, instance.where] = choice

    def _forget_forerunners(self, instance: Instance) -> None:
        """A program that calls `ti.init` again and again is reported as it last ran."""
        for old in [old for old in self.kernels if old.where == instance.where and old.scratch is not instance.scratch]:
            del self.kernels[old], self.launches[old]
