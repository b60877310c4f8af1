"""The tables of run.py."""

import statistics

from suite.output import cell, figure, print_table, ratio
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
    peers = [peer for peer in LABELS if any(peer in row for row in grouped.values())]
    for title, key, unit in (
        ("Gradient, best of the repeats, ms", "seconds", 1e-3),
        ("First gradient with cold caches, forward pass included, s", "first_gradient_seconds", 1),
        ("Peak host memory of the process, MB", "peak_bytes", 1e6),
    ):
        rows = [[name, *(cell(row.get(peer, {}), key, unit) for peer in peers)] for name, row in grouped.items()]
        print_table(f"{title} (scale {scale})", ["workload", *(LABELS[peer] for peer in peers)], rows)
    timed = [peer for peer in peers if any("seconds" in row.get(peer, {}) for row in grouped.values())]
    if len(timed) > 1:
        _print_ratios(grouped, "ti_adstack" if "ti_adstack" in timed else "by_hand", timed, scale)


def _print_ratios(grouped, base, peers, scale):
    others = [peer for peer in peers if peer != base]
    rows = [
        [name, *(ratio(row.get(peer, {}), row.get(base, {}), "seconds") for peer in others)]
        for name, row in grouped.items()
    ]
    if grouped.keys() >= set(HEADLINE):
        rows.append(["geometric mean of the five", *(_geometric_mean(grouped, peer, base) for peer in others)])
    title = f"Gradient time as a multiple of {LABELS[base]}'s (scale {scale})"
    print_table(title, ["workload", *(LABELS[peer] for peer in others)], rows)


def _geometric_mean(grouped, peer, base):
    try:
        ratios = [grouped[name][peer]["seconds"] / grouped[name][base]["seconds"] for name in HEADLINE]
    except KeyError:  # a mean over fewer workloads would not be comparable
        return "-"
    return f"{figure(statistics.geometric_mean(ratios))}x"


def print_growth(results, small, large):
    before, after = by_workload(results, small), by_workload(results, large)
    peers = [peer for peer in LABELS if any(peer in row for row in after.values())]
    rows = [
        [name, *(ratio(row.get(peer, {}), before[name].get(peer, {}), "seconds") for peer in peers)]
        for name, row in after.items()
    ]
    print_table(f"Growth in gradient time from scale {small} to {large}", ["workload", *map(LABELS.get, peers)], rows)
