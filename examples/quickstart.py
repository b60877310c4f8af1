"""A pendulum per thread, swung for 500 steps in an inner loop, and the gradient of where they end up.

Stock Taichi keeps 32 trips of a loop's history and writes past the end of that. See for yourself with --stock.
"""

import argparse
import sys

import numpy as np
import taichi as ti

import ti_adstack

STEPS, DT, GRAVITY = 500, 0.01, 9.8
TOLERANCE = 1e-4


def final_angles(angle):
    """The same pendulums in NumPy, to check the gradient with."""
    speed = 0.0
    for _ in range(STEPS):
        speed = speed - DT * GRAVITY * np.sin(angle)
        angle = angle + DT * speed
    return angle


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="fewer pendulums")
    parser.add_argument("--stock", action="store_true", help="run without ti_adstack; expect a crash")
    options = parser.parse_args()

    if not options.stock:
        ti_adstack.install()  # the only line that a program has to add
    ti.init(arch=ti.cpu)

    count = 64 if options.small else 4096
    start = ti.field(ti.f32, count, needs_grad=True)
    loss = ti.field(ti.f32, (), needs_grad=True)
    start.from_numpy(np.linspace(0.1, 2.0, count, dtype=np.float32))

    @ti.kernel
    def swing():
        for i in start:
            angle, speed = start[i], 0.0
            for _ in range(STEPS):
                speed -= DT * GRAVITY * ti.sin(angle)
                angle += DT * speed
            loss[None] += angle

    with ti.ad.Tape(loss):
        swing()

    if not options.stock:
        print(ti_adstack.report())

    angles, step = start.to_numpy().astype(np.float64), 1e-6
    expected = (final_angles(angles + step) - final_angles(angles - step)) / (2 * step)
    error = np.abs(start.grad.to_numpy() - expected).max() / np.abs(expected).max()
    print(f"gradient error against finite differences: {error:.2e}")
    if not error < TOLERANCE:
        sys.exit("The gradient is wrong.")


if __name__ == "__main__":
    main()
