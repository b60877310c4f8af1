"""Checks a gradient against finite differences."""

import functools
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import taichi as ti

from ti_adstack.errors import Location, OptionError, calling_line
from ti_adstack.host import observation, state
from ti_adstack.host.stores import HostStore
from ti_adstack.passes.analysis import boxes
from ti_adstack.session.dispatch import dispatcher
from ti_adstack.tools.gradcheck import findings, survey
from ti_adstack.tools.gradcheck.differences import Ladder
from ti_adstack.tools.gradcheck.findings import GradcheckError, Summary
from ti_adstack.tools.gradcheck.higher import HigherChecks
from ti_adstack.tools.gradcheck.memory import TouchedMemory
from ti_adstack.tools.gradcheck.probes import Prober
from ti_adstack.tools.gradcheck.runs import Runner, RunPurpose, TapedCall
from ti_adstack.tools.gradcheck.search import Search

# By the bits of the narrowest float that a gradient passes through.
_LADDERS = {16: Ladder(1e-1, 2), 32: Ladder(1e-2, 3), 64: Ladder(1e-3, 6)}
_TOLERANCES = {16: 5e-2, 32: 2e-3, 64: 1e-6}
# An input does not count as checked if an error of this size could hide in it.
_COARSEST_RESOLUTION = 0.25


