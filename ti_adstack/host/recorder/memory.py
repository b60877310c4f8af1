"""Arguments, arrays, fields and the cells of sparse trees."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import taichi as ti
from taichi._lib import core
from taichi.lang import impl
from taichi.lang.struct import StructField

from ti_adstack.capture import trace
from ti_adstack.host import fields, kernels, state
from ti_adstack.host.recorder.listener import BuilderListener
from ti_adstack.ir.nodes import Buffer, Param, Space, i32
from ti_adstack.ir.types import I32


class MemoryListener(BuilderListener):
    def attach(self) -> None:
        super().attach()
        self._slots = kernels.arguments_by_slot(self.r.kernel)
        self.after(core.Kernel, "no_activate", self._no_activate)
        self.patches.around(impl, "subscript", self._subscript)

    def _argument(self, argument: kernels.Argument) -> Any:
        if hasattr(argument.annotation, "members") or hasattr(argument.annotation, "ndim"):
            return argument
        param = Param(state.ir_type(ti.lang.util.cook_dtype(argument.annotation)), argument.name)
        self.r.trace.scalars[param] = argument.get
        return trace.Known(param)

    def on_make_arg_load_expr(self, slot: Sequence[int], *_: Any, **__: Any) -> Any:
        argument = self._slots.get(tuple(slot))
        is_foreign = argument is None or isinstance(argument.annotation, ti.types.sparse_matrix_builder)
        # A real function declares arguments of its own, in a run that is thrown away.
        is_kernels = isinstance(state.runtime().compiling_callable, core.Kernel)
        return self._argument(argument) if argument and is_kernels and not is_foreign else None

    def on_make_get_element_expr(self, base: Any, path: Sequence[int], *_: Any) -> Any:
        argument = self.r.peek(base)
        if isinstance(argument, kernels.Argument):
            return self._argument(functools.reduce(kernels.Argument.member, path, argument))
        return None

    def on_make_external_tensor_expr(
        self, dtype: Any, rank: int, slot: Sequence[int], needs_grad: bool, _depth: int, boundary: Any
    ) -> trace.Node | None:
        if not isinstance(state.runtime().compiling_callable, core.Kernel):
            return None
        argument, element_shape = self._slots[tuple(slot)], tuple(dtype.shape())
        shape = (*(Param(I32, f"{argument.name}.shape[{axis}]") for axis in range(rank)), *map(i32, element_shape))
        buffer = Buffer(argument.name, state.ir_type(dtype), shape, Space.ARRAY)
        if needs_grad and buffer.type.is_float:
            buffer.grad = Buffer(f"{argument.name}.grad", buffer.type, shape, Space.ARRAY, is_gradient=True)
        self.r.trace.arrays[buffer] = argument.get
        return trace.Global([buffer], element_shape, clamped=boundary == core.BoundaryMode.CLAMP)

    def on_make_external_tensor_grad_expr(self, array: Any) -> trace.Node | None:
        source = self.r.peek(array)
        return source and source.buffers[0].grad and trace.Global([source.buffers[0].grad], source.element_shape)

    def on_get_external_tensor_shape_along_axis(self, array: Any, axis: int, *_: Any) -> Any:
        source = self.r.peek(array)
        return trace.Known(source.buffers[0].shape[axis]) if source else "a texture"

    def _subscript(
        self, subscript: Callable[..., Any], builder: Any, value: Any, *indices: Any, **keywords: Any
    ) -> Any:
        if isinstance(value, ti.Field) and not isinstance(value, StructField):
            members = [member.ptr for member in value._get_field_members()]
            is_matrix = isinstance(value, ti.MatrixField)
            expr = value.ptr if is_matrix else members[0]
            if not self.r.peek(expr) and all(member.snode() for member in members):
                buffers = fields.buffers_of(value)
                shape = (value.n, value.m)[: value.ndim] if is_matrix else ()
                self.r.remember(expr, trace.Global(buffers, shape, buffers[0].handle.offsets))
                self.r.trace.fields.update(dict.fromkeys(buffers))
        return subscript(builder, value, *indices, **keywords)

    def _cell_call(self, action: str, snode: Any, indices: Any, values: Any = None) -> trace.Node | None:
        container = fields.catalogue().container(snode)
        if container is None:
            return None
        node = trace.CellCall(action, container, self.r.expanded(indices))
        if action == "deactivate" and container.gate.kind != "bitmasked":  # which only clears a bit
            node.fields = [field for field in fields.fields_below(snode) if not field.is_gradient]
        if action == "append":
            node.values = self.r.expanded(values)
            node.fields = [fields.buffer_of_snode(snode.get_ch(k)) for k in range(snode.get_num_ch())]
            self.r.trace.fields.update(dict.fromkeys(node.fields))
            self.r.trace.unrepeatable.append(node)
        return node

    on_expr_snode_append = functools.partialmethod(_cell_call, "append")
    on_expr_snode_is_active = functools.partialmethod(_cell_call, "is_active")
    on_expr_snode_length = functools.partialmethod(_cell_call, "length")

    def _cell_statement(self, action: str, snode: Any, indices: Any, *_: Any) -> None:
        if node := self._cell_call(action, snode, indices):
            self.r.emit(node)

    on_insert_activate = functools.partialmethod(_cell_statement, "activate")
    on_insert_deactivate = functools.partialmethod(_cell_statement, "deactivate")

    def _no_activate(self, _kernel: Any, snode: Any) -> None:
        if not snode.is_place() and (container := fields.catalogue().container(snode)):
            self.r.trace.never_activated.append(container)

    def on_stop_grad(self, snode: Any) -> None:
        self.r.body.stopped.add(fields.catalogue().buffer(snode))
