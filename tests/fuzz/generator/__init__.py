"""Random programs, as the source of case files."""

import random

from hypothesis import strategies

from ..case import ArraySpec
from .kernels import func, kernel, mentioned
from .scope import Dice
from .statements import indent

# Lengths around the vector widths, each with the row length of its 2D arrays. Few shapes keep the pool small.
SHAPES = ((3, 40), (1, 40), (7, 17), (8, 40), (9, 5), (15, 16), (17, 33), (33, 8), (65, 9))


@strategies.composite
def programs(draw):
    return _program(Dice(lambda n: draw(strategies.integers(0, n - 1))))


def numbered_program(seed, number):
    """The same distribution of choices without hypothesis, so any program of a campaign can be made on its own."""
    return _program(Dice(random.Random(f"{seed}/{number}").randrange))


def _declarations(dice, size, width):
    line = {"shape": (size,)}
    optional = (
        (50, "m", {"shape": (size, width)}),
        (30, "v", {**line, "components": 3}),
        (30, "p", {**line, "ndarray": True}),
        (15, "q", {"shape": (size, width), "ndarray": True}),
        (20, "g", {"shape": (4,)}),
        (20, "c", {**line, "grad": False}),
        (35, "z", {**line, "zeros": True}),
        (45, "k", {**line, "grad": False, "ints_below": size}),
    )
    chosen = {name: keywords for percent, name, keywords in optional if dice.chance(percent)}
    return {"loss": {"shape": ()}, "a": line, "b": line, **chosen}


def _python_write(dice, arrays, used, covered):
    """`x[i] = v` goes only to an array that earlier launches touched everywhere or nowhere."""
    specs = [spec for spec in arrays.values() if spec.name not in ("loss", "z")]
    scalars = [spec for spec in specs if not spec.components]
    choices = [spec for spec in scalars if spec.name in covered] * 4 + [s for s in scalars if s.name not in used]
    if choices and dice.chance(65):
        spec = dice.pick(choices)
        index = ", ".join(str(dice.below(extent)) for extent in spec.shape)
        return f"{spec.name}[{index}] = {0 if spec.ints_below else 0.4375}"
    spec = dice.pick(specs)
    used.add(spec.name)
    covered.add(spec.name)
    return f"{spec.name}.fill({0 if spec.ints_below else 0.6875})"


def _launches(dice, kernels, arrays, size):
    order = kernels + [dice.pick(kernels) for _ in range(dice.pick((0, 0, 1, 1, 2, 3)))]
    lines, used, covered = [], set(), set()
    for launched in order[:4]:
        if dice.chance(25 if lines else 5):
            lines.append(_python_write(dice, arrays, used, covered))
        n = dice.pick((size, size, size // 2, min(size, 2), size - 1, dice.below(size + 1)))
        arguments = [str(n), dice.pick(("0.3125", "-0.5625", "1.0625")), *launched.ndarrays]
        lines.append(f"{launched.name}({', '.join(arguments)})")
        used.update(mentioned(arrays, launched.lines))
        covered |= launched.covered
    if len(order) == 1 and dice.chance(30):
        # A longer run of steps gives a Tape on a small budget something to replay.
        lines[-1:] = [f"for _ in range({dice.between(4, 8)}):", "    " + lines[-1]]
    return lines


def _program(dice):
    size, width = dice.pick(SHAPES)
    declarations = _declarations(dice, size, width)
    arrays = {name: ArraySpec(name, **keywords) for name, keywords in declarations.items()}
    funcs = {"f": func(dice, "f")} if dice.chance(25) else {}
    count = dice.weighted((11, 1), (7, 2), (2, 3))
    kernels = [
        kernel(dice, f"kernel{number}", arrays, tuple(funcs), size, dice.between(2, 6) if count == 1 else share)
        for number, share in enumerate((dice.between(2, 4), dice.between(1, 2), 1)[:count])
    ]
    body = [line for made in kernels for line in (*made.lines, "")] + _launches(dice, kernels, arrays, size)
    for name in mentioned(funcs, body):
        body = [*funcs[name], "", *body]
    names = mentioned(arrays, ["loss", *body])
    lines = [
        "# ruff: noqa",
        "import taichi as ti",
        "",
        f"SEED = {dice.below(1000)}",
        "ARRAYS = {",
        *indent(f"{name!r}: {declarations[name]}," for name in names),
        "}",
        "",
        "",
        f"def program({', '.join(names)}):",
        *indent(body),
    ]
    return "".join(line.rstrip() + "\n" for line in lines)
