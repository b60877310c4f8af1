"""Loops, `break` and `continue`."""

import ast
from collections.abc import Callable, Sequence
from typing import Any

from taichi.lang.ast import ast_transformer
from taichi.lang.ast.ast_transformer import ASTTransformer
from taichi.lang.expr import Expr

from ti_adstack.capture import trace
from ti_adstack.capture.loop_indices import follow_memory, moves_its_bounds
from ti_adstack.host import fields, state
from ti_adstack.host.recorder.listener import BuilderListener
from ti_adstack.host.recorder.recorder import literal
from ti_adstack.ir.nodes import FALSE
from ti_adstack.ir.types import I32


class LoopListener(BuilderListener):
    def attach(self) -> None:
        super().attach()
        self._serial_next = False
        self._ndranges: list[Any] = []
        self.patches.around(ASTTransformer, "build_ndrange_for", self._ndrange_for)
        self.patches.around(ASTTransformer, "build_grouped_ndrange_for", self._ndrange_for)
        self.patches.around(ast_transformer, "build_stmts", self._build_statements)

    def _end_for(self) -> None:
        self.r.close()

    on_end_frontend_range_for = on_end_frontend_struct_for = on_end_frontend_mesh_for = _end_for

    def on_strictly_serialize(self) -> None:
        self._serial_next = True

    def _begin_loop(self, loop: trace.Repeat) -> None:
        self.r.open.append((self.r.emit(loop), loop.body))

    def _begin_for(self, indices: Any, bounds: Sequence[tuple[trace.Node, trace.Node]], cells: Any = None) -> trace.For:
        variables: list[Any] = self.r.nodes(indices)
        self._begin_loop(loop := trace.For(variables, bounds, self._serial_next, cells))
        self._serial_next = False
        return loop

    def on_begin_frontend_range_for(self, index: Any, start: Any, end: Any, *_: Any) -> None:
        self._begin_for([index], [(self.r.node(start), self.r.node(end))])

    def on_begin_frontend_struct_for_on_snode(self, indices: Any, snode: Any, *_: Any) -> None:
        shape = fields.shape_of(snode)
        offsets = (snode.offset if snode.is_place() else None) or [0] * len(shape)
        bounds = [(literal(start), literal(start + n)) for start, n in zip(offsets, shape, strict=True)]
        cells, is_serial = fields.catalogue().container(snode), self._serial_next and _serialises_struct_loops()
        self._serial_next = is_serial and cells is None
        loop = self._begin_for(indices, bounds, cells)
        loop.has_unknown_order = is_serial and not loop.serial
        for target, index in follow_memory(loop, fields.digits_of(snode), shape, offsets) if loop.serial else ():
            self.r.assign(target, index)

    def on_begin_frontend_struct_for_on_external_tensor(self, indices: Any, array: Any, *_: Any) -> None:
        source, unknown = self.r.peek(array), self.r.located(trace.Foreign("a texture", I32))
        ends = [trace.Known(source.buffers[0].shape[axis]) if source else unknown for axis in range(indices.size())]
        self._serial_next &= _serialises_struct_loops()
        self._begin_for(indices, [(literal(0), end) for end in ends])

    def on_begin_frontend_mesh_for(self, index: Any, *_: Any) -> None:
        self._begin_for([index], [(literal(0), self.r.located(trace.Foreign("a mesh loop", I32)))])

    def on_begin_frontend_while(self, *_: Any) -> None:
        self._begin_loop(trace.While())

    def _leave_trip(self, *flags: str) -> None:
        loop = next(owner for owner, _ in reversed(self.r.open) if isinstance(owner, trace.Repeat))
        for flag in flags:
            self.r.assign(getattr(loop, flag), trace.Known(FALSE))

    def on_insert_break_stmt(self, *_: Any) -> None:
        self._leave_trip("running", "in_trip")

    def on_insert_continue_stmt(self, *_: Any) -> None:
        self._leave_trip("in_trip")

    def _ndrange_for(self, build: Callable[..., Any], context: Any, node: ast.For) -> Any:
        self._ndranges.append(node)
        try:
            return build(context, node)
        finally:
            self._ndranges.pop()

    def _build_statements(self, build: Callable[..., Any], context: Any, statements: Any) -> Any:
        if not self._ndranges or statements is not self._ndranges[-1].body:
            return build(context, statements)
        loop, body = self.r.open[-1]
        assert isinstance(loop, trace.For)
        indices, bounds, divisions = loop.indices, loop.bounds, list(body.statements)
        self._unflatten(loop, context, self._ndranges[-1])
        replaced = len(body.statements)
        result = build(context, statements)
        if moves_its_bounds(loop):
            loop.indices, loop.bounds, body.statements[:replaced] = indices, bounds, divisions
        return result

    def _unflatten(self, loop: trace.For, context: Any, node: Any) -> None:
        """Taichi runs an `ndrange` as one flat loop and divides to find the indices. Give it its axes back."""
        is_grouped = not hasattr(getattr(node.iter, "ptr", None), "bounds")
        space = (node.iter.args[0] if is_grouped else node.iter).ptr
        names = ASTTransformer.get_for_loop_targets(node)
        exprs = [context.get_var_by_name(name).ptr for name in names]
        targets = [self.r.peek(expr) for expr in exprs]
        loop.bounds = [(self._bound(start), self._bound(end)) for start, end in space.bounds]
        loop.body.statements.clear()
        if is_grouped:
            loop.indices = [trace.Variable() for _ in loop.bounds]
            self.r.assign(targets[0], self.r.located(trace.Tensor((len(loop.bounds),), I32, loop.indices)))
            return
        loop.indices = list(targets)
        for axis, expr in enumerate(exprs):
            # Unlike those of `range`, these indices take the type of the bounds.
            if (type := state.ir_type(expr.get_rvalue_type())) is not I32:
                index = loop.indices[axis] = trace.Variable(targets[axis].name)
                self.r.assign(targets[axis], self.r.located(trace.Apply("cast", [index], type)))

    def _bound(self, bound: Any) -> trace.Node:
        return self.r.node(bound.ptr) if isinstance(bound, Expr) else literal(bound)


def _serialises_struct_loops() -> bool:
    """`serialize=True` gives such a loop one thread on the CPU, and has no effect on a GPU."""
    return state.device().is_cpu
