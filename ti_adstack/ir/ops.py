"""A class for each kind of operation. Each docstring opens with `(arguments) -> results`.

`*index` has one i32 for each axis of the buffer. An operation is made with its attributes alone, as in
`Loop(reverse=True)`. The builder places a copy of it, and gives that copy its arguments, results and regions.
"""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ti_adstack.ir.nodes import Buffer, Container, LoopSource, Op, Param, Value
from ti_adstack.ir.operators import Operator, Word


@dataclass(eq=False)
class Scalar(Op):
    """(*operands) -> value."""

    name = "scalar"
    operator: Operator = field()


# Memory


@dataclass(eq=False)
class MemoryOp(Op):
    """An operation on one element of a buffer."""

    buffer: Buffer = field()


@dataclass(eq=False)
class Load(MemoryOp):
    """(*index) -> value."""

    name = "load"
    detached: bool = False  # the gradient stops here


class Write(MemoryOp):
    """An operation that changes one element, by its last argument."""

    writes = has_effect = True

    @property
    def written(self) -> tuple[Buffer, ...]:
        return (self.buffer,)


class Store(Write):
    """(*index, value)."""

    name = "store"


@dataclass(eq=False)
class Accumulate(Write):
    """(*index, value). Adds to the element."""

    name = "accumulate"
    exclusive: bool = False  # no other thread can interfere


@dataclass(eq=False)
class Atomic(Write):
    """(*index, value) -> the old value."""

    name = "atomic"
    operation: Operator  # add, mul, min, max, and, or, xor or exchange


class CellAction(Word):
    IS_ACTIVE = enum.auto()
    LENGTH = enum.auto()
    ACTIVATE = enum.auto()
    DEACTIVATE = enum.auto()
    APPEND = enum.auto()
    NO_ACTIVATE = enum.auto()  # holds for the whole program


@dataclass(eq=False)
class Cell(Op):
    """(*index, *values) -> i32. Asks about a cell of a sparse tree, or changes it. Its buffer is the structure."""

    name = "cell"
    action: CellAction
    container: Container
    rank: int
    cleared: tuple[Buffer, ...] = ()  # the fields in which `deactivate` leaves zeros

    def __post_init__(self) -> None:
        self.buffer = self.container.structure
        self.writes = self.has_effect = self.action not in (CellAction.IS_ACTIVE, CellAction.LENGTH)

    @property
    def written(self) -> tuple[Buffer, ...]:
        return (self.buffer, *self.cleared) if self.writes else ()


# Control flow


@dataclass(eq=False)
class If(Op):
    """(condition) -> what the chosen one of two regions yields."""

    name = "if"


@dataclass(eq=False)
class Loop(Op):
    """(trips, *inits) -> the last carried values. Its region takes (trip, *carried), and yields the next ones."""

    name = "loop"
    source: LoopSource | None = None
    guarded: bool = False  # the first carried value is a flag; the loop ends as soon as it is false
    reverse: bool = False  # trips run from last to first
    interleaved: bool = False  # its plain sums may be added in parts, if every copy does; see transforms/sums.py
    independent: bool = False  # no trip touches what another writes; known only once a program is scheduled


@dataclass(eq=False)
class Parallel(Op):
    """(*extents) -> sums. Its region takes (*indices), and yields a term of each sum. Only at the top level."""

    name = "parallel"
    cells: Container | None = None  # only its active cells are iterations; the buffer is then its structure
    workers: Param | None = None  # how many share out the iterations
    reach: int | None = None  # iterations this close on the first axis must not run at once on different workers
    exact: bool = False  # its sums must not depend on the order of the terms
    in_order: bool = False  # each worker must finish one iteration before it begins the next

    def __post_init__(self) -> None:
        self.buffer = self.cells.structure if self.cells else None


# The rest


class KnownRule(Word):
    IDENTITY = enum.auto()
    SVD = enum.auto()
    POLAR = enum.auto()
    SYM_EIG = enum.auto()
    TOO_DEEP = enum.auto()  # a custom rule that was not built, so that to need it is an error
    READ_BACK = enum.auto()  # from here on, the adjoint takes the one output for each of the inputs


@dataclass(eq=False)
class Custom(Op):
    """(*inputs, *outputs) -> outputs, which are differentiated with respect to the inputs by a rule of their own.

    With no known rule, a region takes (*inputs, *outputs, *adjoints of the outputs), and yields those of the inputs.
    """

    name = "custom"
    rule: KnownRule | None = None
    is_followed: bool = True  # of a decomposition: false if its factors go where `passes/spectral` cannot follow them
    is_smooth: bool = False  # of a decomposition: its splits serve second derivatives too
    is_spent: bool = False  # of a decomposition: where its values are close, it can be differentiated no further

    def __post_init__(self) -> None:
        self.has_effect = self.rule is KnownRule.READ_BACK


@dataclass(eq=False)
class Jacobian(Op):
    """(*inputs) -> the outputs, and then the slopes of each of them in every input.

    Its region takes the inputs, yields the outputs, and writes nothing. All are floats, and a slope has the type of its
    input. `passes/ad/jacobians.py` replaces it early on.
    """

    name = "jacobian"


@dataclass(eq=False)
class Svd(Op):
    """(9 entries) -> the 9 entries of U, those of V, and 3 singular values."""

    name = "svd"
    sweeps: int


@dataclass(eq=False)
class Random(Op):
    """() -> value."""

    name = "random"


@dataclass(eq=False)
class Keep(Op):
    """(value) -> value, which the forward pass has to record."""

    name = "keep"


@dataclass(eq=False)
class Worker(Op):
    """() -> i32. Which of the live workers runs this iteration."""

    name = "worker"


@dataclass(eq=False)
class WarpSum(Op):
    """(key, term) -> total, leads. Threads with one key may pool their terms, and one of them leads."""

    name = "warp_sum"


class Fault(NamedTuple):
    kind: str  # "assertion", "limit", "not_finite" or "race"; or "warning", which is not raised
    message: str


@dataclass(eq=False)
class Check(Op):
    """(condition, *details). The fault is raised after the launch if the condition was false.

    Each detail takes the place of a `%d` or `%f` in the fault's message.
    """

    name = "check"
    has_effect = True
    fault: Fault


@dataclass(eq=False)
class Print(Op):
    """(*values). Each piece of the line is text, or the shape of the next values, and has a format or None."""

    name = "print"
    has_effect = True
    pieces: tuple[tuple[str | tuple[int, ...], str | None], ...]


@dataclass(eq=False)
class Foreign(Op):
    """(*values) -> anything. Something that only Taichi can compile."""

    name = "foreign"
    has_effect = True
    construct: str


AnyOp = TypeVar("AnyOp", bound=Op)


def result_of(value: Value, kind: type[AnyOp]) -> AnyOp | None:
    """The operation of this kind whose result `value` is, if any."""
    return value.op if isinstance(value.op, kind) and not value.is_param else None


def defined_by(value: Value, operator: Operator) -> Scalar | None:
    """The scalar operation with this operator whose result `value` is, if any."""
    op = value.op
    return op if isinstance(op, Scalar) and op.operator is operator else None
