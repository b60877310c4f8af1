"""Random kernels and functions. Each parallel loop fixes up front how it uses each array, so it has no race."""

import re
from dataclasses import dataclass

from ..case import ARGUMENTS
from . import expressions as ex
from . import statements as st
from .scope import ATOMIC_MODES, Access, Int, Scope


@dataclass
class Kernel:
    name: str
    lines: list
    parameters: list  # The arrays that it takes as arguments.
    covered: set  # The arrays of which every launch surely writes every element.
    uses: list  # For each parallel loop, the `Access` of each array that it mentions.
    returns: bool

    def may_alias(self, first, second):
        """Whether it is still free of races if two parameters are one array."""
        return all(use[first] == use[second] for use in self.uses if first in use and second in use)


def mentioned(names, lines):
    words = set(re.findall(r"\w+", "\n".join(lines)))
    return [name for name in names if name in words]


def func(dice, name):
    scope = Scope(dice, {}, {}, ints=(Int("n", 0, 3),), floats=("x", "y", "r"), carried=("r",), trips_left=4, depth=2)
    body = ["r = x * y", *st.block(scope, dice.between(1, 2)), "return r"]
    return ["@ti.func", f"def {name}(x, y, n):", *st.indent(body)]


def definition(name, parameters, body, returns=False):
    """`parameters` has text for scalars, and an `ArraySpec` for arrays."""

    def annotated(spec):
        element = f"ti.types.vector({spec.components}, ti.f64)" if spec.components else ""
        return f"{spec.name}: " + (f"ti.types.ndarray({element})" if spec.held in ARGUMENTS else "ti.template()")

    listed = ", ".join(p if isinstance(p, str) else annotated(p) for p in parameters)
    return ["@ti.kernel", f"def {name}({listed}){' -> ti.f64' * returns}:", *st.indent(body)]


def kernel(dice, name, arrays, passed, funcs, size, statements, may_return):
    """The kernel takes an int `n` in [0, size], a float `h`, and those of the arrays named in `passed` that it uses."""
    access = {key: Access("read" if spec.zeros else "free" if spec.shape else "add") for key, spec in arrays.items()}
    scope = Scope(dice, arrays, access, funcs, ints=(Int("n", 0, size),), floats=("h",))
    body, covered, uses = [], set(), []
    if dice.chance(50 if may_return else 25):
        local = dice.name("t")
        body.append(f"{local} = {ex.real(scope)}")
        scope = scope.plus(floats=local, carried=local)
    loops = 2 if statements > 2 and dice.chance(25) else 1
    for _ in range(loops):
        if dice.chance(10):
            body += st.simple(scope)
        form = dice.weighted((16, "parallel"), (3, "serial"), (1, "while"))
        if form == "parallel":
            body += parallel_loop(scope, size, statements // loops, covered, uses)
        elif form == "serial":
            body += serial_loop(scope, size, statements // loops)
        else:
            body += st.while_loop(scope, statements // loops)
    body += [st.write(scope, f"{local} * {ex.load(scope)}") for local in scope.carried]
    returns = may_return and bool(scope.carried)
    body += [f"return {scope.carried[0]}"] if returns else []
    parameters = mentioned(passed, body)
    lines = definition(name, ["n: ti.i32", "h: ti.f64", *(arrays[key] for key in parameters)], body, returns)
    return Kernel(name, lines, parameters, covered, uses, returns)


def serial_loop(scope, size, statements):
    start, end = scope.dice.pick(((0, size), (1, size), (0, "n")))
    inner = scope.inside_loop(size, Int("i", start, size - 1))
    body = st.block(inner, statements, declarations=scope.dice.below(2))
    return ["ti.loop_config(serialize=True)", f"for i in range({start}, {end}):", *st.indent(body)]


def parallel_header(scope, size):
    """Returns the `for` line, its indices, the shape that they lie in, and whether they cover it."""
    dice = scope.dice
    spec = dice.pick([spec for spec in scope.arrays.values() if spec.shape[:1] == (size,)])
    form = dice.weighted((3 if spec.is_sparse else 9, "range"), (3, "struct"), (2, "ndrange"), (2, "grouped"))
    if form == "range":
        inside = ("1", Int("i", 1, size - 2), size - 1)
        start, i, end = dice.weighted(
            (10, ("", Int("i", 0, size - 1), size)),
            (4, ("", Int("i", 0, size - 1), "n")),
            (2, ("n", Int("i", 0, size - 1), size)),
            (3 * (size > 1), inside),
            (1, ("", Int("i", 0, size - 1), 0)),
        )
        whole = not start and end == size
        return f"for i in range({start}{', ' if start else ''}{end}):", [i], (size,), whole
    shape = (size, 3) if form == "ndrange" and len(spec.shape) == 1 else spec.shape
    source = f"ti.ndrange{shape}" if form == "ndrange" else spec.name
    names = [f"I[{axis}]" if form == "grouped" else "ij"[axis] for axis in range(len(shape))]
    header = f"for I in ti.grouped({source}):" if form == "grouped" else f"for {', '.join(names)} in {source}:"
    indices = [Int(name, 0, extent - 1) for name, extent in zip(names, shape, strict=False)]
    return header, indices, shape, form == "ndrange" or not spec.is_sparse


def choose_access(dice, spec, indices, shape):
    if not spec.shape:
        return Access("add")
    if spec.zeros:
        return Access("read")
    ownable = len(spec.shape) >= len(shape) and all(a >= b for a, b in zip(spec.shape, shape, strict=False))
    atomic = not spec.ints_below
    mode = dice.weighted((8, "read"), (7 * ownable, "own"), (2 * atomic, "add"), (2 * atomic, "other"))
    if mode != "own":
        return Access(dice.pick(ATOMIC_MODES[1:]) if mode == "other" else mode)
    owner = [index.text for index in indices]
    if owner[0] == "I[0]" and len(spec.shape) == len(shape):
        return Access("own", ("I",))
    if dice.chance(10):
        owner[0] = f"{shape[0] - 1} - {owner[0]}"
    return Access("own", tuple(owner))


def parallel_loop(scope, size, statements, covered, uses):
    dice = scope.dice
    header, indices, shape, whole = parallel_header(scope, size)
    access = {name: choose_access(dice, spec, indices, shape) for name, spec in scope.arrays.items()}
    if all(access[name].mode in ATOMIC_MODES for name in "ab"):
        access["a"] = Access("read")
    if dice.chance(30) and access["a"].mode not in ATOMIC_MODES:
        access["b"] = access["a"] if access["a"].mode == "own" else access["b"]  # so that they may be one array
    reductions = {name: dice.pick(("add", "add", *ATOMIC_MODES)) for name in scope.carried if dice.chance(70)}
    floats = tuple(name for name in scope.floats if name not in reductions)
    inner = scope.inside_loop(shape[0] * (shape[1:] or (1,))[0], *indices, can_break=False)
    inner = inner.but(access=access, floats=floats, carried=(), reductions=reductions)

    body = []
    owned = [spec for spec in inner.arrays_in("own") if spec.shape == shape and spec.grad and not spec.components]
    if whole and owned and dice.chance(30):
        spec = dice.pick(owned)
        body.append(st.write(inner, spec=spec))
        covered.add(spec.name)
        statements -= 1
    if reductions:
        body += st.reduction(inner)
    body += st.block(inner, statements, declarations=dice.pick((1, 1, 2, 2, 3)) if statements > 1 else 1)
    uses.append({name: access[name] for name in mentioned(access, body)})
    return [header, *st.indent(body)]
