"""Gradient time, compile time and peak memory of ti_adstack and its peers, side by side.

Values are checked first: the hand-written adjoint against f64 finite differences at a tiny size,
then every peer against the hand-written adjoint at the size that is timed.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from suite import output, peers, problems, tables
from suite.isolated import run_isolated


def parse_arguments():
    parser = output.argument_parser(__doc__, timeout=300)
    usual_peers = ["ti_adstack", "stock", "by_hand", *peers.OPTIONAL]
    parser.add_argument("--workloads", nargs="+", choices=problems.ALL, default=list(problems.ALL))
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=[*usual_peers, "deterministic"],
        default=usual_peers,
        help="by_hand is the reference and always runs",
    )
    parser.add_argument("--deterministic", action="store_true", help="add ti_adstack with deterministic=True")
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10], help="0 is the tiny size for checking values")
    parser.add_argument("--repeats", type=int, default=30, help="timed runs; fewer are made of a slow gradient")
    parser.add_argument(
        "--peer-python", default=sys.executable, metavar="PATH", help="the Python with Quadrants and JAX"
    )
    options = parser.parse_args()
    if min(options.scales) < 0:
        parser.error("a scale cannot be negative")
    if not shutil.which(options.peer_python):
        parser.error(f"--peer-python: {options.peer_python} is not a program")
    options.scales = sorted(set(options.scales))
    if options.deterministic:
        options.peers.append("deterministic")
    return options


def measure(workload, scale, peer, reference, options):
    case = {"workload": workload, "scale": scale, "peer": peer}
    result = run_isolated(
        "suite.worker:measure",
        {**case, "arch": options.arch, "reference": str(reference), "repeats": options.repeats},
        timeout=options.timeout,
        python=options.peer_python if peer in peers.OPTIONAL else sys.executable,
        environment=peers.environment(peer, options.arch),
    )
    print(f"{workload}, scale {scale}, {peer}: {result['status']}", file=sys.stderr)
    return {**case, **result}


def measure_workload(workload, options):
    others = [peer for peer in peers.LABELS if peer in options.peers and peer != "by_hand"]
    with tempfile.TemporaryDirectory() as folder:
        reference = Path(folder, "reference.npz")
        for scale in sorted({problems.TINY, *options.scales}):
            by_hand = measure(workload, scale, "by_hand", reference, options)
            yield by_hand
            if by_hand["status"] != "ok":  # nothing to check the others against
                return
            if scale in options.scales:
                yield from (measure(workload, scale, peer, reference, options) for peer in others)


def main():
    options = parse_arguments()
    results = [result for workload in options.workloads for result in measure_workload(workload, options)]
    for scale in options.scales:
        tables.print_scale(results, scale)
    if len(options.scales) > 1:
        tables.print_growth(results, options.scales[0], options.scales[-1])
    output.finish(options, results, ("workload", "scale", "peer"))
    return output.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
