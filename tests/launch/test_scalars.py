"""Gradients of float arguments and of returned floats, for one launch."""

import numpy as np
import pytest
import taichi as ti

from ti_adstack.compile.scalars import ScalarGradients
from ti_adstack.launch.backward import Backward
from ti_adstack.launch.forward import Forward
from ti_adstack.launch.launch import Launch
from ti_adstack.launch.records import NOTHING
from ti_adstack.session.dispatch import dispatcher


@pytest.mark.parametrize("n", [3, 100_000])
def test_arguments_and_results_have_gradients(each_backend, n):
    x = ti.field(ti.f32, n, needs_grad=True)
    x.from_numpy(values := np.linspace(0, 1, n, dtype=np.float32))
    spring = ti.types.struct(k=ti.f32, count=ti.i32)

    @ti.kernel
    def energy(a: ti.f32, v: ti.math.vec2, s: spring, constant: ti.f32) -> ti.math.vec2:
        total = 0.0
        for i in x:
            total += a * a * x[i] + v[1] * s.k * constant
        return ti.Vector([total / n, a * s.count])

    args = (2.0, ti.Vector([1.0, 3.0]), spring(k=5.0, count=7), 0.5)
    launch = Launch(dispatcher.own_instance(energy._primal, args), args)
    params = {param.name: param for param in launch.instance.trace.scalars}
    launch = launch.with_scalar_gradients(ScalarGradients((params["a"], params["v[1]"], params["s.k"]), returned=True))
    forward = Forward(launch, is_taped=False)
    forward.once(launch)()
    np.testing.assert_allclose(forward.result.to_numpy(), [9.5, 14], rtol=1e-3)

    backward = Backward(launch, forward, 2**20)
    backward.compile()
    for _ in range(2):
        launch.scalars.seed([1.0, 10.0])
        backward.command(NOTHING, False, lambda usage: None)()
        np.testing.assert_allclose(launch.scalars.take(), [4 * values.mean() + 70, 2.5, 1.5], rtol=1e-3)
    np.testing.assert_allclose(x.grad.to_numpy(), 8 / n, rtol=1e-5)
