"""Values, operations, regions and the memory that they touch.

Beside the scalar operations of `semantics`, these kinds exist. `*index` has one i32 for each axis of `op.buffer`.

    load        (*index) -> value            attr: True if the gradient stops here
    store       (*index, value)
    accumulate  (*index, value)              adds, with no result; attr: True if no other thread can interfere
    atomic      (*index, value) -> old       attr: add, mul, min, max, and, or, xor or exchange
    cell        (*index, *values) -> i32     acts on a sparse container; attr: is_active, length, activate,
                                             deactivate, append, or no_activate, which holds for the whole program
    if          (condition) -> yields        two regions
    loop        (trips, *inits) -> carried   region (trip, *carried); attr: Loop
    parallel    (*extents) -> sums           region (*indices) yields summands; attr: Parallel; top level only
    custom      (*inputs, *outputs) -> outputs, differentiated with respect to the inputs by the rule named in attr,
                                             or by a region (*inputs, *outputs, *adjoints) that yields their adjoints
    svd         (9 entries) -> U, V, sigma   attr: sweeps
    random      () -> value
    keep        (value) -> value             the forward pass has to record it
    worker      () -> i32                    which of the live workers runs this iteration
    warp_sum    (key, term) -> total, leads  threads with one key may pool their terms, and one of them leads
    check       (condition)                  attr: Fault, raised after the launch if the condition was false
    print       (*values)                    attr: the pieces of the line
    foreign     (*values) -> any             something that only Taichi can compile; attr: its name
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ti_adstack.errors import Location
from ti_adstack.ir.types import BOOL, I32, Type

Number = int | float

WRITES = frozenset({"store", "accumulate", "atomic"})
EFFECTS = WRITES | {"check", "print", "foreign"}
CELL_QUERIES = frozenset({"is_active", "length"})


class Value:
    """The result of an operation, or a parameter of one of its regions."""

    __slots__ = ("depth", "index", "is_param", "name", "op", "type")

    def __init__(self, type: Type, depth: int = 0, name: str | None = None) -> None:
        self.type, self.depth, self.name = type, depth, name
        self.op: Op | None = None
        self.index = 0
        self.is_param = False


class Const(Value):
    __slots__ = ("value",)
    value: Any


class Param(Value):
    """A number that is fixed for one launch: an argument, a shape, a stack's capacity."""

    __slots__ = ("source",)

    def __init__(self, type: Type, name: str, source: Hashable = None) -> None:
        super().__init__(type, name=name)
        self.source: Any = source


def const(type: Type, value: Number) -> Const:
    """Constants are interned, so that `is` compares them."""
    if type.is_float:
        return _interned(type, float(type.numpy.type(value)).hex())
    low, high = type.range
    return _interned(type, (int(value) - low) % (high - low + 1) + low)


@functools.cache
def _interned(type: Type, value: int | str) -> Const:
    result = Const(type)
    result.value = float.fromhex(value) if isinstance(value, str) else value
    return result


def i32(value: int) -> Const:
    return const(I32, value)


TRUE, FALSE = const(BOOL, 1), const(BOOL, 0)


class Digit(NamedTuple):
    """One term of a dense address: `index[axis] // divisor % modulus * stride` elements. No modulus is 0."""

    axis: int
    divisor: int
    modulus: int
    stride: int


@dataclasses.dataclass(eq=False)
class Buffer:
    """An array of scalars, indexed from zero. Each component of a matrix field is a buffer of its own.

    Spaces: `field` and `array` are the user's; `structure` is the set of active cells of a sparse tree;
    `stack` is private to a thread; `scratch` lasts for one launch; `result` is scratch that the runtime reads back;
    `record` passes from a forward launch to its adjoint.
    """

    name: str
    type: Type
    shape: tuple[Value, ...]
    space: str
    grad: "Buffer | None" = None
    handle: Any = None  # how the runtime finds the memory
    layout: tuple[Digit, ...] | None = None  # of a dense field; other spaces are row-major
    container: "Container | None" = None  # of a sparse field
    is_gradient: bool = False

    @property
    def structure(self) -> "Buffer | None":
        return self.container.structure if self.container else None

    @property
    def shares_cells_with_grad(self) -> bool:
        return self.container is not None and self.grad is not None and self.grad.structure is self.structure

    @property
    def is_users(self) -> bool:
        return self.space in ("field", "array", "structure")


@dataclasses.dataclass(frozen=True, eq=False)
class LoopSource:
    """What the user wrote. Every copy of a loop shares one."""

    where: Location
    keyword: str  # "for" or "while"
    assignments: dict[str, int]  # how many statements of the body itself assign each local
    declared: frozenset[str] = frozenset()  # those of the locals that are new on each trip
    key: Hashable = None  # its body in the trace


