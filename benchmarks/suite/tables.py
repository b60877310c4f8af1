"""The tables of run.py."""

from suite.output import print_cells, print_ratios, print_table, ratio
from suite.peers import LABELS
from suite.problems import HEADLINE


def by_workload(results, scale):
    """{workload: {peer: result}} at one scale."""
    grouped = {}
    for result in results:
        if result["scale"] == scale:
            grouped.setdefault(result["workload"], {})[result["peer"]] = result
    return grouped


def print_scale(results, scale):
    grouped = by_workload(results, scale)
    for title, key, unit in (
        ("Gradient, median, ms", "seconds", 1e-3),
        ("First gradient with cold caches, forward pass included, s", "first_gradient_seconds", 1),
        ("Peak host memory of the process, MB", "peak_bytes", 1e6),
    ):
        print_cells(f"{title} (scale {scale})", grouped, key, unit)
    base = "ti_adstack" if any("ti_adstack" in row for row in grouped.values()) else "by_hand"
    print_ratios(f"Gradient (scale {scale})", grouped, base, HEADLINE)


def print_growth(results, small, large):
    before, after = by_workload(results, small), by_workload(results, large)
    peers = [peer for peer in LABELS if any(peer in row for row in after.values())]
    rows = [
        [name, *(ratio(row.get(peer, {}), before[name].get(peer, {}), "seconds") for peer in peers)]
        for name, row in after.items()
    ]
    print_table(f"Growth in gradient time from scale {small} to {large}", ["workload", *map(LABELS.get, peers)], rows)
