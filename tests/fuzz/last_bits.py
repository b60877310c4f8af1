"""Checks that the backward pass recomputes the very bits of the forward pass. Exits with 1 if any program fails.

A random simulation in place picks weights by the last bits of its values, through an index or a branch, and adds them
to the loss. They are random whole numbers, so the loss is exactly their product with their gradient only if both passes
picked the same.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import taichi as ti

import ti_adstack

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # This script sits inside its own package.

from fuzz.case import import_case
from fuzz.settings import ARCH, SETTINGS

ROWS, COLUMNS, SITES, STEPS = 150, 100, 4, 24
_BUDGET_IN_STATES = 9  # fewer than the steps, so that there are replays
_REFUSED = "refused: "

_HEAD = """import taichi as ti


def program(x, a, grid, total, w, loss, bits, steps):
    @ti.func
    def zero_with_the_gradient_of(value):
        return value - ti.bit_cast(ti.bit_cast(value, bits), float)

    @ti.func
    def by_index(t, site, i, value):
        loss[None] += w[t, site, i, ti.cast(ti.bit_cast(value, bits) & 3, ti.i32)] + zero_with_the_gradient_of(value)

    @ti.func
    def by_branch(t, site, i, value):
        if ti.bit_cast(value, bits) & 1:
            loss[None] += w[t, site, i, 1] + zero_with_the_gradient_of(value)
        else:
            loss[None] += w[t, site, i, 0]
"""
_TAIL = """
    @ti.kernel
    def spread():
        total[None] = 0
        for k in grid:
            grid[k] = 0
        for i in range({rows}):
            total[None] += x[i]
            for k in ti.static(range(2)):
                grid[int(abs(x[i]) * 40) % 7 + k] += x[i] * (k + 0.3)

    @ti.kernel
    def advance():
        for i in range({rows}):
            x[i] = ti.sin(x[i] + 0.01 * total[None] + 0.1 * grid[i % 8])

    for t in range(steps):
        pick(t, {columns})
        spread()
        advance()
