"""Values, regions, programs and the memory that they touch. `ops` has the kinds of operation."""

import dataclasses
import enum
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from ti_adstack.errors import Location
from ti_adstack.ir.operators import Operator, Word
from ti_adstack.ir.types import BOOL, I32, Type

Number = int | float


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

    def __reduce__(self) -> tuple:
        return const, (self.type, self.value)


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
    return _wrapped(type, value)


@functools.lru_cache(maxsize=4096)
def _wrapped(type: Type, value: Number) -> Const:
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


class Space(Word):
    FIELD = enum.auto()  # the user's
    ARRAY = enum.auto()  # the user's
    STRUCTURE = enum.auto()  # the set of active cells of a sparse tree
    STACK = enum.auto()  # private to a thread
    SCRATCH = enum.auto()  # lasts for one launch
    RESULT = enum.auto()  # scratch that the runtime reads back
    SCALAR = enum.auto()  # a float argument that has a gradient, or the gradient of an argument or a returned float
    RECORD = enum.auto()  # passes from a forward launch to its adjoint
    LOG = enum.auto()  # holds what a forward launch overwrote, for a Tape to put back


@dataclasses.dataclass(eq=False)
class Buffer:
    """An array of scalars, indexed from zero. Each component of a matrix field is a buffer of its own."""

    name: str
    type: Type
    shape: tuple[Value, ...]
    space: Space
    grad: "Buffer | None" = None
    handle: Any = None  # how the runtime finds the memory
    layout: tuple[Digit, ...] | None = None  # of a dense field; other spaces are row-major
    container: "Container | None" = None  # of a sparse field
    is_gradient: bool = False
    is_quantised: bool = False
    is_hidden: bool = False  # a field of our own, which is no input or result of the user's
    original: "Buffer | None" = None  # of a field that is shown with another gradient than its own

    @property
    def structure(self) -> "Buffer | None":
        return self.container.structure if self.container else None

    @property
    def shares_cells_with_grad(self) -> bool:
        return self.container is not None and self.grad is not None and self.grad.structure is self.structure

    @property
    def is_apart_from_grad(self) -> bool:
        """Whether a write to an element may leave the cell of its gradient inactive."""
        cells = self.grad.container if self.grad else None
        return cells is not None and not (self.container and cells.gate in self.container.path)

    @property
    def is_users(self) -> bool:
        return self.space in (Space.FIELD, Space.ARRAY, Space.STRUCTURE)


@dataclasses.dataclass(frozen=True, eq=False)
class LoopSource:
    """What the user wrote. Every copy of a loop shares one."""

    where: Location
    keyword: str  # "for" or "while"
    assignments: dict[str, int]  # how many statements of the body itself assign each local
    declared: frozenset[str] = frozenset()  # those of the locals that are new on each trip
    key: Hashable = None  # its body in the trace


@dataclasses.dataclass(frozen=True, eq=False)
class Container:
    """A node of a sparse tree."""

    kind: str  # "dense", "pointer", "bitmasked" or "dynamic"
    shape: tuple[int, ...]
    structure: Buffer
    handle: Any
    parent: "Container | None"
    axes: tuple[int, ...]  # Taichi's number for each axis of `shape`; a node below may put others before them
    growing: int = 0  # of a dynamic node: which axis of `shape` counts the entries of a list

    @property
    def gate(self) -> "Container":
        """The node that decides whether a cell of this one is active."""
        return self.parent.gate if self.kind == "dense" and self.parent else self

    @property
    def path(self) -> list["Container"]:
        """This node and those above it, nearest first."""
        return [self, *(self.parent.path if self.parent else ())]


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
    """What every operation has. The attributes of each kind are the fields of its class in `ops`."""

    name: ClassVar[str]
    operator: Operator | None = None  # of a `Scalar`
    buffer: Any = None  # the one that it touches, if any
    writes = False
    has_effect = False

    args: list[Value]
    results: list[Value]
    regions: Sequence[Region]
    where: Location | None

    def connect(
        self, args: Sequence[Value], results: list[Value], regions: Sequence[Region], where: Location | None
    ) -> None:
        self.args, self.results, self.regions, self.where = list(args), results, regions, where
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
    def written(self) -> tuple[Buffer, ...]:
        return ()

    def nested(self) -> Iterator["Op"]:
        for region in self.regions:
            yield from region.walk()


@dataclasses.dataclass
class Program:
    name: str
    where: Location
    body: Region
    fast_math: bool = True  # whether the user lets float arithmetic be regrouped
    prepared: Region | None = None  # the body from which both passes of the kernel were made

    def with_body(self, body: Region) -> "Program":
        return Program(self.name, self.where, body, self.fast_math, self.prepared)

    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(op.buffer for op in self.body.walk() if op.buffer))

    def params(self) -> list[Param]:
        values: list[Value] = [extent for buffer in self.buffers() for extent in buffer.shape]
        for op in self.body.walk():
            values += op.args
            for region in op.regions:
                values += region.yields
        return list(dict.fromkeys(value for value in values if isinstance(value, Param)))


def written_buffers(region: Region) -> frozenset[Buffer]:
    written = {buffer for op in region.walk() if op.writes for buffer in op.written}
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
