"""Unchanged DiffTaichi programs on stock Taichi and under ti_adstack: gradients, and the time of a backward pass.

CHECKOUT is a clone of https://github.com/taichi-dev/difftaichi. diffmpm3d takes over 3 GB, and minutes on stock.
A first gradient that differs is reported and is not an error, since stock's is not always right.
"""

import sys
from pathlib import Path

from suite import output
from suite.difftaichi_child import PROGRAMS
from suite.isolated import run_isolated
from suite.measure import relative_error


def compare(name, folder, options):
    """Returns each peer's result, and the row of the table."""
    results = {}
    for peer in options.peers:
        case = {"name": name, "peer": peer, "arch": options.arch}
        arguments = {**case, "folder": str(folder)}
        results[peer] = {**case, **run_isolated("suite.difftaichi_child:measure", arguments, timeout=options.timeout)}
        print(f"{name}, {peer}: {results[peer]['status']}", file=sys.stderr)
    stock, ours = results.get("stock", {}), results.get("ti_adstack", {})
    theirs, mine = stock.pop("gradients", None), ours.pop("gradients", None)
    if theirs and mine:
        ours["error"] = relative_error(mine, theirs)
    row = [name, f"{ours['error']:.1e}" if "error" in ours else "-"]
    for key in ("first_seconds", "later_seconds"):
        row += [output.cell(stock, key), output.cell(ours, key), output.ratio(stock, ours, key)]
    return results.values(), row


def main():
    parser = output.argument_parser(__doc__, timeout=600)
    output.add_hook_peers(parser)
    parser.add_argument("checkout", type=Path, metavar="CHECKOUT")
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    options = parser.parse_args()
    folder = options.checkout.resolve() / "examples"
    for name in options.programs:
        if not (folder / f"{name}.py").exists():
            parser.error(f"{options.checkout} has no examples/{name}.py")

    compared = [compare(name, folder, options) for name in options.programs]
    results = [result for pair, _ in compared for result in pair]
    header = ["program", "gradients differ by", "first: stock", "ti_adstack", "ratio"]
    header += ["later: stock", "ti_adstack", "ratio"]
    output.print_table("Backward passes, s; the first one compiles", header, [row for _, row in compared])
    output.finish(options, results, ("name", "peer"))
    return output.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
