"""Local vectors, matrices and structs, and functions."""

import math

import numpy as np
import pytest
import taichi as ti
from differences import central_differences

from .bench import cases, close, filled, scalar

pytestmark = pytest.mark.slow_on_taichi


def local_index_read(a, b, c):
    v = ti.Vector([a, b * a, c * b, 2.0])
    return v[ti.cast(a * 4, ti.i32)] * v[ti.cast(b * 4, ti.i32)]


def local_index_written(a, b, c):
    v = ti.Vector([a, b, c])
    v[ti.cast(a * 3, ti.i32)] = b * c
    v[ti.cast(b * 3, ti.i32)] *= a
    v[ti.cast(c * 3, ti.i32)] -= a * a
    return v[0] + 2 * v[1] * v[2]


def local_index_in_a_recurrence(a, b, c):
    v = ti.Vector([a, b, c, 1.0])
    for k in range(45):
        v[k % 4] = ti.sin(v[(k + 1) % 4] + 0.5 * v[k % 4])
    return v.sum()


def local_histogram(a, b, c):
    bins = ti.Vector([0.0] * 6)
    for k in range(30):
        bins[(k * ti.cast(9 * c, ti.i32)) % 6] += 0.1 * ti.sin(a * k + b)
    return bins.norm()


def local_matrix_index(a, b, c):
    m = ti.Matrix([[a, b, c], [b * c, a * c, 1.0]])
    for i in range(2):
        for j in range(3):
            m[i, j] = m[i, j] * m[1 - i, 2 - j] + 0.1
    return m[ti.cast(a * 2, ti.i32), ti.cast(b * 3, ti.i32)] + m.sum()


def local_insertion_sort(a, b, c):
    v = ti.Vector([a, b, c, a * b + 0.2, 1 - c])
    for i in range(1, 5):
        j = i
        while j > 0 and v[j - 1] > v[j]:
            v[j - 1], v[j] = v[j], v[j - 1]
            j -= 1
    return v.dot(ti.Vector([0.1, 0.3, -0.5, 0.7, 1.1]))


def local_swizzles(a, b, c):
    v = ti.Vector([a, b, c])
    v.zx = v.xy * v.yz
    v.y += v.b
    return v.xxy.dot(v.zyx)


def local_matrix_routines(a, b, c):
    u, v = ti.Vector([a, b, c]), ti.Vector([c, 1 - a, b * b])
    m = u.outer_product(v) + ti.Matrix([[1.0, 0.0, a], [0.0, 1.0, 0.0], [b, 0.0, 1.0]])
    w = (m @ m.transpose()) @ u.cross(v).normalized()
    return (w.norm() + m.trace() + m.max() - w.min() + u.norm_sqr() + v.norm_inv(1e-3) + u.xy.cross(v.xy)) / 5


def local_matrix_recurrence(a, b, c):
    f = ti.Matrix([[1.0, 0.0], [0.0, 1.0]])
    for k in range(40):
        f = (ti.Matrix([[1.0, 0.0], [0.0, 1.0]]) + 0.02 * ti.Matrix([[a, -b], [ti.sin(k * c), -a]])) @ f
    return f[0, 1] + f[1, 1] * f[0, 0]


def local_elementwise(a, b, c):
    v = ti.Vector([a, b, c])
    w = ti.max(v, 0.5) * ti.exp(-v) + v**2 / (1 + v) - abs(v - 0.4) + (v > 0.6) * v + ti.atan2(v, 0.3)
    return w.sum() * (1 + (v > 0.8).any()) * (1 + (v > 0.4).all())


@pytest.mark.parametrize(**cases(globals(), "local_"))
def test_against_finite_differences(bench, case):
    bench.check_function(case)


def test_slices(bench):
    def function(a, b, c):
        m = ti.Matrix([[a, b, c], [b * c, a * c, 1.0], [c, 2.0, a * b]])
        m[0, :] = m[:, 2] * b
        m[1:, 1:] = m[:2, :2] * c
        v = ti.Vector([a, b, c, 2.0])
        return m[ti.cast(a * 3, ti.i32), :].dot(v[1:]) + m[::2, 0].dot(v[::2])

    def twin(a, b, c):
        m = np.array([[a, b, c], [b * c, a * c, 1.0], [c, 2.0, a * b]])
        m[0, :] = m[:, 2] * b
        m[1:, 1:] = m[:2, :2] * c
        return m[int(a * 3)] @ [b, c, 2] + m[::2, 0] @ [a, c]

    bench.check_function(function, twin)


