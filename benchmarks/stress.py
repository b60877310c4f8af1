"""Stress from `func.grad` of a neo-Hookean energy, against the formula written by hand.

The two kernels take turns, on few enough particles to stay in the cache, so that the arithmetic is what is timed.
"""

import argparse
import statistics
import sys

import numpy as np
import taichi as ti
from suite.measure import relative_error, seconds

import ti_adstack
from ti_adstack import func

MU, LAMBDA = 3.0, 5.0
TOLERANCE = 1e-4


@ti.func
def energy(f):
    log_j = ti.log(f.determinant())
    return MU / 2 * (f.norm_sqr() - 3) - MU * log_j + LAMBDA / 2 * log_j**2


@ti.func
def by_hand(f):
    inverse = f.inverse().transpose()
    return MU * (f - inverse) + LAMBDA * ti.log(f.determinant()) * inverse


@ti.kernel
def apply(law: ti.template(), strain: ti.template(), stress: ti.template()):
    for i in strain:
        stress[i] = law(strain[i])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="cpu")
    parser.add_argument("--particles", type=int, default=8000)
    parser.add_argument("--repeats", type=int, default=2000)
    options = parser.parse_args()

    ti.init(arch=getattr(ti, options.arch), enable_fallback=False)
    ti_adstack.install(forward="always")
    strain, stress = (ti.Matrix.field(3, 3, ti.f32, options.particles, layout=ti.Layout.SOA) for _ in range(2))
    f = np.eye(3) + np.random.default_rng(0).uniform(-0.2, 0.2, (options.particles, 3, 3))
    strain.from_numpy(f.astype(np.float32))
    inverse = np.linalg.inv(f).transpose(0, 2, 1)
    expected = MU * (f - inverse) + LAMBDA * np.log(np.linalg.det(f))[:, None, None] * inverse

    laws = {"by hand": by_hand, "func.grad": func.grad(energy)}
    times = {name: [] for name in laws}
    for name, law in laws.items():
        apply(law, strain, stress)
        if (error := relative_error([stress.to_numpy()], [expected])) > TOLERANCE:
            sys.exit(f"{name} is off by {error:.1e}")
    for _ in range(options.repeats):
        for name, law in laws.items():
            times[name].append(seconds(lambda law=law: apply(law, strain, stress), ti.sync))
    medians = {name: statistics.median(found) for name, found in times.items()}
    for name, median in medians.items():
        print(f"{name}: {median * 1e6:.1f} microseconds")
    print(f"ratio: {medians['func.grad'] / medians['by hand']:.2f}")


if __name__ == "__main__":
    main()
