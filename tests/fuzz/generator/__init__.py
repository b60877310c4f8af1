"""Random programs, as the source of case files.

A program has one of these flavours:

    plain     dense fields and ndarrays, with writes of constants from Python
    dense     the same, with floats that pass through Python, templates that may alias, and frozen functions
    arrays    as dense, but most memory is in ndarrays, numpy arrays and tensors
    sparse    as dense, but most memory is in sparse fields
    nested    a Tape or a `kernel.grad()` inside the Tape
"""

import importlib.util
import random

from ..case import ARGUMENTS, SPARSE, ArraySpec
from .kernels import func, kernel, mentioned
from .nesting import nested_step, scorer
from .scope import Dice
from .statements import indent
from .steps import StepWriter

# Lengths around the vector widths, each with the row length of its 2D arrays. Few shapes keep the pool small.
SHAPES = ((3, 40), (1, 40), (7, 17), (8, 40), (9, 5), (15, 16), (17, 33), (33, 8), (65, 9))
SPARSE_SHAPES = ((8, 16), (20, 8))
NESTED_SHAPES = ((3, 40), (9, 5), (17, 4))
SIBLINGS = 5  # Programs in a row with the same kernels, since compiling is most of the cost.
_TENSOR = "tensor" if importlib.util.find_spec("torch") else "ndarray"


def numbered_program(seed, number, flavour="plain", is_long=False):
    """Any program of a campaign can be made on its own. A long one gives a Tape on a small budget much to replay."""
    family = number if flavour == "plain" else number // SIBLINGS
    dice, own_dice = (Dice(random.Random(f"{flavour}/{seed}/{key}").randrange) for key in (family, [number]))
    return _program(dice, own_dice, flavour, is_long)


def _declarations(dice, size, width):
    line = {"shape": (size,)}
    optional = (
        (50, "m", {"shape": (size, width)}),
        (30, "v", {**line, "components": 3}),
        (30, "p", {**line, "held": "ndarray"}),
        (15, "q", {"shape": (size, width), "held": "ndarray"}),
        (20, "g", {"shape": (4,)}),
        (20, "c", {**line, "grad": False}),
        (35, "z", {**line, "zeros": True}),
        (45, "k", {**line, "grad": False, "ints_below": size}),
    )
    chosen = {name: keywords for percent, name, keywords in optional if dice.chance(percent)}
    return {"loss": {"shape": ()}, "a": dict(line), "b": dict(line), **chosen}


def _rehouse(dice, declarations, flavour):
    """Most arrays of one program are held alike, so that one can be passed for another."""
    kinds = {"arrays": ("ndarray", _TENSOR), "sparse": SPARSE}.get(flavour)
    usual = kinds and dice.pick(kinds)
    for name, keywords in declarations.items():
        if flavour == "nested":
            keywords["seeded"] = False  # An inner derivative would take the seeds for its own.
        elif flavour == "arrays" and name in "ck":
            keywords["held"] = dice.pick(("numpy", "numpy", *kinds))
        elif flavour == "arrays" and name != "loss" and dice.chance(85):
            keywords["held"] = usual if dice.chance(80) else dice.pick(kinds)
        elif flavour == "sparse" and name in "abmv" and dice.chance(75):
            keywords["held"] = usual if dice.chance(70) else dice.pick((*kinds, "dynamic"))


def _program(dice, own_dice, flavour, is_long):
    """`dice` picks what siblings share, and `own_dice` the rest."""
    size, width = dice.pick({"sparse": SPARSE_SHAPES, "nested": NESTED_SHAPES}.get(flavour, SHAPES))
    declarations = _declarations(dice, size, width)
    is_nested, is_plain = flavour == "nested", flavour == "plain"
    if is_nested:
        declarations["energy"] = {"shape": ()}
    _rehouse(dice, declarations, flavour)
    arrays = {name: ArraySpec(name, **keywords) for name, keywords in declarations.items()}
    templates = "ab" if not is_plain and dice.chance(25) else ""
    passed = [name for name, spec in arrays.items() if spec.held in ARGUMENTS or name in templates]
    may_return = not (is_plain or is_nested) and dice.chance(25)

    funcs = {"f": func(dice, "f")} if dice.chance(25) else {}
    count = dice.weighted((8, 1), (9, 2), (0 if is_nested else 3, 3))
    shares = (dice.between(2, 4), dice.between(1, 2), 1)[:count] if count > 1 else (dice.between(2, 6 - 2 * is_nested),)
    visible = {name: spec for name, spec in arrays.items() if not (is_nested and name == "loss")}
    kernels = [
        kernel(dice, f"kernel{number}", visible, passed, tuple(funcs), size, share, may_return)
        for number, share in enumerate(shares)
    ]
    body = [line for made in kernels for line in (*made.lines, "")]
    used = {name: arrays[name] for name in mentioned(arrays, ["loss a b energy", *body])}
    dice, may_freeze = own_dice, not (is_plain or any(made.returns for made in kernels))
    frozen = dice.weighted((6, None), (3, "step"), (1, "tape")) if may_freeze else None
    reads = not (is_plain or is_nested or frozen) and dice.chance(50)
    writer = StepWriter(dice, used, size, is_frozen=bool(frozen), reads=reads, is_long=is_long)
    helpers, step = nested_step(writer, kernels) if is_nested else ([], writer.step(kernels))
    for name in writer.deactivated:
        declarations[name]["seeded"] = False  # The seed would go with the cell.
    if flavour == "sparse" and dice.chance(50):
        helpers, call = scorer("score", "loss", used)
        step.append(call)
    body += [*helpers, "def step(detour):", *indent(step), "", "return step"]
    for name in mentioned(funcs, body):
        body = [*funcs[name], "", *body]
    names = mentioned(arrays, ["loss", *body])
    lines = [
        "import taichi as ti",
        "",
        f"SEED = {dice.below(1000)}",
        *[f"FROZEN = {frozen!r}"] * bool(frozen),
        "ARRAYS = {",
        *indent(f"{name!r}: {declarations[name]}," for name in names),
        "}",
        "",
        "",
        f"def program({', '.join(names)}):",
        *indent(body),
    ]
    return "".join(line.rstrip() + "\n" for line in lines)
