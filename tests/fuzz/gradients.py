"""Checks the values and gradients of one case against the oracle's, over several rounds of its Tape."""

import contextlib
import inspect
import re
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import taichi as ti

import ti_adstack
from ti_adstack.errors import OverwriteError, UnsupportedError
from ti_adstack.tape.entries import Entry

from . import oracle
from .case import State, array_specs, import_case, initial_state
from .oracle.mock import Taichi
from .oracle.number import sin
from .outcome import Outcome, raised
from .pool import shared_pool
from .settings import SETTINGS, STOCK

RELATIVE_TOLERANCE = 1e-7
ABSOLUTE_TOLERANCE = 1e-9

# The data of each round, and whether it takes a detour. The third is the first that a frozen function replays, and
# the first in which a Tape with checkpoints reuses its commands.
ROUNDS = ((0, False), (0, False), (1, False), (0, False), (0, True), (1, False))

_MOST_BUDGETS = 4  # Stacks, records and a later round may each ask for more.
_compiled = {}


def check(path, setting_name):
    module = import_case(path)
    try:
        rounds = _expected_rounds(path.read_text(), module)
    except oracle.Discard as reason:
        return Outcome("discarded", str(reason))
    if setting_name == STOCK:
        return _check_on_stock(module, *rounds[0])
    setting = SETTINGS[setting_name]
    # Too little to save each of the 8-byte elements that the launches overwrite.
    budget = 1 << max(9, (3 * rounds[0][1].elements_written).bit_length())
    for _ in range(_MOST_BUDGETS):
        outcome = _check_rounds(module, rounds, setting, budget)
        if (outcome.status, outcome.kind) != ("refused", "BudgetError"):
            return outcome
        wording, advised = re.findall(r"(budget of|would do is|alone needs) (\d+) bytes", outcome.detail)[-1]
        if int(advised) <= budget:
            break
        budget = int(advised) * (8 if wording == "alone needs" else 1)
    return Outcome("failed", "the advised budget does not do", outcome.detail)


def _expected_rounds(source, module):
    """Only the first round must have a gradient. Any other that has none is left out."""
    results = {}
    for data, detour in dict.fromkeys(ROUNDS):
        with contextlib.suppress(*[oracle.Discard] * bool(results)):
            results[data, detour] = oracle.evaluate(source, initial_state(module, data), detour)
    return [(key[1], results[key]) for key in ROUNDS if key in results]


def _check_on_stock(module, detour, expected):
    ti_adstack.uninstall()
    pool, specs = shared_pool(), array_specs(module)
    step = module.program(**pool.arrays(specs))
    pool.load(specs, expected.start)
    step(detour)
    wrong = difference(pool.read(specs).values, expected.end.values, expected)
    return Outcome("failed", "wrong value", wrong) if wrong else Outcome("passed")


def _reusing(decorate, setting):
    """A decorator that hands out the kernel or function of an earlier program, if that one is the same."""

    def reuse(function):
        key = (setting, inspect.getsource(function), *(id(cell.cell_contents) for cell in function.__closure__ or ()))
        if key not in _compiled:
            _compiled[key] = decorate(function)
        return _compiled[key]

    return reuse


def _taped(module, arrays, setting):
    with mock.patch.multiple(ti, kernel=_reusing(ti.kernel, setting), func=_reusing(ti.func, setting)):
        frozen, step, loss = getattr(module, "FROZEN", None), module.program(**arrays), arrays["loss"]
    step = ti_adstack.freeze(step) if frozen == "step" else step

    def run(detour):
        with ti.ad.Tape(loss, clear_gradients=False):
            step(detour)

    return ti_adstack.freeze(run) if frozen == "tape" else run


def _check_rounds(module, rounds, setting, budget):
    pool, specs = shared_pool(), array_specs(module)
    arrays = pool.arrays(specs)
    spy = mock.patch.object(Entry, "replay", autospec=True, side_effect=Entry.replay)
    with setting.installed(budget), spy as replay, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ti_adstack.AdstackWarning)
        run = _taped(module, arrays, setting)
        for number, (detour, expected) in enumerate(rounds):
            pool.load(specs, expected.start)
            try:
                run(detour)
            except ti_adstack.AdstackError as error:
                return _refusal(error, setting, pool.read(specs), expected)
            finally:
                if any(w.category is ti_adstack.AdstackWarning for w in caught):
                    _compiled.clear()  # a kernel warns once, so the next program needs kernels of its own
            if wrong := _what_is_wrong(pool.read(specs), expected):
                if _is_chaotic(module, detour, expected):
                    return Outcome("discarded", "chaos")
                said = [str(w.message) for w in caught if w.category is ti_adstack.AdstackWarning]
                if expected.has_bare_calls and any("overwr" in message for message in said):
                    return Outcome("refused", "warned of an overwrite")
                if setting.strategy == "recompute" and any("cannot serve" in message for message in said):
                    return Outcome("refused", "warned that a float argument is cut")
                return Outcome("failed", wrong[0], " ".join([f"round {number}: {wrong[1]}", *" ".join(said).split()]))
    return Outcome("passed", "with checkpoints" if replay.called else "")


def _is_chaotic(module, detour, expected):
    """Whether the oracle itself would fail the check, if its inputs and sines were off in their last bits."""
    start, source = expected.start, Path(module.__file__).read_text()
    nudged = {name: x * (1 + 1e-14) if x.dtype.kind == "f" else x for name, x in start.values.items()}
    try:
        with mock.patch.object(Taichi, "sin", lambda _, x: sin(x) * (1 + 1e-15)):
            end = oracle.evaluate(source, State(nudged, start.grads, start.active), detour).end
    except oracle.Discard:
        return True
    return bool(_what_is_wrong(end, expected))


def _refusal(error, setting, got, expected):
    """Random kernels overwrite freely, which a bare `grad` call cannot serve."""
    if expected.has_bare_calls and isinstance(error, (OverwriteError, UnsupportedError)) and "overwr" in error.reason:
        return Outcome("refused", "a bare call after an overwrite")
    if not setting.excuses(error):
        return raised("failed", error)
    seeds = {name: grad for name, grad in expected.start.grads.items() if not expected.is_nested}
    # A deactivation in the forward pass takes the gradient with it.
    if wrong := difference(got.grads, {name: seeds[name] for name in seeds if name not in got.active}, expected):
        return Outcome("failed", "a refusal changed a gradient", wrong)
    return raised("refused", error)


def _what_is_wrong(got, expected):
    if wrong := difference(got.values, expected.end.values, expected):
        return "wrong value", wrong
    for name, active in expected.end.active.items():
        if (lost := active & ~got.active[name]).any():
            return "inactive cell", f"{name}{np.argwhere(lost)[0].tolist()}"
    for name, at, other in expected.also_right:
        if other is None or _is_close(got.grads[name][at], other, expected).all():
            got.grads[name][at] = expected.end.grads[name][at]
    if wrong := difference(got.grads, expected.end.grads, expected):
        return "wrong gradient", wrong
    return None


def _is_close(got, wanted, expected):
    slack = ABSOLUTE_TOLERANCE * max(1.0, expected.largest_adjoint)
    return np.abs(got - wanted) <= slack + RELATIVE_TOLERANCE * np.abs(wanted)


def difference(got, wanted, expected):
    """Describes the first element that differs between two sets of arrays, if one does."""
    for name, values in wanted.items():
        wrong = ~_is_close(got[name], values, expected)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            return f"{name}{list(at)} is {got[name][at]:.12g}, not {values[at]:.12g} ({wrong.sum()} wrong in {name})"
    return None
