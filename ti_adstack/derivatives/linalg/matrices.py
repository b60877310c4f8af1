"""The adjoints of the arithmetic of `SparseMatrix`.

The gradient of a matrix is dense, as an outer product is. So it is kept as functions that give its entries when asked.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import taichi as ti

from ti_adstack.derivatives.linalg import vectors
from ti_adstack.host import linalg
from ti_adstack.session.dispatch import dispatcher
from ti_adstack.session.journal import Journal

Gradient = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of the entries in these rows and columns


class MatrixNode:
    """A matrix at one moment of a Tape. With no `pull_back` it is a constant."""

    def __init__(self, journal: Journal, matrix: Any, pull_back: Callable[["MatrixNode"], None] | None = None) -> None:
        self.journal_round, self.is_constant = journal.stores, pull_back is None
        self.terms: list[Gradient] = []
        self.values: MatrixCopy | None = None
        matrix.adstack_node = self

        def adjoint() -> None:
            if self.terms and pull_back:
                pull_back(self)
            self.terms = []

        if pull_back:
            vectors.on_the_way_down(journal, adjoint)

    def add(self, *terms: Gradient) -> None:
        if not self.is_constant:
            self.terms += terms

    @property
    def gradient(self) -> Gradient:
        terms = list(self.terms)
        return lambda rows, columns: sum((term(rows, columns) for term in terms), np.zeros(len(rows)))


class MatrixCopy:
    """A copy of a matrix, which Python may go on to change."""

    def __init__(self, matrix: Any) -> None:
        with dispatcher.suspended():
            self.transposed = matrix.transpose()
        self.type = linalg.scalar_type(matrix)

    def transposed_times(self, vector: np.ndarray) -> np.ndarray:
        return (self.transposed @ vector.ravel().astype(self.type)).astype(float)

    @functools.cached_property
    def entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        columns, rows, values = linalg.entries(self.transposed)
        return rows, columns, values

    def as_scipy(self, values: np.ndarray | None = None) -> Any:
        """The matrix as a SciPy array, or one with other `values` in the same places."""
        from scipy import sparse

        rows, columns, own = self.entries
        return sparse.csr_array((own if values is None else values, (rows, columns)), self.transposed.shape[::-1])


def node_of(matrix: Any, journal: Journal) -> MatrixNode:
    node = getattr(matrix, "adstack_node", None)
    return node if node and node.journal_round is journal.stores else MatrixNode(journal, matrix)


def values_of(matrix: Any, journal: Journal) -> MatrixCopy:
    node = node_of(matrix, journal)
    node.values = node.values or MatrixCopy(matrix)
    return node.values


def outer(left: np.ndarray, right: np.ndarray) -> Gradient:
    return lambda rows, columns: left[rows] * right[columns]


def _scaled(gradient: Gradient, factor: float) -> Gradient:
    if isinstance(gradient, functools.partial) and gradient.func is _times:  # so that long sums do not nest
        gradient, factor = gradient.args[0], factor * gradient.args[1]
    return functools.partial(_times, gradient, factor)


def _times(gradient: Gradient, factor: float, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return factor * gradient(rows, columns)


def _sampled(matrix: Any) -> Gradient:
    return lambda rows, columns: np.ravel(matrix[rows, columns]) if len(rows) else np.zeros(0)


def _derived(journal: Journal, matrix: Any, sources: list[Any], pull_back: Callable[[MatrixNode], None]) -> Any:
    is_constant = all(source is None or getattr(source, "is_constant", False) for source in sources)
    MatrixNode(journal, matrix, None if is_constant else pull_back)
    return matrix


# Each takes the journal, a function that does what Taichi does, and the operands.


def add(journal: Journal, run: Callable[[], Any], matrix: Any, other: Any, sign: float = 1.0) -> Any:
    first, second = node_of(matrix, journal), node_of(other, journal)

    def pull_back(node: MatrixNode) -> None:
        first.add(*node.terms)
        second.add(*(_scaled(term, sign) for term in node.terms))

    return _derived(journal, run(), [first, second], pull_back)


subtract = functools.partial(add, sign=-1.0)


def multiply(journal: Journal, run: Callable[[], Any], matrix: Any, other: Any) -> Any:
    if (product := run()) is None:
        return None
    first = node_of(matrix, journal)
    if isinstance(other, ti.linalg.SparseMatrix):
        second, left, right = node_of(other, journal), values_of(matrix, journal), values_of(other, journal)

        def through_entries(node: MatrixNode) -> None:
            for source, factor in ((first, right), (second, left)):
                if not source.is_constant:
                    rows, columns, values = factor.entries
                    source.add(_sampled(factor.as_scipy(values * node.gradient(rows, columns))))

        return _derived(journal, product, [first, second], through_entries)
    number, factor = vectors.node_of(other, journal), float(other)
    values = values_of(matrix, journal) if number else None

    def pull_back(node: MatrixNode) -> None:
        first.add(*(_scaled(term, factor) for term in node.terms))
        if number and values:
            rows, columns, entries = values.entries
            number.add(entries @ node.gradient(rows, columns))

    return _derived(journal, product, [first, number], pull_back)


def transpose(journal: Journal, run: Callable[[], Any], matrix: Any) -> Any:
    source = node_of(matrix, journal)

    def pull_back(node: MatrixNode) -> None:
        gradient = node.gradient
        source.add(lambda rows, columns: gradient(columns, rows))

    return _derived(journal, run(), [source], pull_back)


def matmul(journal: Journal, run: Callable[[], Any], matrix: Any, other: Any) -> Any:
    product, first = run(), node_of(matrix, journal)
    if not isinstance(other, ti.linalg.SparseMatrix):
        return _times_vector(journal, product, matrix, other)
    second = node_of(other, journal)
    if first.is_constant and second.is_constant:
        return product
    left, right, pattern = values_of(matrix, journal), values_of(other, journal), MatrixCopy(product)

    def pull_back(node: MatrixNode) -> None:
        gradient = pattern.as_scipy(node.gradient(*pattern.entries[:2]))
        if not first.is_constant:
            first.add(_sampled(gradient @ right.as_scipy().T))
        if not second.is_constant:
            second.add(_sampled((left.as_scipy().T @ gradient).tocsr()))

    return _derived(journal, product, [first, second], pull_back)


def _times_vector(journal: Journal, product: Any, matrix: Any, vector: Any) -> Any:
    first, second = node_of(matrix, journal), vectors.operand(vector, journal)
    if first.is_constant and second is None:
        return product
    values, right = values_of(matrix, journal), numbers_in(vector)

    def pull_back(gradient: np.ndarray) -> None:
        first.add(outer(gradient, right))
        if second:
            second.add(values.transposed_times(gradient))

    return vectors.result(journal, product, pull_back)


def numbers_in(vector: Any) -> np.ndarray:
    with dispatcher.suspended():
        return np.array(vector.to_numpy() if hasattr(vector, "to_numpy") else vectors.plain(vector), float).ravel()


def get_entry(journal: Journal, run: Callable[[], Any], matrix: Any, index: tuple[int, int]) -> Any:
    value, source = run(), node_of(matrix, journal)
    if source.is_constant:
        return value

    def pull_back(gradient: np.ndarray) -> None:
        source.add(lambda rows, columns: gradient * ((rows == index[0]) & (columns == index[1])))

    return vectors.ArrayNode(journal, value, pull_back).element(journal, 0)


def set_entry(journal: Journal, run: Callable[[], Any], matrix: Any, index: tuple[int, int], value: Any) -> None:
    run()
    source, number = node_of(matrix, journal), vectors.node_of(value, journal)

    def pull_back(node: MatrixNode) -> None:
        if number:
            number.add(node.gradient(np.array(index[:1]), np.array(index[1:])))
        first = node.terms[0]
        masked = first if len(node.terms) == 1 and isinstance(first, _Masked) else _Masked(node.gradient, ())
        source.add(_Masked(masked.gradient, (*masked.places, index[0] << 32 | index[1])))

    _derived(journal, matrix, [source, number], pull_back)


class _Masked:
    """A gradient without the entries that were overwritten."""

    def __init__(self, gradient: Gradient, places: tuple[int, ...]) -> None:
        self.gradient, self.places = gradient, places

    def __call__(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return np.where(np.isin(rows.astype(np.int64) << 32 | columns, self.places), 0, self.gradient(rows, columns))


def from_triplets(journal: Journal, run: Callable[[], Any], matrix: Any, triplets: Any) -> None:
    run()
    source = vectors.node_of(triplets, journal)

    def pull_back(node: MatrixNode) -> None:
        assert source
        rows, columns = source.values.reshape(-1, 3)[:, :2].astype(int).T
        source.add(np.outer(node.gradient(rows, columns), [0, 0, 1]))

    _derived(journal, matrix, [source], pull_back)
