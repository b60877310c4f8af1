"""The trace so far, and the node that stands for each of Taichi's expressions."""

import functools
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import taichi as ti
from taichi.lang.enums import AutodiffMode

from ti_adstack.capture import trace
from ti_adstack.errors import Location
from ti_adstack.host import kernels, state
from ti_adstack.ir.nodes import i32
from ti_adstack.ir.types import I32

N = TypeVar("N", bound=trace.Node)

TAICHI_FOLDER = os.path.dirname(ti.__file__) + os.sep
_POSITION = re.compile(r'File "(.*)", line (\d+), in ')


@functools.lru_cache(maxsize=4096)
def _users_line(position: str) -> Location | None:
    match = _POSITION.match(position)
    return Location(match[1], int(match[2])) if match and not match[1].startswith(TAICHI_FOLDER) else None


def literal(number: int) -> trace.Node:
    return trace.Known(i32(number))


class Recorder:
    listening: "Recorder | None" = None  # to the front end, at this moment

    def __init__(self, kernel: Any) -> None:
        config = state.config()
        self.kernel, self._runtime = kernel, state.runtime()
        self.trace = trace.Trace(
            kernel.func.__name__,
            kernels.location_of(kernel),
            state.ir_type(self._runtime.default_fp),
            debug=config.debug,
            check_bounds=config.debug or config.check_out_of_bound,
            fast_math=config.fast_math,
            advanced_optimization=config.advanced_optimization,
        )
        if config.debug and kernel.autodiff_mode is AutodiffMode.VALIDATION:
            self.trace.left_to_taichi = ("a check of the global data access rule", self.trace.where)
        # The bodies that are being built, outermost first, each with the statement that it belongs to.
        self.open: list[tuple[trace.Node | None, trace.Body]] = [(None, self.trace.body)]
        self.open_rules = 0  # custom derivatives that are being built, one inside another
        # Taichi's objects are kept alive with their nodes, so that no address is used twice.
        self._nodes: dict[int, tuple[Any, Any]] = {}
        self._groups: dict[int, tuple[Any, list[Any]]] = {}

    @property
    def where(self) -> Location:
        lines = map(_users_line, reversed(self._runtime.src_info_stack))
        return next(filter(None, lines), self.trace.where)

    @property
    def quotation(self) -> str:
        """The source that is being built, as Taichi shows it under `debug=True`."""
        return self._runtime.get_current_src_info() if self.trace.debug else ""

    @property
    def body(self) -> trace.Body:
        return self.open[-1][1]

    def located(self, node: N) -> N:
        node.where = self.where
        return node

    def emit(self, node: N) -> N:
        self.body.statements.append(self.located(node))
        return node

    def remember(self, expr: Any, node: Any) -> None:
        if isinstance(node, trace.Node) and not hasattr(node, "where"):
            self.located(node)
        self._nodes[expr.get_underlying_ptr_address()] = (expr, node)

    def peek(self, expr: Any) -> Any:
        known = self._nodes.get(expr.get_underlying_ptr_address())
        return known and known[1]

    def node(self, expr: Any) -> Any:
        """The node of an expression that is being used."""
        node = self.peek(expr)
        if isinstance(node, trace.Variable):
            node.used = True
        elif node is None or isinstance(node, str):
            dtype = expr.get_rvalue_type()
            type = I32 if expr.is_struct() or dtype.to_string() == "unknown" else state.ir_type(dtype)
            construct = node or "a value that was made outside this kernel"
            node = self.located(trace.Foreign(construct, type, tuple(expr.get_shape() or ())))
        return node

    def nodes(self, group: Any) -> list[trace.Node]:
        return [self.node(expr) for expr in self._members(group)]

    def _members(self, group: Any) -> Sequence[Any]:
        return group if isinstance(group, (list, tuple)) else self._groups.get(id(group), (None, ()))[1]

    def expanded(self, group: Any) -> list[trace.Node]:
        """Taichi evaluates a vector into a temporary at the moment that it takes it apart."""
        nodes: list[trace.Node] = []
        for expr in self._members(group):
            node = self.node(expr)
            if isinstance(node, trace.Apply) and node.operation == "frexp":
                nodes += [self.located(trace.Apply(f"frexp_{k}", node.operands)) for k in range(2)]
            elif isinstance(node, list):
                nodes += node
            elif expr.is_tensor():
                held = node if isinstance(node, trace.Variable) else self.hold(node)
                positions = itertools.product(*map(range, expr.get_shape()))
                nodes += [self.located(trace.Subscript(held, [[literal(i) for i in p]])) for p in positions]
            else:
                nodes.append(node)
        return nodes

    def hold(self, node: trace.Node) -> trace.Variable:
        variable = self.located(trace.Variable())
        self.assign(variable, node)
        return variable

    def assign(self, target: trace.Node, value: trace.Node) -> None:
        self.emit(trace.Assign(target, value))
        self.note_assigned(target)

    def note_assigned(self, target: trace.Node) -> None:
        root = target.root if isinstance(target, trace.Subscript) else target
        if isinstance(root, trace.Variable):
            self.body.assigned[root] = self.body.assigned.get(root, 0) + 1
        elif isinstance(root, trace.Global) and root.buffers[0].is_quantised:
            self.leave_to_taichi("packing a quantised value")  # in a type that Python cannot ask for

    def close(self) -> None:
        """End the innermost body."""
        owner, closed = self.open.pop()
        for variable, count in closed.assigned.items():
            self.body.assigned[variable] = self.body.assigned.get(variable, 0) + count * isinstance(owner, trace.If)

    def add_to_group(self, group: Any, expr: Any) -> None:
        self._groups.setdefault(id(group), (group, []))[1].append(expr)

    def refuse(self, construct: str) -> None:
        self.trace.refusal = self.trace.refusal or (construct, self.where)

    def leave_to_taichi(self, construct: str) -> None:
        self.trace.left_to_taichi = self.trace.left_to_taichi or (construct, self.where)