"""
_FUNCTIONS = (
    *(f"ti.{name}({{0}})" for name in ("sin", "cos", "tanh")),
    "ti.exp(-abs({0}))",
    "ti.log(1 + abs({0}))",
    "ti.sqrt(0.1 + abs({0}))",
    "ti.tan(ti.sin({0}))",
    "ti.asin(0.9 * ti.sin({0}))",
    "ti.acos(0.9 * ti.cos({0}))",
    "ti.atan2({0}, 0.7)",
    "ti.atan2({0}, {1})",
    "(0.1 + abs({0})) ** 0.37",
    "1.7 ** ti.sin({0})",
    "({0}) ** 3",
    "{0} / 0.3",
    "{0} / (1.5 + ti.sin({1}))",
    "({0} * {1} + 0.3)",
    "({0} + {1} - 0.1)",
    "({0} * 0.7 * {1})",
)


class _Writer:
    def __init__(self, rng):
        self.rng, self.rows, self.columns = rng, rng.choice([1, 3, 19, 64, ROWS]), rng.choice([5, 32, 45, COLUMNS])

    def expression(self, leaves, depth=2):
        if depth == 0 or self.rng.random() < 0.2:
            return self.rng.choice(leaves)
        return self.rng.choice(_FUNCTIONS).format(*(self.expression(leaves, depth - 1) for _ in range(2)))

    def pick(self, site, value, row="i"):
        return f"{self.rng.choice(['by_index', 'by_branch'])}(t, {site}, {row}, {value})"

    def inner_loop(self, site, outer):
        rng, s = self.rng, f"s{site}"
        trips = rng.choice([self.columns, self.columns, "m", f"m - i % {self.columns}"])
        element = rng.choice(["a[i, j]", "a[i, j]", f"a[j, i % {COLUMNS}]", "x[j]", f"a[i, j * 7 % {COLUMNS}]"])
        term = f"{element} * {self.expression([element, *outer], 1)}"
        body = rng.choice(
            [
                *[[f"{s} += {term}"]] * 3,
                [f"{s} -= {term}", f"{s} += 0.3 * {element}"],
                [f"{s} += {term}", self.pick(site, s)],
                [f"{s} += {term}", self.pick(site, term)],
                [f"{s} += {term}", f"if {s} > 9:", "    break"],
                [f"if {element} > 0:", f"    {s} += {term}"],
                [f"{s} = 0.9 * ti.sin({s}) + {term}", self.pick(site, s)],
                [f"{s} *= 1 + 0.01 * ti.sin({term})"],
                ["for k in range(33):", f"    {s} += {term} * x[k]"],
            ]
        )
        return [
            f"{s} = {rng.choice(['0.0', *outer])}",
            f"for j in range({trips}):",
            *_indented(body),
            self.pick(site, s),
        ]

    def source(self):
        rng, outer, top = self.rng, ["x[i]", "a[i, 3]"], []
        if rng.random() < 0.5:
            order = ["ti.loop_config(serialize=True)"] * (rng.random() < 0.3)
            term = f"a[i, j] * {self.expression(['x[i]', 'a[i, j]'], 1)}"
            top = ["whole = 0.0", *order, f"for i, j in ti.ndrange({self.rows}, m):", f"    whole += {term}"]
            top.append(self.pick(3, "whole", row=0))
            outer.append("whole")
        body = [self.pick(0, self.expression(outer, 3))]
        for site in range(1, rng.randint(2, 3)):
            body += self.inner_loop(site, outer)
            outer = [*outer, f"ti.sin(s{site})"]
        kernel = ["@ti.kernel", "def pick(t: ti.i32, m: ti.i32):"]
        kernel += _indented([*top, f"for i in range({self.rows}):", *_indented(body)])
        return "\n".join([_HEAD, *_indented(kernel), _TAIL.format(rows=self.rows, columns=self.columns)])


def _indented(lines):
    return [f"    {line}" for line in lines]


class Checker:
    """Calls `ti.init`, and is valid until the next one."""

    def __init__(self, dtype, folder):
        ti.init(getattr(ti, ARCH), enable_fallback=False, offline_cache=False, default_fp=dtype, cpu_max_num_threads=3)
        self.folder, self.bits, self.size = folder, *((ti.i32, 4) if dtype == ti.f32 else (ti.i64, 8))
        shapes = {"x": ROWS, "a": (ROWS, COLUMNS), "grid": 8, "total": (), "w": (STEPS, SITES, ROWS, 4)}
        self.fields = {name: ti.field(dtype, shape, needs_grad=True) for name, shape in shapes.items()}
        self.fields["loss"] = ti.field(ti.f64, (), needs_grad=True)

    def failure(self, seed, setting_name):
        """What is wrong with one program under one setting, if anything."""
        setting, fields, rng = SETTINGS[setting_name], self.fields, np.random.default_rng(seed)
        path = self.folder / f"last_bits_{seed}.py"
        path.write_text(_Writer(random.Random(seed)).source())
        for name in ("x", "a"):
            fields[name].from_numpy(rng.uniform(-1, 1, fields[name].shape).astype(f"f{self.size}"))
        weights = rng.integers(0, 1000, fields["w"].shape)
        fields["w"].from_numpy(weights.astype(f"f{self.size}"))
        ti_adstack.install(**setting.options(budget=_BUDGET_IN_STATES * ROWS * self.size))
        try:
            with setting.applied(), ti.ad.Tape(fields["loss"]):
                import_case(path).program(**fields, bits=self.bits, steps=STEPS if setting.tight_budget else 2)
        except ti_adstack.AdstackError as error:
            if setting.may_refuse:
                return f"{_REFUSED}{error}"
            raise
        finally:
            ti_adstack.uninstall()
        forward, backward = fields["loss"][None], (weights * fields["w"].grad.to_numpy()).sum()
        return None if forward == backward else f"the weights picked add up to {forward}, and then to {backward}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="taken in turn")
    parser.add_argument("--dtype", choices=["f32", "f64"], default="f32")
    arguments = parser.parse_args()
    outcomes = []
    with tempfile.TemporaryDirectory() as folder:
        checker = Checker(getattr(ti, arguments.dtype), Path(folder))
        for seed in range(arguments.seed, arguments.seed + arguments.count):
            setting = arguments.settings[seed % len(arguments.settings)]
            outcomes.append(checker.failure(seed, setting))
            if outcomes[-1]:
                print(f"seed {seed}, {setting}: {outcomes[-1]}", flush=True)
    passed, refused = outcomes.count(None), sum(str(outcome).startswith(_REFUSED) for outcome in outcomes)
    print(f"{passed} passed, {refused} refused, {len(outcomes) - passed - refused} failed")
    return int(passed + refused < len(outcomes))


if __name__ == "__main__":
    sys.exit(main())
