"""Checks that the backward pass recomputes the very bits of the forward pass.

A random simulation in place picks weights by the last bits of its values, through an index or a branch, and adds them
to the loss. They are random whole numbers, so the loss is exactly their product with their gradient only if both passes
picked the same.
"""

import functools
import random
import zlib

import numpy as np
import taichi as ti

import ti_adstack

from .case import import_case
from .outcome import Outcome, raised
from .settings import ARCH, SETTINGS

# The promise does not hold where Taichi runs the forward pass.
RUNS = tuple(f"{dtype}/{name}" for dtype in ("f32", "f64") for name, s in SETTINGS.items() if s.forward == "auto")
ROWS, COLUMNS, SITES, STEPS = 150, 100, 4, 24
_BUDGET_IN_STATES = 9  # fewer than the steps, so that there are replays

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


def numbered_program(seed, number):
    return _Writer(random.Random(f"{seed}/{number}")).source()


@functools.lru_cache(maxsize=1)
def fields_of(dtype):
    """Calls `ti.init`."""
    ti.init(getattr(ti, ARCH), enable_fallback=False, offline_cache=False, default_fp=dtype, cpu_max_num_threads=3)
    shapes = {"x": ROWS, "a": (ROWS, COLUMNS), "grid": 8, "total": (), "w": (STEPS, SITES, ROWS, 4)}
    fields = {name: ti.field(dtype, shape, needs_grad=True) for name, shape in shapes.items()}
    return {**fields, "loss": ti.field(ti.f64, (), needs_grad=True)}


def check(path, run):
    dtype, setting_name = run.split("/")
    bits, size = (ti.i32, 4) if dtype == "f32" else (ti.i64, 8)
    setting, fields = SETTINGS[setting_name], fields_of(getattr(ti, dtype))
    rng = np.random.default_rng(zlib.crc32(path.read_bytes()))
    for name in ("x", "a"):
        fields[name].from_numpy(rng.uniform(-1, 1, fields[name].shape).astype(f"f{size}"))
    weights = rng.integers(0, 1000, fields["w"].shape)
    fields["w"].from_numpy(weights.astype(f"f{size}"))
    try:
        with setting.installed(budget=_BUDGET_IN_STATES * ROWS * size), ti.ad.Tape(fields["loss"]):
            import_case(path).program(**fields, bits=bits, steps=STEPS if setting.tight_budget else 2)
    except ti_adstack.AdstackError as error:
        return raised("refused" if setting.excuses(error) else "failed", error)
    forward, backward = fields["loss"][None], (weights * fields["w"].grad.to_numpy()).sum()
    if forward != backward:
        return Outcome("failed", "other bits", f"the weights picked add up to {forward}, and then to {backward}")
    return Outcome("passed")
