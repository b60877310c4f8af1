"""Time to the first gradient of a Fourier sum unrolled with ti.static, forward pass included.

"Cold" starts with an empty disk cache. "Warm" is a second process that finds the cache which the first one left.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from suite import output
from suite.isolated import run_isolated
from suite.language import start, ti
from suite.measure import median_of, relative_error, seconds, verdict

ROWS, PHASE = 2, 1 / 32
CACHES = ("cold", "warm")


def measure(peer, arch, terms, taichi_cache):
    start(peer, arch, offline_cache=True, offline_cache_file_path=taichi_cache)
    weights = np.random.default_rng(0).uniform(-0.03, 0.03, (ROWS, terms)).astype(np.float32)
    w, loss = ti.field(ti.f32, weights.shape, needs_grad=True), ti.field(ti.f32, (), needs_grad=True)
    w.from_numpy(weights)

    @ti.kernel
    def fourier(phase: ti.f32):
        for i in range(ROWS):
            total = 0.0
            for k in ti.static(range(terms)):
                total += w[i, k] * ti.sin(phase * (k + 1))
            loss[None] += ti.tanh(total)

    def gradient():
        with ti.ad.Tape(loss):
            fourier(PHASE)

    yield {"seconds": seconds(gradient, ti.sync)}
    waves = np.sin(PHASE * np.arange(1, terms + 1))
    yield verdict(relative_error([w.grad.to_numpy()], [np.outer(1 - np.tanh(weights @ waves) ** 2, waves)]))
    ti.reset()  # Taichi writes its cache here


def cold_then_warm(peer, terms, options):
    with tempfile.TemporaryDirectory() as folder:
        case = {"peer": peer, "arch": options.arch, "terms": terms}
        for cache in CACHES:
            result = run_isolated(
                "compile_time:measure",
                {**case, "taichi_cache": str(Path(folder, "taichi"))},
                timeout=options.timeout,
                environment={"TI_ADSTACK_CACHE": str(Path(folder, "ti_adstack"))},
            )
            print(f"{terms} terms, {peer}, {cache}: {result['status']}", file=sys.stderr)
            yield {**case, "cache": cache, **result}
            if "seconds" not in result:  # there is no cache to be warm
                return


def over_rounds(peer, terms, options):
    rounds = [result for _ in range(options.rounds) for result in cold_then_warm(peer, terms, options)]
    for cache in CACHES:
        if runs := [result for result in rounds if result["cache"] == cache]:
            shown = next((result for result in runs if result["status"] != "ok"), runs[0])
            yield {**shown, **median_of("seconds", [result["seconds"] for result in runs if "seconds" in result])}


def main():
    parser = output.argument_parser(__doc__, timeout=300)
    output.add_hook_peers(parser)
    parser.add_argument("--terms", nargs="+", type=int, default=[100, 200, 400, 800])
    parser.add_argument("--rounds", type=int, default=3, help="pairs of processes for each figure")
    options = parser.parse_args()

    results, rows = [], []
    for terms in options.terms:
        found = {(r["peer"], r["cache"]): r for peer in options.peers for r in over_rounds(peer, terms, options)}
        results += found.values()
        row = [str(terms)]
        for cache in CACHES:
            stock, ours = found.get(("stock", cache), {}), found.get(("ti_adstack", cache), {})
            row += [output.cell(stock, "seconds"), output.cell(ours, "seconds"), output.ratio(stock, ours, "seconds")]
        rows.append(row)
    header = ["terms", "cold: stock", "ti_adstack", "ratio", "warm: stock", "ti_adstack", "ratio"]
    output.print_table("First gradient, median, s", header, rows)
    output.finish(options, results, ("terms", "peer", "cache"))
    return output.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
