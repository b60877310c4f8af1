"""`MatrixFreeCG` and `MatrixFreeBICGSTAB`, as implicit blocks whose equations are those of the operator."""

import functools
from collections.abc import Callable
from typing import Any

from ti_adstack.derivatives import operands
from ti_adstack.derivatives.implicit.block import Problem, solving
from ti_adstack.errors import calling_line
from ti_adstack.host import linalg
from ti_adstack.session.journal import Journal


def solve(journal: Journal, run: Callable[[], Any], operator: Any, b: Any, x: Any, is_symmetric: bool) -> Any:
    stores, product = journal.stores, linalg.spare_field(x)
    unknowns = operands.checked_groups([x], "x", stores, needs_grad=False)
    outputs, right = (operands.vector_of([field], "b", stores, needs_grad=False) for field in (product, b))
    apply = functools.partial(operator.matvec, x, product)
    problem = Problem(apply, unknowns, outputs, False, calling_line(), right_side=right, is_symmetric=is_symmetric)
    problem.fixed = [False]
    with solving(journal, problem):
        return run()
