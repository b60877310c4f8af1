"""What Taichi's own autodiff would make of a kernel: facts about the source that the IR no longer shows."""

import dataclasses
import enum
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from ti_adstack.errors import Location


class Pattern(enum.Enum):
    """What Taichi refuses or gets wrong. `faults` explains each."""

    WHILE = enum.auto()
    JUMP = enum.auto()
    LOST_OPERAND = enum.auto()
    LOST_VECTOR = enum.auto()
    LOST_LOCAL = enum.auto()
    OLD_VALUE = enum.auto()
    OUTER_VALUE = enum.auto()
    RUN_TIME_COMPONENT = enum.auto()
    INNER_BOUND = enum.auto()
    LOOP_IN_BRANCH = enum.auto()
    BRANCHED_SIBLINGS = enum.auto()
    STORE_BESIDE_LOOP = enum.auto()
    DEPENDENT_SIBLINGS = enum.auto()


class Finding(NamedTuple):
    pattern: Pattern
    where: Location
    operation: str = ""


@dataclasses.dataclass
class Survey:
    findings: list[Finding]
    # For each loop whose trips share their stacks, what one trip pushes on the stack of each local.
    pushes: dict[Hashable, Counter[Hashable]]
    pushes_outside_loops: Counter[Hashable]
