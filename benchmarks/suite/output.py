"""The flags, tables and JSON file that every benchmark script has."""

import argparse
import json
import os
import platform
import statistics
from pathlib import Path

from suite.peers import LABELS, OURS


def argument_parser(description, timeout):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--timeout", type=float, default=timeout, help="seconds for each process (%(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def add_hook_peers(parser):
    """For the scripts that compare only stock Taichi and ti_adstack."""
    peers = ["stock", "ti_adstack"]
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)


def figure(value):
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def cell(result, key, unit=1.0):
    """A measurement in `unit`s with its spread, marked if the values were wrong; or why there is none."""
    if key not in result:
        return "-" if result.get("status", "ok") == "ok" else result["status"]
    spread = f" ±{result[key + '_spread']:.0%}" if key + "_spread" in result else ""
    return figure(result[key] / unit) + spread + (" (wrong)" if result["status"] == "wrong" else "")


def ratio(theirs, ours, key="seconds"):
    return f"{figure(theirs[key] / ours[key])}x" if key in theirs and key in ours else "-"


def print_table(title, header, rows):
    """In Markdown, aligned so that it also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n{title}\n")
    for name, *values in (header, ["-" * width for width in widths], *rows):
        cells = [name.ljust(widths[0]), *map(str.rjust, values, widths[1:])]
        print(f"| {' | '.join(cells)} |")


def print_cells(title, grouped, key, unit=1.0):
    """`grouped` is {row: {peer: result}}."""
    peers = _peers_in(grouped)
    rows = [[name, *(cell(row.get(peer, {}), key, unit) for peer in peers)] for name, row in grouped.items()]
    print_table(title, ["", *map(LABELS.get, peers)], rows)


def print_ratios(title, grouped, base, averaged=()):
    """The other peers' times over that of `base`, and the geometric mean of the rows named in `averaged`."""
    timed = [peer for peer in _peers_in(grouped) if any("seconds" in row.get(peer, {}) for row in grouped.values())]
    others = [peer for peer in timed if peer != base]
    if base not in timed or not others:
        return
    rows = [[name, *(ratio(row.get(peer, {}), row.get(base, {})) for peer in others)] for name, row in grouped.items()]
    if len(averaged) > 1 and grouped.keys() >= set(averaged):
        label = "geometric mean" + f" of the first {len(averaged)}" * (len(averaged) < len(grouped))
        rows.append([label, *(_geometric_mean([grouped[name] for name in averaged], peer, base) for peer in others)])
    print_table(f"{title}, as a multiple of the time of {LABELS[base]}", ["", *map(LABELS.get, others)], rows)


def _peers_in(grouped):
    return [peer for peer in LABELS if any(peer in row for row in grouped.values())]


def _geometric_mean(rows, peer, base):
    try:
        return f"{figure(statistics.geometric_mean(row[peer]['seconds'] / row[base]['seconds'] for row in rows))}x"
    except KeyError:  # a mean over fewer rows would not be comparable
        return "-"


def finish(options, results, labels):
    """Explains every result that is not ok, by its `labels` keys, and writes the JSON file."""
    print()
    for result in results:
        if result["status"] not in ("ok", "skipped"):
            print(f"{' '.join(str(result[key]) for key in labels)}: {result['status']}, {result['detail']}")
    if options.json:
        document = {"arch": options.arch, "machine": machine(), "results": results}
        options.json.write_text(json.dumps(document, indent=1) + "\n")


def exit_status(results, must_work=(*OURS, "by_hand")):
    """Another peer's failure is a finding. Ours is an error."""
    return int(any(result["peer"] in must_work and result["status"] != "ok" for result in results))


def machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {"cpu": models[0] if models else platform.machine(), "cores": cores, "python": platform.python_version()}
