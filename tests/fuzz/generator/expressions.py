"""Random expressions, as source text. Each is defined for every input."""

from .scope import Int

# Dyadic, so arithmetic on constants alone is exact in any order.
CONSTANTS = ("0.5", "0.75", "-0.375", "1.125", "0.25", "-0.875")
THRESHOLDS = ("0.15625", "-0.28125", "0.59375", "-0.71875", "0.90625")

BOUNDED = ("ti.sin({0})", "ti.tanh({0})", "ti.cos({0})")
SMOOTH = (
    *BOUNDED,
    *["({0} * {1})"] * 4,
    "({0} + {1})",
    "({0} - {1})",
    "(-{0})",
    "({0} ** 2)",
    "ti.exp(ti.sin({0}))",
    "ti.log(1.5 + {0} ** 2)",
    "ti.sqrt(0.5 + {0} ** 2)",
    "({0} / (2.0 + ti.cos({1})))",
    "((1.5 + ti.sin({0})) ** ti.cos({1}))",
    "ti.atan2({0}, 1.5 + ti.sin({1}))",
)
KINKED = ("ti.min({0}, {1})", "ti.max({0}, {1})", "ti.abs({0} - 0.15625)", "(ti.floor({0} + 0.28125) * {1})")


def constant(scope):
    return f"({scope.dice.pick(CONSTANTS)})"


def integer(scope, gather=True):
    dice = scope.dice
    tables = [spec for spec in scope.readable() if spec.ints_below] if gather else []
    if tables and dice.chance(30):
        return Int(element(scope, tables[0], gather=False), 0, tables[0].ints_below - 1)
    if not scope.ints or dice.chance(8):
        value = dice.below(4)
        return Int(str(value), value, value)
    a = dice.pick(scope.ints + scope.ints[-2:] * 2)
    form = dice.weighted((7, "plain"), (2, "shift"), (1, "sum"), (1, "scale"), (1, "halve"))
    if form == "shift":
        step = dice.pick((1, -1, 2))
        return Int(f"({a} {'+' if step > 0 else '-'} {abs(step)})", a.low + step, a.high + step)
    if form == "sum":
        b = dice.pick(scope.ints)
        return Int(f"({a} + {b})", a.low + b.low, a.high + b.high)
    if form == "scale":
        return Int(f"(2 * {a})", 2 * a.low, 2 * a.high)
    if form == "halve":
        return Int(f"({a} // 2)", a.low // 2, a.high // 2)
    return a


def index(scope, size, gather=True):
    """An index in [0, size), left affine where its bounds allow."""
    dice = scope.dice
    if gather and scope.floats and dice.chance(3):
        return f"ti.cast(3.0 * {dice.pick(scope.floats)} + 0.28125, ti.i32) % {size}"
    value = integer(scope, gather)
    if value.low >= 0 and value.high < size:
        return value.text
    return f"ti.max(0, ti.min({value}, {size - 1}))" if dice.chance(25) else f"{value} % {size}"


def element(scope, spec, gather=True):
    owner = scope.access[spec.name].owner
    if owner and owner[0] == "I":
        return f"{spec.name}[I]"
    indices = [*owner, *(index(scope, size, gather) for size in spec.shape[len(owner) :])]
    return f"{spec.name}[{', '.join(indices) or None}]"


def scalar_element(scope, spec):
    return element(scope, spec) + (f"[{index(scope, spec.components)}]" if spec.components else "")


def load(scope):
    """A value that tends to change from trip to trip."""
    specs = [spec for spec in scope.readable() if not spec.ints_below and not spec.zeros]
    return scalar_element(scope, scope.dice.pick(specs)) if specs else scope.dice.pick(scope.floats)


def local_entry(scope):
    name = scope.dice.pick(scope.vectors + scope.matrices)
    return f"{name}[{index(scope, 3)}]" if name in scope.vectors else f"{name}[{index(scope, 3)}, {index(scope, 3)}]"


def leaf(scope):
    dice = scope.dice
    return dice.weighted(
        (8, lambda: load(scope)),
        (5, lambda: dice.pick(scope.floats + scope.carried)),
        (4 * bool(scope.vectors + scope.matrices), lambda: local_entry(scope)),
        (1, lambda: constant(scope)),
        (1, lambda: f"(0.125 * ti.cast({integer(scope)}, ti.f64))"),
    )()


def real(scope, depth=1):
    dice = scope.dice
    if depth == 0:
        return leaf(scope)

    def fill(template):
        return template.format(*(real(scope, dice.below(depth)) for _ in range(1 + ("{1}" in template))))

    return dice.weighted(
        (3, lambda: leaf(scope)),
        (12, lambda: fill(dice.pick(SMOOTH))),
        (2, lambda: fill(dice.pick(KINKED))),
        (1, lambda: fill(f"({{0}} if {condition(scope)} else {{1}})")),
        (1, lambda: fill(f"ti.select({condition(scope)}, {{0}}, {{1}})")),
        # At the top level, a loop in an inlined function would become a parallel one.
        (5 * bool(scope.funcs and scope.depth), lambda: call(scope)),
        (2 * bool(scope.vectors), lambda: vector_summary(scope)),
        (int("z" in scope.access), lambda: guarded_root(scope)),
    )()


def bounded(scope):
    return scope.dice.pick(BOUNDED).format(real(scope))


def call(scope):
    return f"{scope.dice.pick(scope.funcs)}({leaf(scope)}, {load(scope)}, {index(scope, 4)})"


def guarded_root(scope):
    """Where z is zero, the side that is not chosen has an infinite slope."""
    square = f"{element(scope, scope.arrays['z'], gather=False)} ** 2"
    return f"ti.select({square} > 0.015625, ti.sqrt({square}), {leaf(scope)})"


def vector(scope):
    dice = scope.dice
    fields = [spec for spec in scope.readable() if spec.components]
    return dice.weighted(
        (2, lambda: f"ti.Vector([{load(scope)}, {leaf(scope)}, {constant(scope)}])"),
        (4 * bool(fields), lambda: element(scope, fields[0])),
        (3 * bool(scope.vectors), lambda: f"({dice.pick(scope.vectors)} * ti.sin({leaf(scope)}))"),
        (5 * bool(scope.vectors and scope.matrices), lambda: f"({scope.matrices[-1]} @ {scope.vectors[-1]} * 0.5)"),
    )()


def vector_summary(scope):
    name = scope.dice.pick(scope.vectors)
    return scope.dice.pick((f"{name}.sum()", f"{name}.norm(0.25)", f"{name}.dot({scope.vectors[0]})"))


def condition(scope, compound=True):
    dice = scope.dice
    if compound and dice.chance(20):
        return f"({condition(scope, False)} {dice.pick(('and', 'or', 'and not'))} {condition(scope, False)})"
    order = dice.pick(("<", ">", "<=", ">="))
    return dice.weighted(
        (5, lambda: f"{leaf(scope)} {order} {dice.pick(THRESHOLDS)}"),
        (1, lambda: f"{load(scope)} {order} {leaf(scope)} + 0.15625"),
        (2, lambda: f"{integer(scope)} % {dice.between(2, 3)} {dice.pick(('==', '!='))} 0"),
        (1, lambda: f"{integer(scope)} {order} {integer(scope)}"),
    )()
