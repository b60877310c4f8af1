"""`hessian` and `jacobian`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from scipy import sparse

from ti_adstack.derivatives import operands
from ti_adstack.derivatives.sparse.linearisation import Linearisation
from ti_adstack.derivatives.sparse.transcript import Transcript


def hessian(
    function: Callable[..., Any], args: tuple, loss: Any, inputs: Sequence[Any], project: bool
) -> sparse.csr_array:
    operands.require_function(function)
    with operands.aside_from_tapes() as stores:
        variables, total = operands.vector_of(inputs, "inputs", stores), operands.loss_of(loss, stores)
        operands.require_apart(variables, total, "`loss` cannot be among the inputs.")
        transcript = Transcript(functools.partial(function, *args), stores, zeroed=total.stores)
        return _canonical(Linearisation(transcript, variables, total, with_curvature=True).curvature(project).matrix())


def jacobian(
    function: Callable[..., Any], args: tuple, outputs: Sequence[Any], inputs: Sequence[Any]
) -> sparse.csr_array:
    operands.require_function(function)
    with operands.aside_from_tapes() as stores:
        variables, results = (
            operands.vector_of(inputs, "inputs", stores),
            operands.vector_of(outputs, "outputs", stores),
        )
        transcript = Transcript(functools.partial(function, *args), stores)
        return _canonical(Linearisation(transcript, variables, results, with_curvature=False).jacobian())


def _canonical(matrix: sparse.csr_array) -> sparse.csr_array:
    matrix.eliminate_zeros()
    matrix.sum_duplicates()
    return matrix
