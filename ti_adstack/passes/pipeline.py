"""The passes that every kernel goes through, in order.

`prepare` takes a program straight from capture, and gives the one that both the forward and the backward pass are made
from. The later stages need a launch's arguments, so the runtime calls them:

    1. records           `transforms/records.py` splits the program into the forward pass, which records what cannot be
                         recomputed, and the program to differentiate, which reads it back.
    2. differentiation   `ad/plan.py` chooses a strategy for each loop, and `ad/reverse/` writes the adjoint.
    3. checks            `transforms/faults.py` turns the checks of each of those programs into a status word.
    4. schedule          `transforms/schedule.py` and `accumulation.py` share out the loops and combine the additions.

A back end then compiles each scheduled program.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from ti_adstack import limits
from ti_adstack.errors import LimitError
from ti_adstack.ir.nodes import Program
from ti_adstack.ir.ops import Foreign
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.verifier import verify
from ti_adstack.options import Options
from ti_adstack.passes.ad.jacobians import expand_jacobians, has_jacobians
from ti_adstack.passes.spectral.eigenvectors import mend_eigenvectors
from ti_adstack.passes.spectral.factors import StoredFactors
from ti_adstack.passes.spectral.splitting import split_repeated_values
from ti_adstack.passes.transforms.atomics import resolve_atomics
from ti_adstack.passes.transforms.cleanup import remove_dead_code, simplify
from ti_adstack.passes.transforms.inductions import close_inductions
from ti_adstack.passes.transforms.invariants import hoist_loads
from ti_adstack.passes.transforms.ordering import keep_order
from ti_adstack.passes.transforms.promotion import promote_elements
from ti_adstack.passes.transforms.race_checks import check_races
from ti_adstack.passes.transforms.randomness import seed_draws
from ti_adstack.passes.transforms.read_back import read_results_back
from ti_adstack.passes.transforms.regrouping import regroup
from ti_adstack.passes.transforms.sums import order_sums


@dataclasses.dataclass
class Job:
    """What the passes are told about one kernel, and what they find out."""

    repeatable: bool  # running the forward pass again on the same data must give the same result
    check_bounds: bool
    check_races: bool
    uses_own_adjoint: bool  # and not Taichi's
    stored_factors: StoredFactors | None  # of the decompositions in earlier kernels
    again: bool = False  # its tangents will be differentiated
    fixes_order: bool = False  # a parallel loop was made serial


class Pass(NamedTuple):
    name: str
    run: Callable[[Program, Job], Program]
    is_wanted: Callable[[Job], bool] = lambda job: True


def _limit_size(program: Program) -> Program:
    size = sum(1 for _ in program.body.walk())
    if size > limits.MAX_OPERATIONS:
        reason = f"this kernel has {size:,} operations, and the limit is {limits.MAX_OPERATIONS:,}."
        fix = "Turn its ti.static loops into ordinary ones, which need no tuning now."
        raise LimitError(reason, program.where, fix)
    return program


def _resolve_atomics(program: Program, job: Job) -> Program:
    resolved, job.fixes_order = resolve_atomics(program, job.repeatable)
    return program if resolved is program else simplify(resolved)


def _mend_eigenvectors(program: Program, job: Job) -> Program:
    return mend_eigenvectors(program) if job.uses_own_adjoint or has_jacobians(program) else program


def _split_repeated_values(program: Program, job: Job) -> Program:
    return split_repeated_values(program, job.stored_factors, job.again)


def _plain(name: str, run: Callable[[Program], Program], is_wanted: Callable[[Job], bool] = lambda job: True) -> Pass:
    return Pass(name, lambda program, job: run(program), is_wanted)


PIPELINE = [
    _plain("limit the size", _limit_size),
    _plain("verify the capture", verify),
    # Dead code is removed in place, and the report shows the captured program with its dead loops.
    _plain("copy", lambda program: Rewriter().run(program)),
    _plain("remove dead code", remove_dead_code),
    _plain("regroup arithmetic", regroup),
    Pass("mend eigenvectors", _mend_eigenvectors),
    _plain("expand Jacobians", lambda program: expand_jacobians(program, _limit_size)),
    Pass("split repeated values", _split_repeated_values, lambda job: job.uses_own_adjoint),
    _plain("close inductions", close_inductions),
    Pass("resolve atomics", _resolve_atomics),
    _plain("check races", check_races, lambda job: job.check_races and job.uses_own_adjoint),
    # These two would hide an access that is out of bounds.
    _plain("hoist loads", hoist_loads, lambda job: not job.check_bounds),
    _plain("promote elements", promote_elements, lambda job: not job.check_bounds),
    _plain("seed random draws", seed_draws),
    _plain("read results back", read_results_back, lambda job: job.uses_own_adjoint),
    _plain("keep iterations in order", keep_order),
    _plain("order sums", order_sums),
    _plain("verify", verify),
]


def prepare(
    program: Program,
    repeatable: bool,
    check_bounds: bool,
    options: Options | None = None,
    stored_factors: StoredFactors | None = None,
    again: bool = False,
) -> tuple[Program, bool]:
    """The new program, and whether it fixes an order that Taichi's own forward pass would not keep."""
    options = options or Options()
    is_native = options.strategy == "native" or any(isinstance(op, Foreign) for op in program.body.walk())
    job = Job(repeatable, check_bounds, options.check_races, not is_native, stored_factors, again)
    for step in PIPELINE:
        if step.is_wanted(job):
            program = step.run(program, job)
    return dataclasses.replace(program, prepared=program.body), job.fixes_order


def prepare_tangents(program: Program, again: bool) -> Program:
    """The passes that a prepared program goes through once more, when `ad/forward/` has added its tangents."""
    program = simplify(program)
    program = verify(order_sums(split_repeated_values(program) if again else program))
    return dataclasses.replace(program, prepared=program.body)
