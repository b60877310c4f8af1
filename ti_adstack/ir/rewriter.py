"""Copies IR through a builder. Passes override `visit`, or define `visit_<Op.name>`, to change it on the way."""

import dataclasses
from collections.abc import Iterable, Sequence

from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import TRUE, Const, Op, Program, Region, Value, written_buffers
from ti_adstack.ir.ops import If, Load, Loop, Parallel, Scalar, Store, Svd


class Rewriter:
    def __init__(self, builder: Builder | None = None) -> None:
        self.b = builder or Builder()
        self.values: dict[Value, Value] = {}

    def run(self, program: Program) -> Program:
        self.b.where = program.where
        self.inline(program.body)
        return program.with_body(self.b.finish())

    def __getitem__(self, value: Value) -> Value:
        return self.values.get(value, value)

    def map(self, values: Iterable[Value]) -> list[Value]:
        return [self.values.get(value, value) for value in values]

    def bind(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        for source, copy in zip(old, new, strict=True):
            self.values[source] = copy
            if copy.name is None and not isinstance(copy, Const):
                copy.name = source.name

    def inline(self, region: Region, params: Sequence[Value] = ()) -> list[Value]:
        """Copy the operations of `region` to the current place, and return what it yields."""
        self.bind(region.params, params)
        for op in region.ops:
            self.b.where = op.where
            self.bind(op.results, self.visit(op))
        return self.map(region.yields)

    def visit(self, op: Op) -> Sequence[Value]:
        return getattr(self, "visit_" + op.name, self.copy)(op)

    def copy(self, op: Op) -> Sequence[Value]:
        b, args = self.b, self.map(op.args)
        types = [result.type for result in op.results]
        match op:
            case Scalar():
                return [b(op.operator, *args, type=types[0])]
            case Load():
                return [b.load(op.buffer, args, op.detached)]
            case Store():
                b.store(op.buffer, args[:-1], args[-1])
                return []
            case Svd():
                return b.svd(args, op.sweeps)
            case If():
                return b.branch(args[0], lambda: self.inline(op.regions[0]), lambda: self.inline(op.regions[1]))
            case Loop():
                return self.copy_loop(op)
            case Parallel():
                return b.parallel(args, lambda *index: self.inline(op.body, index), op)
        return b.op(op, args, types, self.copy_regions(op))

    def copy_regions(self, op: Op) -> list[Region]:
        return [
            self.b.region([param.type for param in region.params], lambda *params, r=region: self.inline(r, params))
            for region in op.regions
        ]

    def copy_loop(self, op: Loop) -> Sequence[Value]:
        """Carried values that no trip changes are no longer carried."""
        trips, *inits = self.map(op.args)
        params, yields = op.body.params[1:], op.body.yields
        guarded = op.guarded and not (inits[0] is TRUE and yields[0] in (TRUE, params[0]))
        changing = [
            k for k, init in enumerate(op.args[1:]) if yields[k] not in (params[k], init) or (guarded and k == 0)
        ]
        if op.guarded and not guarded and 0 in changing:
            changing.remove(0)

        def merged(carried: Sequence[Value]) -> list[Value]:
            changed = dict(zip(changing, carried, strict=True))
            return [changed.get(k, init) for k, init in enumerate(inits)]

        def body(trip: Value, *carried: Value) -> list[Value]:
            nexts = self.inline(op.body, [trip, *merged(carried)])
            return [nexts[k] for k in changing]

        like = dataclasses.replace(op, guarded=guarded)
        return merged(self.b.loop(trips, [inits[k] for k in changing], body, like, self.written_in(op)))

    def written_in(self, op: Op) -> frozenset | None:
        """What the copy of a loop writes; None from a pass that adds writes to buffers which the loop loads."""
        return written_buffers(op.body)
