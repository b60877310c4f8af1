"""Numpy arrays that carry a gradient, since Taichi's sparse solvers take and give those.

Arithmetic and rearrangements are followed. Anything else gives an array too, and an error if a gradient reaches that.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import taichi as ti

from ti_adstack.derivatives import operands
from ti_adstack.errors import Location, UnsupportedError, calling_line
from ti_adstack.host import kernels, linalg, state
from ti_adstack.memory.parts import Touches
from ti_adstack.session.dispatch import dispatcher
from ti_adstack.session.journal import Journal
from ti_adstack.session.python.follower import has_tracked
from ti_adstack.session.steps import SolveStep

PassGradient = Callable[[np.ndarray], None]

_SLOPES: dict[Any, Callable[..., tuple]] = {
    np.add: lambda x, y: (1, 1),
    np.subtract: lambda x, y: (1, -1),
    np.multiply: lambda x, y: (y, x),
    np.divide: lambda x, y: (1 / y, -x / y**2),
    np.negative: lambda x: (-1,),
    np.square: lambda x: (2 * x,),
}
_KEEP_IT = "Do not copy it into a plain array, as np.array does. If no gradient is meant, use ti.ad.no_grad."
_JOINS = (np.concatenate, np.stack, np.hstack, np.vstack)
_REARRANGEMENTS = (np.reshape, np.ravel, np.copy, np.transpose, np.squeeze)


def on_the_way_down(journal: Journal, adjoint: Callable[[], None], touches: Touches | None = None) -> None:
    def run() -> None:
        with dispatcher.suspended():
            adjoint()

    journal.put(None, lambda: SolveStep(touches or Touches(), None, run), False)


class ArrayNode:
    """An array at one moment of a Tape."""

    def __init__(self, journal: Journal, values: Any, pull_back: PassGradient, touches: Touches | None = None) -> None:
        self.values, self.is_used, self._tape = np.array(values), False, weakref.ref(journal.host_tape)
        self._gradient: np.ndarray | None = None
        self._elements: Any = None
        self.sources: Sequence[ArrayNode | None] = ()  # which are used if it is

        def adjoint() -> None:
            for source in filter(None, self.sources if self.is_used else ()):
                source.is_used = True
            gradient, self._gradient, self._elements = self._gradient, None, None
            if gradient is not None and gradient.any():
                pull_back(gradient)

        on_the_way_down(journal, adjoint, touches)

    @property
    def is_live(self) -> bool:
        runtime = state.runtime()
        return runtime.target_tape is not None and runtime.target_tape is self._tape() and not runtime.grad_replaced

    def add(self, gradient: np.ndarray) -> None:
        gradient = np.reshape(gradient, self.values.shape)
        self._gradient = gradient if self._gradient is None else self._gradient + gradient

    def to_ndarray(self, journal: Journal, declared: Any = None, is_flat: bool = False) -> Any:
        self.is_used = True
        with dispatcher.suspended():
            array = linalg.ndarray_of(self.values.ravel() if is_flat else self.values, declared)
        [store] = operands.stores_of(array, journal.stores)
        touches = Touches(writes=[(store, store.whole, None)])
        on_the_way_down(journal, lambda: self.add(array.grad.to_numpy().astype(float)), touches)
        return array

    def element(self, journal: Journal, position: int) -> float:
        """A float that carries its gradient, as any does that Python reads from an ndarray."""
        if self._elements is None:
            self._elements = self.to_ndarray(journal, is_flat=True)
        return self._elements[position]


def node_of(value: Any, journal: Journal) -> ArrayNode | None:
    """The node of an array, a float, a field or an ndarray. None for a constant."""
    if isinstance(value, Followed) and value.node and value.node.is_live:
        if value.shape != value.node.values.shape or not np.array_equal(plain(value), value.node.values, True):
            value.node = ArrayNode(
                journal, plain(value), _refusal(f"the array was changed in place before {calling_line()}")
            )
        return value.node
    if isinstance(value, Followed) and value.source and value.source.is_live:
        return ArrayNode(journal, plain(value), _refusal(f"it is made by numpy at {value.where}", value.where))
    if has_tracked(journal.host_tape, [value]):
        cell = ti.ndarray(ti.f64, (), needs_grad=True)
        cell[None] = value
        return node_of(cell, journal)
    if not isinstance(value, (ti.Field, ti.Ndarray)) or getattr(value, "grad", None) is None:
        return None
    vector, stores = operands.vector_of([value], "b", journal.stores), journal.stores
    with dispatcher.suspended():
        values = value.to_numpy()

    def pull_back(gradient: np.ndarray, _: Any = value) -> None:
        vector.write_gradients(vector.read_gradients(stores) + gradient.ravel(), stores)

    return ArrayNode(journal, values, pull_back, Touches(reads=[(store, store.whole, None) for store in vector.stores]))


def operand(value: Any, journal: Journal) -> ArrayNode | None:
    """`node_of` for a vector that a solver or a matrix takes, with a warning if it may have lost its gradient."""
    node, where = node_of(value, journal), calling_line()
    if node:
        node.is_used = True
    elif isinstance(value, np.ndarray) and (exports := list(exports_of(journal.host_tape))):

        def check_exports() -> None:
            if left_at := next((line for export, line in exports if not (export and export.is_used)), None):
                reason = (
                    f"if this array was made from the values that left the Tape at {left_at}, their gradient is lost."
                )
                dispatcher.registry.warn(reason, where, _KEEP_IT)

        on_the_way_down(journal, check_exports)
    return node


def exports_of(host_tape: Any) -> list[tuple[ArrayNode | None, Location | None]]:
    """What `to_numpy` has taken from memory with a gradient."""
    return vars(host_tape).setdefault("adstack_exports", [])


def result(journal: Journal, given: Any, pull_back: PassGradient) -> Any:
    """Makes what Taichi has given, a numpy array or an ndarray, carry a gradient."""
    if isinstance(given, np.ndarray):
        followed, where = following(given, node := ArrayNode(journal, given, pull_back)), calling_line()

        def check_use() -> None:
            if not node.is_used:
                reason = "no kernel, field or solver on the Tape took this result as it is, so it passes no gradient."
                dispatcher.registry.warn(reason, where, _KEEP_IT)

        on_the_way_down(journal, check_use)
        return followed
    linalg.give_gradient(given)
    [store] = operands.stores_of(given, journal.stores)

    def adjoint() -> None:
        if (gradient := given.grad.to_numpy().astype(float)).any():
            given.grad.fill(0)
            pull_back(gradient)

    on_the_way_down(journal, adjoint, Touches(writes=[(store, store.whole, None)]))
    return given


def following(values: np.ndarray, node: ArrayNode) -> "Followed":
    followed = values.view(Followed)
    followed.node = node
    return followed


def plain(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(map(plain, value))
    return np.ndarray.view(value, np.ndarray) if isinstance(value, Followed) else value


def is_followed(value: Any) -> bool:
    return isinstance(value, Followed) and bool((node := value.node or value.source) and node.is_live)


def call_with_ndarrays(journal: Journal, kernel: Any, args: tuple) -> Any:
    """Calls a kernel with ndarrays, which have gradients, in place of followed arrays."""
    nodes = {k: node for k, value in enumerate(args) if is_followed(value) and (node := node_of(value, journal))}
    arrays = {k: node.to_ndarray(journal, kernel.arguments[k].annotation) for k, node in nodes.items()}
    returned = kernel(*(arrays.get(k, value) for k, value in enumerate(args)))
    for k, array in arrays.items():
        if not kernels.is_taichis_own(kernel):  # it may have written to them
            args[k].node = node = node_of(array, journal)
            plain(args[k])[...] = node.values  # type: ignore[union-attr]
    return returned


class Followed(np.ndarray):
    """A numpy array that carries a gradient on the open Tape."""

    follows_floats = True
    node: ArrayNode | None = None
    # Of one that numpy has made unseen: what from, and where.
    source: ArrayNode | None = None
    where: Location | None = None

    def __array_finalize__(self, origin: Any) -> None:
        if is_followed(origin):
            self.source, self.where = origin.node or origin.source, calling_line()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        journal = dispatcher.journal_for_solve() if any(map(is_followed, inputs)) else None
        nodes = [node_of(value, journal) for value in inputs] if journal else []
        given = [node.values if node else plain(x) for x, node in zip(inputs, nodes, strict=False)]
        numbers = (float(x) if journal and has_tracked(journal.host_tape, [x]) else plain(x) for x in inputs)
        values = getattr(ufunc, method)(*numbers, **{name: plain(value) for name, value in keywords.items()})
        out, *_ = keywords.get("out") or [None]
        pull_back = _refusal(f"`{ufunc.__name__}` is not followed", calling_line())
        if journal and method == "__call__" and ufunc in _SLOPES and keywords.keys() <= {"out"}:
            with np.errstate(all="ignore"):
                slopes = [np.array(slope) for slope in _SLOPES[ufunc](*map(np.asarray, given))]
            pull_back = functools.partial(_through_slopes, nodes, slopes)
        elif journal and method == "reduce" and ufunc is np.add and np.ndim(values) == 0:
            pull_back = functools.partial(
                _through_slopes, nodes, [np.ones(np.shape(given[0])) * keywords.get("where", 1)]
            )
        if out is None:
            return _carrying(journal, values, pull_back, nodes)
        if journal and isinstance(out, Followed):
            out.node = ArrayNode(journal, values, pull_back)
            out.node.sources = nodes
        elif journal:
            reason = "an array with a gradient is written into a plain one here, which cannot carry it."
            dispatcher.registry.warn(reason, calling_line(), "Write `a = a + b` in place of `a += b`.")
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        if function in _JOINS and args and "out" not in keywords:
            return _rearranged(lambda *parts: function(parts, *args[1:], **keywords), *args[0])
        if function in _REARRANGEMENTS and args:
            return _rearranged(lambda array: function(array, *args[1:], **keywords), args[0])
        if function is np.sum and args:
            return args[0].sum(*args[1:], **keywords)
        values = function(*plain(args), **{name: plain(value) for name, value in keywords.items()})
        if function.__name__.endswith("_like"):
            return values
        journal = dispatcher.journal_for_solve() if is_followed(self) else None
        return _carrying(
            journal, values, _refusal(f"`{function.__name__}` is not followed", calling_line()), [self.node]
        )

    def __getitem__(self, index: Any) -> Any:
        if is_followed(self) and self.ndim == 1 and isinstance(index, (int, np.integer)):
            journal, node = dispatcher.journal_for_solve(), self.node
            if journal and node and node.values.shape == self.shape and node.values[index] == plain(self)[index]:
                return node.element(journal, int(index) % len(self))
        return _rearranged(lambda array: array[plain(index)], self)

    def __setitem__(self, index: Any, value: Any) -> None:
        def assigned(array: np.ndarray, part: Any) -> np.ndarray:
            array = array.copy()
            array[plain(index)] = part
            return array

        changed = _rearranged(assigned, self, value)
        plain(self)[...], self.node = plain(changed), getattr(changed, "node", None)

    def astype(self, *args: Any, **keywords: Any) -> Any:
        values = plain(self).astype(*args, **keywords)
        journal = dispatcher.journal_for_solve() if is_followed(self) else None
        node = journal and node_of(self, journal)
        return _carrying(journal, values, node.add, [node]) if node else values

    def dot(self, other: Any) -> Any:  # type: ignore[override]
        return np.dot(self, other)

    def __reduce__(self) -> Any:
        return plain(self).__reduce__()

    def __repr__(self) -> str:
        return repr(plain(self))


def _method(name: str) -> Any:
    return lambda self, *args, **keywords: _rearranged(lambda array: getattr(array, name)(*args, **keywords), self)


for _name in ("reshape", "ravel", "flatten", "copy", "transpose", "squeeze"):
    setattr(Followed, _name, _method(_name))
Followed.T = property(_method("transpose"))  # type: ignore[method-assign,assignment]


def _rearranged(move: Callable[..., Any], *parts: Any) -> Any:
    """Applies `move`, which only moves elements about. Running it on their positions shows where each one goes."""
    values = move(*map(plain, parts))
    journal = dispatcher.journal_for_solve() if any(map(is_followed, parts)) else None
    if journal is None:
        return values
    nodes, starts = [node_of(part, journal) for part in parts], np.cumsum([0, *map(np.size, plain(parts))])
    numbers = (np.arange(a, b).reshape(np.shape(x)) for x, a, b in zip(plain(parts), starts, starts[1:], strict=False))
    origins = np.ravel(move(*numbers)).astype(int)

    def pull_back(gradient: np.ndarray) -> None:
        sums = np.bincount(origins, gradient.ravel(), starts[-1])
        for node, start, end in zip(nodes, starts, starts[1:], strict=False):
            if node:
                node.add(sums[start:end])

    return _carrying(journal, values, pull_back, nodes)


def _carrying(
    journal: Journal | None, values: Any, pull_back: PassGradient, sources: Sequence[ArrayNode | None]
) -> Any:
    if journal and isinstance(values, tuple):
        return tuple(_carrying(journal, part, pull_back, sources) for part in values)
    if not (journal and isinstance(values, (np.ndarray, np.floating)) and values.dtype.kind == "f" and values.size):
        return values
    node = ArrayNode(journal, values, pull_back)
    node.sources = sources
    return following(values, node) if isinstance(values, np.ndarray) else node.element(journal, 0)


def _through_slopes(nodes: Sequence[ArrayNode | None], slopes: Sequence[np.ndarray], gradient: np.ndarray) -> None:
    for node, slope in zip(nodes, slopes, strict=True):
        if node:
            terms, shape = np.asarray(gradient * slope), node.values.shape
            origins = np.broadcast_to(np.arange(node.values.size).reshape(shape), terms.shape)
            node.add(np.bincount(origins.ravel(), terms.ravel(), node.values.size))


def _refusal(cause: str, where: Location | None = None) -> PassGradient:
    where = where or calling_line()

    def refuse(gradient: np.ndarray) -> None:
        reason = f"a gradient cannot pass through this array of a sparse solver's, since {cause}."
        raise UnsupportedError(reason, where, "Do that step in a kernel.")

    return refuse
