"""Straight-line code: arithmetic, memory, sparse cells and printing."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from ti_adstack.backends.taichi import blocks, expressions, fences, inlining
from ti_adstack.backends.taichi.expressions import Code, call, cast, infix, literal, negation
from ti_adstack.backends.taichi.listing import Listing, Names, string_literals
from ti_adstack.backends.taichi.signature import Signature, element_shape
from ti_adstack.backends.taichi.stacks import StackLayout
from ti_adstack.ir.nodes import Buffer, Const, Op, Param, Program, Region, Space, Value, const
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Atomic, Cell, CellAction, Load, Print, Scalar, Store, Svd, WarpSum
from ti_adstack.ir.types import I32, Type
from ti_adstack.memory.spans import group_of

_LONGEST_INLINED = 72  # characters


class StatementWriter:
    """Each kind of operation that is not scalar has a method `write_<name>`."""

    def __init__(self, program: Program, stacks: StackLayout, names: Names) -> None:
        self.out, self.signature, self.stacks = Listing(), Signature(names), stacks
        self.values: dict[Value, Code] = {}
        self.stack_bases: dict[Buffer, Code] = {}  # where this worker's first entry is
        self.in_parallel = False
        self._uses = inlining.count_uses(program.body)
        self._declared: dict[Value, Code] = {}  # ahead of the block that computes them
        self._inlined = set[Value]() if stacks.device.is_cpu else inlining.launch_integers(program.body)
        self._has_fences = stacks.device.name == "cuda"
        self.fenced = fences.fenced_values(program.body) if self._has_fences else set()
        self.zero: Code | None = None  # for the fences of one iteration

    def __getitem__(self, value: Value) -> Code:
        if isinstance(value, Const):
            return literal(value.type, value.value)
        return self.signature.number(value) if isinstance(value, Param) else self.values[value]

    def codes(self, values: Iterable[Value]) -> list[Code]:
        return [self[value] for value in values]

    def fresh(self, wish: str) -> Code:
        return Code(self.signature.names.fresh(wish))

    def declare(self, wish: str, code: Code) -> Code:
        name = self.fresh(wish)
        self.out.add(f"{name} = {code}")
        return name

    def define(self, value: Value, code: Code) -> None:
        if value in self._declared:
            self.values[value] = self._declared.pop(value)
            self.out.add(f"{self[value]} = {code}")
        elif value in self._inlined and len(code.text) <= _LONGEST_INLINED:
            self.values[value] = code
        else:
            self.values[value] = self.declare(value.name or "v", code)

    def region(self, region: Region) -> list[Code]:
        self._inlined |= inlining.inlinable(region, self._uses)
        for ops, outputs in blocks.split(region):
            if outputs is None:
                self._write(ops)
                continue
            self._declared.update({value: self.declare(value.name or "v", literal(value.type, 0)) for value in outputs})
            with self.out.block("if True", "short blocks compile faster"):
                self._write(ops)
                for value in outputs:
                    if value in self._declared:
                        self.define(value, self[value])
        return self.codes(region.yields)

    def _write(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.out.where = op.where
            if isinstance(op, Scalar):
                self.define(op.results[0], self._scalar(op))
            else:
                getattr(self, f"write_{op.name}")(op)

    def _scalar(self, op: Scalar) -> Code:
        args = self.codes(op.args)
        if self._has_fences and fences.hides_divisor(op):
            args[1] = call("fence", args[1], "hidden_zero()")
        code = expressions.scalar(op, args)
        return call("fence", code, self.zero or "hidden_zero()") if op.results[0] in self.fenced else code

    # Memory

    def element(self, op: Op, index: Sequence[Code] = ()) -> Code:
        buffer, signature, index = op.buffer, self.signature, index or self.codes(op.indices)
        if buffer.space is Space.FIELD:
            shifted = map(_shifted, index, buffer.handle.offsets)
            return Code(f"{signature.field(buffer)}{_subscript(list(shifted))}")
        if buffer.space is Space.ARRAY:
            rank = len(index) - len(element_shape(buffer))
            component = _subscript(index[rank:]) if index[rank:] else ""
            return Code(f"{signature.array(buffer)}{_subscript(index[:rank])}{component}")
        position = self.stack_bases.get(buffer) or signature.offset(buffer)
        if index:
            flat = index[0]
            for i, extent in zip(index[1:], buffer.shape[1:], strict=True):
                flat = infix(Operator.ADD, infix(Operator.MUL, flat, self[extent]), i)
            if buffer in self.stack_bases and not self.stacks.device.is_cpu:
                flat = infix(Operator.MUL, flat, signature.stride(buffer, self.stacks))
            position = infix(Operator.ADD, position, flat)
        return Code(f"{signature.pool(buffer)}[{position}]")

    def atomic_element(self, op: Op) -> Code:
        """Taichi makes a load and a store of an atomic that it can prove needless, unless `abs` hides the index.

        It fails in doing so for a product, and the load can crash in a list that another thread is lengthening.
        """
        container = op.buffer.container
        multiplies = isinstance(op, Atomic) and op.operation in (Operator.MUL, Operator.EXCHANGE)
        if not multiplies and not (container and container.gate.kind == "dynamic"):
            return self.element(op)
        return self.element(op, [self[i] if isinstance(i, Const) else call("ti.abs", self[i]) for i in op.indices])

    def operand(self, op: Op) -> Code:
        value, stored = op.args[-1], _stored_type(op.buffer)
        return literal(stored, value.value) if isinstance(value, Const) else cast(self[value], value.type, stored)

    def write_load(self, op: Load) -> None:
        self.define(op.results[0], cast(self.element(op), _stored_type(op.buffer), op.buffer.type))

    def write_store(self, op: Store) -> None:
        self.out.add(f"{self.element(op)} = {self.operand(op)}")

    def write_accumulate(self, op: Accumulate) -> None:
        element, term = self.element(op) if op.exclusive else self.atomic_element(op), self.operand(op)
        self.out.add(
            f"{element} = {infix(Operator.ADD, element, term)}" if op.exclusive else f"ti.atomic_add({element}, {term})"
        )

    def write_atomic(self, op: Atomic) -> None:
        [old], stored = op.results, _stored_type(op.buffer)
        if not self.in_parallel:
            element, operand = self.element(op), self.operand(op)
            self.define(old, cast(element, stored, old.type))
            new = (
                operand
                if op.operation is Operator.EXCHANGE
                else expressions.arithmetic(op.operation, stored, [element, operand])
            )
            self.out.add(f"{element} = {new}")
        elif op.operation in (Operator.MUL, Operator.EXCHANGE):
            self._multiply(op)
        else:
            update = call(f"ti.atomic_{op.operation}", self.atomic_element(op), self.operand(op))
            self.define(old, cast(update, stored, old.type))

    def _multiply(self, op: Atomic) -> None:
        element, operand, [old], type = self.atomic_element(op), self.operand(op), op.results, op.buffer.type
        self.define(old, cast(call("ti.atomic_mul", element, operand), _stored_type(op.buffer), type))
        if op.operation is Operator.EXCHANGE:
            assert op.args[-1] is const(type, 0), "multiplying can exchange only with zero"
            if type.is_float:
                is_finite = infix(Operator.LT, call("ti.abs", self[old]), literal(type, math.inf))
                with self.out.block(f"if {negation(is_finite)}"):
                    self.out.add(f"{element} = {operand}")

    def write_warp_sum(self, op: WarpSum) -> None:
        total, leads = self.fresh("total"), self.fresh("leads")
        self.out.add(f"{total}, {leads} = {call('warp_sum', *self.codes(op.args))}")
        self.values.update(zip(op.results, (total, leads), strict=True))

    def write_cell(self, op: Cell) -> None:
        action, args, [answer] = op.action, self.codes(op.args), op.results
        index, values = args[: op.rank], args[op.rank :]
        if len(values) > 1:
            # Taichi would reverse the order of keyword arguments.
            members = ", ".join(f"'member{k}': {value}" for k, value in enumerate(values))
            values = [call("ti.Struct", f"{{{members}}}")]
        operands = [] if action is CellAction.NO_ACTIVATE else [_listed(index), *values]
        code = call(f"ti.{action}", self.signature.node(op.container), *operands)
        if not op.writes or action is CellAction.APPEND:
            self.define(answer, call("ti.i32", code) if action is CellAction.IS_ACTIVE else code)
        else:
            self.out.add(code.text)
            self.values[answer] = literal(I32, 0)

    # The rest

    def write_svd(self, op: Svd) -> None:
        u, sigma, v = map(self.fresh, ("U", "sigma", "V"))
        matrix = _tensor((3, 3), iter(self.codes(op.args)))
        self.out.add(f"{u}, {sigma}, {v} = svd3({matrix}, ti.{op.args[0].type}, {op.sweeps})")
        entries = [f"{factor}[{i}, {j}]" for factor in (u, v) for i in range(3) for j in range(3)]
        entries += [f"{sigma}[{i}, {i}]" for i in range(3)]
        self.values.update(zip(op.results, map(Code, entries), strict=True))

    def write_print(self, op: Print) -> None:
        values = iter(self.codes(op.args))
        self.out.add("print(")
        for piece, specification in op.pieces:
            for argument in string_literals(piece) if isinstance(piece, str) else [_tensor(piece, values)]:
                if specification:
                    argument = f"formatted({argument}, {' '.join(string_literals(specification))})"
                self.out.add(f"    {argument},")
        self.out.add('    sep="", end="",')
        self.out.add(")")


def _stored_type(buffer: Buffer) -> Type:
    return buffer.type if buffer.is_users else group_of(buffer)[1]


def _shifted(index: Code, offset: int) -> Code:
    return infix(Operator.ADD if offset > 0 else Operator.SUB, index, Code(str(abs(offset)))) if offset else index


def _listed(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _subscript(index: Sequence[Code]) -> str:
    return _listed(index or [None])


def _tensor(shape: tuple[int, ...], values: Iterator[Code]) -> str:
    if not shape:
        return next(values).text
    rows = [_listed(itertools.islice(values, shape[-1])) for _ in range(math.prod(shape[:-1]))]
    return f"ti.Vector({rows[0]})" if len(shape) == 1 else f"ti.Matrix({_listed(rows)})"
