"""Rewrites a case where Taichi and Python read the same syntax differently."""

import ast
import functools


def _statement(text):
    return ast.parse(text).body[0]


class _AsPython(ast.NodeTransformer):
    def visit_Import(self, node):
        return None  # The mock is passed in as `ti`.

    def visit_FunctionDef(self, node):
        if any(ast.unparse(decorator) == "ti.kernel" for decorator in node.decorator_list):
            for before, loop in zip([ast.Pass(), *node.body], node.body, strict=False):
                if isinstance(loop, ast.For) and not ast.unparse(before).startswith("ti.loop_config"):
                    loop.iter = _statement(f"ti.parallel({ast.unparse(loop.iter)})").value
        return self.generic_visit(node)

    def visit_While(self, node):
        node.body.insert(0, _statement("ti.count_trip()"))
        return self.generic_visit(node)

    def visit_Expr(self, node):
        """An atomic takes its target by reference."""
        name = ast.unparse(node.value.func) if isinstance(node.value, ast.Call) else ""
        if not name.startswith("ti.atomic_"):
            return node
        target, value = map(ast.unparse, node.value.args)
        if name == "ti.atomic_mul":
            return self.visit_Assign(_statement(f"{target} = {target} * ({value})"))
        return self.visit_Assign(_statement(f"{target} = {name.replace('atomic_', '')}({target}, {value})"))

    def visit_AugAssign(self, node):
        return self.visit_Assign(ast.Assign([node.target], ast.BinOp(node.target, node.op, node.value)))

    def visit_Assign(self, node):
        """Assignment copies a vector, and `v[i][c] = x` writes through to the field."""
        target, value = node.targets[0], ast.unparse(node.value)
        if isinstance(target, ast.Subscript) and isinstance(target.value, ast.Subscript):
            element = ast.unparse(target.value)
            return _statement(f"{element} = ti.with_entry({element}, {ast.unparse(target.slice)}, {value})")
        return _statement(f"{ast.unparse(target)} = ti.by_value({value})")


@functools.lru_cache(maxsize=1)
def as_python(source):
    return compile(ast.fix_missing_locations(_AsPython().visit(ast.parse(source))), "<oracle>", "exec")
