"""The kinds of random program, each with its check."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from . import generator, gradients, higher, last_bits
from .between import comparison as between
from .between import programs as between_programs
from .forward import comparison as forward
from .forward import programs as forward_programs
from .settings import ROTATION, STOCK


@dataclass(frozen=True)
class Mode:
    program: Callable  # (seed, number, setting) -> source
    check: Callable  # (path, setting, and what `on_stock` gave) -> Outcome
    settings: tuple  # Programs take them in turn.
    share: int  # of a mixed campaign, in per cent
    lifetime: int = 500  # checks that one process can stand
    streak: int = 1  # programs in a row with one setting, where a change is costly
    on_stock: Callable | None = None  # (path, setting) -> what to compare with. It runs in a process of its own.
    simplifies: bool = True  # Whether shrinking may replace an expression by a part of it.

    def knows(self, setting):
        return setting in self.settings or (setting == STOCK and self.check is gradients.check)

    def setting_of(self, seed, number):
        """Short runs with different seeds begin at different settings."""
        return self.settings[(7 * seed + number // self.streak) % len(self.settings)]


def _generated(flavour, seed, number, setting):
    return generator.numbered_program(seed, number, flavour, is_long="budget" in setting)


def _of_gradients(flavour, share):
    return Mode(functools.partial(_generated, flavour), gradients.check, ROTATION, share, streak=generator.SIBLINGS)


MODES = {
    "dense": _of_gradients("dense", 25),
    "arrays": _of_gradients("arrays", 22),
    "sparse": _of_gradients("sparse", 27),
    "nested": _of_gradients("nested", 10),
    # Tangents take new fields, and a Taichi program has room for 512 trees.
    "higher": Mode(functools.partial(_generated, "plain"), higher.check, ROTATION, share=3, lifetime=40),
    "between": Mode(
        lambda seed, number, _: between_programs.numbered_program(seed, number),
        between.check,
        tuple(between.OPTIONS),
        share=10,
        streak=50,
        on_stock=between.on_stock,
        simplifies=False,
    ),
    "forward": Mode(
        lambda seed, number, config: forward_programs.numbered_program(seed, number, forward.uses_fast_math(config)),
        forward.check,
        tuple(forward.CONFIGS),
        share=2,
        streak=25,
        on_stock=forward.on_stock,
        simplifies=False,  # A simpler expression could lose what keeps it defined.
    ),
    "last-bits": Mode(
        lambda seed, number, _: last_bits.numbered_program(seed, number), last_bits.check, last_bits.RUNS, share=1
    ),
}
