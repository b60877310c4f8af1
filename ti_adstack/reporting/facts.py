"""The contents of a report. These names are the keys of its JSON, which users rely on. None means "not known"."""

import dataclasses
from typing import Literal

Basis = Literal["computed", "measured", "bound", "unknown"]
Compiler = Literal["ti_adstack", "taichi"]


@dataclasses.dataclass(frozen=True)
class Variable:
    name: str
    depth: int | None


@dataclasses.dataclass(frozen=True)
class Loop:
    file: str
    line: int
    source: str
    trip_expression: str | None
    trips: int | None
    trips_basis: Basis
    depth: int | None
    variables: list[Variable]
    strategy: str
    reason: str
    stack_levels: int
    stack_bytes: int | None
    stack_bytes_per_thread: int | None
    native_ad_stack_size: int | None
    native_default_overflows: bool | None


@dataclasses.dataclass(frozen=True)
class Hint:
    kind: Literal["cut_gradient", "no_gradient", "warning", "atomic"]
    file: str
    line: int
    message: str


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    file: str
    line: int
    source: str
    launches: int
    forward: Compiler
    forward_reason: str
    forward_seconds: float | None
    backward_seconds: float | None
    backend: str | None
    backend_reason: str | None
    stack_bytes: int | None
    stack_bytes_per_thread: int | None
    recorded_bytes: int | None
    native_ad_stack_size: int | None
    native_default_overflows: bool | None
    loops: list[Loop]
    hints: list[Hint]


@dataclasses.dataclass(frozen=True)
class Saved:
    field: str
    file: str | None
    line: int | None
    source: str
    bytes: int


@dataclasses.dataclass(frozen=True)
class Tape:
    file: str | None
    line: int | None
    launches: int
    budget_bytes: int
    saved_bytes: int
    peak_bytes: int
    checkpoints: int
    replays: int
    saved: list[Saved]
    # Rounds of one Tape count as alike whatever they took.
    seconds: float = dataclasses.field(compare=False)
    python_share: float | None = dataclasses.field(compare=False)
    hint: str | None = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class OtherKernel:
    """A kernel that was launched, and not differentiated."""

    name: str
    file: str
    line: int
    forward: Compiler
    forward_reason: str
