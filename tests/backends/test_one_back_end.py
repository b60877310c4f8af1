"""The back ends' maths functions differ in the last bit, so both passes of a kernel take the same back end."""

import numpy as np
import taichi as ti
from numpy.testing import assert_array_equal


def test_a_field_of_halves_that_only_the_forward_pass_touches(installed):
    x, w = ti.field(ti.f32, 256), ti.field(ti.f32, (256, 2), needs_grad=True)
    loss, picks = ti.field(ti.f32, (), needs_grad=True), ti.field(ti.f16, 256)
    x.from_numpy(np.linspace(0, 9, 256, dtype=np.float32))

    @ti.kernel
    def pick():
        for i in x:
            k = ti.bit_cast(ti.tanh(ti.sin(x[i])), ti.i32) & 1
            picks[i] = k
            loss[None] += w[i, k]

    with ti.ad.Tape(loss):
        pick()
    assert_array_equal(w.grad.to_numpy(), np.eye(2)[picks.to_numpy().astype(int)])
