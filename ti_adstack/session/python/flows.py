"""Reads in the user's source whether a value that left Taichi comes back by a way that cuts its gradient.

`math.sqrt(v)` and numpy tell nobody what they make. So the variables are followed from the expression that got the
value to the one that hands a value in, through the functions on both stacks and those that they call. The order of
statements is ignored. It only ever decides a warning.
"""

import ast
import enum
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from ti_adstack.session.python.floats import is_followed
from ti_adstack.session.python.sources import Frame, Function, Site, Source, current_site, last_name

_NONE, _CARRIED, _CUT = range(3)

_LIBRARIES = {"math", "cmath", "statistics", "numpy", "scipy", "torch"}
# What these give has no derivative to lose.
_FLAT = {
    *("int", "bool", "len", "range", "round", "floor", "ceil", "trunc", "sign", "isnan", "isinf", "isfinite"),
    *("argmin", "argmax", "argsort", "zeros_like", "ones_like", "empty_like", "new_zeros", "count_nonzero"),
    *("shape", "size", "ndim", "dtype", "device", "numel", "grad", "zero_", "fill_", "normal_", "uniform_"),
}
_COLLECTING = {"append", "appendleft", "extend", "insert", "update", "put", "copy_"}

# The arguments of a kernel that matter: the name of each, and its place from the end. None stands for all.
Parameters = tuple[tuple[str, int], ...] | None


class Kind(enum.Enum):
    FLOAT = enum.auto()  # whose gradient follows operators
    TENSOR = enum.auto()  # whose gradient goes only with the very same memory
    ARRAY = enum.auto()  # which has none


class Exit(NamedTuple):
    site: Site
    kind: Kind
    parameters: Parameters = None  # into which a kernel wrote it. With None, it is the value of the expression.


class Exits(dict[Exit, bool]):
    """The places at which values with a gradient have left one Tape, each with whether its array follows them."""

    def note(self, kind: Kind, parameters: Parameters = None) -> None:
        if site := current_site():
            self[Exit(site, kind, parameters)] = False

    def note_followed(self) -> None:
        """The array that has just left carries its gradient, so only a fill from a plain copy would lose that."""
        if (exit := Exit(current_site(), Kind.ARRAY)) in self:
            self[exit] = True

    def cut_here(self, parameters: Parameters = None, is_fill: bool = False) -> Exit | None:
        """One from which what is now handed in was made. With no source to read, any array may be behind a fill."""
        if site := current_site():
            for exit, is_followed_array in self.items():
                verdict = (is_fill or not is_followed_array) and _is_cut(exit, site, parameters, is_fill)
                if verdict or (verdict is None and is_fill and exit.kind is Kind.ARRAY):
                    return exit
        return None


def exits_of(host_tape: Any) -> Exits:
    """Or of a `ti.ad.FwdMode`."""
    if "adstack_exits" not in vars(host_tape):
        host_tape.adstack_exits = Exits()
    return host_tape.adstack_exits


@functools.lru_cache(maxsize=4096)
def _is_cut(exit: Exit, entry: Site, parameters: Parameters, is_fill: bool) -> bool | None:
    stacks = [_up_to_common(exit.site, entry), _up_to_common(entry, exit.site)]
    if not (stacks[0][0].expressions and stacks[1][0].expressions):
        return None
    flow, source = _Flow(exit, stacks, is_wary=is_fill), entry[0].source
    given = (value for node in entry[0].expressions for value in _handed_in(node, parameters, source))
    return any(flow.level(value, source) == _CUT for value in given)


def _up_to_common(site: Site, other: Site) -> Site:
    return site[: next((k + 1 for k, frame in enumerate(site) if frame in other), None)]


def _handed_in(node: ast.expr, parameters: Parameters, source: Source) -> list[ast.expr]:
    """By a call, or by an assignment to this target."""
    if isinstance(node, ast.Call):
        if parameters is None or any(isinstance(arg, ast.Starred) for arg in node.args):
            return [*node.args, *(keyword.value for keyword in node.keywords)]
        names, places = {None, *dict(parameters)}, {place - len(node.keywords) for _, place in parameters}
        by_place = [arg for place, arg in enumerate(reversed(node.args)) if place in places]
        return by_place + [keyword.value for keyword in node.keywords if keyword.arg in names]
    while isinstance(parent := source.parents[node], ast.Tuple):
        node = parent
    return [parent.value] if isinstance(parent, (ast.Assign, ast.AugAssign)) else []


