"""Listens while Taichi's own front end builds a kernel, and writes down what it asks for.

Every call still reaches Taichi, so the run that compiles the forward kernel also captures it.
"""

import ast
import functools
import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import taichi as ti
from taichi._lib import core
from taichi.lang import impl
from taichi.lang.ast import ast_transformer
from taichi.lang.ast.ast_transformer_utils import ASTTransformerContext
from taichi.lang.expr import Expr
from taichi.lang.struct import Struct, StructField

from ti_adstack.capture import trace
from ti_adstack.capture.loop_indices import follow_memory, moves_its_bounds
from ti_adstack.errors import Location
from ti_adstack.host import fields, kernels, state
from ti_adstack.host.patches import Patches
from ti_adstack.ir.nodes import FALSE, Buffer, Param, Space, const, i32
from ti_adstack.ir.types import I32

N = TypeVar("N", bound=trace.Node)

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
_POSITION = re.compile(r'File "(.*)", line (\d+), in ')
_TAICHI_FOLDER = os.path.dirname(ti.__file__) + os.sep


@functools.lru_cache(maxsize=4096)
def _users_line(position: str) -> Location | None:
    match = _POSITION.match(position)
    return Location(match[1], int(match[2])) if match and not match[1].startswith(_TAICHI_FOLDER) else None


