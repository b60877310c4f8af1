"""The flags, tables and JSON file that every benchmark script has."""

import argparse
import json
import os
import platform
from pathlib import Path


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
    """A measurement in `unit`s, marked if the values were wrong; or why there is none."""
    if key not in result:
        return "-" if result.get("status", "ok") == "ok" else result["status"]
    return figure(result[key] / unit) + (" (wrong)" if result["status"] == "wrong" else "")


def ratio(theirs, ours, key):
    return f"{figure(theirs[key] / ours[key])}x" if key in theirs and key in ours else "-"


def print_table(title, header, rows):
    """In Markdown, aligned so that it also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n{title}\n")
    for name, *values in (header, ["-" * width for width in widths], *rows):
        cells = [name.ljust(widths[0]), *map(str.rjust, values, widths[1:])]
        print(f"| {' | '.join(cells)} |")


def finish(options, results, labels):
    """Explains every result that is not ok, by its `labels` keys, and writes the JSON file."""
    print()
    for result in results:
        if result["status"] not in ("ok", "skipped"):
            print(f"{' '.join(str(result[key]) for key in labels)}: {result['status']}, {result['detail']}")
    if options.json:
        document = {"arch": options.arch, "machine": _machine(), "results": results}
        options.json.write_text(json.dumps(document, indent=1) + "\n")


def exit_status(results, must_work=("ti_adstack", "deterministic", "by_hand")):
    """Another peer's failure is a finding. Ours is an error."""
    return int(any(result["peer"] in must_work and result["status"] != "ok" for result in results))


def _machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {"cpu": models[0] if models else platform.machine(), "cores": cores, "python": platform.python_version()}
