"""Floats that remember where they came from, and the ledger in which they do."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import taichi as ti

from ti_adstack.errors import is_library

Slopes = Callable[..., tuple]  # of the result and the operands, with one slope for each operand

_DEFERS_TO_FLOATS = np.lib.NumpyVersion(np.__version__) >= "2.0.0"

_SLOPES: dict[np.ufunc, Slopes] = {
    np.add: lambda y, a, b: (1, 1),
    np.subtract: lambda y, a, b: (1, -1),
    np.multiply: lambda y, a, b: (b, a),
    np.true_divide: lambda y, a, b: (1 / b, -y / b),
    np.power: lambda y, a, b: (b and b * a ** (b - 1), y and y * np.log(a)),
    np.remainder: lambda y, a, b: (1, -(a // b)),
    np.maximum: lambda y, a, b: (a > b, a <= b),
    np.minimum: lambda y, a, b: (a < b, a >= b),
    np.hypot: lambda y, a, b: (a / y, b / y),
    np.arctan2: lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    np.positive: lambda y, a: (1,),
    np.negative: lambda y, a: (-1,),
    np.absolute: lambda y, a: (np.sign(a),),
    np.square: lambda y, a: (2 * a,),
    np.sqrt: lambda y, a: (0.5 / y,),
    np.exp: lambda y, a: (y,),
    np.log: lambda y, a: (1 / a,),
    np.log1p: lambda y, a: (1 / (1 + a),),
    np.sin: lambda y, a: (np.cos(a),),
    np.cos: lambda y, a: (-np.sin(a),),
    np.tan: lambda y, a: (1 + y * y,),
    np.arcsin: lambda y, a: (1 / np.sqrt(1 - a * a),),
    np.arccos: lambda y, a: (-1 / np.sqrt(1 - a * a),),
    np.arctan: lambda y, a: (1 / (1 + a * a),),
    np.tanh: lambda y, a: (1 - y * y,),
}


class FloatNode(NamedTuple):
    value: float
    position: int  # how many steps of the Tape come before its latest origin
    origin: Any = None  # an element that Python read, or a float that a kernel returned
    slopes: Slopes | None = None
    operands: tuple = ()  # each a value, and its node or None


class Ledger:
    """The arithmetic of one Tape, in order. Nodes go by their index."""

    def __init__(self, note_array: Callable[[], None]) -> None:
        """`note_array` is called where an operator makes an array of a float, which cannot carry its gradient."""
        self.nodes: list[FloatNode] = []
        self.note_array = note_array
        self.is_open = True
        self._claimed: set[int] = set()
        self._gradients: dict[int, float] = {}
        self._tangents: list[float | None] = []

    def track(self, value: Any, origin: Any, position: int) -> "Tracked":
        return self._add(value, FloatNode(float(value), position, origin))

    def derive(self, value: Any, slopes: Slopes, operands: tuple) -> "Tracked":
        pairs = tuple([(float(plain(x)), x.node if self.holds(x) else None) for x in operands])
        return self._add(value, FloatNode(float(value), self.nodes[-1].position, None, slopes, pairs))

    def holds(self, value: Any) -> bool:
        return isinstance(value, Tracked) and value.ledger is self

    def shifted_origin(self, value: "Tracked") -> FloatNode | None:
        """The origin of which it is the sum with a constant, if it is."""
        node = self.nodes[value.node]
        is_sum = node.slopes in (_SLOPES[np.add], _SLOPES[np.subtract])
        if not is_sum or node.operands[0][1] is None or node.operands[1][1] is not None:
            return None
        return self.nodes[node.operands[0][1]]

    def claim(self, node: int) -> Iterator[FloatNode]:
        """Notes that a float flows back into the Tape. Returns those of its origins that had not done so yet."""
        pending = [node]
        while pending:
            if (index := pending.pop()) not in self._claimed:
                self._claimed.add(index)
                pending += [operand for _, operand in self.nodes[index].operands if operand is not None]
                if self.nodes[index].origin is not None:
                    yield self.nodes[index]

    def add_gradient(self, node: int, gradient: float) -> None:
        if gradient:
            self._gradients[node] = self._gradients.get(node, 0.0) + gradient

    def unwind(self, position: int) -> None:
        """Hands their gradients to the origins from this position on. The nodes are used up."""
        nodes = self.nodes
        while nodes and nodes[-1].position >= position:
            node = nodes.pop()
            if not (gradient := self._gradients.pop(len(nodes), 0.0)):
                continue
            if node.slopes is None:
                node.origin.add_gradient(gradient)
                continue
            for operand, slope in _slopes_of(node):
                self.add_gradient(operand, gradient * slope)

    def tangent_of(self, value: "Tracked") -> float | None:
        """In forward mode. None unless each of its origins knows its own."""
        known = self._tangents
        for node in self.nodes[len(known) : value.node + 1]:
            if node.slopes is None:
                known.append(getattr(node.origin, "tangent", None))
                continue
            terms = [(known[operand], slope) for operand, slope in _slopes_of(node)]
            is_known = all(tangent is not None for tangent, _ in terms)
            known.append(sum(tangent * slope for tangent, slope in terms if tangent) if is_known else None)
        return known[value.node]

    def clear(self) -> None:
        """The floats that outlive it keep only an empty ledger alive."""
        self.is_open = False
        self.nodes, self._claimed, self._gradients = [], set(), {}

    def _add(self, value: Any, node: FloatNode) -> "Tracked":
        self.nodes.append(node)
        return _tracked(value, self, len(self.nodes) - 1)


def _slopes_of(node: FloatNode) -> list[tuple[int, float]]:
    """For those of its operands that are nodes."""
    assert node.slopes
    with np.errstate(all="ignore"):
        slopes = node.slopes(np.float64(node.value), *(np.float64(value) for value, _ in node.operands))
    return [(index, float(slope)) for (_, index), slope in zip(node.operands, slopes, strict=True) if index is not None]


def _following(function: Callable[..., Any], ufunc: np.ufunc, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Tracked", *others: Any) -> Any:
        return _apply(function, _SLOPES[ufunc], (*others, self) if is_reflected else (self, *others))

    return method


def _both_ways(function: Callable[..., Any], ufunc: np.ufunc) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _following(function, ufunc), _following(function, ufunc, is_reflected=True)


class Tracked:
    """Mixed into `float`, or into `np.float64`. Once its Tape has ended, it is that and no more."""

    __slots__ = ()
    ledger: Ledger
    node: int
    plain: Any

    __add__, __radd__ = _both_ways(operator.add, np.add)
    __sub__, __rsub__ = _both_ways(operator.sub, np.subtract)
    __mul__, __rmul__ = _both_ways(operator.mul, np.multiply)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv, np.true_divide)
    __pow__, __rpow__ = _both_ways(operator.pow, np.power)
    __mod__, __rmod__ = _both_ways(operator.mod, np.remainder)
    __pos__ = _following(operator.pos, np.positive)
    __neg__ = _following(operator.neg, np.negative)
    __abs__ = _following(operator.abs, np.absolute)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        if method == "__call__" and not keywords and ufunc in _SLOPES:
            return _apply(ufunc, _SLOPES[ufunc], operands)
        return getattr(ufunc, method)(*map(plain, operands), **{name: plain(x) for name, x in keywords.items()})

    def __repr__(self) -> str:
        return repr(self.plain)

    def __str__(self) -> str:
        return str(self.plain)

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return type(self.plain), (float(self.plain),)

    def __copy__(self) -> "Tracked":
        return self

    def __deepcopy__(self, memo: Any) -> "Tracked":
        return self

    def rounded(self, value: Any) -> "Tracked":
        """The same node, with the value that a conversion has given it."""
        return _tracked(value, self.ledger, self.node)


def is_followed(name: str | None) -> bool:
    """Whether numpy's function of this name keeps the gradient of a float."""
    function = vars(np).get(name or "")
    return isinstance(function, np.ufunc) and function in _SLOPES


