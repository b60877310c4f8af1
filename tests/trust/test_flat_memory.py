"""A training loop holds no more after many steps than after a few."""

import gc
import itertools
import sys
import weakref

import numpy as np
import pytest
import taichi as ti
from stages import EFFORT, SIZE, TIGHT_BUDGET, Swings

import ti_adstack
from ti_adstack import limits

STEPS = 150 * EFFORT


@pytest.fixture(scope="module")
def swings(start_for_module):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MAX_PENDING_LAUNCHES", 64)  # so that the queues of that length are soon full
        start_for_module({"default_fp": ti.f64})
        swings = Swings("plain")
        for _ in range(256):  # so many events are kept
            swings.rewind()
        yield swings


def assert_flat(step):
    def blocks_after(steps):
        for _ in range(steps):
            step()
        gc.collect()
        return sys.getallocatedblocks()

    # A leak grows in every stretch, but a free list or a cache that fills grows in one.
    counts = (blocks_after(steps) for steps in (100, STEPS, STEPS))
    assert any(after - before < 100 + STEPS // 100 for before, after in itertools.pairwise(counts))


@pytest.mark.parametrize(
    ("style", "budget"),
    [("plain", None), ("frozen with its Tape", None), ("with Python", None), ("frozen", TIGHT_BUDGET)],
)
def test_the_same_step(swings, style, budget):
    ti_adstack.install(memory_budget=budget)
    swings.style = style
    swings.forget()
    assert_flat(swings.step)


@pytest.mark.parametrize("is_taped", [True, False])
def test_new_floats_and_numpy_arrays_at_each_step(swings, is_taped):
    ti_adstack.install()
    counts, arrays = itertools.count(), weakref.WeakValueDictionary()

    @ti.kernel
    def jolt(gain: ti.f64, w: ti.types.ndarray()):
        for i in swings.angle:
            swings.loss[None] += ti.cos(swings.angle[i] * gain * w[i])

    def step():
        count = next(counts)
        gain, w = 1 + count / 1e4, arrays.setdefault(count, np.ones(SIZE))
        if is_taped:
            with ti.ad.Tape(swings.loss):
                jolt(gain, w)
        else:
            jolt(gain, w)
            jolt.grad(gain, w)

    for _ in range(256):  # the events of a launch with arrays are larger than those that they push out
        step()
    assert_flat(step)
    assert not arrays
