"""The in-place MPM example under ti_adstack, beside the same simulation with a time axis on stock Taichi.

Times one whole Tape, forward and backward. At the default size the time axis takes 4.5 GB.
"""

import sys

import numpy as np
from suite import output
from suite.isolated import BENCHMARKS, run_isolated
from suite.language import start, ti
from suite.measure import median_of, peak_bytes, relative_error, reset_peak, seconds, verdict

LABELS = {"stock": "stock Taichi, time axis", "ti_adstack": "ti_adstack, in place"}
TOLERANCE = 1e-3  # two f32 trajectories with contact drift apart over a thousand steps


def measure(peer, arch, cells, particles_per_side, steps, memory_budget, repeats):
    sys.path.append(str(BENCHMARKS.parent / "examples"))
    from mpm_optimise import Block
    from suite.mpm_time_axis import TimeAxisBlock

    start(peer, arch, {"memory_budget": memory_budget})
    ti.field(float, ()).fill(0)  # Taichi sets up its runtime at the first launch
    idle = reset_peak()

    block = (TimeAxisBlock if peer == "stock" else Block)(cells, particles_per_side, steps)
    throw = np.float32([0.0, -0.5, 0.2])
    first, *later = [seconds(lambda: block.loss_and_gradient(throw), ti.sync) for _ in range(1 + repeats)]
    peak = peak_bytes()
    yield {"first_seconds": first, "peak_bytes": peak, "idle_bytes": idle, "above_idle_bytes": peak - idle}
    yield {"loss": block.loss[None], "gradient": block.throw.grad.to_numpy().tolist()}
    yield median_of("seconds", later)


def main():
    parser = output.argument_parser(__doc__, timeout=900)
    output.add_hook_peers(parser)
    parser.add_argument("--steps", type=int, default=1024)
    parser.add_argument("--cells", type=int, default=128, help="along each side of the grid")
    parser.add_argument("--particles-per-side", type=int, default=192)
    parser.add_argument("--memory-budget", default="128MB", help="ti_adstack's (%(default)s)")
    parser.add_argument("--repeats", type=int, default=2, help="Tapes after the first, which compiles")
    options = parser.parse_args()

    names = ("arch", "cells", "particles_per_side", "steps", "memory_budget", "repeats")
    settings = {name: getattr(options, name) for name in names}
    results = {}
    for peer in options.peers:
        case = {"peer": peer, **settings}
        results[peer] = {**case, **run_isolated("mpm_memory:measure", case, timeout=options.timeout)}

    stock, ours = results.get("stock", {}), results.get("ti_adstack", {})
    if "gradient" in stock and "gradient" in ours:
        ours.update(verdict(relative_error([ours["gradient"]], [stock["gradient"]]), TOLERANCE))
    rows = [
        [name, output.cell(stock, key, unit), output.cell(ours, key, unit), output.ratio(stock, ours, key)]
        for name, key, unit in (
            ("peak host memory, MB", "peak_bytes", 1e6),
            ("above an idle process, MB", "above_idle_bytes", 1e6),
            ("first Tape, s", "first_seconds", 1),
            ("later Tape, s", "seconds", 1),
            ("loss", "loss", 1),
        )
    ]
    title = f"{options.steps} steps, {options.particles_per_side**2} particles, a budget of {options.memory_budget}"
    output.print_table(title, ["", *LABELS.values(), "ratio"], rows)
    if "error" in ours:
        print(f"\nThe gradients differ by {ours['error']:.1e} of the largest.")
    output.finish(options, list(results.values()), ("peer",))
    return output.exit_status(results.values())


if __name__ == "__main__":
    sys.exit(main())
