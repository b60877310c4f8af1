"""Checks the arguments of `ti_adstack.implicit`, and makes its `with` block."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ti_adstack.derivatives import operands
from ti_adstack.derivatives.implicit.block import Problem, solving
from ti_adstack.errors import AdstackError, OptionError, calling_line
from ti_adstack.session.dispatch import dispatcher


def implicit(
    function: Callable[..., Any],
    args: tuple,
    unknowns: Sequence[Any],
    residuals: Sequence[Any] | None,
    loss: Any,
    fixed: Sequence[Any] | None,
    solver: Callable[..., Any] | None,
) -> contextlib.AbstractContextManager[None]:
    where = calling_line()
    operands.require_function(function)
    if solver is not None:
        operands.require_function(solver)
    if (residuals is None) == (loss is None):
        raise OptionError("one of `residuals` and `loss` must be given, and only one.", where)
    journal = dispatcher.journal_for_solve()
    if journal is None and dispatcher.is_plainly_taping:
        raise AdstackError("`implicit` needs ti_adstack to be switched on.", where, "Call ti_adstack.install() first.")
    if journal is None:
        return contextlib.nullcontext()
    stores = journal.stores
    groups = operands.checked_groups(unknowns, "unknowns", stores)
    if residuals is None:
        outputs = operands.loss_of(loss, stores, needs_grad=False)
    else:
        outputs = operands.vector_of(residuals, "residuals", stores, needs_grad=False)
    moved = [store for group in groups for store in group]
    if not set(moved).isdisjoint(outputs.stores):
        raise OptionError("an unknown cannot be a residual or the loss too.", where)
    if any(store.is_external for store in (*moved, *outputs.stores)):
        raise OptionError("`implicit` takes fields and ndarrays, and no tensors.", where, "Copy the tensor into one.")
    if fixed is not None and (not isinstance(fixed, (list, tuple)) or len(fixed) != len(groups)):
        raise OptionError("`fixed` must be a list with a mask for each of the unknowns.", where, "Write fixed=[mask].")
    equations = functools.partial(function, *args)
    return solving(journal, Problem(equations, groups, outputs, residuals is None, where, fixed, solver))
