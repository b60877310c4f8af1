"""Straight-line code: arithmetic, memory, sparse cells and printing."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from ti_adstack.backends.interface import pool_of
from ti_adstack.backends.taichi import expressions, inlining
from ti_adstack.backends.taichi.expressions import Code, call, cast, infix, literal, negation
from ti_adstack.backends.taichi.listing import Listing, string_literals
from ti_adstack.backends.taichi.signature import Signature, element_shape
from ti_adstack.backends.taichi.stacks import StackLayout
from ti_adstack.ir import semantics
from ti_adstack.ir.nodes import CELL_QUERIES, Buffer, Const, Op, Param, Program, Region, Value, const
from ti_adstack.ir.types import I32, Type

_LONGEST_INLINED = 72  # characters


class StatementWriter:
    """Each kind of operation that is not scalar has a method `write_<kind>`."""

    def __init__(self, program: Program, stacks: StackLayout) -> None:
        self.out, self.signature, self.stacks = Listing(), Signature(), stacks
        self.values: dict[Value, Code] = {}
        self.stack_bases: dict[Buffer, Code] = {}  # where this worker's first entry is
        self.uses = inlining.count_uses(program.body)
        self._inlined: set[Value] = set()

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
        is_inlined = value in self._inlined and len(code.text) <= _LONGEST_INLINED
        self.values[value] = code if is_inlined else self.declare(value.name or "v", code)

    def region(self, region: Region) -> list[Code]:
        self._inlined |= inlining.inlinable(region, self.uses)
        for op in region.ops:
            self.out.where = op.where
            if op.kind in semantics.SCALAR:
                self.define(op.results[0], expressions.scalar(op, self.codes(op.args)))
            else:
                getattr(self, f"write_{op.kind}")(op)
        return self.codes(region.yields)

    # Memory

    def element(self, op: Op) -> Code:
        buffer, signature, index = op.buffer, self.signature, self.codes(op.indices)
        if buffer.space == "field":
            shifted = map(_shifted, index, buffer.handle.offsets)
            return Code(f"{signature.field(buffer)}{_subscript(list(shifted))}")
        if buffer.space == "array":
            rank = len(index) - len(element_shape(buffer))
            component = _subscript(index[rank:]) if index[rank:] else ""
            return Code(f"{signature.array(buffer)}{_subscript(index[:rank])}{component}")
        position = self.stack_bases.get(buffer) or signature.offset(buffer)
        if index:
            flat = index[0]
            for i, extent in zip(index[1:], buffer.shape[1:], strict=True):
                flat = infix("add", infix("mul", flat, self[extent]), i)
            if buffer in self.stack_bases and not self.stacks.device.is_cpu:
                flat = infix("mul", flat, signature.stride(buffer, self.stacks))
            position = infix("add", position, flat)
        return Code(f"{signature.pool(buffer)}[{position}]")

    def operand(self, op: Op) -> Code:
        value, stored = op.args[-1], _stored_type(op.buffer)
        return literal(stored, value.value) if isinstance(value, Const) else cast(self[value], value.type, stored)

    def write_load(self, op: Op) -> None:
        self.define(op.results[0], cast(self.element(op), _stored_type(op.buffer), op.buffer.type))

    def write_store(self, op: Op) -> None:
        self.out.add(f"{self.element(op)} = {self.operand(op)}")

    def write_accumulate(self, op: Op) -> None:
        element, term = self.element(op), self.operand(op)
        self.out.add(f"{element} = {infix('add', element, term)}" if op.attr else f"ti.atomic_add({element}, {term})")

    def write_atomic(self, op: Op) -> None:
        element, operand, [old], type = self.element(op), self.operand(op), op.results, op.buffer.type
        is_exchange = op.attr == "exchange"
        assert not is_exchange or op.args[-1] is const(type, 0), "Taichi can exchange only with zero, by multiplying"
        atomic = call(f"ti.atomic_{'mul' if is_exchange else op.attr}", element, operand)
        self.define(old, cast(atomic, _stored_type(op.buffer), type))
        if is_exchange and type.is_float:
            with self.out.block(f"if {negation(infix('lt', call('ti.abs', self[old]), literal(type, math.inf)))}"):
                self.out.add(f"{element} = {operand}")

    def write_cell(self, op: Op) -> None:
        action, args, [answer] = op.attr.action, self.codes(op.args), op.results
        index, values = args[: op.attr.rank], args[op.attr.rank :]
        if len(values) > 1:
            # Taichi would reverse the order of keyword arguments.
            members = ", ".join(f"'member{k}': {value}" for k, value in enumerate(values))
            values = [call("ti.Struct", f"{{{members}}}")]
        code = call(f"ti.{action}", self.signature.node(op.attr.container), _listed(index), *values)
        if action in CELL_QUERIES or action == "append":
            self.define(answer, call("ti.i32", code) if action == "is_active" else code)
        else:
            self.out.add(code.text)
            self.values[answer] = literal(I32, 0)

    # The rest

    def write_svd(self, op: Op) -> None:
        u, sigma, v = map(self.fresh, ("U", "sigma", "V"))
        matrix = _tensor((3, 3), iter(self.codes(op.args)))
        self.out.add(f"{u}, {sigma}, {v} = svd3({matrix}, ti.{op.args[0].type}, {op.attr})")
        entries = [f"{factor}[{i}, {j}]" for factor in (u, v) for i in range(3) for j in range(3)]
        entries += [f"{sigma}[{i}, {i}]" for i in range(3)]
        self.values.update(zip(op.results, map(Code, entries), strict=True))

    def write_print(self, op: Op) -> None:
        values = iter(self.codes(op.args))
        self.out.add("print(")
        for piece, specification in op.attr:
            for argument in string_literals(piece) if isinstance(piece, str) else [_tensor(piece, values)]:
                if specification:
                    argument = f"formatted({argument}, {' '.join(string_literals(specification))})"
                self.out.add(f"    {argument},")
        self.out.add('    sep="", end="",')
        self.out.add(")")


def _stored_type(buffer: Buffer) -> Type:
    return buffer.type if buffer.is_users else pool_of(buffer)[1]


def _shifted(index: Code, offset: int) -> Code:
    return infix("add" if offset > 0 else "sub", index, Code(str(abs(offset)))) if offset else index


def _listed(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _subscript(index: Sequence[Code]) -> str:
    return _listed(index or [None])


def _tensor(shape: tuple[int, ...], values: Iterator[Code]) -> str:
    if not shape:
        return next(values).text
    rows = [_listed(itertools.islice(values, shape[-1])) for _ in range(math.prod(shape[:-1]))]
    return f"ti.Vector({rows[0]})" if len(shape) == 1 else f"ti.Matrix({_listed(rows)})"
