"""Follows the entries that kernels add to a `SparseMatrixBuilder`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import taichi as ti

from ti_adstack.derivatives import operands
from ti_adstack.derivatives.linalg import matrices
from ti_adstack.errors import AdstackError, LimitError, calling_line
from ti_adstack.host import linalg
from ti_adstack.session.journal import Journal


def fill(journal: Journal, kernel: Any, args: tuple) -> Any:
    """Runs a kernel that takes builders.

    A form of it that writes triplets goes on the Tape, and the builders get those.
    """
    builders = {k: value for k, value in enumerate(args) if isinstance(value, ti.linalg.SparseMatrixBuilder)}
    counters, triplets = (
        linalg.counters(),
        {k: _triplets(builder, n) for n, (k, builder) in enumerate(builders.items())},
    )
    for position in range(len(builders)):
        counters[position, 0, 0, 0] = 0
    returned = linalg.with_triplets(kernel)(*(triplets.get(k, value) for k, value in enumerate(args)))
    for position, (k, builder) in enumerate(builders.items()):
        _hand_over(journal, builder, triplets[k], counters[position, 0, 0, 0])
    return returned


def build(journal: Journal, run: Callable[[], Any], builder: Any, *_: Any, **__: Any) -> Any:
    contents, matrix = matrices.node_of(builder, journal), run()
    if not contents.is_constant:
        matrices.MatrixNode(journal, matrix, lambda node: contents.add(*node.terms))
    return matrix


def _triplets(builder: Any, position: int) -> Any:
    """The ndarray that stands for a builder. It has one for each position among a kernel's builders."""
    if not hasattr(builder, "adstack_capacity"):
        reason = (
            "this SparseMatrixBuilder was made before ti_adstack was switched on, so no gradient passes through it."
        )
        raise AdstackError(reason, calling_line(), "Call ti_adstack.install() first.")
    known = vars(builder).setdefault("adstack_triplets", {})
    if position not in known:
        known[position] = ti.ndarray(ti.f64, (builder.adstack_capacity + 1, 3), needs_grad=True)
    return known[position]


def _hand_over(journal: Journal, builder: Any, triplets: Any, count: int) -> None:
    if count > builder.adstack_capacity:
        reason = f"this adds {count:,} entries to a builder with max_num_triplets={builder.adstack_capacity:,}."
        raise LimitError(reason, calling_line(), "Make the builder larger.")
    [store], box = operands.stores_of(triplets, journal.stores), ((0, count), (0, 3))
    rows, columns = operands.read(store, box)[:, :2].astype(np.int32).T
    linalg.add_triplets(builder, triplets, count)
    earlier, gradient = matrices.node_of(builder, journal), operands.gradient_of(store, journal.stores)

    def pull_back(node: matrices.MatrixNode, _: Any = triplets) -> None:
        assert gradient
        earlier.add(*node.terms)
        operands.write(gradient, box, np.outer(node.gradient(rows, columns), [0, 0, 1]))

    matrices.MatrixNode(journal, builder, pull_back)
