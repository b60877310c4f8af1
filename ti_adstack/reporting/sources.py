"""Reads the user's own words from their source. The IR has only numbers where they wrote Python constants."""

import ast
import functools
import linecache
import re
import textwrap

from ti_adstack.errors import Location

_COMPONENT = re.compile(r"\[[\d, ]+\]$")


def whole_name(name: str) -> str:
    """The name of a vector or matrix, given that of one component."""
    return _COMPONENT.sub("", name)


def function_text(where: Location) -> str:
    """`where` is the function's first line, which is that of its first decorator."""
    for node in _statements(_text(where.file)):
        if isinstance(node, ast.FunctionDef) and _first_line(node) == where.line:
            return textwrap.dedent("".join(linecache.getlines(where.file)[where.line - 1 : node.end_lineno])).rstrip()
    return where.text


def trip_expression(where: Location) -> str | None:
    """How often the loop on this line runs, unless it breaks."""
    for node in _statements(_text(where.file)):
        if isinstance(node, ast.While) and node.lineno == where.line:
            return f"while {ast.unparse(node.test)}"
        if isinstance(node, ast.For) and node.lineno <= where.line <= (node.iter.end_lineno or 0):
            return ast.unparse(_count(node.iter))
    return None


def _first_line(function: ast.FunctionDef) -> int:
    return min((decorator.lineno for decorator in function.decorator_list), default=function.lineno)


def _count(space: ast.expr) -> ast.expr:
    if isinstance(space, ast.Call) and space.args:
        match ast.unparse(space.func).rpartition(".")[2]:
            case "grouped":
                return _count(space.args[0])
            case "range":
                return _extent(space.args)
            case "ndrange" if not any(isinstance(axis, ast.Starred) for axis in space.args):
                extents = [
                    _extent(axis.elts if isinstance(axis, ast.Tuple | ast.List) else [axis]) for axis in space.args
                ]
                return functools.reduce(lambda a, b: ast.BinOp(a, ast.Mult(), b), extents)
    return ast.Call(ast.Name("len"), [space], [])


def _extent(bounds: list[ast.expr]) -> ast.expr:
    start, end = bounds[0], bounds[-1]
    if len(bounds) == 1 or (isinstance(start, ast.Constant) and start.value == 0):
        return end
    if isinstance(end, ast.BinOp) and isinstance(end.op, ast.Add):
        for offset, rest in ((end.left, end.right), (end.right, end.left)):
            if ast.dump(offset) == ast.dump(start):
                return rest
    if isinstance(start, ast.UnaryOp) and isinstance(start.op, ast.USub):
        return ast.BinOp(end, ast.Add(), start.operand)
    return ast.BinOp(end, ast.Sub(), start)


def _text(file: str) -> str:
    return "".join(linecache.getlines(file))


@functools.lru_cache(maxsize=16)
def _statements(text: str) -> list[ast.stmt]:
    try:
        tree = ast.parse(text)
    except SyntaxError:  # a notebook's cell with magics in it, or a file that was edited since it ran
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.For | ast.While)]
