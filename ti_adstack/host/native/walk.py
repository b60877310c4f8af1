"""Follows the values of a trace as Taichi's optimiser and autodiff will see them.

Before differentiating, Taichi forwards stores to loads and hoists invariant arithmetic. Inside a loop it then gives
a stack to some results of arithmetic and of global loads, and to locals that are loaded and later stored. The adjoint
sees any other value as the last trip left it. Each such read is noted as a `Doubt`, which matters only if its region
turns out to be replayed; `survey` decides that.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ti_adstack.capture import trace
from ti_adstack.errors import Location
from ti_adstack.host.native.findings import Finding, Pattern
from ti_adstack.ir.nodes import Buffer, Const
from ti_adstack.ir.types import I32, Type

Nest = tuple[trace.Body, ...]  # loop bodies and arms, outermost first

# Rules that read their own result, or an operand for which Taichi forgets to make a stack.
_FORGETFUL = frozenset({"exp", "tanh", "min", "max", "rsqrt"})
_READS_OPERANDS = frozenset({"abs", "sin", "cos", "asin", "acos", "log", "sqrt", "pow", "atan2"})
_DIFFERENTIABLE = _FORGETFUL | _READS_OPERANDS | {"add", "sub", "neg", "mul", "div", "truediv", "tan", "select", "ifte"}
# Lazy operators are branches around a hidden local, on which they push this much.
_HIDDEN_PUSHES = {"ifte": 2, "logical_and": 3, "logical_or": 3}


@dataclasses.dataclass(eq=False)
class Seen:
    """A value. Its kind is constant, result, load (of a global), local (a load of one), component or packed."""

    kind: str
    home: Nest
    active: bool = False
    is_tensor: bool = False
    type: Type | None = None
    elements: Sequence["Seen"] = ()
    variable: trace.Variable | None = None
    version: int = 0


class Doubt(NamedTuple):
    finding: Finding
    region: trace.Body
    unless_stacked: trace.Variable | None = None


class Touch(NamedTuple):
    """An access to memory that has a gradient."""

    action: str  # "load", "store" or "add"
    buffer: Buffer
    nest: Nest
    where: Location
    follows_loop: bool


class Walk:
    def __init__(self, source: trace.Trace, active: set[trace.Variable]) -> None:
        """Adds to `active`, which has to be complete before the notes are."""
        self.loops: dict[trace.Body, trace.For | trace.While] = {}
        self.nests: dict[trace.Body, Nest] = {}
        self.open_regions: set[trace.Body] = set()  # that touch a local from outside
        self.declared: dict[trace.Variable, Nest] = {}
        self.hidden_pushes: dict[trace.Body, Counter[Hashable]] = defaultdict(Counter)
        self.stacked: set[trace.Variable] = set()
        self.accesses: list[Touch] = []
        self.refusals: list[Finding] = []
        self.doubts: list[Doubt] = []
        self.outer_uses: dict[Seen, Doubt] = {}
        self.tensors: set[trace.Variable] = set()
        self._active, self._nest, self._where = active, Nest(), source.where
        self._known: dict[trace.Variable, Seen] = {}  # what a load would be replaced with
        self._first_loads: dict[trace.Variable, Seen] = {}
        self.stores: Counter[trace.Variable] = Counter()
        self._evaluated: dict[trace.Node, Seen] = {}
        self._follows_loop = False
        self._region(source.body)

    # Statements

    def _region(self, body: trace.Body, indices: Sequence[trace.Variable] = ()) -> None:
        outer, known = self._nest, dict(self._known)
        self._nest = self.nests[body] = (*outer, body)
        self._known.update({index: Seen("result", self._nest, type=I32) for index in indices})
        for node in body.statements:
            self._evaluated, self._where = {}, getattr(node, "where", self._where)
            self._statement(node)
        self._nest, self._known = outer, known

    def _forget(self, body: trace.Body) -> None:
        for variable in body.assigned:
            self._known.pop(variable, None)

    def _statement(self, node: trace.Node) -> None:
        match node:
            case trace.Assign():
                self._write(node.target, self._value(node.value), "store")
            case trace.If():
                condition = self._value(node.condition)
                for arm in (node.then, node.otherwise):
                    self._region(arm)
                self._where = node.where
                self._need(condition)
                self._forget(node.then)
                self._forget(node.otherwise)
            case trace.For() | trace.While():
                self._loop(node)
            case trace.Svd():
                matrix = self._value(node.matrix)
                for output in node.outputs:
                    self._write(output, Seen("result", self._nest, matrix.active), "store")
            case trace.Jacobian():
                for statement in node.body.statements:
                    self._evaluated = {}
                    self._statement(statement)
            case trace.Custom() | trace.Print() | trace.Assert() | trace.Return():
                pass
            case _:
                self._value(node)

    def _loop(self, node: trace.For | trace.While) -> None:
        self.loops[node.body] = node
        if isinstance(node, trace.While):
            self.refusals.append(Finding(Pattern.WHILE, node.where))
        else:
            # The reversed loop reuses its bounds without saving them. An `ndrange` does arithmetic on them first.
            for bound in (bound for pair in node.bounds for bound in pair):
                seen, is_ndrange = self._value(bound), len(node.indices) > 1 or node.indices[0] in node.body.assigned
                if seen.kind != "constant":
                    self._doubt(Pattern.INNER_BOUND, self._hoisted([seen]) if is_ndrange else seen.home)
        self._forget(node.body)
        self._follows_loop = False
        self._region(node.body, node.indices if isinstance(node, trace.For) else ())
        self._follows_loop = True

    def _write(self, target: trace.Node, value: Seen, action: str) -> None:
        self._use(value)
        root = target.root if isinstance(target, trace.Subscript) else target
        if isinstance(target, trace.Subscript) and isinstance(root, trace.Global):
            self._global(target, action)
        if not isinstance(root, trace.Variable):
            return
        if any(root in (loop.running, loop.in_trip) for loop in map(self.loops.get, self._nest) if loop):
            self.refusals.append(Finding(Pattern.JUMP, self._where))
            return
        self.declared.setdefault(root, self._nest)
        self._touch(root)
        self.stores[root] += 1
        if root in self._first_loads:
            self.stacked.add(root)
        if value.active:
            self._active.add(root)
        if isinstance(target, trace.Subscript):
            self._position(target)
            self._known.pop(root, None)
            # A swizzle stores its components one by one.
            self.hidden_pushes[self._innermost_loop()][root] += len(target.groups) - 1
        else:
            if value.is_tensor:
                self.tensors.add(root)
            self._known[root] = self._broadcast(value) if root in self.tensors else value

    # Expressions

    def _value(self, node: trace.Node) -> Seen:
        if node not in self._evaluated:
            self._evaluated[node] = self._evaluate(node)
        return self._evaluated[node]

    def _evaluate(self, node: trace.Node) -> Seen:
        match node:
            case trace.Known() if isinstance(node.value, Const):
                return Seen("constant", (), type=node.value.type)
            case trace.Known():
                return Seen("result", self._hoisted([]), type=node.value.type)
            case trace.Variable():
                return self._read(node)
            case trace.Tensor():
                return self._packed([self._value(element) for element in node.elements])
            case trace.Apply():
                return self._apply(node.operation, [self._value(operand) for operand in node.operands], node.type)
            case trace.Subscript():
                return self._global(node, "load") if isinstance(node.root, trace.Global) else self._component(node)
            case trace.Atomic():
                operand = self._value(node.operand)
                if not isinstance(getattr(node.target, "root", None), trace.Global):
                    operand = self._apply(node.operation, [self._value(node.target), operand])
                self._write(node.target, operand, "add")
        return Seen("result", self._nest)

    def _read(self, variable: trace.Variable) -> Seen:
        if variable not in self._known:
            self._touch(variable)
            is_active, version = variable in self._active, self.stores[variable]
            load = Seen("local", self._nest, is_active, variable in self.tensors, variable=variable, version=version)
            self._known[variable] = load
            self._first_loads.setdefault(variable, load)
            if is_active and self._is_outer(self.declared.get(variable, ())):
                self._doubt(Pattern.OUTER_VALUE, (self._innermost_loop(),), unless_stacked=variable)
        elif self._known[variable].is_tensor and not self._known[variable].elements:
            self._touch(variable)  # Taichi does not always forward a vector
        return self._known[variable]

    def _component(self, node: trace.Subscript) -> Seen:
        whole, position = self._value(node.base), self._position(node)
        if whole.elements and position is not None and len(node.groups[0]) == 1 and not node.shape:
            return whole.elements[position] if position < len(whole.elements) else whole.elements[0]
        if whole.active and whole.kind != "local" and self._is_outer(whole.home):
            self._doubt(Pattern.OUTER_VALUE, (self._innermost_loop(),))
        return Seen("component", whole.home, whole.active, bool(node.shape))

    def _position(self, node: trace.Subscript) -> int | None:
        """The first index of a component, if it is written as a number."""
        if any(self._value(index).kind != "constant" for group in node.groups for index in group):
            self._doubt(Pattern.RUN_TIME_COMPONENT, (self._innermost_loop(),))
        first = node.groups[0][0]
        return first.value.value if isinstance(first, trace.Known) and isinstance(first.value, Const) else None

    def _global(self, node: trace.Subscript, action: str) -> Seen:
        root, element = node.root, node.base if isinstance(node.base, trace.Subscript) else node
        assert isinstance(root, trace.Global)
        first, is_tensor = root.buffers[0], bool(root.element_shape if element is node else node.shape)
        indices = [self._value(index) for index in element.groups[0]]
        if first.grad:
            for index in indices:
                self._need(index)
            if element is not node:
                self._position(node)
            # Taichi stores a component by loading the others.
            for done in ["load", action] if action == "store" and element is not node else [action]:
                self.accesses.append(Touch(done, first, self._nest, self._where, self._follows_loop))
        load = Seen("load", self._nest, first.grad is not None, is_tensor, first.type)
        is_gathered = is_tensor and (element is not node or not _are_adjacent(root.buffers))
        return dataclasses.replace(load, kind="packed") if is_gathered else load

    def _packed(self, elements: Sequence[Seen]) -> Seen:
        for element in elements:
            self._use(element)
        home = max((element.home for element in elements), key=len)
        return Seen("packed", home, any(element.active for element in elements), True, elements=elements)

    def _broadcast(self, value: Seen) -> Seen:
        return value if value.is_tensor else self._packed([value])

    def _apply(self, operation: str, operands: list[Seen], type: Type | None = None) -> Seen:
        if operation == "cast" and type is operands[0].type:
            return operands[0]
        if all(operand.kind == "constant" for operand in operands):
            return Seen("constant", (), type=type)
        is_tensor, outer = any(operand.is_tensor for operand in operands), self._nest
        passes_gradient = operation in _DIFFERENTIABLE or (operation == "cast" and bool(type and type.is_float))
        is_active = passes_gradient and any(operand.active for operand in operands)
        if operation in _HIDDEN_PUSHES:
            self.hidden_pushes[self._innermost_loop()][operation] = _HIDDEN_PUSHES[operation]
        elif not is_tensor or all(operand.is_tensor and operand.kind != "packed" for operand in operands):
            self._nest = self._hoisted(operands)
        operands = [self._broadcast(operand) for operand in operands] if is_tensor else operands
        if is_active:
            for operand in operands:
                self._use(operand)
            for operand in _read_by_rule(operation, operands):
                self._need(operand)
            if operation in _FORGETFUL:
                self._doubt(Pattern.LOST_OPERAND, (self._innermost_loop(),), operation)
        home, self._nest = self._nest, outer
        return Seen("result", home, is_active, is_tensor, type)

    # What the adjoint does with a value

    def _need(self, value: Seen) -> None:
        """The adjoint reads it."""
        loop = self._innermost_loop(value.home)
        if value.kind in ("packed", "component"):
            self._doubt(Pattern.LOST_VECTOR, (loop,))
        elif value.variable:
            # Taichi looks only at what uses the first load, and a use in another region has a load of its own.
            if value is self._first_loads[value.variable] and value.home == self._nest:
                self.stacked.add(value.variable)
            if value.version != self.stores[value.variable]:
                self._doubt(Pattern.OLD_VALUE, value.home)
            writer = next((body for body in value.home[::-1] if self._assigns(body, value.variable)), None)
            self._doubt(Pattern.LOST_LOCAL, (writer,) if writer else (), unless_stacked=value.variable)

    def _use(self, value: Seen) -> None:
        """The adjoint adds to its gradient. That lives in the loop of its last use, and starts again on each trip."""
        if not value.active or value.elements:
            return
        if not self._is_outer(value.home):
            self.outer_uses.pop(value, None)
        elif value.kind == "load" and value.home[-1] in self.loops and _is_range_for(self.loops[value.home[-1]]):
            # Taichi makes an exception for this, but not for the copy that a stack hands back.
            self._doubt(Pattern.OUTER_VALUE, value.home)
        else:
            self.outer_uses[value] = Doubt(Finding(Pattern.OUTER_VALUE, self._where), self._innermost_loop())

    def _doubt(
        self, pattern: Pattern, nest: Nest, operation: str = "", unless_stacked: trace.Variable | None = None
    ) -> None:
        if nest:
            self.doubts.append(Doubt(Finding(pattern, self._where, operation), nest[-1], unless_stacked))

    # Places

    def _touch(self, variable: trace.Variable) -> None:
        self.open_regions.update(self._nest[len(self.declared.get(variable, self._nest)) :])

    def _assigns(self, body: trace.Body, variable: trace.Variable) -> bool:
        return body in self.loops and variable in body.assigned

    def _innermost_loop(self, nest: Nest | None = None) -> trace.Body:
        """The kernel's body if there is none."""
        return next(
            (body for body in (self._nest if nest is None else nest)[::-1] if body in self.loops), self._nest[0]
        )

    def _is_outer(self, home: Nest) -> bool:
        return any(body in self.loops for body in self._nest[len(home) :])

    def _hoisted(self, operands: Sequence[Seen]) -> Nest:
        """Invariant code leaves inner loops, but no branch and no top-level loop."""
        nest, floor = self._nest, max([2, *(len(operand.home) for operand in operands)])
        while len(nest) > floor and nest[-1] in self.loops:
            nest = nest[:-1]
        return nest


def _read_by_rule(operation: str, operands: Sequence[Seen]) -> Sequence[Seen]:
    if operation == "mul":
        return [factor for factor, other in zip(operands, operands[::-1], strict=True) if other.active]
    if operation in ("div", "truediv"):
        return operands if operands[1].active else operands[1:]
    if operation in ("select", "ifte"):
        return operands[:1]
    return operands if operation in _READS_OPERANDS else ()


def _is_range_for(loop: trace.For | trace.While) -> bool:
    """As against a struct-for over a field, whose bounds are bare numbers and which has no hidden locals."""
    if isinstance(loop, trace.While):
        return False
    bounds = [bound for pair in loop.bounds for bound in pair]
    has_bare_bounds = all(isinstance(bound, trace.Known) and isinstance(bound.value, Const) for bound in bounds)
    return not has_bare_bounds or any(index in loop.body.assigned for index in loop.indices)


def _are_adjacent(buffers: Sequence[Buffer]) -> bool:
    """Whether they lie side by side. Only then does Taichi load a vector as one value."""
    offsets = [buffer.handle.byte_offset - k * buffer.type.size for k, buffer in enumerate(buffers) if buffer.handle]
    return len(set(offsets)) <= 1
