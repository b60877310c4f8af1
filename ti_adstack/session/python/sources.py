"""Where the user's Python is, as expressions of its source."""

import ast
import functools
import itertools
import linecache
import sys
import types
import warnings
from collections import defaultdict
from typing import Any

from ti_adstack.errors import Location, is_library

Function = ast.FunctionDef | ast.Lambda | ast.Module

_MOST_FRAMES, _MOST_SITES = 12, 4096
_USUAL_IMPORTS = {"math": "math", "np": "numpy", "torch": "torch"}  # a notebook has them in another cell


class Source:
    """One file. It is empty if its text cannot be had."""

    def __init__(self, text: str) -> None:
        self.parents: dict[ast.AST, ast.AST] = {}
        self.bodies: dict[ast.AST, list[ast.AST]] = defaultdict(list)  # the nodes of each function, and no inner one's
        self.functions: dict[str, list[ast.FunctionDef]] = defaultdict(list)  # apart from Taichi's
        self.imports = dict(_USUAL_IMPORTS)
        self._owners: dict[ast.AST, Function] = {}
        self._locals: dict[ast.AST, set[str]] = defaultdict(set)
        self._shared: dict[ast.AST, set[str]] = defaultdict(set)
        self._by_line: dict[int, list[ast.expr]] = defaultdict(list)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python gave them when it compiled the file
                module = ast.parse(text)
        except (SyntaxError, ValueError):
            return
        for parent in ast.walk(module):
            owner = parent if isinstance(parent, Function) else self._owners[parent]
            for node in ast.iter_child_nodes(parent):
                self.parents[node], self._owners[node] = parent, owner
                self.bodies[owner].append(node)
                self._index(node, owner)

    def function_of(self, node: ast.AST) -> Function:
        return self._owners[node]

    def variable(self, name: str, node: ast.AST) -> tuple[Function, str]:
        """What a name means at a node."""
        scope = self._owners[node]
        while scope in self._owners and (name not in self._locals[scope] or name in self._shared[scope]):
            scope = self._owners[scope]
        return scope, name

    def expressions_at(self, code: types.CodeType, offset: int, line: int) -> list[ast.expr]:
        """One, unless this Python keeps no columns."""
        positions = code.co_positions() if hasattr(code, "co_positions") else ()
        _, last, start, end = next(itertools.islice(positions, offset // 2, None), (line, line, None, None))
        if last is None or end is None:
            return [node for node in self._by_line[line] if isinstance(node, (ast.Call, ast.Subscript))]
        found = [node for node in self._by_line[last] if (node.end_lineno, node.end_col_offset) == (last, end)]
        return [node for node in found if node.col_offset == start][:1] or found[:1]

    def _index(self, node: ast.AST, owner: Function) -> None:
        if isinstance(node, ast.expr):
            for line in {node.lineno, node.end_lineno or node.lineno}:
                self._by_line[line].append(node)
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                self._locals[owner].add(name)
            case ast.Global(names) | ast.Nonlocal(names):
                self._shared[owner].update(names)
            case ast.FunctionDef(name) if not {"kernel", "func"} & set(map(last_name, node.decorator_list)):
                self.functions[name].append(node)
            case ast.Import(aliases):
                self.imports |= {(alias.asname or alias.name).partition(".")[0]: alias.name for alias in aliases}
            case ast.ImportFrom("math" | "numpy" as module, [ast.alias("*")]):
                self.imports |= dict.fromkeys(dir(sys.modules[module]), module)
            case ast.ImportFrom(module, aliases):
                self.imports |= {alias.asname or alias.name: str(module) for alias in aliases}


def last_name(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


_source_of = functools.lru_cache(maxsize=32)(Source)


class Frame:
    """One instruction of the user's code."""

    def __init__(self, frame: types.FrameType) -> None:
        self._code, self._offset = frame.f_code, frame.f_lasti
        self.where = Location(frame.f_code.co_filename, frame.f_lineno)

    @functools.cached_property
    def source(self) -> Source:
        return _source_of("".join(linecache.getlines(self.where.file)))

    @functools.cached_property
    def expressions(self) -> list[ast.expr]:
        return self.source.expressions_at(self._code, self._offset, self.where.line)


Site = tuple[Frame, ...]  # the innermost first

_frames: dict[tuple[int, int], Frame] = {}  # each keeps its code alive, and so its key


def current_site() -> Site:
    frame: Any = sys._getframe(1)
    found = list[Frame]()
    while frame and len(found) < _MOST_FRAMES:
        if not is_library(frame.f_globals.get("__name__", "")):
            if (known := _frames.get(key := (id(frame.f_code), frame.f_lasti))) is None:
                if len(_frames) >= _MOST_SITES:
                    _frames.clear()
                known = _frames[key] = Frame(frame)
            found.append(known)
        frame = frame.f_back
    return tuple(found)
