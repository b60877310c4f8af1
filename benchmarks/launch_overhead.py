"""The cost of one tiny launch: under a Tape, forward and backward together; and forward outside a Tape.

The peers take turns for several rounds and all their times are pooled, so that a busy spell does not fall on one alone.
"""

import sys

import numpy as np
from suite import output
from suite.isolated import run_isolated
from suite.language import start, ti
from suite.measure import median_of, relative_error, seconds, verdict

WIDTH, DECAY = 8, 1 - 2**-12
REPEATS = 7
CASES = {"taped_seconds": "taped, forward and backward", "forward_seconds": "forward, outside a Tape"}


def measure(peer, arch, launches):
    start(peer, arch)
    x = ti.field(ti.f32, (launches + 1, WIDTH), needs_grad=True)
    loss = ti.field(ti.f32, (), needs_grad=True)
    x.fill(1.0)

    @ti.kernel
    def step(t: ti.i32):
        for i in range(WIDTH):
            x[t + 1, i] = DECAY * x[t, i]

    @ti.kernel
    def total():
        for i in range(WIDTH):
            loss[None] += x[launches, i]

    def forward():
        for t in range(launches):
            step(t)

    def taped():
        with ti.ad.Tape(loss):
            forward()
            total()

    taped()
    yield verdict(relative_error([x.grad.to_numpy()[0]], [np.full(WIDTH, DECAY**launches)]))
    for key, action in (("taped_seconds", taped), ("forward_seconds", forward)):
        yield {key: [seconds(action, ti.sync) / launches for _ in range(REPEATS)]}


def pooled(rounds):
    merged = next((dict(result) for result in rounds if result["status"] != "ok"), dict(rounds[0]))
    for key in CASES:
        merged.pop(key, None)
        merged.update(median_of(key, [time for result in rounds for time in result.get(key, ())]))
    return merged


def main():
    parser = output.argument_parser(__doc__, timeout=120)
    output.add_hook_peers(parser)
    parser.add_argument("--launches", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    rounds = {peer: [] for peer in options.peers}
    for peer in options.peers * options.rounds:
        case = {"peer": peer, "arch": options.arch, "launches": options.launches}
        rounds[peer].append({**case, **run_isolated("launch_overhead:measure", case, timeout=options.timeout)})
    results = {peer: pooled(rounds[peer]) for peer in rounds}

    stock, ours = results.get("stock", {}), results.get("ti_adstack", {})
    rows = [
        [name, output.cell(stock, key, 1e-6), output.cell(ours, key, 1e-6), output.ratio(ours, stock, key)]
        for key, name in CASES.items()
    ]
    output.print_table("Microseconds a launch, median", ["", "stock Taichi", "ti_adstack", "ti_adstack / stock"], rows)
    output.finish(options, list(results.values()), ("peer",))
    return output.exit_status(results.values())


if __name__ == "__main__":
    sys.exit(main())
