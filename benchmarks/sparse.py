"""Programs on sparse fields, against stock Taichi: a whole training step, and the forward pass alone.

Our gradient is compared with a central difference of the loss along one direction. Stock's time is only a floor:
it keeps no overwritten value, and its deactivations and appends have no adjoint.
"""

import sys

import numpy as np
from suite import output, sparse_programs
from suite.isolated import run_isolated
from suite.language import start, ti
from suite.measure import median_of, relative_error, repeated, seconds, verdict

STEP, TOLERANCE = 0.02, 1e-2  # of a difference in f32


def _without_adjoint(call):
    return ti.ad.no_grad(lambda *args: call(*args))


def measure(peer, arch, program, scale, repeats):
    start(peer, arch)
    x, loss, simulate = sparse_programs.ALL[program](scale, _without_adjoint if peer == "stock" else lambda call: call)

    def step():
        with ti.ad.Tape(loss):
            simulate()

    def loss_at(values):
        x.from_numpy(values)
        loss[None] = 0
        simulate()
        return loss[None]

    yield {"first_seconds": seconds(step, ti.sync)}
    yield median_of("seconds", repeated(step, ti.sync, repeats))
    values, gradient = x.to_numpy(), x.grad.to_numpy()
    direction = np.random.default_rng(1).random(values.shape, np.float32)
    slope = (loss_at(values + STEP * direction) - loss_at(values - STEP * direction)) / (2 * STEP)
    yield median_of("forward_seconds", repeated(simulate, ti.sync, repeats))
    yield verdict(relative_error([np.sum(gradient * direction)], [slope]), TOLERANCE)


def main():
    parser = output.argument_parser(__doc__, timeout=300)
    output.add_hook_peers(parser)
    parser.add_argument("--programs", nargs="+", choices=sparse_programs.ALL, default=list(sparse_programs.ALL))
    parser.add_argument("--scale", type=int, default=1, help="multiplies the size; 0 is a tiny size for tests")
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()

    grouped = {program: {} for program in options.programs}
    for program, row in grouped.items():
        for peer in options.peers:
            settings = {"peer": peer, "program": program, "arch": options.arch}
            sizes = {"scale": options.scale, "repeats": options.repeats}
            row[peer] = settings | run_isolated("sparse:measure", settings | sizes, timeout=options.timeout)

    output.print_cells("A whole step, median, ms", grouped, "seconds", 1e-3)
    output.print_cells("The forward pass with no Tape, median, ms", grouped, "forward_seconds", 1e-3)
    output.print_cells("The first step with cold caches, s", grouped, "first_seconds")
    output.print_ratios("A whole step", grouped, "ti_adstack", options.programs)
    results = [result for row in grouped.values() for result in row.values()]
    output.finish(options, results, ("program", "peer"))
    return output.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
