"""A long simulation in place under a memory budget: what the Tape holds, and how much it replays."""

import sys

import numpy as np
from suite import output
from suite.isolated import run_isolated
from suite.language import start, ti
from suite.measure import peak_bytes, relative_error, reset_peak, seconds, verdict

DT, SAMPLED = 1e-3, 64


def measure(arch, count, steps, memory_budget):
    import ti_adstack

    start("ti_adstack", arch, {"memory_budget": memory_budget})
    angle, speed = (ti.field(ti.f32, count, needs_grad=True) for _ in range(2))
    loss = ti.field(ti.f32, (), needs_grad=True)
    first = np.linspace(0.1, 1.5, count, dtype=np.float32)

    @ti.kernel
    def step():
        for i in angle:
            speed[i] -= DT * (ti.sin(angle[i]) + 0.1 * speed[i] ** 3)
            angle[i] += DT * speed[i]

    @ti.kernel
    def score():
        for i in angle:
            loss[None] += angle[i] ** 2

    def simulate(steps):
        angle.from_numpy(first)
        speed.fill(0)
        with ti.ad.Tape(loss):
            for _ in range(steps):
                step()
            score()

    simulate(1)
    before = reset_peak()
    for round in ("first", "second", "third"):  # the length is known from the second on
        yield {f"{round}_seconds": seconds(lambda: simulate(steps), ti.sync), "growth_bytes": peak_bytes() - before}
        tape = ti_adstack.report().to_dict()["tapes"][-1]
        yield {f"{round}_held_bytes": tape["peak_bytes"], f"{round}_passes": tape["replays"] / tape["launches"]}

    a, v = first[:: count // SAMPLED] + np.complex128(1e-30j), 0.0  # the imaginary part carries the derivative
    for _ in range(steps):
        v = v - DT * (np.sin(a) + 0.1 * v**3)
        a = a + DT * v
    yield verdict(relative_error([angle.grad.to_numpy()[:: count // SAMPLED]], [(a**2).imag * 1e30]))


def main():
    parser = output.argument_parser(__doc__, timeout=600)
    parser.add_argument("--count", type=int, default=500_000, help="pendulums, of 8 bytes each")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--memory-budget", default="256MB")
    options = parser.parse_args()
    case = {name: getattr(options, name) for name in ("arch", "count", "steps", "memory_budget")}
    result = {"peer": "ti_adstack", **case, **run_isolated("long_tape:measure", case, timeout=options.timeout)}
    figures = (
        ("held by the Tape, MB", "held_bytes", 1e6),
        ("extra forward passes", "passes", 1),
        ("whole Tape, s", "seconds", 1),
    )
    rounds = ("first", "second", "third")
    rows = [[name, *(output.cell(result, f"{r}_{key}", unit) for r in rounds)] for name, key, unit in figures]
    rows.append(["growth of the process, MB", "", "", output.cell(result, "growth_bytes", 1e6)])
    title = f"{options.steps} steps on {8 * options.count / 1e6:g} MB of state, in {options.memory_budget}"
    output.print_table(title, ["", *(f"{round} Tape" for round in rounds)], rows)
    output.finish(options, [result], ("steps",))
    return output.exit_status([result])


if __name__ == "__main__":
    sys.exit(main())
