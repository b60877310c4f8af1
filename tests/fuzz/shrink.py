"""Makes a failing case smaller by deleting statements and simplifying assignments."""

import ast
import time


def shrink(source, still_fails, seconds, simplifies):
    """`still_fails(source)` must also reject what an edit broke, such as the use of a deleted local."""
    deadline = time.monotonic() + seconds
    position, progress = 0, False
    while time.monotonic() < deadline:
        candidates = _candidates(source, simplifies)
        if position >= len(candidates):
            if not progress:
                break
            position, progress = 0, False
        elif still_fails(candidates[position]):
            source, progress = candidates[position], True
        else:
            position += 1
    return source


def _candidates(source, simplifies):
    """No edit adds an access, or moves one to another loop, so none brings in a race."""
    lines = source.splitlines(keepends=True)
    program = ast.parse(source)
    program = next((node for node in program.body if isinstance(node, ast.FunctionDef)), program)

    def without(first, last):
        return "".join(lines[: first.lineno - 1 - len(getattr(first, "decorator_list", []))] + lines[last.end_lineno :])

    deletions, simplifications = [], []
    for parent in ast.walk(program):
        for body in (getattr(parent, "body", None), getattr(parent, "orelse", None)):
            if not isinstance(body, list):
                continue
            for before, node in reversed(list(zip([None, *body], body, strict=False))):
                first = before if _is_loop_config(before) else node
                if len(body) > 1 + (first is before) and not _is_loop_config(node) and not isinstance(node, ast.Return):
                    deletions.append(without(first, node))
                if simplifies and isinstance(node, (ast.Assign, ast.AugAssign)):
                    simplifications += _simplified(lines, node.value)
    return deletions + simplifications


def _is_loop_config(node):
    return isinstance(node, ast.Expr) and ast.unparse(node).startswith("ti.loop_config")


def _simplified(lines, value):
    """The source with `value` replaced by each of its operands."""
    if isinstance(value, ast.BinOp):
        operands = [value.left, value.right]
    elif isinstance(value, ast.IfExp):
        operands = [value.body, value.orelse]
    else:
        operands = value.args[-2:] if isinstance(value, ast.Call) else []  # Leaves out the condition of a select.
    row = value.lineno - 1
    head, tail = lines[row][: value.col_offset], lines[value.end_lineno - 1][value.end_col_offset :]
    return ["".join([*lines[:row], head, ast.unparse(x), tail, *lines[value.end_lineno :]]) for x in operands]
