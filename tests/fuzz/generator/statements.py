"""Random statements in sequential code, as lists of lines."""

from . import expressions as ex
from .scope import ATOMIC_MODES, Int

DEEPEST = 4
ATOMICS = {
    "add": ("{target} += {value}", "{target} -= {value}"),
    "min": ("ti.atomic_min({target}, {value})",),
    "max": ("ti.atomic_max({target}, {value})",),
    "mul": ("ti.atomic_mul({target}, 1.0 + 0.25 * ti.sin({value}))",),
}
STORES = (
    "{target} = {value}",
    "{target} = {value}",
    "{target} *= ti.cos({value})",
    "{target} /= 1.5 + 0.5 * ti.sin({value})",
    "{target} = ti.sin({target} + {value})",
    "{target} = 0.5 * {target} + {value}",
    "{target} = ti.min(ti.max({target} + {value}, -0.625), 0.8125)",
)


def indent(lines):
    return ["    " + line for line in lines]


def block(scope, size, declarations=0):
    """About `size` statements. The locals declared here are used at the end, so little of the code is dead."""
    dice, outer = scope.dice, scope
    lines, results = [], []
    for _ in range(declarations):
        line, result, scope = declare(scope)
        lines.append(line)
        results.append(result)
    while size > 0:
        share = dice.between(1, size) if dice.chance(40) else size
        if share > 1 and scope.depth < DEEPEST:
            lines += dice.weighted((6, for_loop), (2, while_loop), (2, branch))(scope, share - 1)
        else:
            share = 1
            lines += simple(scope)
        size -= share
        if scope.can_continue and dice.chance(12):
            jump = "break" if scope.can_break and dice.chance(55) else "continue"
            lines += [f"if {ex.condition(scope)}:", f"    {jump}"]
    if results:
        total = " + ".join(results)
        lines.append(f"{dice.pick(outer.carried)} += ti.sin({total})" if outer.carried else write(scope, total))
    return lines


def nested_block(scope, size):
    return indent(block(scope, size, declarations=int(scope.dice.chance(20))))


def declare(scope):
    """Returns the line, a float that depends on the new local, and the scope that holds it."""
    dice = scope.dice
    kind = dice.weighted((5, "s"), (2, "u"), (4 if scope.vectors else 1, "M"), (2, "e")) if scope.carried else "s"
    name = dice.name(kind)
    if kind == "u":
        return f"{name} = {ex.vector(scope)}", f"{name}.norm(0.25)", scope.plus(vectors=name)
    if kind == "M":
        rows = f"[{ex.load(scope)}, 0.5, 0.0], [0.25, {ex.leaf(scope)}, -0.5], [0.0, 0.75, 0.125]"
        return f"{name} = ti.Matrix([{rows}])", f"{name}.sum()", scope.plus(matrices=name)
    if kind == "e":
        inner = scope.plus(counters=name, ints=Int(name, -(10**6), 10**6))
        # Never a constant: stock Taichi folds `%` of a negative constant wrongly.
        return f"{name} = {ex.integer(scope)} - n", ex.load(inner), inner
    value = ex.real(scope) if dice.chance(65) else dice.pick(("0.0", "1.0"))
    return f"{name} = {value}", name, scope.plus(floats=name, carried=name)


def simple(scope):
    return scope.dice.weighted(
        (6 * bool(scope.carried), carried_update),
        (3 * bool(scope.access), lambda scope: [write(scope)]),
        (6 * bool(scope.vectors + scope.matrices), matrix_update),
        (6 * bool(scope.counters), counter_update),
        (3 * bool(scope.reductions), reduction),
        (int(any(spec.ints_below for spec in scope.arrays_in("own", "free"))), index_store),
        (8 * bool(_lists(scope)), append),
    )(scope)


def carried_update(scope):
    dice = scope.dice
    s = dice.pick(scope.carried)
    others = [name for name in scope.carried if name != s]
    # Without the carried values, an update stays a plain reduction or a linear recurrence.
    plain = scope.but(floats=tuple(name for name in scope.floats if name not in scope.carried), carried=())

    def running_best():
        candidate = dice.name("x")
        return [f"{candidate} = {ex.load(plain)}", f"if {candidate} {dice.pick('><')} {s}:", f"    {s} = {candidate}"]

    def swap():
        t = dice.pick(others)
        return [f"{s}, {t} = {t}, " + dice.pick((s, f"0.5 * ({s} + {t})", f"ti.sin({s}) * {ex.load(scope)}"))]

    return dice.weighted(
        (4, lambda: [f"{s} {dice.pick(('+=', '-='))} {ex.real(plain, 2)}"]),
        (2, lambda: [f"{s} *= {ex.load(plain)}"]),
        (3 * ("z" in scope.access), lambda: [f"{s} *= {ex.element(plain, scope.arrays['z'])}"]),
        (2, lambda: [f"{s} = ti.{dice.pick(('min', 'max'))}({s}, {ex.load(plain)})"]),
        (2, running_best),
        (2, lambda: [f"{s} += {dice.pick((ex.constant(scope), plain.floats[0]))}"]),
        (2, lambda: [f"{s} = {ex.constant(scope)} * {s} + {ex.real(plain)}"]),
        (2, lambda: [f"{s} = {ex.bounded(plain)} * {s} + {ex.leaf(plain)}"]),
        (4, lambda: [f"{s} = {dice.pick(ex.BOUNDED).format(f'{s} * {ex.leaf(scope)}')} + {ex.load(scope)}"]),
        (2, lambda: [f"{s} += 0.25 * {ex.bounded(scope)}"]),
        (1, lambda: [f"{s} = {ex.real(scope, 2)}"]),
        (5 * bool(others), swap),
    )()


