"""Removes dead code. Copying through a builder does the rest: constants, repeats and loop invariants."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ti_adstack.ir.nodes import Buffer, Op, Program, Region, Space, Value
from ti_adstack.ir.ops import Custom, If, Jacobian, Load, Loop, Parallel, Store
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.passes.analysis import flow


def simplify(program: Program) -> Program:
    return remove_dead_code(Rewriter().run(remove_dead_code(program)))


def remove_dead_code(program: Program) -> Program:
    """In place. A push that nothing pops is dead too, which is how a stack comes to hold only what is needed."""
    around = flow.nesting(program)
    kept: set[Op] = set()
    pushes: dict[Buffer, list[Op]] = defaultdict(list)

    def keep(op: Op) -> Iterator[Value]:
        yield from op.args
        for outer in (*around[op], op):
            if outer not in kept:
                kept.add(outer)
                yield from outer.results if isinstance(outer, (Custom, Jacobian)) else flow.controls(outer)

    def step(value: Value) -> Iterator[Value]:
        yield from flow.sources(value)
        if isinstance(value.op, Load):
            for push in pushes.pop(value.op.buffer, ()):
                yield from keep(push)

    roots: list[Value] = []
    for op in around:
        if isinstance(op, Store) and op.buffer.space is Space.STACK:
            pushes[op.buffer].append(op)
        elif op.has_effect:
            roots += keep(op)
    _prune(program.body, kept, flow.closure(roots, step))
    return program


def _prune(region: Region, kept: set[Op], live: set[Value]) -> None:
    region.ops = [op for op in region.ops if op in kept or not live.isdisjoint(op.results)]
    for op in region.ops:
        if isinstance(op, Loop):
            used = [
                result in live or param in live for result, param in zip(op.results, op.body.params[1:], strict=True)
            ]
            op.args[1:], op.body.params[1:] = _where(used, op.args[1:]), _where(used, op.body.params[1:])
        else:
            used = [result in live for result in op.results]
        if isinstance(op, (Loop, If, Parallel)):
            op.results = _where(used, op.results)
            for inner in op.regions:
                inner.yields = _where(used, inner.yields)
            op.adopt()
        for inner in op.regions:
            _prune(inner, kept, live)


def _where(used: Sequence[bool], values: Sequence[Value]) -> list[Value]:
    return [value for value, is_used in zip(values, used, strict=True) if is_used]