class Recorder:
    def __init__(self, kernel: Any) -> None:
        config = state.config()
        default_float = state.ir_type(state.runtime().default_fp)
        name, where = kernel.func.__name__, kernels.location_of(kernel)
        self.trace = trace.Trace(name, where, default_float, config.debug, config.debug or config.check_out_of_bound)
        self._slots = kernels.arguments_by_slot(kernel)
        # Taichi's objects are kept alive with their nodes, so that no address is used twice.
        self._nodes: dict[int, tuple[Any, Any]] = {}
        self._groups: dict[int, tuple[Any, list[Any]]] = {}
        self._open: list[tuple[trace.Node | None, trace.Body]] = [(None, self.trace.body)]
        self._serial_next = False
        self._ndranges: list[Any] = []
        self.in_custom_derivative = False

    def listen(self, patches: Patches) -> None:
        """Methods named `on_<function>` run after that function of Taichi's core or builder, with its arguments."""

        def after(owner: Any, name: str, listener: Callable[..., Any]) -> None:
            if not hasattr(owner, name):
                return
            original, skip = getattr(owner, name), int(owner is core.ASTBuilder)

            def call(*args: Any, **keywords: Any) -> Any:
                result = original(*args, **keywords)
                node = listener(*args[skip:], **keywords)
                if isinstance(node, list):
                    for expr, element in zip(result, node, strict=True):
                        self._remember(expr, element)
                elif node is not None:
                    self._remember(result, node)
                return result

            patches.replace(owner, name, call)

        for name in dir(self):
            if name.startswith("on_"):
                after(core.ASTBuilder if hasattr(core.ASTBuilder, name[3:]) else core, name[3:], getattr(self, name))
        for name in _ELEMENTWISE:
            after(core, f"expr_{name}", functools.partial(self._elementwise, name))
        for name in _ATOMICS:
            after(core, f"expr_atomic_{name}", functools.partial(self._atomic, name.removeprefix("bit_")))
        for (owner, name), construct in _FOREIGN_CALLS.items():
            after(owner, name, functools.partial(self._foreign, construct))
        after(core.ExprGroup, "push_back", self._push_back)
        after(core.Kernel, "no_activate", self._no_activate)
        patches.around(impl, "subscript", self._subscript)
        patches.around(ast_transformer.ASTTransformer, "build_Subscript", self._name_field)
        patches.around(ASTTransformerContext, "create_variable", self._name_variable)
        patches.around(ast_transformer.ASTTransformer, "build_ndrange_for", self._ndrange_for)
        patches.around(ast_transformer.ASTTransformer, "build_grouped_ndrange_for", self._ndrange_for)
        patches.around(ast_transformer, "build_stmts", self._build_statements)

    # Bookkeeping

    @property
    def where(self) -> Location:
        lines = map(_users_line, reversed(state.runtime().src_info_stack))
        return next(filter(None, lines), self.trace.where)

    @property
    def body(self) -> trace.Body:
        return self._open[-1][1]

    def located(self, node: N) -> N:
        node.where = self.where
        return node

    def emit(self, node: N) -> N:
        self.body.statements.append(self.located(node))
        return node

    def _remember(self, expr: Any, node: Any) -> None:
        if isinstance(node, trace.Node) and not hasattr(node, "where"):
            self.located(node)
        self._nodes[expr.get_underlying_ptr_address()] = (expr, node)

    def peek(self, expr: Any) -> Any:
        known = self._nodes.get(expr.get_underlying_ptr_address())
        return known and known[1]

    def node(self, expr: Any) -> Any:
        """The node of an expression that is being used."""
        node = self.peek(expr)
        if isinstance(node, trace.Variable):
            node.used = True
        elif node is None or isinstance(node, str):
            dtype = expr.get_rvalue_type()
            type = I32 if expr.is_struct() or dtype.to_string() == "unknown" else state.ir_type(dtype)
            construct = node or "a value that was made outside this kernel"
            node = self.located(trace.Foreign(construct, type, tuple(expr.get_shape() or ())))
        return node

    def _nodes_of(self, group: Any) -> list[trace.Node]:
        exprs = group if isinstance(group, list) else self._groups.get(id(group), (None, []))[1]
        return [self.node(expr) for expr in exprs]

    def _expanded(self, group: Any) -> list[trace.Node]:
        """Taichi evaluates a vector into a temporary at the moment that it takes it apart."""
        nodes: list[trace.Node] = []
        for expr in group if isinstance(group, list) else self._groups.get(id(group), (None, []))[1]:
            node = self.node(expr)
            if isinstance(node, trace.Apply) and node.operation == "frexp":
                nodes += [self.located(trace.Apply(f"frexp_{k}", node.operands)) for k in range(2)]
            elif isinstance(node, list):
                nodes += node
            elif expr.is_tensor():
                held = node if isinstance(node, trace.Variable) else self._hold(node)
                positions = itertools.product(*map(range, expr.get_shape()))
                nodes += [self.located(trace.Subscript(held, [[_literal(i) for i in p]])) for p in positions]
            else:
                nodes.append(node)
        return nodes

    def _hold(self, node: trace.Node) -> trace.Variable:
        variable = self.located(trace.Variable())
        self.assign(variable, node)
        return variable

    def assign(self, target: trace.Node, value: trace.Node) -> None:
        self.emit(trace.Assign(target, value))
        self.note_assigned(target)

    def note_assigned(self, target: trace.Node) -> None:
        root = target.root if isinstance(target, trace.Subscript) else target
        if isinstance(root, trace.Variable):
            self.body.assigned[root] = self.body.assigned.get(root, 0) + 1

    def _push_back(self, group: Any, expr: Any) -> None:
        self._groups.setdefault(id(group), (group, []))[1].append(expr)

    def refuse(self, construct: str) -> None:
        self.trace.refusal = self.trace.refusal or (construct, self.where)

    # Expressions

    def _constant(self, dtype: Any, value: Any) -> trace.Node:
        return trace.Known(const(state.ir_type(dtype), value))

    on_make_const_expr_bool = on_make_const_expr_int = on_make_const_expr_fp = _constant

    def _elementwise(self, operation: str, *operands: Any) -> trace.Node:
        return trace.Apply(operation, self._nodes_of(list(operands)))

    def on_value_cast(self, operand: Any, dtype: Any) -> trace.Node:
        return trace.Apply("cast", [self.node(operand)], state.ir_type(dtype))

    def on_bits_cast(self, operand: Any, dtype: Any) -> trace.Node:
        return trace.Apply("bitcast", [self.node(operand)], state.ir_type(dtype))

    def _hint(self, value: Any, *_: Any) -> trace.Node:
        return self.node(value)

    on_expr_assume_in_range = on_expr_loop_unique = _hint

    def _atomic(self, operation: str, target: Any, operand: Any) -> trace.Node:
        node = trace.Atomic(operation, self.node(target), self.node(operand))
        self.note_assigned(node.target)
        self.trace.unrepeatable.append(node)
        return node

    def on_make_rand_expr(self, dtype: Any, *_: Any) -> trace.Node:
        self.trace.unrepeatable.append(node := trace.Random(state.ir_type(dtype)))
        return node

    def _foreign(self, construct: str, *_: Any) -> str:
        self.emit(trace.Foreign(construct, I32))
        return construct

    def on_make_matrix_expr(self, shape: Sequence[int], dtype: Any, elements: list[Any], *_: Any) -> trace.Node:
        return trace.Tensor(tuple(shape), state.ir_type(dtype), self._expanded(elements))

    def on_expand_exprs(self, exprs: list[Any]) -> list[trace.Node]:
        return self._expanded(exprs)

    def on_expr_subscript(self, base: Any, indices: Any, *_: Any) -> trace.Node:
        return trace.Subscript(self.node(base), [self._expanded(indices)])

    def on_subscript_with_multiple_indices(self, base: Any, groups: list[Any], shape: Any, *_: Any) -> trace.Node:
        return trace.Subscript(self.node(base), [self._nodes_of(group) for group in groups], tuple(shape))

    def on_make_id_expr(self, *_: Any) -> trace.Node:
        return trace.Variable()

    on_expr_alloca = on_make_id_expr

    def on_expr_var(self, value: Any, *_: Any) -> trace.Node:
        node = self.node(value)
        if isinstance(node, trace.Apply) and node.operation == "frexp":
            return trace.Apply("frexp", [self._hold(node.operands[0])])
        variable = self._hold(node)
        if isinstance(node, trace.Atomic):
            node.holder = variable
        return variable

    def _svd(self, dtype: Any, matrix: Any, sweeps: int) -> list[trace.Variable]:
        outputs = [trace.Variable() for _ in range(21)]
        self.emit(trace.Svd(self.node(matrix), state.ir_type(dtype), sweeps, outputs))
        return outputs

    on_sifakis_svd_f32 = functools.partialmethod(_svd, ti.f32)
    on_sifakis_svd_f64 = functools.partialmethod(_svd, ti.f64)

    # Arguments, fields and arrays

    def _argument(self, argument: kernels.Argument) -> Any:
        if hasattr(argument.annotation, "members") or hasattr(argument.annotation, "ndim"):
            return argument
        param = Param(state.ir_type(ti.lang.util.cook_dtype(argument.annotation)), argument.name)
        self.trace.scalars[param] = argument.get
        return trace.Known(param)

    def on_make_arg_load_expr(self, slot: Sequence[int], *_: Any, **__: Any) -> Any:
        argument = self._slots.get(tuple(slot))
        is_foreign = argument is None or isinstance(argument.annotation, ti.types.sparse_matrix_builder)
        # A real function declares arguments of its own, in a run that is thrown away.
        is_kernels = isinstance(state.runtime().compiling_callable, core.Kernel)
        return self._argument(argument) if argument and is_kernels and not is_foreign else None

    def on_make_get_element_expr(self, base: Any, path: Sequence[int], *_: Any) -> Any:
        argument = self.peek(base)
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
        self.trace.arrays[buffer] = argument.get
        return trace.Global([buffer], element_shape, clamped=boundary == core.BoundaryMode.CLAMP)

    def on_make_external_tensor_grad_expr(self, array: Any) -> trace.Node | None:
        source = self.peek(array)
        return source and source.buffers[0].grad and trace.Global([source.buffers[0].grad], source.element_shape)

    def on_get_external_tensor_shape_along_axis(self, array: Any, axis: int, *_: Any) -> Any:
        source = self.peek(array)
        return trace.Known(source.buffers[0].shape[axis]) if source else "a texture"

    def _subscript(
        self, subscript: Callable[..., Any], builder: Any, value: Any, *indices: Any, **keywords: Any
    ) -> Any:
        if isinstance(value, ti.Field) and not isinstance(value, StructField):
            members = [member.ptr for member in value._get_field_members()]
            is_matrix = isinstance(value, ti.MatrixField)
            expr = value.ptr if is_matrix else members[0]
            if not self.peek(expr) and all(member.snode() for member in members):
                buffers = fields.buffers_of(value)
                shape = (value.n, value.m)[: value.ndim] if is_matrix else ()
                self._remember(expr, trace.Global(buffers, shape, buffers[0].handle.offsets))
                self.trace.fields.update(dict.fromkeys(buffers))
        return subscript(builder, value, *indices, **keywords)

    def _name_field(self, build: Callable[..., Any], context: Any, node: ast.Subscript) -> Any:
        result = build(context, node)
        if isinstance(field := getattr(node.value, "ptr", None), ti.Field) and not context.file.startswith(
            _TAICHI_FOLDER
        ):
            fields.name_field(field, ast.unparse(node.value))
        return result

    def _name_variable(self, create: Callable[..., Any], context: Any, name: str, value: Any) -> None:
        create(context, name, value)
        if not context.file.startswith(_TAICHI_FOLDER):
            self._name(name, value)

    def _name(self, name: str, value: Any) -> None:
        if isinstance(value, Struct):
            for key, member in value.entries.items():
                self._name(f"{name}.{key}", member)
        elif isinstance(value, Expr) and isinstance(variable := self.peek(value.ptr), trace.Variable):
            variable.name = variable.name or name

    def _cell_call(self, action: str, snode: Any, indices: Any, values: Any = None) -> trace.Node | None:
        container = fields.catalogue().container(snode)
        if container is None:
            return None
        node = trace.CellCall(action, container, self._expanded(indices))
        if action == "deactivate" and container.gate.kind != "bitmasked":  # which only clears a bit
            node.fields = [field for field in fields.fields_below(snode) if not field.is_gradient]
        if action == "append":
            node.values = self._expanded(values)
            node.fields = [fields.buffer_of_snode(snode.get_ch(k)) for k in range(snode.get_num_ch())]
            self.trace.fields.update(dict.fromkeys(node.fields))
            self.trace.unrepeatable.append(node)
        return node

    on_expr_snode_append = functools.partialmethod(_cell_call, "append")
    on_expr_snode_is_active = functools.partialmethod(_cell_call, "is_active")
    on_expr_snode_length = functools.partialmethod(_cell_call, "length")

    # Statements

    def _cell_statement(self, action: str, snode: Any, indices: Any, *_: Any) -> None:
        if node := self._cell_call(action, snode, indices):
            self.emit(node)

    on_insert_activate = functools.partialmethod(_cell_statement, "activate")
    on_insert_deactivate = functools.partialmethod(_cell_statement, "deactivate")

    def _no_activate(self, _kernel: Any, snode: Any) -> None:
        if not snode.is_place() and (container := fields.catalogue().container(snode)):
            self.trace.never_activated.append(container)

    def on_expr_assign(self, target: Any, value: Any, *_: Any) -> None:
        self.assign(self.node(target), self.node(value))

    def on_stop_grad(self, snode: Any) -> None:
        self.body.stopped.add(fields.catalogue().buffer(snode))

    def on_create_print(self, contents: list[Any], formats: list[str | None], *_: Any) -> None:
        self.emit(trace.Print([piece if isinstance(piece, str) else self.node(piece) for piece in contents], formats))

    def on_create_assert_stmt(self, condition: Any, message: str, *_: Any) -> None:
        self.emit(trace.Assert(self.node(condition), message))

    def on_create_kernel_exprgroup_return(self, group: Any, *_: Any) -> None:
        self.emit(trace.Return(self._expanded(group)))

    def on_insert_external_func_call(self, *_: Any) -> None:
        self.refuse("an external call")

    def on_insert_func_call(self, *_: Any) -> None:
        self.trace.real_call = self.trace.real_call or self.where

    def on_begin_frontend_if(self, condition: Any, *_: Any) -> None:
        self.emit(trace.If(self.node(condition)))

    def _begin_arm(self, arm: str) -> None:
        branch = self.body.statements[-1]
        self._open.append((branch, getattr(branch, arm)))

    on_begin_frontend_if_true = functools.partialmethod(_begin_arm, "then")
    on_begin_frontend_if_false = functools.partialmethod(_begin_arm, "otherwise")

    def on_pop_scope(self) -> None:
        owner, closed = self._open.pop()
        for variable, count in closed.assigned.items():
            self.body.assigned[variable] = self.body.assigned.get(variable, 0) + count * isinstance(owner, trace.If)

    on_end_frontend_range_for = on_end_frontend_struct_for = on_end_frontend_mesh_for = on_pop_scope

    def on_strictly_serialize(self) -> None:
        self._serial_next = True

    def _begin_loop(self, loop: trace.Repeat) -> None:
        self._open.append((self.emit(loop), loop.body))

    def _begin_for(self, indices: Any, bounds: Sequence[tuple[trace.Node, trace.Node]], cells: Any = None) -> trace.For:
        variables: list[Any] = self._nodes_of(indices)
        self._begin_loop(loop := trace.For(variables, bounds, self._serial_next, cells))
        self._serial_next = False
        return loop

    def on_begin_frontend_range_for(self, index: Any, start: Any, end: Any, *_: Any) -> None:
        self._begin_for([index], [(self.node(start), self.node(end))])

    def on_begin_frontend_struct_for_on_snode(self, indices: Any, snode: Any, *_: Any) -> None:
        shape = fields.shape_of(snode)
        offsets = (snode.offset if snode.is_place() else None) or [0] * len(shape)
        bounds = [(_literal(start), _literal(start + n)) for start, n in zip(offsets, shape, strict=True)]
        cells, is_serial = fields.catalogue().container(snode), self._serial_next and _serialises_struct_loops()
        self._serial_next = is_serial and cells is None
        loop = self._begin_for(indices, bounds, cells)
        loop.has_unknown_order = is_serial and not loop.serial
        for target, index in follow_memory(loop, fields.digits_of(snode), shape, offsets) if loop.serial else ():
            self.assign(target, index)

    def on_begin_frontend_struct_for_on_external_tensor(self, indices: Any, array: Any, *_: Any) -> None:
        ends = [self.on_get_external_tensor_shape_along_axis(array, axis) for axis in range(indices.size())]
        unknown = self.located(trace.Foreign("a texture", I32))
        self._serial_next &= _serialises_struct_loops()
        self._begin_for(indices, [(_literal(0), unknown if isinstance(end, str) else end) for end in ends])

    def on_begin_frontend_mesh_for(self, index: Any, *_: Any) -> None:
        self._begin_for([index], [(_literal(0), self.located(trace.Foreign("a mesh loop", I32)))])

    def on_begin_frontend_while(self, *_: Any) -> None:
        self._begin_loop(trace.While())

    def _leave_trip(self, *flags: str) -> None:
        loop = next(owner for owner, _ in reversed(self._open) if isinstance(owner, trace.Repeat))
        for flag in flags:
            self.assign(getattr(loop, flag), trace.Known(FALSE))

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
        loop, body = self._open[-1]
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
        names = ast_transformer.ASTTransformer.get_for_loop_targets(node)
        exprs = [context.get_var_by_name(name).ptr for name in names]
        targets = [self.peek(expr) for expr in exprs]
        loop.bounds = [(self._bound(start), self._bound(end)) for start, end in space.bounds]
        loop.body.statements.clear()
        if is_grouped:
            loop.indices = [trace.Variable() for _ in loop.bounds]
            self.assign(targets[0], self.located(trace.Tensor((len(loop.bounds),), I32, loop.indices)))
            return
        loop.indices = list(targets)
        for axis, expr in enumerate(exprs):
            # Unlike those of `range`, these indices take the type of the bounds.
            if (type := state.ir_type(expr.get_rvalue_type())) is not I32:
                index = loop.indices[axis] = trace.Variable(targets[axis].name)
                self.assign(targets[axis], self.located(trace.Apply("cast", [index], type)))

    def _bound(self, bound: Any) -> trace.Node:
        return self.node(bound.ptr) if isinstance(bound, Expr) else _literal(bound)


def _serialises_struct_loops() -> bool:
    """`serialize=True` gives such a loop one thread on the CPU, and has no effect on a GPU."""
    return state.device().is_cpu


def _literal(number: int) -> trace.Node:
    return trace.Known(i32(number))
