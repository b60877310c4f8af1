"""Unchanged DiffTaichi programs on stock Taichi and under ti_adstack: a whole step, its loss and its gradients.

CHECKOUT is a clone of https://github.com/taichi-dev/difftaichi. diffmpm3d takes over 3 GB, and minutes on stock.
The losses and gradients are those of the first step, and a difference between the two peers is an error.
"""

import sys
from pathlib import Path

from suite import output
from suite.difftaichi_child import PROGRAMS
from suite.isolated import run_isolated
from suite.measure import relative_error, verdict

TOLERANCE = 1e-2  # f32 trajectories with contact drift apart over a thousand steps


def compare(name, folder, options):
    """Returns each peer's result, and the row of the table."""
    results = {}
    for peer in options.peers:
        case = {"name": name, "peer": peer, "arch": options.arch}
        arguments = {**case, "folder": str(folder), "steps": options.repeats}
        results[peer] = {**case, **run_isolated("suite.difftaichi_child:measure", arguments, timeout=options.timeout)}
        print(f"{name}, {peer}: {results[peer]['status']}", file=sys.stderr)
    stock, ours = results.get("stock", {}), results.get("ti_adstack", {})
    theirs, mine = stock.pop("gradients", None), ours.pop("gradients", None)
    if theirs and mine:
        ours["loss_error"] = relative_error([ours["loss"]], [stock["loss"]])
        ours["gradient_error"] = relative_error(mine, theirs)
        ours.update(verdict(max(ours["loss_error"], ours["gradient_error"]), TOLERANCE))
    row = [name, *(f"{ours[key]:.1e}" if key in ours else "-" for key in ("loss_error", "gradient_error"))]
    for key in ("first_seconds", "seconds"):
        row += [output.cell(stock, key), output.cell(ours, key), output.ratio(stock, ours, key)]
    return results.values(), row


def main():
    parser = output.argument_parser(__doc__, timeout=600)
    output.add_hook_peers(parser)
    parser.add_argument("checkout", type=Path, metavar="CHECKOUT")
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=[p for p in PROGRAMS if p != "diffmpm3d"])
    parser.add_argument("--repeats", type=int, default=3, help="steps after the first, which compiles")
    options = parser.parse_args()
    folder = options.checkout.resolve() / "examples"
    for name in options.programs:
        if not (folder / f"{name}.py").exists():
            parser.error(f"{options.checkout} has no examples/{name}.py")

    compared = [compare(name, folder, options) for name in options.programs]
    results = [result for pair, _ in compared for result in pair]
    header = ["program", "losses differ by", "gradients by", "first: stock", "ti_adstack", "ratio"]
    header += ["later: stock", "ti_adstack", "ratio"]
    output.print_table("A whole step, s: the first, and the median of later ones", header, [row for _, row in compared])
    output.finish(options, results, ("name", "peer"))
    return output.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