def test_structs_and_dataclasses(bench):
    @ti.dataclass
    class Body:
        position: ti.types.vector(2, ti.f64)
        mass: ti.f64
        steps: ti.i32

        @ti.func
        def advance(self, push):
            self.position += 0.1 * ti.sin(self.position.yx) * push / self.mass
            self.steps += 1

    Pair = ti.types.struct(body=Body, push=ti.f64)

    def function(a, b, c):
        pair = Pair(Body([a, b], c + 1), b)
        before = pair.body
        while pair.body.steps < 40:
            pair.body.advance(pair.push)
        return pair.body.position.dot(before.position) + ti.Struct(p=a, q=c).q

    def twin(a, b, c):
        position = np.array([a, b])
        for _ in range(40):
            position = position + 0.1 * np.sin(position[::-1]) * b / (c + 1)
        return position @ [a, b] + c

    bench.check_function(function, twin)


def test_functions_take_values_templates_and_defaults(bench):
    @ti.func
    def by_value(v, gain=2.0):
        v *= gain
        return v, ti.sin(v)

    @ti.func
    def by_reference(v: ti.template(), gain):
        v = v * gain

    @ti.func
    def nest(v, depth: ti.template()):
        if ti.static(depth == 0):
            return v
        else:
            return ti.sin(nest(v, depth - 1))

    @ti.func
    def truncated(v: ti.i32) -> ti.f64:
        return v

    def function(a, b, c):
        p, q = by_value(a)
        by_reference(b, gain=c)
        return p * q * a + nest(b, 2) * truncated(9 * c)

    bench.check_function(
        function, lambda a, b, c: 2 * a * a * np.sin(2 * a) + np.sin(np.sin(b * c)) * math.trunc(9 * c)
    )


def test_a_template_expression_is_evaluated_at_each_use(bench):
    @ti.func
    def twice(expression: ti.template(), v: ti.template()):
        before = expression
        v *= 2
        return before * expression

    def function(a, b, c):
        return twice(a + b, a) * c

    bench.check_function(function, lambda a, b, c: (a + b) * (2 * a + b) * c)


def test_side_effects_in_the_condition_of_a_while(bench):
    @ti.func
    def grows(v: ti.template(), gain):
        v *= gain
        return v < 3

    def function(a, b, c):
        trips = 0
        while grows(a, 1 + b) and ti.atomic_add(trips, 1) < 3:
            a += c
        return a * trips / 9

    def twin(a, b, c):
        trips = 0
        while ((a := a * (1 + b)) < 3) & ((trips := trips + 1) <= 3):  # Taichi makes calls before it short-circuits
            a += c
        return a * trips / 9

    bench.check_function(function, twin)


def test_assignment_keeps_the_type_of_a_local(bench):
    def function(a, b, c):
        count = 0
        count = 9 * a
        count += 3 * b
        return count * c

    bench.check_function(function, lambda a, b, c: (int(9 * a) + int(3 * b)) * c)


def test_atomics_on_a_local(bench):
    def function(a, b, c):
        v = a
        first = ti.atomic_add(v, b * c)
        second = ti.atomic_max(v, 2 * c)
        third = ti.atomic_sub(v, b)
        return first * second + third * ti.atomic_min(v, a) + v

    def twin(a, b, c):
        peak = max(a + b * c, 2 * c)
        return a * (a + b * c) + peak * (peak - b) + min(peak - b, a)

    bench.check_function(function, twin)


def test_an_inner_loop_that_uses_an_element_whole_and_in_part(each):
    """Stock Taichi's forward pass lets the ball fall through the floor."""
    x, v, loss = filled([[0, 1.0]], element_rank=1), filled([[1.0, 0]], element_rank=1), scalar()

    @ti.kernel
    def bounce():
        for i in x:
            for _ in range(100):
                v[i] += ti.Vector([0, -0.098])
                x[i] += v[i] * 0.01
                if x[i].y < 0 and v[i].y < 0:
                    v[i].y *= -0.8
            loss[None] += x[i].y

    def height(speed):
        y, [speed] = 1.0, speed
        for _ in range(100):
            speed -= 0.098
            y += speed * 0.01
            speed *= -0.8 if y < 0 and speed < 0 else 1
        return y

    with ti.ad.Tape(loss):
        bounce()
    close(loss[None], height([0.0]))
    close([v.grad[0].y], central_differences(height, np.zeros(1)))
