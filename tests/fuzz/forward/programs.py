"""Random kernels with no data race, as the source of a module that defines `program(m)`; `m` holds the fields."""

import itertools
import random
import re

from ..generator.scope import Dice
from .expressions import INTEGERS, NUMBERS, SIZE, WIDE, Expressions, Scope

OUTPUTS = 24  # for each iteration, of integers and of floats
# Each has an element of its own in a field of totals, so that the order of the updates is immaterial.
SHARED_UPDATES = ("add", "min", "max", "and", "or", "xor")


def numbered_program(seed, number, fast_math):
    return _Statements(Dice(random.Random(f"{seed}/{number}").randrange), fast_math).module()


def _indented(lines):
    return ["    " + line for line in lines]


class _Statements(Expressions):
    def __init__(self, dice, fast_math):
        super().__init__(dice, fast_math)
        self.names, self.outputs = itertools.count(), itertools.cycle(range(OUTPUTS))

    def fresh(self, letter):
        return f"{letter}{next(self.names)}"

    def module(self):
        pick, scope = self.dice.pick, Scope([], [], [], ["n", "w"])
        # Outside the parallel loops, `i` is an ordinary local.
        prologue = [f"i = n + {self.dice.below(SIZE - 8)}", *self.block(scope, 0, self.dice.below(3), False)]
        shared = Scope([], [], [], [*scope.constants, *scope.integers])
        tally = f"tally = ti.{pick(NUMBERS[4:])}({self.integer(shared, 0)})"
        loops = [line for _ in range(pick((1, 1, 2))) for line in self.top_level_loop(shared)]
        returned = pick((*INTEGERS, "f32", "f64"))
        value = self.float(scope, 1) if returned[0] == "f" else f"tally + {self.integer(scope, 1)}"
        body = [*prologue, tally, *loops, f"return {value}"]
        kernel = ["@ti.kernel", f"def run(n: ti.i32, w: ti.u8, s: ti.f32) -> ti.{returned}:", *_indented(body)]
        lines = ["import taichi as ti", "", "", "def program(m):", *_indented([*kernel, "return run"])]
        return "\n".join([*lines, ""])

    def top_level_loop(self, shared):
        pick, index = self.dice.pick, self.fresh("p")
        heading, position = pick(
            (
                (f"{index} in m.i32", index),
                (f"{index} in range(n - 7, {SIZE} - n)", index),
                (f"{index} in m.shifted", f"{index} + 5"),
                (f"{index}, q in ti.ndrange((-1, 2), n)", f"({index} + 1) * 7 + q"),
                (f"{index} in ti.grouped(ti.ndrange(3, (2, 9)))", f"{index}.x * 7 + {index}.y - 2"),
            )
        )
        is_serial = self.dice.chance(20)
        scope = shared.inner("i")
        body = [*self.block(scope, 2, self.dice.between(4, 9), False), *self.shown(scope)]
        body.append(f"tally {'= tally * 31 +' if is_serial else '+='} {self.integer(scope, 1)}")
        # The loop has an `i` of its own, and a Taichi local cannot be declared again.
        body = [f"{index}_i = ti.i32({position})", *(_renamed(line, f"{index}_i") for line in body)]
        return ["ti.loop_config(serialize=True)"] * is_serial + [f"for {heading}:", *_indented(body)]

    def shown(self, scope):
        """Writes out the last few locals."""
        integers = [*scope.integers[-3:], *(f"{vector}.sum()" for vector in scope.vectors[-1:])]
        return [self.output("integers", name) for name in integers] + [
            self.output("floats", name) for name in scope.floats[-3:]
        ]

    def output(self, field, value):
        return f"m.{field}[i, {next(self.outputs)}] = {value}"

    def block(self, scope, depth, count, in_loop):
        return [line for _ in range(count) for line in self.statement(scope, depth, in_loop)]

    def statement(self, scope, depth, in_loop):
        def nested(inner, in_loop):
            return _indented(self.block(inner, depth - 1, self.dice.between(1, 3), in_loop))

        def branch():
            lines = [f"if {self.condition(scope, 2)}:", *nested(scope.inner(), in_loop)]
            return lines + (["else:", *nested(scope.inner(), in_loop)] if self.dice.chance(40) else [])

        def counted_loop():
            k, j = self.fresh("k"), self.fresh("j")
            start, end = (f"({self.integer(scope, 1)} & 7) - {less}" for less in (3, 1))
            heading, *indices = self.dice.pick(
                (
                    (f"{k} in range(ti.i32({start}), ti.i32({end}))", k),
                    (f"{k} in range({self.dice.pick((0, 1, 3, 19))})", k),
                    (f"{k}, {j} in ti.ndrange((-1, 1), n - 4)", k, j),
                )
            )
            return [f"for {heading}:", *nested(scope.inner(*indices), True)]

        def while_loop():
            k = self.fresh("k")
            heading = f"while {k} < {self.dice.between(1, 6)} and {self.condition(scope, 1)}:"
            return [f"{k} = 0", heading, f"    {k} += 1", *nested(scope.inner(k), True)]

        def leave():
            return [f"if {self.condition(scope, 1)}:", f"    {self.dice.pick(('break', 'continue'))}"]

        simple = [
            (5, lambda: [self.declaration(scope)]),
            (5, lambda: [self.assignment(scope)]),
            (4, lambda: [self.output("integers", self.integer(scope, 3))]),
            (2, lambda: [self.output("floats", self.float(scope, 3))]),
            (3, lambda: [self.atomic(scope)]),
        ]
        compound = [(3, branch), (2, counted_loop), (1, while_loop)] if depth > 0 else []
        return self.choose(*simple, *compound, *[(2, leave)] * in_loop)

    def declaration(self, scope):
        names, make = self.dice.weighted(
            (5, (scope.integers, self.integer)), (3, (scope.floats, self.float)), (2, (scope.vectors, self.vector))
        )
        value = make(scope, 2)
        names.append(self.fresh("v"))
        return f"{names[-1]} = {value}"

    def assignment(self, scope):
        pick = self.dice.pick
        if scope.floats and self.dice.chance(30):
            symbol = "=" if self.fast_math else pick(("=", "+=", "-=", "*="))
            return f"{pick(scope.floats)} {symbol} {self.float(scope, 2)}"
        symbol = pick(("=", "+=", "-=", "*=", "^=", "|="))
        if scope.vectors and self.dice.chance(35):
            if self.dice.chance(40):
                return f"{pick(scope.vectors)} {symbol} {self.vector(scope, 1)}"
            return f"{pick(scope.vectors)}[{self.position(scope, 3)}] {symbol} {self.operand(scope, 2)}"
        return (
            f"{pick(scope.integers)} {symbol} {self.operand(scope, 2)}" if scope.integers else self.declaration(scope)
        )

    def atomic(self, scope):
        pick = self.dice.pick
        type, operation = pick(WIDE), pick(SHARED_UPDATES)
        if self.dice.chance(40):
            total = f"m.total_{type}[{SHARED_UPDATES.index(operation)}]"
            return f"ti.atomic_{operation}({total}, {self.operand(scope, 2)})"
        if not self.fast_math and self.dice.chance(25):
            update = f"ti.atomic_{pick(('add', 'sub'))}(m.own_{pick(('f32', 'f64'))}[i], {self.float(scope, 1)})"
            return self.output("floats", update)
        update = f"ti.atomic_{pick((operation, 'sub'))}(m.own_{type}[i], {self.operand(scope, 2)})"
        return self.output("integers", update)


def _renamed(line, name):
    return re.sub(r"\bi\b", name, line)