@dataclasses.dataclass(frozen=True)
class Loop:
    source: LoopSource | None = None
    guarded: bool = False  # the first carried value is a flag; the loop ends as soon as it is false
    reverse: bool = False  # trips run from last to first


@dataclasses.dataclass(frozen=True, eq=False)
class Container:
    """A node of a sparse tree."""

    kind: str  # "dense", "pointer", "bitmasked" or "dynamic"
    shape: tuple[int, ...]
    structure: Buffer
    handle: Any
    parent: "Container | None"

    @property
    def gate(self) -> "Container":
        """The node that decides whether a cell of this one is active."""
        return self.parent.gate if self.kind == "dense" and self.parent else self

    @property
    def path(self) -> list["Container"]:
        """This node and those above it, nearest first."""
        return [self, *(self.parent.path if self.parent else ())]


@dataclasses.dataclass(frozen=True)
class Parallel:
    cells: Container | None = None  # only its active cells are iterations; op.buffer is then its structure
    workers: Param | None = None  # how many share out the iterations
    reach: int | None = None  # iterations this close on the first axis must not run at once on different workers


class Fault(NamedTuple):
    kind: str  # "assertion", "limit" or "not_finite"
    message: str


class Region:
    __slots__ = ("ops", "params", "yields")

    def __init__(self, params: Sequence[Value] = (), ops: Sequence["Op"] = (), yields: Sequence[Value] = ()) -> None:
        self.params, self.ops, self.yields = list(params), list(ops), list(yields)

    def walk(self) -> Iterator["Op"]:
        """Every operation, in source order, each before those nested in it."""
        pending = self.ops[::-1]
        while pending:
            op = pending.pop()
            yield op
            for region in reversed(op.regions):
                pending.extend(reversed(region.ops))


class Op:
    __slots__ = ("args", "attr", "buffer", "kind", "regions", "results", "where")

    def __init__(
        self,
        kind: str,
        args: Sequence[Value],
        results: Sequence[Value] = (),
        *,
        attr: Any = None,
        buffer: Buffer | None = None,
        regions: Sequence[Region] = (),
        where: Location | None = None,
    ) -> None:
        self.kind, self.args, self.results, self.regions = kind, list(args), list(results), regions
        self.attr, self.where = attr, where
        self.buffer: Any = buffer
        self.adopt()

    def adopt(self) -> None:
        """Point results and region parameters back at this operation."""
        for index, value in enumerate(self.results):
            value.op, value.index = self, index
        for region in self.regions:
            for index, value in enumerate(region.params):
                value.op, value.index, value.is_param = self, index, True

    @property
    def body(self) -> Region:
        return self.regions[0]

    @property
    def indices(self) -> list[Value]:
        return self.args[: len(self.buffer.shape)]

    @property
    def writes(self) -> bool:
        return self.kind in WRITES or (self.kind == "cell" and self.attr.action not in CELL_QUERIES)

    @property
    def has_effect(self) -> bool:
        return self.kind in EFFECTS or self.writes

    def nested(self) -> Iterator["Op"]:
        for region in self.regions:
            yield from region.walk()


class Cell(NamedTuple):
    """The attribute of a `cell` operation, whose buffer is the tree's structure."""

    action: str
    container: Container
    rank: int
    cleared: tuple[Buffer, ...] = ()  # the fields in which `deactivate` leaves zeros


@dataclasses.dataclass
class Program:
    name: str
    where: Location
    body: Region

    def with_body(self, body: Region) -> "Program":
        return Program(self.name, self.where, body)

    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(op.buffer for op in self.body.walk() if op.buffer))

    def params(self) -> list[Param]:
        values: list[Value] = [extent for buffer in self.buffers() for extent in buffer.shape]
        for op in self.body.walk():
            values += op.args
            for region in op.regions:
                values += region.yields
        return list(dict.fromkeys(value for value in values if isinstance(value, Param)))


def defined_by(value: Value, kind: str) -> Op | None:
    """The operation of this kind whose result `value` is, if any."""
    op = value.op
    return op if op is not None and op.kind == kind and not value.is_param else None


def written_buffers(region: Region) -> frozenset[Buffer]:
    written = {op.buffer for op in region.walk() if op.writes}
    written.update(field for op in region.walk() if op.kind == "cell" for field in op.attr.cleared)
    return frozenset(written | {buffer.structure for buffer in written if buffer.structure})


def free_values(op: Op) -> list[Value]:
    """What the regions of `op` use from outside, constants apart, in order of first use."""
    used: dict[Value, None] = {}
    defined: set[Value] = set()
    for inner in (op, *op.nested()):
        if inner is not op:
            used.update(dict.fromkeys(inner.args))
            defined.update(inner.results)
        for region in inner.regions:
            used.update(dict.fromkeys(region.yields))
            defined.update(region.params)
    return [value for value in used if value not in defined and not isinstance(value, Const)]
