"""`ti.ad.FwdMode`, and derivatives inside it."""

import numpy as np
import pytest
import second_order
import taichi as ti
from second_order import Problem

import ti_adstack
from ti_adstack.errors import UnsupportedError

F64 = {"default_fp": ti.f64}


def test_fields_with_only_duals_keep_their_bits_and_follow_python(start):
    start(F64)
    x, y = (ti.field(float, 2, needs_dual=True) for _ in range(2))
    x.from_numpy(np.array([0.5, 1.5]))

    @ti.kernel
    def grow():
        for i in x:
            y[i] = y[i] * 0.5 + x[i]
            y[i] *= x[i]

    frozen, constant = ti_adstack.freeze(lambda: grow()), ti.ad.no_grad(lambda: grow())
    for _ in range(3):
        y.fill(0)
        with ti.ad.FwdMode(y, x, seed=[1.0, 0.1]):
            x[0] = 2.0  # before any launch, so that it keeps its seed
            frozen()
            y[1] = 3.0
            frozen()
            constant()
        # Each launch gives y x / 2 + x**2.
        np.testing.assert_allclose(y.dual.to_numpy(), [1.5 * 4 + 4, (3 / 2 + 3) * 0.1], rtol=1e-14)
        assert y.to_numpy().tolist() == [12, 5.625]


def test_a_tape_inside_forward_mode(start):
    start(F64)
    problem = Problem(second_order.in_place)
    np.testing.assert_allclose(problem.by_tape_in_forward_mode(), problem.product(), atol=1e-5)
    found = problem.x.grad.to_numpy() @ second_order.VECTOR
    np.testing.assert_allclose(found, problem.slope(), rtol=1e-6)


def test_forces_from_a_bare_gradient_have_tangents(start):
    start(F64)
    x, stiffness, force = (second_order.field() for _ in range(3))
    energy = ti.field(float, (), needs_grad=True)
    x[None], stiffness[None] = 2.0, 3.0

    @ti.kernel
    def add_energy():
        energy[None] += stiffness[None] ** 2 * x[None] ** 3

    with ti.ad.FwdMode(force, stiffness):
        add_energy()
        energy.grad[None] = 1
        add_energy.grad()
        force.copy_from(x.grad)
    assert (force[None], force.dual[None]) == (9 * 12, 6 * 12)


def test_a_float_that_moves_cannot_come_back_through_python(start):
    start(F64)
    x, still, y = (ti.field(float, (), needs_dual=True) for _ in range(3))
    x[None], still[None] = 3.0, 2.0

    @ti.kernel
    def add(factor: float) -> float:
        y[None] += factor * x[None]
        return y[None]

    with ti.ad.FwdMode(y, x):
        add(still[None])
        returned = add(float(x[None]))
        for moving in (x[None] * 2, returned):
            with pytest.raises(UnsupportedError, match="through Python"):
                add(moving)
        with pytest.raises(UnsupportedError, match="through Python"):
            y[None] += returned
    assert (returned, y.dual[None]) == (15, 5)
    with ti.ad.FwdMode(y, x):
        y[None] = 0.0
        add(2.0)
        y[None] += 1
        y[None] *= x[None] ** 2
    assert (y[None], y.dual[None]) == (7 * 9, 2 * 9 + 7 * 6)


def test_forward_mode_inside_a_tape_is_refused(installed):
    x = second_order.field()
    with pytest.raises(UnsupportedError, match="inside a Tape"), ti.ad.Tape(x), ti.ad.FwdMode(x, x):
        pass
