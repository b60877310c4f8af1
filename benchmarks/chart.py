"""Draws the gradient times in a JSON file from run.py as one SVG bar chart."""

import argparse
import json
from html import escape
from pathlib import Path

from suite.output import cell
from suite.peers import LABELS
from suite.problems import TINY
from suite.tables import by_workload

COLUMNS, PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH = 3, 310, 84, 120
MARGIN, HEADING, ROW = 16, 44, 16
OURS, THEIRS, WRONG = "#0969da", "#8c959f", "#d8dee4"


def text(x, y, content, attributes=""):
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(content)}</text>'


def panel(workload, results, peers, left, top):
    """One workload, on its own linear scale."""
    yield text(left, top + 12, workload, 'font-weight="600" font-size="12"')
    slowest = max((result.get("seconds", 0) for result in results.values()), default=0)
    for row, peer in enumerate(peers, start=1):
        result, y = results.get(peer, {}), top + 4 + row * ROW
        width = max(1, BAR_WIDTH * result["seconds"] / slowest) if "seconds" in result else 0
        colour = WRONG if result.get("status") == "wrong" else OURS if peer == "ti_adstack" else THEIRS
        yield text(left, y + 10, LABELS[peer])
        yield f'<rect x="{left + LABEL_WIDTH}" y="{y}" width="{width:.1f}" height="12" fill="{colour}"/>'
        yield text(left + LABEL_WIDTH + width + 4, y + 10, cell(result, "seconds", 1e-3))


def chart(document, workloads):
    peers = [peer for peer in LABELS if any("seconds" in results.get(peer, {}) for results in workloads.values())]
    panel_height = (len(peers) + 2) * ROW
    width = 2 * MARGIN + COLUMNS * PANEL_WIDTH
    height = MARGIN + HEADING + -(-len(workloads) // COLUMNS) * panel_height
    machine = document["machine"]
    hardware = "CUDA" if document["arch"] == "cuda" else f"{machine['cpu']}, {machine['cores']} cores"
    title = "Median time for one gradient, in ms (shorter is better)"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" height="{height}" '
        'role="img" font-family="Helvetica, Arial, sans-serif" font-size="11" fill="#1f2328">',
        f"<title>{title}</title>",
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',  # stays readable on a dark page
        text(MARGIN, MARGIN + 12, title, 'font-weight="600" font-size="14"'),
        text(MARGIN, MARGIN + 28, f"{hardware}. Each panel has its own scale.", 'fill="#59636e"'),
    ]
    for index, (workload, results) in enumerate(workloads.items()):
        row, column = divmod(index, COLUMNS)
        parts += panel(workload, results, peers, MARGIN + column * PANEL_WIDTH, MARGIN + HEADING + row * panel_height)
    return "\n".join([*parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="from run.py --json")
    parser.add_argument("svg", type=Path)
    parser.add_argument("--scale", type=int, help="default: the smallest that was timed")
    options = parser.parse_args()
    document = json.loads(options.results.read_text())
    scales = sorted({result["scale"] for result in document["results"]} - {TINY}) or [TINY]
    workloads = by_workload(document["results"], scales[0] if options.scale is None else options.scale)
    if not workloads:
        parser.error(f"{options.results} has results at the scales {scales} only")
    options.svg.write_text(chart(document, workloads), encoding="utf-8")


if __name__ == "__main__":
    main()
