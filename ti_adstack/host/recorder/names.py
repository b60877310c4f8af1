"""Gives fields and locals the names that the user wrote, for messages and listings."""

import ast
from collections.abc import Callable
from typing import Any

import taichi as ti
from taichi.lang.ast.ast_transformer import ASTTransformer
from taichi.lang.ast.ast_transformer_utils import ASTTransformerContext
from taichi.lang.expr import Expr
from taichi.lang.struct import Struct

from ti_adstack.capture import trace
from ti_adstack.host import fields
from ti_adstack.host.recorder.listener import BuilderListener
from ti_adstack.host.recorder.recorder import TAICHI_FOLDER


class NameListener(BuilderListener):
    def attach(self) -> None:
        self.patches.around(ASTTransformer, "build_Subscript", self._name_field)
        self.patches.around(ASTTransformerContext, "create_variable", self._name_variable)

    def _name_field(self, build: Callable[..., Any], context: Any, node: ast.Subscript) -> Any:
        result = build(context, node)
        if isinstance(field := getattr(node.value, "ptr", None), ti.Field) and not context.file.startswith(
            TAICHI_FOLDER
        ):
            fields.name_field(field, ast.unparse(node.value))
        return result

    def _name_variable(self, create: Callable[..., Any], context: Any, name: str, value: Any) -> None:
        create(context, name, value)
        if not context.file.startswith(TAICHI_FOLDER):
            self._name(name, value)

    def _name(self, name: str, value: Any) -> None:
        if isinstance(value, Struct):
            for key, member in value.entries.items():
                self._name(f"{name}.{key}", member)
        elif isinstance(value, Expr) and isinstance(variable := self.r.peek(value.ptr), trace.Variable):
            variable.name = variable.name or name
