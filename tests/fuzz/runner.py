"""Checks one case against the oracle."""

from dataclasses import dataclass

import numpy as np
import taichi as ti

from . import oracle
from .case import array_specs, import_case
from .settings import FORWARD, SETTINGS

RELATIVE_TOLERANCE = 1e-7
ABSOLUTE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Outcome:
    status: str  # "passed", "refused", "discarded" or "failed"
    setting: str = ""
    kind: str = ""  # Stays the same while a case is shrunk.
    detail: str = ""

    def __str__(self):
        return ": ".join(part for part in (self.status, self.setting, self.kind, self.detail) if part)


def check(pool, path, setting_names):
    """Yields an outcome for each setting in turn, or one discard."""
    try:
        expected = oracle.evaluate(path.read_text())
    except oracle.Discard as reason:
        yield Outcome("discarded", kind=str(reason))
        return
    module = import_case(path)
    for name in setting_names:
        if name == FORWARD:
            yield _check_forward(pool, module, expected)
        else:
            yield _check_gradients(pool, module, expected, name)


def _check_forward(pool, module, expected):
    specs = array_specs(module)
    arrays = pool.load(specs, expected.start)
    try:
        module.program(**arrays)
    except Exception as error:
        return raised("failed", FORWARD, error)
    wrong = difference(pool.read(specs).values, expected.end.values, expected)
    return Outcome("failed", FORWARD, "wrong value", wrong) if wrong else Outcome("passed", FORWARD)


def _check_gradients(pool, module, expected, name):
    import ti_adstack

    setting, specs = SETTINGS[name], array_specs(module)
    arrays = pool.load(specs, expected.start)
    # Too little to save each of the 8-byte elements that the launches overwrite.
    ti_adstack.install(**setting.options(budget=max(512, 5 * expected.elements_written)))
    try:
        with setting.applied(), ti.ad.Tape(arrays["loss"], clear_gradients=False):
            module.program(**arrays)
    except Exception as error:
        excused = setting.may_refuse and isinstance(error, ti_adstack.AdstackError)
        return raised("refused" if excused else "failed", name, error)
    finally:
        ti_adstack.uninstall()
    got = pool.read(specs)
    if wrong := difference(got.values, expected.end.values, expected):
        return Outcome("failed", name, "wrong value", wrong)
    if wrong := difference(got.grads, expected.end.grads, expected):
        return Outcome("failed", name, "wrong gradient", wrong)
    return Outcome("passed", name)


def raised(status, name, error):
    return Outcome(status, name, type(error).__name__, " ".join(str(error).split())[:400])


def difference(got, wanted, expected):
    """Describes the first element that differs between two sets of arrays, if one does."""
    slack = ABSOLUTE_TOLERANCE * max(1.0, expected.largest_adjoint)
    for name, values in wanted.items():
        wrong = ~np.isclose(got[name], values, rtol=RELATIVE_TOLERANCE, atol=slack)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            return f"{name}{list(at)} is {got[name][at]:.12g}, not {values[at]:.12g} ({wrong.sum()} wrong in {name})"
    return None
