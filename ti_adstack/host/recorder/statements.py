"""Assignments, branches, printing, assertions and calls."""

import functools
from typing import Any

from taichi._lib import core

from ti_adstack.capture import trace
from ti_adstack.host import state
from ti_adstack.host.recorder.listener import BuilderListener
from ti_adstack.ir import formats


class StatementListener(BuilderListener):
    def on_expr_assign(self, target: Any, value: Any, *_: Any) -> None:
        self.r.assign(self.r.node(target), self.r.node(value))

    def on_create_print(self, contents: list[Any], specifications: list[str | None], *_: Any) -> None:
        pieces = [piece if isinstance(piece, str) else self.r.node(piece) for piece in contents]
        for position, (piece, specification) in enumerate(zip(contents, specifications, strict=True)):
            if specification and not formats.suits(specification, state.ir_type(piece.get_rvalue_type())):
                self.r.leave_to_taichi("a format that does not suit its value")
                specifications[position] = None
        self.r.emit(trace.Print(pieces, specifications))

    def on_create_assert_stmt(self, condition: Any, message: str, values: list[Any], *_: Any) -> None:
        self.r.emit(trace.Assert(self._condition(condition), message, self.r.nodes(values)))

    def _condition(self, expr: Any) -> trace.Node:
        node = self.r.node(expr)
        if not isinstance(node, trace.Foreign) and (expr.is_tensor() or core.is_real(expr.get_rvalue_type())):
            self.r.leave_to_taichi("a condition that is not an integer")
        return node

    def on_create_kernel_exprgroup_return(self, group: Any, *_: Any) -> None:
        self.r.emit(trace.Return(self.r.expanded(group)))

    def on_insert_external_func_call(self, *_: Any) -> None:
        self.r.refuse("an external call")

    def on_insert_func_call(self, *_: Any) -> None:
        self.r.trace.real_call = self.r.trace.real_call or self.r.where

    def on_begin_frontend_if(self, condition: Any, *_: Any) -> None:
        self.r.emit(trace.If(self._condition(condition)))

    def _begin_arm(self, arm: str) -> None:
        branch = self.r.body.statements[-1]
        self.r.open.append((branch, getattr(branch, arm)))

    on_begin_frontend_if_true = functools.partialmethod(_begin_arm, "then")
    on_begin_frontend_if_false = functools.partialmethod(_begin_arm, "otherwise")

    def on_pop_scope(self) -> None:
        self.r.close()