def _library_of(call: ast.Call, source: Source) -> str:
    root = call.func
    while isinstance(root, ast.Attribute):
        root = root.value
    return source.imports.get(last_name(root) or "", "").partition(".")[0]


def _calls_of(functions: set[Function], frame: Frame) -> list[ast.expr]:
    """Of several candidates, those that name one of the functions."""
    names = {function.name for function in functions if isinstance(function, ast.FunctionDef)}
    named: list[ast.expr] = [x for x in frame.expressions if isinstance(x, ast.Call) and last_name(x.func) in names]
    return named or (frame.expressions if functions or len(frame.expressions) == 1 else [])


def _origins(frame: Frame) -> set[ast.expr]:
    """Of several candidates, one that only converts or computes cannot be where the value left."""
    calls = (node for node in frame.expressions if isinstance(node, ast.Call) and len(frame.expressions) > 1)
    others = (x for x in calls if last_name(x.func) == "float" or _library_of(x, frame.source) in _LIBRARIES)
    return set(frame.expressions).difference(others)


class _Flow:
    """How far each variable is from one exit: not made from it, carrying its gradient, or made from it without."""

    def __init__(self, exit: Exit, stacks: list[Site], is_wary: bool) -> None:
        """If `is_wary`, a call whose result is dropped may put one argument in another, as `np.save` does."""
        self._is_wary = is_wary
        self._is_fragile, self._start = exit.kind is not Kind.FLOAT, _CUT if exit.kind is Kind.ARRAY else _CARRIED
        self._levels: dict[Hashable, int] = defaultdict(
            int
        )  # by variable, by attribute, and by function for its result
        self._origins = set() if exit.parameters else _origins(exit.site[0])
        self._functions: dict[Function, Source] = {}
        self._known_calls: dict[ast.AST, set[Function]] = defaultdict(set)
        for stack in stacks:
            for frame, inner in zip(stack, (None, *stack), strict=False):
                own = {frame.source.function_of(node) for node in frame.expressions}
                self._functions |= dict.fromkeys(own, frame.source)
                called = {inner.source.function_of(node) for node in inner.expressions} if inner else set()
                for node in _calls_of(called, frame):
                    self._known_calls[node] |= called - own
        self._on_stacks, self._sources = set(self._functions), set(self._functions.values())
        for node in exit.site[0].expressions if exit.parameters else ():
            for array in _handed_in(node, exit.parameters, exit.site[0].source):
                self._assign(array, self._start, exit.site[0].source)
        self._has_changed = True
        while self._has_changed:
            self._has_changed = False
            for function, source in list(self._functions.items()):
                for inside in source.bodies[function]:
                    self._visit(inside, source)
                if isinstance(function, ast.Lambda):
                    self._raise(function, self.level(function.body, source))

    def level(self, node: ast.AST | None, source: Source) -> int:
        own = self._start if node in self._origins else _NONE
        match node:
            case None | ast.Compare() | ast.Lambda() | ast.JoinedStr() | ast.UnaryOp(ast.Not()):
                return _NONE
            case ast.Name(name):
                return self._levels[source.variable(name, node)]
            case ast.Attribute(value, name):
                return max(own, _NONE if name in _FLAT else max(self._levels[name], self.level(value, source)))
            case ast.Subscript(value) | ast.ListComp(value) | ast.GeneratorExp(value) | ast.DictComp(_, value):
                return max(own, self.level(value, source))
            case ast.IfExp(_, body, otherwise):
                return max(self.level(body, source), self.level(otherwise, source))
            case ast.Call():
                return self._result(node, own, source)
        level = max((own, *(self.level(part, source) for part in ast.iter_child_nodes(node))))
        return _CUT if level and self._is_fragile and isinstance(node, (ast.BinOp, ast.UnaryOp)) else level

    def _result(self, call: ast.Call, own: int, source: Source) -> int:
        name, callees = last_name(call.func), list(self._callees(call))
        if callees:
            return max(own, *(self._levels[callee] for callee, _ in callees))
        parts = [call.func, *call.args, *(keyword.value for keyword in call.keywords)]
        level = max(own, *(self.level(part, source) for part in parts))
        if name in _FLAT or (name in ("float", "item") and level == _CARRIED and not self._is_fragile):
            return _NONE
        library = _library_of(call, source)
        is_cutting = self._is_fragile or (library in _LIBRARIES and not (library == "numpy" and is_followed(name)))
        return _CUT if level and is_cutting else level

    def _callees(self, call: ast.Call) -> Iterator[tuple[Function, Source]]:
        """A function on a stack goes only with the call that is on that stack."""
        if call in self._known_calls:
            yield from ((function, self._functions[function]) for function in self._known_calls[call])
            return
        for source in self._sources:
            found = source.functions.get(last_name(call.func) or "", ())
            yield from ((function, source) for function in found if function not in self._on_stacks)

    def _visit(self, node: ast.AST, source: Source) -> None:
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    self._unpack(target, value, source)
            case ast.AugAssign(target, _, value):
                level = max(self.level(target, source), self.level(value, source))
                self._assign(target, _CUT if level and self._is_fragile else level, source)
            case ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value):
                self._assign(target, self.level(value, source), source)
            case ast.For(target, value) | ast.comprehension(target, value):
                self._unpack(target, value, source)
            case ast.Return(value) | ast.Yield(value):
                self._raise(source.function_of(node), self.level(value, source))
            case ast.Expr(ast.Call() as call) if self._is_wary and not any(self._callees(call)):
                given = [*call.args, *(keyword.value for keyword in call.keywords)]
                owners = [call.func.value] if isinstance(call.func, ast.Attribute) else []
                if any(self.level(value, source) == _CUT for value in given):
                    for other in (*given, *(x for x in owners if last_name(x) not in ("self", *source.imports))):
                        self._assign(other, _CUT, source)
            case ast.Call():
                self._visit_call(node, source)

    def _visit_call(self, call: ast.Call, source: Source) -> None:
        name, levels = last_name(call.func) or "", [self.level(arg, source) for arg in call.args]
        by_name = {keyword.arg: self.level(keyword.value, source) for keyword in call.keywords}
        if isinstance(call.func, ast.Attribute) and name in _COLLECTING:
            self._assign(call.func.value, max(levels, default=_NONE), source)
        elif isinstance(call.func, ast.Attribute) and name.endswith("_") and name != "requires_grad_":  # in place
            self._assign(call.func.value, self.level(call, source), source)
        for output in (
            *(keyword.value for keyword in call.keywords if keyword.arg == "out"),
            *call.args[: name == "copyto"],
        ):
            self._assign(output, self.level(call, source), source)
        for callee, home in self._callees(call):
            self._has_changed |= callee not in self._functions
            self._functions[callee] = home
            names = (
                [] if isinstance(callee, ast.Module) else [x.arg for x in callee.args.posonlyargs + callee.args.args]
            )
            pairs = zip(names[names[:1] in (["self"], ["cls"]) :], levels, strict=False)
            for parameter, level in (*pairs, *by_name.items()):
                self._raise((callee, parameter), level)

    def _unpack(self, target: ast.expr, value: ast.expr, source: Source) -> None:
        parts: list = value.elts if isinstance(value, ast.Tuple) else []
        if isinstance(value, ast.Call) and (name := last_name(value.func)) in ("zip", "enumerate"):
            parts = value.args if name == "zip" else [None, *value.args[:1]]
        if isinstance(target, ast.Tuple) and len(parts) == len(target.elts):
            for inner, part in zip(target.elts, parts, strict=True):
                self._unpack(inner, part, source)
        else:
            self._assign(target, self.level(value, source), source)

    def _assign(self, target: ast.expr, level: int, source: Source) -> None:
        match target:
            case ast.Name(name):
                self._raise(source.variable(name, target), level)
            case ast.Subscript(value) | ast.Starred(value) | ast.Attribute(value, "data"):
                self._assign(value, level, source)
            case ast.Attribute(_, name):
                self._raise(name, level)
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._assign(part, level, source)

    def _raise(self, key: Hashable, level: int) -> None:
        if level > self._levels[key]:
            self._levels[key], self._has_changed = level, True