def plain(value: Any) -> Any:
    return value.plain if isinstance(value, Tracked) else value


def _apply(function: Callable[..., Any], slopes: Slopes, operands: tuple) -> Any:
    """The value, its type and its errors are those of plain operands."""
    values = [plain(operand) for operand in operands]
    if any(isinstance(value, ti.Matrix) for value in values) and not isinstance(function, np.ufunc):
        return NotImplemented  # the matrix's own method follows its entries
    if any(hasattr(value, "follows_floats") for value in values):
        return NotImplemented  # so do those of a sparse matrix and of its vectors
    result = function(*values)
    for operand in operands:
        if isinstance(operand, Tracked) and operand.ledger.is_open:
            if isinstance(result, (float, np.floating)):
                return operand.ledger.derive(result, slopes, operands)
            if not is_library(sys._getframe(2).f_globals.get("__name__", "")):  # Taichi's matrices are followed apart
                operand.ledger.note_array()
    return result


def _tracked(value: Any, ledger: Ledger, node: int) -> Tracked:
    # An `np.float64` to the left of an operator gives way to its own subclasses, and takes most others as plain.
    tracked = _tracked_class(float if type(value) is float and _DEFERS_TO_FLOATS else np.float64)(value)
    tracked.plain, tracked.ledger, tracked.node = value, ledger, node
    return tracked


@functools.cache
def _tracked_class(base: type) -> Any:
    # Numpy takes the first base of a scalar's class for its type, so the methods are copied in too.
    methods = {name: method for name, method in vars(Tracked).items() if callable(method)}
    return type(base.__name__, (base, Tracked), {**methods, "__module__": __name__})
