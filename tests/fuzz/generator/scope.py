"""What a point in a program may use. The rules that keep programs in bounds and free of races rest on this."""

import itertools
from dataclasses import dataclass, field, replace

ATOMIC_MODES = ("add", "min", "max", "mul")


class Dice:
    """Every random choice goes through `below(n)`, of a seeded generator."""

    def __init__(self, below):
        self.below = below
        self._serial = itertools.count()

    def pick(self, options):
        return options[self.below(len(options))]

    def between(self, low, high):
        return low + self.below(high - low + 1)

    def chance(self, percent):
        return self.below(100) >= 100 - percent

    def weighted(self, *options):
        """Picks from (weight, option) pairs. A weight of zero rules its option out."""
        return self.pick([option for weight, option in options for _ in range(weight)])

    def name(self, prefix):
        return f"{prefix}{next(self._serial)}"


@dataclass(frozen=True)
class Int:
    """An integer expression, with inclusive bounds on its value."""

    text: str
    low: int
    high: int

    def __str__(self):
        return self.text


@dataclass(frozen=True)
class Access:
    """How one loop uses an array: "read", "own", "free" (in serial code) or one of ATOMIC_MODES."""

    mode: str
    owner: tuple = ()  # Under "own", the leading indices of this iteration's elements.


@dataclass(frozen=True)
class Scope:
    dice: Dice
    arrays: dict  # name -> ArraySpec
    access: dict  # name -> Access
    funcs: tuple = ()
    ints: tuple = ()  # Innermost last.
    floats: tuple = ()
    vectors: tuple = ()
    matrices: tuple = ()
    carried: tuple = ()  # The floats that may be assigned.
    counters: tuple = ()  # The ints that may be assigned.
    reductions: dict = field(default_factory=dict)  # top-level local -> atomic mode
    trips_left: int = 1200  # Bounds the product of the trip counts of further loops.
    depth: int = 0
    can_break: bool = False
    can_continue: bool = False

    def but(self, **changes):
        return replace(self, **changes)

    def plus(self, **additions):
        return replace(self, **{key: (*getattr(self, key), item) for key, item in additions.items()})

    def inside_loop(self, trips, *indices, can_break=True):
        return self.but(
            ints=self.ints + indices,
            trips_left=max(1, self.trips_left // max(1, trips)),
            depth=self.depth + 1,
            can_break=can_break,
            can_continue=True,
        )

    def arrays_in(self, *modes):
        return [self.arrays[name] for name, access in self.access.items() if access.mode in modes]

    def readable(self):
        return self.arrays_in("read", "own", "free")
