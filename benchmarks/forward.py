"""Programs that ask for no gradient, a type of kernel at a time: stock Taichi against forward="always".

Each peer runs all the kernels in one process. The result of every first launch is compared with stock's.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from suite import forward_kernels, output
from suite.isolated import run_isolated
from suite.language import start, ti
from suite.measure import median_of, relative_error, repeated, seconds, verdict

ELEMENTS, TINY = 2**20, 2**10
TOLERANCE = 1e-2  # stock adds millions of terms in f32


def measure(peer, arch, kernels, scale, repeats, folder):
    start(peer, arch, {"forward": "always"})
    for name in kernels:
        run, result = forward_kernels.ALL[name](ELEMENTS * scale or TINY)
        first = seconds(run, ti.sync)
        np.save(Path(folder, f"{name}.{peer}.npy"), result.to_numpy())
        yield {name: {"first_seconds": first, **median_of("seconds", repeated(run, ti.sync, repeats))}}


def main():
    parser = output.argument_parser(__doc__, timeout=300)
    output.add_hook_peers(parser)
    parser.add_argument("--kernels", nargs="+", choices=forward_kernels.ALL, default=list(forward_kernels.ALL))
    parser.add_argument("--scale", type=int, default=1, help="multiplies the work; 0 is a tiny size for tests")
    parser.add_argument("--repeats", type=int, default=30)
    options = parser.parse_args()

    grouped = {name: {} for name in options.kernels}
    with tempfile.TemporaryDirectory() as folder:
        settings = {name: getattr(options, name) for name in ("arch", "kernels", "scale", "repeats")}
        for peer in options.peers:
            found = run_isolated(
                "forward:measure", {"peer": peer, "folder": folder, **settings}, timeout=options.timeout
            )
            ending = {key: found[key] for key in ("status", "detail") if key in found}
            for name, row in grouped.items():
                row[peer] = {
                    "kernel": name,
                    "peer": peer,
                    **({"status": "ok", **found[name]} if name in found else ending),
                }
        for name, row in grouped.items():
            if sum("seconds" in result for result in row.values()) == 2:
                ours, stock = ([np.load(Path(folder, f"{name}.{peer}.npy"))] for peer in ("ti_adstack", "stock"))
                row["ti_adstack"].update(verdict(relative_error(ours, stock), TOLERANCE))

    output.print_cells("One call, median, ms", grouped, "seconds", 1e-3)
    output.print_cells("The first call with cold caches, s", grouped, "first_seconds")
    output.print_ratios("One call", grouped, "ti_adstack", options.kernels)
    results = [result for row in grouped.values() for result in row.values()]
    output.finish(options, results, ("kernel", "peer"))
    return output.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
