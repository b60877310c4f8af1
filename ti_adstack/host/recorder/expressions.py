"""Constants, arithmetic, vectors and locals."""

import functools
from collections.abc import Sequence
from typing import Any

import taichi as ti
from taichi._lib import core

from ti_adstack.capture import trace
from ti_adstack.host import state
from ti_adstack.host.recorder.listener import BuilderListener
from ti_adstack.ir.nodes import const
from ti_adstack.ir.types import I32

_ELEMENTWISE = (
    *("neg", "sqrt", "round", "floor", "ceil", "abs", "sin", "asin", "cos", "acos", "tan", "tanh", "rsqrt", "exp"),
    *("log", "popcnt", "clz", "select", "ifte", "cmp_le", "cmp_lt", "cmp_ge", "cmp_gt", "cmp_ne", "cmp_eq", "bit_and"),
    *("bit_or", "bit_xor", "bit_shl", "bit_shr", "bit_sar", "bit_not", "logic_not", "logical_and", "logical_or"),
    *("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "max", "min", "atan2", "pow", "frexp"),
)
_ATOMICS = ("add", "sub", "mul", "min", "max", "bit_and", "bit_or", "bit_xor")
_FOREIGN_CALLS = {
    (core, "insert_internal_func_call"): "a call into Taichi's runtime",
    (core, "get_relation_size"): "a mesh relation",
    (core, "get_relation_access"): "a mesh relation",
    (core.ASTBuilder, "mesh_index_conversion"): "a mesh index",
    (core.ASTBuilder, "insert_patch_idx_expr"): "a mesh index",
    (core.ASTBuilder, "insert_thread_idx_expr"): "a thread index",
    (core.ASTBuilder, "expr_snode_get_addr"): "ti.get_addr",
    (core.ASTBuilder, "expr_alloca_shared_array"): "a shared array",
    (core.ASTBuilder, "make_texture_op_expr"): "a texture",
}


class ExpressionListener(BuilderListener):
    def attach(self) -> None:
        super().attach()
        for name in _ELEMENTWISE:
            self.after(core, f"expr_{name}", functools.partial(self._elementwise, name))
        for name in _ATOMICS:
            self.after(core, f"expr_atomic_{name}", functools.partial(self._atomic, name.removeprefix("bit_")))
        for (owner, name), construct in _FOREIGN_CALLS.items():
            self.after(owner, name, functools.partial(self._foreign, construct))
        self.after(core.ExprGroup, "push_back", self.r.add_to_group)

    def _constant(self, dtype: Any, value: Any) -> trace.Node:
        return trace.Known(const(state.ir_type(dtype), value))

    on_make_const_expr_bool = on_make_const_expr_int = on_make_const_expr_fp = _constant

    def _elementwise(self, operation: str, *operands: Any) -> trace.Node:
        return trace.Apply(operation, self.r.nodes(operands), quotation=self.r.quotation)

    def on_value_cast(self, operand: Any, dtype: Any) -> trace.Node:
        return trace.Apply("cast", [self.r.node(operand)], state.ir_type(dtype))

    def on_bits_cast(self, operand: Any, dtype: Any) -> trace.Node:
        return trace.Apply("bitcast", [self.r.node(operand)], state.ir_type(dtype))

    def _hint(self, value: Any, *_: Any) -> trace.Node:
        return self.r.node(value)

    on_expr_assume_in_range = on_expr_loop_unique = _hint

    def _atomic(self, operation: str, target: Any, operand: Any) -> trace.Node:
        node = trace.Atomic(operation, self.r.node(target), self.r.node(operand), quotation=self.r.quotation)
        self.r.note_assigned(node.target)
        self.r.trace.unrepeatable.append(node)
        return node

    def on_make_rand_expr(self, dtype: Any, *_: Any) -> trace.Node:
        self.r.trace.unrepeatable.append(node := trace.Random(state.ir_type(dtype)))
        return node

    def _foreign(self, construct: str, *_: Any) -> str:
        self.r.emit(trace.Foreign(construct, I32))
        return construct

    def on_make_matrix_expr(self, shape: Sequence[int], dtype: Any, elements: list[Any], *_: Any) -> trace.Node:
        return trace.Tensor(tuple(shape), state.ir_type(dtype), self.r.expanded(elements))

    def on_expand_exprs(self, exprs: list[Any]) -> list[trace.Node]:
        return self.r.expanded(exprs)

    def on_expr_subscript(self, base: Any, indices: Any, *_: Any) -> trace.Node:
        return trace.Subscript(self.r.node(base), [self.r.expanded(indices)])

    def on_subscript_with_multiple_indices(self, base: Any, groups: list[Any], shape: Any, *_: Any) -> trace.Node:
        return trace.Subscript(self.r.node(base), [self.r.nodes(group) for group in groups], tuple(shape))

    def on_make_id_expr(self, *_: Any) -> trace.Node:
        return trace.Variable()

    on_expr_alloca = on_make_id_expr

    def on_expr_var(self, value: Any, *_: Any) -> trace.Node:
        node = self.r.node(value)
        if isinstance(node, trace.Apply) and node.operation == "frexp":
            return trace.Apply("frexp", [self.r.hold(node.operands[0])])
        variable = self.r.hold(node)
        if isinstance(node, trace.Atomic):
            node.holder = variable
        return variable

    def _svd(self, dtype: Any, matrix: Any, sweeps: int) -> list[trace.Variable]:
        outputs = [trace.Variable() for _ in range(21)]
        self.r.emit(trace.Svd(self.r.node(matrix), state.ir_type(dtype), sweeps, outputs))
        return outputs

    on_sifakis_svd_f32 = functools.partialmethod(_svd, ti.f32)
    on_sifakis_svd_f64 = functools.partialmethod(_svd, ti.f64)
