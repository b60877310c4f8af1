"""What Taichi's front end asked of its builder, as plain trees.

Expressions are lazy, as they are in Taichi: each is evaluated where a statement uses it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ti_adstack.errors import Location
from ti_adstack.ir.nodes import Buffer, Container, Number, Param, Value
from ti_adstack.ir.ops import KnownRule
from ti_adstack.ir.types import Type

Shape = tuple[int, ...]


class Node:
    where: Location


@dataclass(eq=False)
class Known(Node):
    """A constant, an argument or a shape."""

    value: Value


@dataclass(eq=False)
class Variable(Node):
    name: str | None = None
    used: bool = False


@dataclass(eq=False)
class Apply(Node):
    """An element-wise operation, by Taichi's name for it."""

    operation: str
    operands: Sequence[Node]
    type: Type | None = None  # the target of a cast
    quotation: str = ""  # of the source, under `debug=True`


@dataclass(eq=False)
class Tensor(Node):
    shape: Shape
    type: Type
    elements: Sequence[Node]


@dataclass(eq=False)
class Global(Node):
    """A field, with one buffer for each component, or an array, whose last axes are the components."""

    buffers: Sequence[Buffer]
    element_shape: Shape
    offsets: Shape = ()
    clamped: bool = False


@dataclass(eq=False)
class Subscript(Node):
    """One index group picks an element; a slice or swizzle has one group for each element of `shape`."""

    base: Node
    groups: Sequence[Sequence[Node]]
    shape: Shape = ()

    @property
    def root(self) -> Node:
        return self.base.root if isinstance(self.base, Subscript) else self.base


@dataclass(eq=False)
class Atomic(Node):
    operation: str
    target: Node
    operand: Node
    holder: Variable | None = None  # receives the old value
    quotation: str = ""

    @property
    def result_used(self) -> bool:
        return self.holder is None or self.holder.used

    @property
    def depends_on_order(self) -> bool:
        root = getattr(self.target, "root", None)
        has_gradient = isinstance(root, Global) and root.buffers[0].grad is not None
        return self.result_used or (has_gradient and self.operation not in ("add", "sub"))


@dataclass(eq=False)
class Random(Node):
    type: Type


@dataclass(eq=False)
class CellCall(Node):
    action: str
    container: Container
    indices: Sequence[Node]
    values: Sequence[Node] = ()
    fields: Sequence[Buffer] = ()  # where `append` puts the values, or those that `deactivate` clears


@dataclass(eq=False)
class Foreign(Node):
    """Something that only Taichi can compile."""

    construct: str
    type: Type
    shape: Shape = ()


@dataclass(eq=False)
class Body:
    statements: list[Node] = field(default_factory=list)
    assigned: dict[Variable, int] = field(default_factory=dict)  # at any depth; the count leaves out inner loops
    stopped: set[Buffer] = field(default_factory=set)  # by ti.stop_grad


@dataclass(eq=False)
class Assign(Node):
    target: Node
    value: Node


@dataclass(eq=False)
class If(Node):
    condition: Node
    then: Body = field(default_factory=Body)
    otherwise: Body = field(default_factory=Body)


@dataclass(eq=False)
class Repeat(Node):
    """`break` clears `running` and `in_trip`; `continue` clears `in_trip`."""

    body: Body = field(default_factory=Body, init=False)
    running: Variable = field(default_factory=Variable, init=False)
    in_trip: Variable = field(default_factory=Variable, init=False)


@dataclass(eq=False)
class For(Repeat):
    indices: Sequence[Variable]
    bounds: Sequence[tuple[Node, Node]]
    serial: bool
    cells: Container | None = None
    has_unknown_order: bool = False  # Taichi gives it one thread, which visits the active cells in an order of its own


@dataclass(eq=False)
class While(Repeat):
    """The body opens with the statements that compute the condition, and an `If` that breaks on it."""


@dataclass(eq=False)
class Svd(Node):
    matrix: Node
    type: Type
    sweeps: int
    outputs: Sequence[Variable]


@dataclass(eq=False)
class Custom(Node):
    """From here on, `outputs` are differentiated by a named rule, or by `body`, which turns `seeds` into `adjoints`."""

    inputs: Sequence[Node]
    outputs: Sequence[Variable]
    rule: KnownRule | None = None
    seeds: Sequence[Variable] = ()
    body: Body = field(default_factory=Body)
    adjoints: Sequence[Node] = ()


@dataclass(eq=False)
class Jacobian(Node):
    """`body` computes `outputs` from `inputs`. `slopes[i][j]` receives the derivative of output i for input j."""

    inputs: Sequence[Variable]
    body: Body
    outputs: Sequence[Variable]
    slopes: Sequence[Sequence[Variable]]


@dataclass(eq=False)
class Print(Node):
    pieces: Sequence[Node | str]
    formats: Sequence[str | None]


@dataclass(eq=False)
class Assert(Node):
    condition: Node
    message: str
    values: Sequence[Node]  # one for each `%d` or `%f` of the message


@dataclass(eq=False)
class Return(Node):
    values: Sequence[Node]


@dataclass(eq=False)
class Trace:
    name: str
    where: Location
    default_float: Type
    # The settings of `ti.init` that bear on what a kernel means.
    debug: bool
    check_bounds: bool
    fast_math: bool
    advanced_optimization: bool
    body: Body = field(default_factory=Body)
    # How to find each scalar and each array among the arguments of a launch.
    scalars: dict[Param, Callable[[tuple], Number]] = field(default_factory=dict)
    arrays: dict[Buffer, Callable[[tuple], Any]] = field(default_factory=dict)
    fields: dict[Buffer, None] = field(default_factory=dict)
    unrepeatable: list[Random | Atomic | CellCall] = field(default_factory=list)
    never_activated: list[Container] = field(default_factory=list)  # by ti.no_activate
    real_call: Location | None = None
    refusal: tuple[str, Location] | None = None  # a construct that not even Taichi's own autodiff handles
    # A construct at which our forward pass would not behave as Taichi's, which should run instead where that is safe.
    left_to_taichi: tuple[str, Location] | None = None

    @property
    def may_differ_on_replay(self) -> bool:
        """A quick test that spares most kernels any analysis until they are differentiated."""
        return any(not isinstance(node, Atomic) or node.depends_on_order for node in self.unrepeatable)


def walk(nodes: Sequence[Node | Body]) -> Iterator[Node]:
    """These nodes and all that are in them, once each."""
    pending: list[Any] = list(nodes)
    seen: set[int] = set()
    while pending:
        item = pending.pop()
        if isinstance(item, (list, tuple)):
            pending += item
        elif isinstance(item, (Node, Body)) and id(item) not in seen:
            seen.add(id(item))
            pending += vars(item).values()
            if isinstance(item, Node):
                yield item


def written_by(node: Node) -> Sequence[Buffer]:
    root = getattr(node.target, "root", None) if isinstance(node, (Assign, Atomic)) else None
    return root.buffers if isinstance(root, Global) else ()


def may_change_its_cells(loop: For) -> bool:
    """Whether a loop over active cells may activate or deactivate any in the same tree."""
    return loop.cells is not None and any(
        (isinstance(node, CellCall) and node.container.structure is loop.cells.structure)
        or any(buffer.structure is loop.cells.structure for buffer in written_by(node))
        for node in walk([loop.body])
    )


def is_pure(statements: Sequence[Node]) -> bool:
    """Whether statements leave memory alone and read nothing that has a gradient."""
    return not any(
        written_by(node) or (isinstance(node, Global) and any(buffer.grad for buffer in node.buffers))
        for node in walk(statements)
    )
