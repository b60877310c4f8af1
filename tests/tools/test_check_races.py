"""`check_races=True` finds the races that only the data shows."""

import numpy as np
import pytest
import taichi as ti

from ti_adstack.errors import AdstackWarning, OverwriteError


def test_a_race_names_the_element_and_both_lines(start, backend):
    start(backend=backend, check_races=True, forward="taichi")
    to, x = ti.ndarray(ti.i32, 70), ti.Vector.field(2, ti.f32, (3, 70), offset=(0, -5), needs_grad=True)

    @ti.kernel
    def step(t: ti.i32, to: ti.types.ndarray()):
        for i in range(-5, 65):
            before = x[t, i][1]
            x[t, to[i + 5]][1] += ti.exp(before)

    order = np.arange(-5, 65, dtype=np.int32)
    to.from_numpy(order)
    step(1, to)
    np.testing.assert_array_equal(x.to_numpy()[:, :, 1].sum(axis=1), [0, 70, 0])
    order[60] = -2
    to.from_numpy(order)
    line = step.__wrapped__.__code__.co_firstlineno + 3
    with pytest.raises(
        OverwriteError, match=rf"line {line + 1}: .* updates `x\[2, -2\]\[1\]` .* reads it on line {line}\."
    ):
        step(2, to)


def test_deterministic_says_what_it_cannot_promise(start):
    start(deterministic=True)
    to, x, y = ti.field(ti.i32, 4), *(ti.field(ti.f32, 4, needs_grad=True) for _ in range(2))

    @ti.kernel
    def scatter():
        for i in x:
            y[to[i]] = x[i]

    scatter()
    with pytest.warns(AdstackWarning, match=r"(?s)cannot promise the same bits .* race on `y`.*check_races=True"):
        scatter.grad()
