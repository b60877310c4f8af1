"""Checks the tangents and a Hessian-vector product of one case, against differences of the oracle's exact results."""

import itertools
import re
from unittest import mock

import numpy as np
import taichi as ti

import ti_adstack
from ti_adstack.derivatives.products import jvp

from . import oracle
from .case import State, array_specs, import_case, initial_state
from .oracle.arrays import Array
from .outcome import Outcome, raised
from .pool import shared_pool
from .settings import SETTINGS

STEP = 2e-5
TOLERANCE = 1e-6  # of the largest entry
SMOOTHNESS = 1e-5  # how far the differences at two steps may disagree, in the same measure


def check(path, setting_name):
    source, module = path.read_text(), import_case(path)
    start = initial_state(module)
    motion = _motion(source, module.SEED, start)
    try:
        expected, slopes = _slopes(source, start, motion)
    except oracle.Discard as reason:
        return Outcome("discarded", str(reason))
    return _check_products(module, SETTINGS[setting_name], expected, motion, slopes)


def _motion(source, seed, start):
    """What Python overwrites stays still: to a Tape that may be a new input, which the oracle does not move."""
    rng = np.random.default_rng(seed)
    still = {"loss", *re.findall(r"(\w+)\.fill\(", source)}
    motion = {name: rng.uniform(-1, 1, grad.shape) for name, grad in start.grads.items() if name not in still}
    for name, index in re.findall(r"(?m)^ +(\w+)\[([\d, ]+)\] = ", source):
        if name in motion:
            motion[name][tuple(map(int, index.split(",")))] = 0
    return motion


def _slopes(source, start, motion):
    """The oracle's results, and how the final values and the gradients change along the motion."""

    store, held = Array._store, []

    def at(step):
        """No derivative passes through an array with no gradient, so it gets what it got at the start."""
        writes = itertools.count()

        def hold(array, index, value):
            if not array.spec.grad and not array.spec.ints_below:
                if step == 0:
                    held.append(value)
                elif (position := next(writes)) < len(held):
                    value = held[position]
            store(array, index, value)

        values = {name: x + step * motion[name] if name in motion else x for name, x in start.values.items()}
        with mock.patch.object(Array, "_store", hold):
            return oracle.evaluate(source, State(values, start.grads))

    expected, slopes = at(0), State({}, {})
    ends = {k: vars(at(k * STEP).end) for k in (-2, -1, 1, 2)}
    for part, found in (("values", slopes.values), ("grads", slopes.grads)):
        for name in start.grads:
            near, far = ((ends[k][part][name] - ends[-k][part][name]) / (2 * k * STEP) for k in (1, 2))
            if np.abs(near - far).max() > SMOOTHNESS * max(1, np.abs(near).max()):
                raise oracle.Discard("kink")
            found[name] = (4 * near - far) / 3
    return expected, slopes


@ti.kernel
def _add_field(loss: ti.template(), values: ti.template(), weights: ti.types.ndarray()):
    for index in ti.grouped(values):
        loss[None] += values[index] * weights[index]


@ti.kernel
def _add_vectors(loss: ti.template(), values: ti.template(), weights: ti.types.ndarray(ti.types.vector(3, ti.f64))):
    for index in ti.grouped(values):
        loss[None] += values[index].dot(weights[index])


@ti.kernel
def _add_ndarray(loss: ti.template(), values: ti.types.ndarray(), weights: ti.types.ndarray()):
    for index in ti.grouped(values):
        loss[None] += values[index] * weights[index]


def _check_products(module, setting, expected, motion, slopes):
    pool, specs = shared_pool(), array_specs(module)
    arrays = pool.arrays(specs)
    step = module.program(**arrays)
    pool.load(specs, expected.start)
    inputs, vectors = [arrays[key] for key in motion], list(motion.values())
    if not inputs:
        return Outcome("discarded", "no input")

    def scored():
        """The loss becomes a sum of all arrays, each weighted with the gradient that the oracle starts from."""
        step(False)
        for spec in specs:
            if spec.grad and spec.name != "loss":
                add = _add_ndarray if spec.held == "ndarray" else _add_vectors if spec.components else _add_field
                add(arrays["loss"], arrays[spec.name], expected.start.grads[spec.name])

    try:
        with setting.installed(budget=max(1024, 10 * expected.elements_written)):
            outputs = [arrays[key] for key in slopes.values]
            tangents = jvp(lambda: step(False), outputs=outputs, inputs=inputs, vectors=vectors)
            products = ti_adstack.hvp(scored, loss=arrays["loss"], inputs=inputs, vectors=vectors)
    except ti_adstack.AdstackError as error:
        return raised("refused" if setting.excuses(error) else "failed", error)
    for kind, got, wanted in (
        ("wrong tangent", dict(zip(slopes.values, tangents, strict=True)), slopes.values),
        ("wrong product", dict(zip(motion, products, strict=True)), slopes.grads),
        ("not put back", pool.read(specs).values, expected.start.values),
    ):
        if wrong := _difference(got, wanted):
            return Outcome("failed", kind, wrong)
    return Outcome("passed")


def _difference(got, wanted):
    slack = TOLERANCE * max(1, *(np.abs(values).max() for values in wanted.values()))
    for name, values in got.items():
        if (wrong := ~(np.abs(values - wanted[name]) <= slack)).any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            return f"{name}{list(at)} is {values[at]:.10g}, not {wanted[name][at]:.10g} ({wrong.sum()} wrong in {name})"
    return None
