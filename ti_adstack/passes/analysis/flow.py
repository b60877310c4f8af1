"""What each value is computed from, and where each operation stands."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from ti_adstack.ir.nodes import Op, Program, Region, Value
from ti_adstack.ir.ops import If, Loop, Parallel


def controls(op: Op) -> Sequence[Value]:
    """What decides whether, and how often, the regions of `op` run."""
    if isinstance(op, Loop):
        return [op.args[0], *op.body.params[1 : 1 + op.guarded]]
    return op.args if isinstance(op, (If, Parallel)) else ()


def data_sources(value: Value) -> Sequence[Value]:
    op = value.op
    if op is None:
        return ()
    if isinstance(op, Loop):
        carried = value.index - value.is_param
        return (op.args[carried + 1], op.body.yields[carried]) if carried >= 0 else ()
    if value.is_param:
        return ()
    if isinstance(op, (If, Parallel)):
        return [region.yields[value.index] for region in op.regions]
    return [*op.args, *op.body.yields] if op.regions else op.args


def sources(value: Value) -> Sequence[Value]:
    if value.op is None or not value.op.regions or value.is_param:
        return data_sources(value)
    return [*data_sources(value), *controls(value.op)]


def closure(start: Iterable[Value], step: Callable[[Value], Iterable[Value]] = sources) -> set[Value]:
    found = set(start)
    pending = list(found)
    while pending:
        for value in step(pending.pop()):
            if value not in found:
                found.add(value)
                pending.append(value)
    return found


def defined_values(op: Op) -> list[Value]:
    return [*op.results, *(param for region in op.regions for param in region.params)] if op.regions else op.results


def indices_of(op: Op) -> Sequence[Value]:
    """The counters of a loop or a parallel loop."""
    return op.body.params[:1] if isinstance(op, Loop) else op.body.params if isinstance(op, Parallel) else ()


def extent_of(index: Value) -> Value:
    assert index.op
    return index.op.args[index.index]


def nesting(program: Program) -> dict[Op, tuple[Op, ...]]:
    """Every operation, in source order, with those around it, outermost first."""
    around: dict[Op, tuple[Op, ...]] = {}

    def visit(region: Region, outer: tuple[Op, ...]) -> None:
        for op in region.ops:
            around[op] = outer
            for inner in op.regions:
                visit(inner, (*outer, op))

    visit(program.body, ())
    return around


def in_order(region: Region) -> Iterator[Value]:
    """Every value that is defined in `region`, each after its sources, but for those from an earlier trip."""
    yield from region.params
    for op in region.ops:
        for inner in op.regions:
            yield from in_order(inner)
        yield from op.results