def matrix_update(scope):
    dice = scope.dice
    if scope.vectors and dice.chance(40):
        name = dice.pick(scope.vectors)
        return [dice.pick((f"{name} = ", f"{name} += 0.125 * ")) + ex.vector(scope)]
    return [f"{ex.local_entry(scope)} {dice.pick(('=', '+=', '*='))} {ex.bounded(scope)}"]


def counter_update(scope):
    name = scope.dice.pick(scope.counters)
    step = scope.dice.pick(("+= 1", "+= 3", "-= 2", f"= ({name} * 3 + {ex.integer(scope)}) % 11"))
    return [f"{name} {step}", f"{scope.dice.pick(scope.carried)} += {ex.load(scope)}"]


def reduction(scope):
    name = scope.dice.pick(list(scope.reductions))
    return [scope.dice.pick(ATOMICS[scope.reductions[name]]).format(target=name, value=ex.real(scope))]


def index_store(scope):
    spec = scope.arrays["k"]
    return [f"{ex.element(scope, spec)} = ({ex.integer(scope)} + 1) % {spec.ints_below}"]


def _lists(scope):
    """The dynamic fields with a row that no other iteration uses."""
    rows = [spec for spec in scope.arrays_in("own", "free") if spec.held == "dynamic" and len(spec.shape) == 2]
    return [spec for spec in rows if len(owner := scope.access[spec.name].owner) < 2 and "I" not in owner]


def append(scope):
    spec = scope.dice.pick(_lists(scope))
    owner, row = scope.access[spec.name].owner, scope.dice.name("row")
    return [
        f"{row} = {owner[0] if owner else ex.index(scope, spec.shape[0])}",
        f"if {spec.name}[{row}].length() < {spec.shape[1]}:",
        f"    {spec.name}[{row}].append({ex.real(scope)})",
    ]


def write(scope, value=None, spec=None):
    """One line that updates an array, in a way that the enclosing loop allows."""
    dice = scope.dice
    if spec is None:
        specs = [spec for spec in scope.arrays_in("own", "free", *ATOMIC_MODES) if not spec.ints_below]
        spec = dice.pick(specs + [spec for spec in specs if spec.shape] * 2)
    mode = scope.access[spec.name].mode
    if spec.components and mode in ("own", "free", "add") and value is None and dice.chance(60):
        operator = "+=" if mode == "add" else dice.pick(("=", "+=", "*="))
        return f"{ex.element(scope, spec)} {operator} {ex.vector(scope)}"
    forms = ATOMICS[mode] if mode in ATOMICS else STORES if dice.chance(75) else ATOMICS[dice.pick(ATOMIC_MODES)]
    return dice.pick(forms).format(target=ex.scalar_element(scope, spec), value=value or ex.real(scope, 2))


def branch(scope, size):
    inner = scope.but(depth=scope.depth + 1)
    otherwise = scope.dice.below(size + 1) if size > 1 else scope.dice.below(2)
    lines = [f"if {ex.condition(scope)}:", *nested_block(inner, max(1, size - otherwise))]
    return [*lines, "else:", *nested_block(inner, otherwise)] if otherwise else lines


def bound(scope):
    """An upper bound for a loop, which may be zero or negative."""
    dice = scope.dice
    most = min(40, scope.trips_left)
    widths = [spec.shape[1] for spec in scope.arrays.values() if len(spec.shape) == 2]
    if dice.chance(50):
        trips = min(most, dice.pick((3, 2, 4, 5, 7, 9, 17, 33, 40, 1, 0, -2, *widths * 5)))
        return Int(str(trips), trips, trips)
    value = ex.integer(scope)
    if value.high <= most:
        return value
    modulus = min(most + 1, dice.pick((4, 7)))
    return Int(f"{value} % {modulus}", 0, modulus - 1)


def for_loop(scope, size):
    dice = scope.dice
    j, end = dice.name("j"), bound(scope)
    form = dice.weighted((6, "from zero"), (3, "from start"), (1, "ndrange"))
    if form == "ndrange":
        other, width = dice.name("j"), dice.between(2, 3)  # With 1, the index would be the constant -1.
        header = f"for {j}, {other} in ti.ndrange({end}, (-1, {width - 1})):"
        inner = scope.inside_loop(end.high * width, Int(other, -1, width - 2), Int(j, 0, end.high - 1))
    elif form == "from start":
        start = ex.integer(scope)
        if start.low < -3 or dice.chance(40):
            start = Int("-2", -2, -2)
        header = f"for {j} in range({start}, {end}):"
        inner = scope.inside_loop(end.high - start.low, Int(j, start.low, end.high - 1))
    else:
        header = f"for {j} in range({end}):"
        inner = scope.inside_loop(end.high, Int(j, 0, end.high - 1))
    return [header, *nested_block(inner, size)]


def while_loop(scope, size):
    """The step comes first in the body, where `continue` cannot skip it."""
    dice = scope.dice
    w = dice.name("w")
    form = dice.pick(("counted", "tested", "endless", "decaying"))
    if form == "decaying":
        head = [f"{w} = 1.5 + ti.sin({ex.load(scope)})", f"while {w} > 0.40625:", f"    {w} *= 0.625"]
        return head + nested_block(scope.inside_loop(4).plus(floats=w), size)
    end = bound(scope)
    if form == "endless":
        head = ["while True:", f"    {w} += 1", f"    if {w} > {end}:", "        break"]
    else:
        test = f" and {ex.condition(scope)}" if form == "tested" else ""
        head = [f"while {w} < {end}{test}:", f"    {w} += 1"]
    return [f"{w} = 0", *head, *nested_block(scope.inside_loop(end.high, Int(w, 1, end.high)), size)]
