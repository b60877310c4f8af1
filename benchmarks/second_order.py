"""A tangent against a forward pass, and a Hessian-vector product against a gradient, on four frozen simulations.

JAX's are `jit` of the loss, its `jvp`, its `grad` and the `jvp` of that. The products are compared with JAX's.
"""

import sys

from suite import output, peers, rollouts
from suite.rollouts.compared import measure_each

PEERS = ("jax", "frozen")
PASSES = ("forward", "tangent", "gradient", "hvp")
TOLERANCE = 2e-3  # f32 trajectories drift apart over a thousand steps


def parse_arguments():
    parser = output.argument_parser(__doc__, timeout=300)
    parser.add_argument("--programs", nargs="+", choices=rollouts.NAMES, default=list(rollouts.NAMES))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--scale", type=int, default=1, help="multiplies the parallel work; 0 is a short run for tests")
    parser.add_argument("--threads", type=int, default=0, help="how many cores; 0 is all")
    parser.add_argument("--repeats", type=int, default=15, help="timed runs; fewer are made of a slow one")
    options = parser.parse_args()
    if min(options.scale, options.threads) < 0 or options.repeats < 1:
        parser.error("--scale and --threads cannot be negative, and --repeats is at least 1")
    return options


def measure_program(program, options):
    runs = [(options.threads, peer) for peer in options.peers]
    return measure_each("suite.rollouts.second_order:measure", program, runs, options, TOLERANCE)


def print_table(results, options):
    def ratio(result, above, below):
        return f"{output.figure(result[above] / result[below])}x" if above in result and below in result else "-"

    rows = [
        [
            f"{result['program']}, {peers.LABELS[result['peer']]}",
            *(output.cell(result, name, 1e-3) for name in PASSES),
            ratio(result, "tangent", "forward"),
            ratio(result, "hvp", "gradient"),
        ]
        for result in results
    ]
    title = f"Median, ms (scale {options.scale}, cores: {options.threads or 'all'})"
    output.print_table(title, ["", *PASSES, "tangent / forward", "hvp / gradient"], rows)


def main():
    options = parse_arguments()
    results = [result for program in options.programs for result in measure_program(program, options)]
    print_table(results, options)
    output.finish(options, results, ("program", "peer"))
    return output.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
