"""Random expressions of every type, free of what Taichi leaves undefined.

An expression is known only to be an integer or a float. Its exact type follows from Taichi's promotion rules, which are
under test, so a cast is written wherever an operation is defined for some types only.
"""

import dataclasses

BITS = {"u1": 1, "i8": 8, "u8": 8, "i16": 16, "u16": 16, "i32": 32, "u32": 32, "i64": 64, "u64": 64}
INTEGERS = tuple(BITS)
NUMBERS = INTEGERS[1:]
# Stock has no min or max for 8 bits, and its floor division of them gives a boolean.
WIDE = INTEGERS[3:]
FLOATS = ("f32", "f64", "f16")
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
SIZE = 21  # of every field; not a multiple of any vector width


@dataclasses.dataclass
class Scope:
    """The locals in sight."""

    integers: list[str]
    floats: list[str]
    vectors: list[str]  # of three integers
    constants: list[str]  # integers that cannot be assigned

    def inner(self, *constants):
        return Scope([*self.integers], [*self.floats], [*self.vectors], [*self.constants, *constants])


class Expressions:
    def __init__(self, dice, fast_math):
        self.dice, self.fast_math = dice, fast_math
        # One f16 takes a kernel off the LLVM back end.
        self.float_types = FLOATS if dice.chance(10) else FLOATS[:2]

    def choose(self, *options):
        """Each option is a weight, and a function that makes the text."""
        return self.dice.weighted(*options)()

    def either_way(self, a, symbol, b):
        return f"({a} {symbol} {b})" if self.dice.chance(60) else f"({b} {symbol} {a})"

    def position(self, scope, count):
        return f"ti.i32(({self.integer(scope, 1)} & 1023) % {count})"

    def element(self, scope, name):
        return f"m.{name}[{'i' if self.dice.chance(75) else self.position(scope, SIZE)}]"

    def integer_leaf(self, scope):
        pick = self.dice.pick
        return self.choose(
            (8, lambda: self.element(scope, pick(INTEGERS))),
            (5, lambda: pick(scope.integers + scope.constants)),
            (2, lambda: f"{pick(scope.vectors)}.{pick('xyz')}" if scope.vectors else "i"),
        )

    def operand(self, scope, depth):
        """May be a literal, unlike `integer`, so that Python never does the arithmetic itself."""
        pick = self.dice.pick
        return self.choose(
            (7, lambda: self.integer(scope, depth)),
            (2, lambda: pick(("0", "1", "2", "3", "7", "64", "255", "(-1)", "(-5)", "65537", "2147483647", "True"))),
            (1, lambda: f"ti.{pick(NUMBERS)}({pick((0, 1, 2, 5, 127))})"),
        )

    def integer(self, scope, depth):
        if depth <= 0 or self.dice.chance(10):
            return self.integer_leaf(scope)
        pick = self.dice.pick

        def x():
            return self.integer(scope, depth - 1)

        def y():
            return self.operand(scope, depth - 1)

        def infix(*symbols):
            return self.either_way(x(), pick(symbols), y())

        def shift():
            type = pick(NUMBERS)
            count = str(self.dice.below(BITS[type])) if self.dice.chance(50) else f"({x()} & {BITS[type] - 1})"
            return pick(("({} << {})", "({} >> {})", "ti.bit_shr({}, {})")).format(f"ti.{type}({x()})", count)

        def division():
            type = pick(WIDE)
            divisor = pick(("1", "2", "7", "16", f"({x()} & 63) + 1", f"-2 - (ti.i32({x()}) & 63)"))
            if type[0] == "u":
                divisor = f"ti.abs(ti.i32({divisor}))"
            forms = ["({} // {})", "({} % {})", "ti.raw_div({}, {})"]
            if self.dice.chance(20):  # stock takes the operands of a remainder for signed ones
                return f"ti.raw_mod(ti.i32({x()}), ti.i32({divisor}))"
            return pick(forms).format(x(), f"ti.{type}({divisor})")

        def from_float():
            type = pick(NUMBERS)
            low = 0.0 if type[0] == "u" else -100.0
            return f"ti.{type}(ti.min(ti.max({self.float(scope, depth - 1)}, {low}), 120.0))"

        return self.choose(
            (10, lambda: infix("+", "-", "*")),
            (4, lambda: infix("&", "|", "^")),
            (4, lambda: self.condition(scope, depth)),
            (3, shift),
            (4, division),
            (5, lambda: f"ti.{pick(NUMBERS)}({x()})"),
            (1, lambda: f"ti.i8(ti.u1({x()}))"),  # stock skips the cast to u1 before one to u8
            (3, from_float),
            (2, lambda: f"({pick('-~')}{x()})"),
            (1, lambda: f"ti.abs(ti.{pick(('i32', 'i64'))}({x()}) | 1)"),
            (2, lambda: f"ti.{pick(('min', 'max'))}(ti.{pick(WIDE)}({x()}), {y()})"),
            (2, lambda: f"ti.select({self.condition(scope, depth - 1)}, {x()}, {y()})"),
            (2, lambda: f"({x()} if {self.condition(scope, depth - 1)} else {y()})"),
            (1, lambda: f"(ti.{pick(NUMBERS)}({x()}) ** {pick(('0', '2', '5', f'(ti.i32({x()}) & 7)'))})"),
            (1, lambda: f"ti.math.{pick(('popcnt', 'clz'))}(ti.{pick(NUMBERS)}({x()}))"),
            (1, lambda: f"ti.bit_cast(ti.i32({x()}), ti.u32)"),
            (3, lambda: self.from_vector(scope, depth - 1)),
        )

    def condition(self, scope, depth):
        def comparison(left, right):
            return f"({left(scope, depth - 1)} {self.dice.pick(COMPARISONS)} {right(scope, depth - 1)})"

        def logical():
            sides = (self.dice.pick((self.condition, self.integer))(scope, depth - 1) for _ in range(2))
            return f"({self.dice.pick((' and ', ' or ')).join(sides)})"

        if depth <= 0:
            return comparison(self.integer, self.operand)
        return self.choose(
            (5, lambda: comparison(self.integer, self.operand)),
            (4, lambda: comparison(self.float, self.float_operand)),
            (2, logical),
            (1, lambda: f"(not {self.integer(scope, depth - 1)})"),
        )

    def vector(self, scope, depth):
        pick = self.dice.pick

        def v():
            return self.vector(scope, depth - 1)

        def entries():
            return ", ".join(self.integer(scope, depth - 1) for _ in range(3))

        if depth <= 0:
            return pick([*scope.vectors, self.element(scope, "vectors")])
        return self.choose(
            (3, lambda: f"ti.Vector([{entries()}], ti.{pick(WIDE)})"),
            (4, lambda: f"({v()} {pick('+-*&^')} {pick((v, lambda: self.operand(scope, depth - 1)))()})"),
            (1, lambda: f"({v()} {pick(('//', '%'))} {pick((2, 3, 10))})"),
            (1, lambda: f"ti.cast({v()}, ti.{pick(WIDE)})"),
            (1, lambda: f"ti.select({v()} {pick(COMPARISONS)} {v()}, {v()}, {v()})"),
            (1, lambda: f"{v()}.{pick(('zyx', 'xxz', 'yzx'))}"),
            (1, lambda: f"{v()}.cross({v()})"),
            (1, lambda: f"({self.element(scope, 'matrices')}{pick(('', '.transpose()'))} @ {v()})"),
        )

    def from_vector(self, scope, depth):
        pick, vector = self.dice.pick, self.vector(scope, depth)
        return self.choose(
            (2, lambda: f"(~{vector})[{self.position(scope, 3)}]"),
            (2, lambda: f"{vector}.{pick(('sum', 'min', 'max', 'norm_sqr'))}()"),
            (1, lambda: f"({vector} > {self.operand(scope, 0)}).{pick(('any', 'all', 'sum'))}()"),
            (1, lambda: f"{vector}.dot({self.vector(scope, 0)})"),
            (1, lambda: f"{self.element(scope, 'matrices')}.{pick(('trace', 'determinant'))}()"),
        )

    def float_operand(self, scope, depth):
        literals = ("0.0", "1.0", "2.0", "0.1", "0.3", "(-1.0)", "(-0.7)", "3", "10", "0.5")
        return self.choose(
            (6, lambda: self.float(scope, depth)),
            (3, lambda: self.dice.pick(literals)),
            (1, lambda: f"ti.i8({self.integer(scope, depth)})"),
        )

    def settled(self, text):
        """Ends a chain of sums and products, which stock regroups under fast_math, and keeps it finite."""
        return f"ti.min(ti.max({text}, -200), 200)" if self.fast_math else text

    def float(self, scope, depth):
        pick = self.dice.pick
        if depth <= 0 or self.dice.chance(10):
            return self.choose(
                (3, lambda: self.element(scope, pick(self.float_types))), (2, lambda: pick(["s", *scope.floats]))
            )

        def x():
            return self.float(scope, depth - 1)

        def y():
            return self.float_operand(scope, depth - 1)

        def divisor():
            variable = f"ti.max(ti.abs({x()}), 0.125)" if self.fast_math else x()
            return pick(("0.1", "3", "(-0.7)", "30", variable, variable))

        def power():
            exponent = pick(
                ("0", "1", "2", "3", "2.0", "-1", "-2", "0.5", f"((ti.i32({self.integer(scope, 0)}) & 7) - 3)")
            )
            return f"{f'ti.max(ti.abs({x()}), 0.5)' if self.fast_math else x()} ** {exponent}"

        return self.choose(
            (8, lambda: self.settled(self.either_way(x(), pick("+-*"), y()))),
            (4, lambda: self.settled(f"({x()} {pick(('/', '/', '//', '%'))} {divisor()})")),
            (1, lambda: self.settled(f"({self.integer(scope, depth - 1)} / {pick((3, 10, 64))})")),
            (1, lambda: self.settled(f"({power()})")),
            (3, lambda: self.settled(f"ti.{pick(self.float_types[:2])}({self.integer(scope, depth - 1)})")),
            (2, lambda: f"ti.{pick(self.float_types)}({x()})"),
            (3, lambda: f"ti.{pick(('floor', 'ceil', 'round', 'abs'))}({x()})"),
            (1, lambda: f"(-{x()})"),
            (1, lambda: f"ti.sqrt({f'ti.abs({x()})' if self.fast_math else x()})"),
            # Neither Taichi nor IEEE says which of two zeros is the lesser.
            (2, lambda: f"ti.{pick(('min', 'max'))}({x()}, {pick(('0.25', '-1.5', 's'))})"),
            (2, lambda: f"ti.select({self.condition(scope, depth - 1)}, {x()}, {y()})"),
            (1, lambda: f"({x()} if {self.condition(scope, depth - 1)} else {y()})"),
        )
