"""Makes the forward pass find the races that only the data shows, for `check_races=True`.

    parallel i: y[to[i]] = v   ->   parallel e: clear the shadows of y[e]
                                    parallel i: y[to[i]] = v; note i, the line and v in the shadows of y[to[i]]
                                    parallel e: check the shadows of y[e]

A shadow keeps the least and the greatest of what was noted in it. That is enough to tell whether two iterations met,
and does not depend on the order of the threads. Accesses that the indices keep apart are not noted.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ti_adstack.ir import recipes, types
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import TRUE, Buffer, Op, Program, Space, Value, const, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Fault, Load, Parallel, Store
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.types import I32, I64
from ti_adstack.passes.analysis import needs, races
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals

_STORE, _ADDITION, _LOAD, _VALUE = "stores to", "updates", "reads", "value"


def check_races(program: Program) -> Program:
    activity, intervals = Activity(program), Intervals(Affine(program))
    found: dict[Op, dict[Buffer, list[races.Suspect]]] = defaultdict(lambda: defaultdict(list))
    for suspect in races.suspects(activity, needs.needed_values(activity), intervals):
        found[suspect.task][suspect.write.buffer].append(suspect)
    return _Checking(found).run(program) if found else program


def _role(op: Op) -> str:
    return _STORE if isinstance(op, Store) else _LOAD if isinstance(op, Load) else _ADDITION


class _RaceMarks(NamedTuple):
    least: Buffer
    greatest: Buffer


class _Watch:
    """The shadows of one buffer in one parallel loop. A mark in one is `iteration * len(sites) + site`."""

    def __init__(self, b: Builder, buffer: Buffer, suspects: Sequence[races.Suspect]) -> None:
        self.b, self.buffer = b, buffer
        self.ops = dict.fromkeys(op for _, *pair in suspects for access in pair for op in access.ops)
        self.sites = list(dict.fromkeys(op.where for op in self.ops))
        self.clashes = list(dict.fromkeys((_role(write.ops[0]), _role(other.ops[0])) for _, write, other in suspects))
        # An axis on which the whole loop stays at one index, such as time, needs no room.
        columns = [set(column) for column in zip(*(op.indices for op in self.ops), strict=True)]
        self.fixed = {axis: i for axis, (i, *others) in enumerate(columns) if not others and i.depth == 0}
        self.axes = [axis for axis in range(len(columns)) if axis not in self.fixed]
        self.shape = tuple(buffer.shape[axis] for axis in self.axes)
        roles = [*dict.fromkeys(map(_role, self.ops)), *([_VALUE] if (_STORE, _STORE) in self.clashes else [])]
        self.shadows = {role: _RaceMarks(self._new_buffer(), self._new_buffer()) for role in roles}

    def _new_buffer(self) -> Buffer:
        return Buffer(f"{self.buffer.name}.shadow", I64, self.shape, Space.SCRATCH)

    def clear(self, *element: Value) -> list[Value]:
        for least, greatest in self.shadows.values():
            self.b.store(least, element, const(I64, I64.range[1]))
            self.b.store(greatest, element, const(I64, I64.range[0]))
        return []

    def note(self, op: Op, args: Sequence[Value], iteration: Value) -> None:
        b, element = self.b, [args[axis] for axis in self.axes]
        noted = {_role(op): b.add(b.mul(iteration, len(self.sites)), self.sites.index(op.where))}
        if isinstance(op, Store) and _VALUE in self.shadows:
            value = args[-1]
            noted[_VALUE] = b.cast(
                b.bitcast(value, types.integer(value.type.bits)) if value.type.is_float else value, I64
            )
        for role, mark in noted.items():
            b.atomic(Operator.MIN, self.shadows[role].least, element, mark)
            b.atomic(Operator.MAX, self.shadows[role].greatest, element, mark)

    def check(self, element: Sequence[Value], fixed: dict[int, Value]) -> list[Value]:
        b, count = self.b, len(self.sites)
        index = {**dict(zip(self.axes, element, strict=True)), **fixed}
        offsets = self.buffer.handle.offsets if self.buffer.space is Space.FIELD else [0] * len(index)
        shown = [b.add(index[axis], offset) for axis, offset in enumerate(offsets)]
        lines = [i32(where.line if where else 0) for where in self.sites]
        for roles, is_race, write, other in self._meetings(element):
            line = recipes.choose(b, b.cast(b.mod(other, count), I32), lines)
            for where in dict.fromkeys(op.where for op in self.ops if _role(op) == roles[0]):
                b.where = where
                is_here = b.and_(is_race, b.eq(b.mod(write, count), self.sites.index(where)))
                b.check(b.not_(is_here), self._fault(*roles), *shown, line)
        return []

    def _meetings(self, element: Sequence[Value]) -> Iterator[tuple[tuple[str, str], Value, Value, Value]]:
        """Each is two roles, whether they race on the element, and a mark of each."""
        b, count = self.b, len(self.sites)
        marks = {role: [b.load(buffer, element) for buffer in shadow] for role, shadow in self.shadows.items()}
        for roles in self.clashes:
            (first, last), (other_first, other_last) = (marks[role] for role in roles)
            both_came = b.and_(b.le(first, last), b.le(other_first, other_last))
            is_rivalry = roles[0] == roles[1]
            matters = b.and_(both_came, b.ne(*marks[_VALUE]) if is_rivalry else TRUE)
            for write, other in [(first, other_last), (last, other_first)][: 1 if is_rivalry else 2]:
                yield roles, b.and_(matters, b.ne(b.floordiv(write, count), b.floordiv(other, count))), write, other

    def _fault(self, role: str, other: str) -> Fault:
        name, bracket, component = self.buffer.name.partition("[")
        element = f"`{name}[{', '.join(['%d'] * len(self.buffer.shape)) or None}]{bracket}{component}`"
        rival = "stores a different value in" if other == role else other
        return Fault(
            "race",
            f"a data race makes the gradient undefined: one parallel iteration {role} {element} here, "
            f"and another {rival} it on line %d.",
        )


class _Checking(Rewriter):
    def __init__(self, found: dict[Op, dict[Buffer, list[races.Suspect]]]) -> None:
        super().__init__()
        self.found = found
        self.watches: dict[Op, _Watch] = {}
        self.iteration: Value = const(I64, 0)

    def visit_parallel(self, op: Parallel) -> Sequence[Value]:
        b, extents = self.b, self.map(op.args)
        watches = [_Watch(b, buffer, suspects) for buffer, suspects in self.found.get(op, {}).items()]
        self.watches = {access: watch for watch in watches for access in watch.ops}

        def body(*index: Value) -> list[Value]:
            self.iteration = const(I64, 0)
            for i, extent in zip(index, extents, strict=True) if watches else ():
                self.iteration = b.add(b.mul(self.iteration, b.cast(extent, I64)), b.cast(i, I64))
            return self.inline(op.body, index)

        for watch in watches:
            b.parallel(watch.shape, watch.clear)
        results = b.parallel(extents, body, op)
        for watch in watches:
            fixed = {axis: self[index] for axis, index in watch.fixed.items()}
            b.parallel(watch.shape, lambda *element, watch=watch, fixed=fixed: watch.check(element, fixed))
        return results

    def visit(self, op: Op) -> Sequence[Value]:
        if watch := self.watches.get(op):
            b, args = self.b, self.map(op.args)
            counts = recipes.in_bounds(b, op.buffer, self.map(op.indices))
            if op.writes and (load := races.copied_load(op)):
                counts = b.and_(counts, b.not_(b.all(list(map(b.eq, self.map(load.args), args)))))
            b.when(counts, lambda: watch.note(op, args, self.iteration))
        return super().visit(op)
