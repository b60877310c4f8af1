"""The passes that every kernel goes through, in order."""

from ti_adstack import limits
from ti_adstack.errors import LimitError
from ti_adstack.ir.nodes import Program
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.verifier import verify
from ti_adstack.passes.transforms.atomics import resolve_atomics
from ti_adstack.passes.transforms.cleanup import simplify
from ti_adstack.passes.transforms.inductions import close_inductions
from ti_adstack.passes.transforms.invariants import hoist_loads
from ti_adstack.passes.transforms.promotion import promote_elements
from ti_adstack.passes.transforms.randomness import seed_draws
from ti_adstack.passes.transforms.sums import order_sums


def prepare(program: Program, repeatable: bool, check_bounds: bool) -> tuple[Program, bool]:
    size = sum(1 for _ in program.body.walk())
    if size > limits.MAX_OPERATIONS:
        reason = f"this kernel has {size:,} operations, and the limit is {limits.MAX_OPERATIONS:,}."
        raise LimitError(
            reason, program.where, "Turn its ti.static loops into ordinary ones, which need no tuning now."
        )
    program = close_inductions(simplify(Rewriter().run(verify(program))))  # a copy: the report shows dead loops too
    resolved, fixes_order = resolve_atomics(program, repeatable)
    program = resolved if resolved is program else simplify(resolved)
    program = seed_draws(program if check_bounds else promote_elements(hoist_loads(program)))
    return verify(order_sums(program)), fixes_order