def gradcheck(
    function: Callable[..., Any],
    /,
    *args: Any,
    loss: Any = None,
    inputs: Sequence[Any] | None = None,
    rtol: float | None = None,
    step: float | None = None,
    forward_mode: bool = False,
    second_order: bool = False,
) -> Summary:
    """Check the gradient of `function(*args)`, a kernel or a Python function that launches kernels.

    With a `loss`, the gradient is that of `with ti.ad.Tape(loss): function(*args)`. Without one, it is that of a random
    weighting of all that the function writes. `inputs` limits the check to some fields or arrays, `rtol` is the error
    allowed, and `step` is the longest step, as a fraction of an element. All memory is left as it was.
    `forward_mode` checks the tangents too, and `second_order` the products of the Hessian with vectors.

    Returns a summary, or raises an AdstackError that names the first launch and the element that disagree.
    """
    where = calling_line()
    if not callable(function):
        raise OptionError(f"gradcheck cannot call {function!r}.", where, "Write gradcheck(kernel, *args).")
    for name, value in (("rtol", rtol), ("step", step)):
        if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < 1):
            raise OptionError(f"{name}={value!r} is not a fraction.", where, "Give a number between 0 and 1.")
    state.config()
    if observation.is_taping() or dispatcher.mode:
        raise OptionError("gradcheck opens a Tape of its own.", where, "Call it outside the `with` block.")
    with dispatcher.on_trial(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*deterministic=True cannot promise")  # it is we who ask for that
        memory = TouchedMemory()
        try:
            target = None if loss is None else _loss_store(memory, loss, where)
            given = inputs if inputs is None or isinstance(inputs, (list, tuple)) else [inputs]
            wanted = None if given is None else {store for item in given for store in memory.meet_object(item)}
            runner = Runner(functools.partial(function, *args), memory, target)
            summary = _check(runner, wanted, rtol, step, where, forward_mode, second_order)
        finally:
            memory.release()
    return summary(needs_install=not all(map(dispatcher.differentiates, runner.kernels)))


def _loss_store(memory: TouchedMemory, loss: Any, where: Location | None) -> HostStore:
    stores = memory.meet_object(loss) if isinstance(loss, (ti.Field, ti.Ndarray)) or hasattr(loss, "grad") else []
    if len(stores) != 1 or boxes.volume(stores[0].whole) != 1 or stores[0] not in memory.gradients:
        fix = "Pass the field, ndarray or tensor that you would give to ti.ad.Tape."
        raise OptionError("`loss` must hold one number and have a gradient.", where, fix)
    return stores[0]


def _check(
    runner: Runner,
    wanted: set[HostStore] | None,
    rtol: float | None,
    step: float | None,
    where: Location | None,
    forward_mode: bool,
    second_order: bool,
) -> Callable[..., Summary]:
    memory, random = runner.memory, np.random.default_rng(0)
    calls = runner.run(RunPurpose(), {})
    sources = [source for source in survey.find_inputs(runner, calls) if wanted is None or source.store in wanted]
    claims = survey.find_claims(runner, calls, sources, random)
    memory.ignores_new_arrays = True
    if not sources or not claims.outputs:
        verb = "writes" if sources else "reads" if wanted is None else "reads, among `inputs`,"
        fix = "Create the inputs and the results with needs_grad=True, or requires_grad=True."
        raise GradcheckError(f"there is nothing to check: no kernel {verb} a finite value with a gradient.", where, fix)

    types = runner.types | {part[0].buffer.type for parts in (sources, claims.outputs) for part in parts}
    narrowest = min((type for type in types if type.is_float), key=lambda type: type.bits)
    ladder, rtol = _LADDERS[narrowest.bits], rtol or _TOLERANCES[narrowest.bits]
    epsilon = float(np.finfo(narrowest.numpy).eps)
    prober = Prober(runner, claims, ladder._replace(longest=step or ladder.longest), epsilon)
    if not prober.is_finite:
        fix = "Check at inputs for which the forward pass is finite."
        raise GradcheckError("the forward pass gives a NaN or an infinity.", where, fix)
    _require_finite_gradients(runner, calls, sources, claims, where)

    resolutions, rough_ladder = {}, _LADDERS[min(narrowest.bits, 32)]
    rough_ladder = rough_ladder._replace(longest=step or rough_ladder.longest)
    for source in sources:
        search = Search(prober, source, rtol, random)
        probe = search.find_mismatch()
        if probe and runner.decomposition_error:
            # Short steps see the errors of Taichi's decompositions, which have slopes of their own.
            rough = Prober(runner, claims, rough_ladder, max(epsilon, runner.decomposition_error), is_rough=True)
            search = Search(rough, source, max(rtol, _TOLERANCES[32]), random)
            probe = search.find_mismatch()
            search.resolution = max(search.resolution, search.rtol)
        if probe:
            raise findings.mismatch(runner, calls, source, probe, where)
        if not search.is_idle:
            resolutions[source.store] = search.resolution
    checked = {store: value for store, value in resolutions.items() if value <= _COARSEST_RESOLUTION}
    unresolved = tuple(memory.name(store) for store in resolutions if store not in checked)
    if not resolutions:
        fix = "Check at inputs where the gradient is not zero, and see that the function writes the loss."
        raise GradcheckError("there is nothing to check: the result does not depend on any input.", where, fix)
    if not checked:
        raise GradcheckError(
            f"finite differences are too rough to judge {findings.listed(unresolved)}.",
            where,
            "Move the inputs away from kinks and minima, take fewer time steps, use f64, or pass another `step`.",
        )
    error = max(epsilon, runner.decomposition_error)
    higher = HigherChecks(runner, claims, sources, error, max(rtol, 100 * runner.decomposition_error), where)
    if forward_mode:
        higher.check_tangents()
    if second_order:
        higher.check_second_derivatives(rough_ladder if runner.decomposition_error else prober.ladder)
    launches = sum(not call.callee.is_taichis_own for call in calls)
    resolution = max(rtol, *map(float, checked.values()))
    return functools.partial(
        Summary,
        tuple(map(memory.name, checked)),
        launches,
        resolution,
        unresolved,
        forward_mode=forward_mode,
        second_order=second_order,
    )


def _require_finite_gradients(
    runner: Runner, calls: list[TapedCall], sources: list[survey.Input], claims: survey.Claims, where: Location | None
) -> None:
    for source in sources:
        broken = source.elements[~np.isfinite(claims.gradients[source.store].flat[source.elements])]
        if broken.size:
            reason = f"the gradient of `{findings.element_name(runner, source.store, broken[0])}` is not finite."
            tainted = [
                k for k, terms in enumerate(claims.entering) if any(not np.isfinite(t.weights).all() for t in terms)
            ]
            if tainted:
                reason += f" The backward pass first makes such a value in {findings.call_name(calls, tainted[-1])}."
                where = calls[tainted[-1]].where
            raise GradcheckError(reason, where, "ti_adstack.install(check_finite=True) names the line.")
