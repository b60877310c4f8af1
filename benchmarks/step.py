"""A whole training step: forward pass, loss and backward pass, of four simulations.

Taichi's step is `with ti.ad.Tape(loss): simulate()`; "frozen" has `ti_adstack.freeze(simulate)` in its place.
JAX's is `jit(value_and_grad)` over `lax.scan`. Every loss and gradient is compared with the first peer's.
"""

import itertools
import sys

from suite import output, peers, rollouts
from suite.rollouts.compared import measure_each

PEERS = ("stock", "jax", "ti_adstack", "frozen")
TOLERANCE = 1e-3  # f32 trajectories drift apart over a thousand steps


def parse_arguments():
    parser = output.argument_parser(__doc__, timeout=300)
    parser.add_argument("--programs", nargs="+", choices=rollouts.NAMES, default=list(rollouts.NAMES))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--scale", type=int, default=1, help="multiplies the parallel work; 0 is a short run for tests")
    parser.add_argument(
        "--threads", nargs="+", type=int, default=[0], help="a run on each of these numbers of cores; 0 is all"
    )
    parser.add_argument("--repeats", type=int, default=30, help="timed steps; fewer are made of a slow one")
    options = parser.parse_args()
    if min(options.scale, *options.threads) < 0 or options.repeats < 1:
        parser.error("--scale and --threads cannot be negative, and --repeats is at least 1")
    return options


def measure_program(program, options):
    runs = itertools.product(options.threads, options.peers)
    return measure_each("suite.rollouts.worker:measure", program, runs, options, TOLERANCE)


def print_tables(results, options):
    found = {(result["program"], result["threads"], result["peer"]): result for result in results}
    for threads in options.threads:
        grouped = {name: {peer: found[name, threads, peer] for peer in options.peers} for name in options.programs}
        where = f"scale {options.scale}, cores: {threads or 'all'}"
        output.print_cells(f"One step, median, ms ({where})", grouped, "seconds", 1e-3)
        output.print_cells(f"The first step with cold caches, s ({where})", grouped, "first_seconds")
        for base in ("ti_adstack", "frozen"):
            output.print_ratios(f"One step ({where})", grouped, base, options.programs)
    fewest, *others = options.threads
    for threads in others:
        rows = [
            [name, *(output.ratio(found[name, fewest, peer], found[name, threads, peer]) for peer in options.peers)]
            for name in options.programs
        ]
        title = f"Speed-up from {fewest or 'all'} to {threads or 'all'} cores"
        output.print_table(title, ["", *map(peers.LABELS.get, options.peers)], rows)


def main():
    options = parse_arguments()
    results = [result for program in options.programs for result in measure_program(program, options)]
    print_tables(results, options)
    output.finish(options, results, ("program", "threads", "peer"))
    return output.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
