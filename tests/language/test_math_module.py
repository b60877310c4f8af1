"""The functions of `ti.math`, each beside a twin in numpy."""

import numpy as np
import pytest
import taichi.math as tm

from .bench import cases

MIX = (1.0, 2.0, -0.5)


def unit(*entries):
    return np.array(entries) / np.linalg.norm(entries)


def math_blends():
    def function(a, b, c):
        return tm.mix(a, b, c) + tm.clamp(a, 0.4, b + 0.3) + tm.smoothstep(0.3, b + 0.2, c)

    def twin(a, b, c):
        t = np.clip((c - 0.3) / (b - 0.1), 0, 1)
        return a * (1 - c) + b * c + np.clip(a, 0.4, b + 0.3) + t * t * (3 - 2 * t)

    return function, twin


def math_steps():
    def function(a, b, c):
        return tm.step(a, b) * c + tm.sign(a - c) * b + tm.fract(7 * a - 3) + tm.mod(7 * c - 3, b)

    return function, lambda a, b, c: (b >= a) * c + np.sign(a - c) * b + (7 * a - 3) % 1 + (7 * c - 3) % b


def math_units():
    def function(a, b, c):
        return tm.degrees(a) / 50 + tm.radians(b) + tm.log2(c)

    return function, lambda a, b, c: np.degrees(a) / 50 + np.radians(b) + np.log2(c)


def math_guards():
    def function(a, b, c):
        sample = tm.log(a - 0.5) * b
        return c if tm.isnan(sample) or tm.isinf(sample) else sample

    return function, lambda a, b, c: np.log(a - 0.5) * b if a > 0.5 else c


def math_geometry():
    def function(a, b, c):
        normal = tm.normalize(tm.vec3(a, b, c))
        return (
            tm.distance(tm.vec2(a, b), tm.vec2(c)) + tm.dot(normal, tm.vec3(MIX)) + tm.reflect(tm.vec3(MIX), normal).y
        )

    def twin(a, b, c):
        normal = unit(a, b, c)
        return np.hypot(a - c, b - c) + normal @ MIX + (MIX - 2 * (normal @ MIX) * normal)[1]

    return function, twin


def math_refraction():
    def function(a, b, c):
        return tm.refract(tm.normalize(tm.vec3(a, -1, b)), tm.vec3(0, 1, 0), c).sum()

    def twin(a, b, c):
        x, y, z = unit(a, -1, b)
        return c * (x + z) - np.sqrt(1 - c * c * (1 - y * y))

    return function, twin


def math_rotations():
    def function(a, b, c):
        return (tm.rotation2d(a) @ tm.vec2(b, c)).x + tm.rot_by_axis(tm.vec3(a, b, 1), c).trace()

    return function, lambda a, b, c: np.cos(a) * b - np.sin(a) * c + 2 + 2 * np.cos(c)


def math_complex_numbers():
    def function(a, b, c):
        p, q = tm.vec2(a, b), tm.vec2(b, c)
        z = tm.cmul(p, tm.cinv(q)) + tm.cdiv(q, tm.cconj(p)) + tm.cexp(p) + tm.clog(q) + tm.csqrt(q) + tm.cpow(p, c)
        return z.x + 2 * z.y

    def twin(a, b, c):
        p, q = complex(a, b), complex(b, c)
        z = p / q + q / p.conjugate() + np.exp(p) + np.log(q) + np.sqrt(q) + p**c
        return z.real + 2 * z.imag

    return function, twin


@pytest.mark.parametrize(**cases(globals(), "math_"))
def test_against_finite_differences(bench, case):
    bench.check_function(*case())
