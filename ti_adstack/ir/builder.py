"""Builds IR that is already clean: constants folded, repeats shared and invariants placed outside their loops."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ti_adstack.errors import Location
from ti_adstack.ir import semantics
from ti_adstack.ir.folding import fold
from ti_adstack.ir.nodes import (
    FALSE,
    TRUE,
    Buffer,
    Const,
    Fault,
    Loop,
    Number,
    Op,
    Parallel,
    Region,
    Value,
    const,
)
from ti_adstack.ir.types import BOOL, I32, Type

Operand = Value | Number
Values = Sequence[Value]

# A branch whose arms have no more than this many cheap operations becomes a `select`.
_FLATTEN_LIMIT = 8


@dataclasses.dataclass
class _Scope:
    kind: str
    surely_runs: bool = False
    written: frozenset[Buffer] | None = None  # by the whole of a loop's body; None if not known in advance
    ops: list[Op] = dataclasses.field(default_factory=list)
    computed: dict[tuple, list[Value]] = dataclasses.field(default_factory=dict)
    contents: dict[Buffer, dict[tuple, Value]] = dataclasses.field(default_factory=dict)
    stale: set[Buffer] = dataclasses.field(default_factory=set)  # written since the scope opened

    def hides(self, buffer: Buffer) -> bool:
        """Whether what outer scopes know of `buffer` may be out of date in here."""
        if self.kind in ("loop", "parallel") and (self.written is None or {buffer, buffer.structure} & self.written):
            return True
        return buffer in self.stale


def can_speculate(kind: str, args: Values) -> bool:
    """Whether an operation may run where the source would have skipped it."""
    if kind in semantics.INTEGER_DIVISIONS and not args[0].type.is_float:
        return isinstance(args[1], Const) and args[1].value > 0
    return kind in semantics.SCALAR


class Builder:
    def __init__(self, where: Location | None = None) -> None:
        self.where = where
        self._scopes = [_Scope("top")]

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def finish(self) -> Region:
        return Region(ops=self._scopes[0].ops)

    @contextlib.contextmanager
    def outside(self, depth: int) -> Iterator[None]:
        """Build in an outer region, just before the operation that is still open there."""
        scopes, self._scopes = self._scopes, self._scopes[: depth + 1]
        yield
        self._scopes = scopes

    # Scalars

    def __call__(self, kind: str, *operands: Operand, type: Type | None = None) -> Value:
        """A scalar operation. Python numbers take the type of the other operands."""
        like = next((x.type for x in reversed(operands) if isinstance(x, Value)), I32)
        args = [x if isinstance(x, Value) else const(like, x) for x in operands]
        if kind in semantics.COMMUTATIVE and isinstance(args[0], Const):
            args.reverse()
        type = type or (BOOL if kind in semantics.COMPARISONS else like)
        return fold(self, kind, args, type) or self.pure(kind, args, [type])[0]

    def cast(self, value: Value, type: Type) -> Value:
        return value if value.type is type else self("cast", value, type=type)

    def all(self, conditions: Sequence[Value]) -> Value:
        result: Value = TRUE
        for condition in conditions:
            result = self("and", result, condition)
        return result

    def sum(self, terms: Sequence[Value]) -> Value:
        result = terms[0]
        for term in terms[1:]:
            result = self("add", result, term)
        return result

    def pure(self, kind: str, args: Values, types: Sequence[Type], attr: Any = None) -> list[Value]:
        key = (kind, attr, types[0], frozenset(args) if kind in semantics.COMMUTATIVE else tuple(args))
        for scope in reversed(self._scopes):
            if key in scope.computed:
                return scope.computed[key]
        depth = self.depth
        if can_speculate(kind, args):
            ready = max(arg.depth for arg in args)
            depth = next((d for d in range(ready, depth) if self._scopes[d + 1].kind == "loop"), depth)
        results = self._scopes[depth].computed[key] = self._place(depth, kind, args, types, attr=attr)
        return results

    def op(self, kind: str, args: Values, types: Sequence[Type] = (), **details: Any) -> list[Value]:
        """An operation that is neither moved nor shared."""
        results = self._place(self.depth, kind, args, types, **details)
        if self._scopes[-1].ops[-1].writes:
            self._forget(details["buffer"])
        return results

    def _place(self, depth: int, kind: str, args: Values, types: Sequence[Type], **details: Any) -> list[Value]:
        results = [Value(type, depth) for type in types]
        self._scopes[depth].ops.append(Op(kind, args, results, where=self.where, **details))
        return results

    # Memory

    def load(self, buffer: Buffer, index: Values, detached: bool = False) -> Value:
        key = (detached, *index)
        for scope in reversed(self._scopes):
            if known := scope.contents.get(buffer, {}).get(key):
                return known
            if scope.hides(buffer):
                break
        depth = self.depth
        ready = max((value.depth for value in index), default=0)
        while depth > ready and self._scopes[depth].surely_runs and not self._scopes[depth].hides(buffer):
            depth -= 1
        [value] = self._place(depth, "load", index, [buffer.type], buffer=buffer, attr=detached)
        self._scopes[depth].contents.setdefault(buffer, {})[key] = value
        return value

    def store(self, buffer: Buffer, index: Values, value: Value) -> None:
        self.op("store", [*index, value], buffer=buffer)
        if buffer.is_users and (buffer.layout is not None or buffer.space == "array"):
            stops_gradient = buffer.type.is_float and buffer.grad is None
            self._scopes[-1].contents[buffer] = {(False, *index): self("detach", value) if stops_gradient else value}

    def accumulate(self, buffer: Buffer, index: Values, value: Value, exclusive: bool = False) -> None:
        self.op("accumulate", [*index, value], buffer=buffer, attr=exclusive)

    def atomic(self, operation: str, buffer: Buffer, index: Values, value: Value) -> Value:
        return self.op("atomic", [*index, value], [buffer.type], buffer=buffer, attr=operation)[0]

    def check(self, condition: Value, fault: Fault) -> None:
        if condition is not TRUE:
            self.op("check", [condition], attr=fault)

    def _forget(self, buffer: Buffer) -> None:
        for scope in self._scopes:
            # Deactivating a cell changes every field of its tree.
            for known in [buffer, *(other for other in scope.contents if other.structure is buffer)]:
                scope.contents.pop(known, None)
                scope.stale.add(known)

    # Control flow

    def region(self, types: Sequence[Type], body: Callable[..., Values], scope: _Scope | None = None) -> Region:
        self._scopes.append(scope or _Scope("arm"))
        where = self.where
        params = [Value(type, self.depth) for type in types]
        try:
            return Region(params, yields=body(*params), ops=self._scopes[-1].ops)
        finally:
            self.where = where
            self._scopes.pop()

    def branch(self, condition: Value, then: Callable[[], Values], otherwise: Callable[[], Values]) -> list[Value]:
        if isinstance(condition, Const):
            return list(otherwise() if condition is FALSE else then())
        return self.join(condition, self.region((), then), self.region((), otherwise))

    def join(self, condition: Value, then: Region, otherwise: Region) -> list[Value]:
        """The `if` of two arms that were built by `region`."""
        ops = then.ops + otherwise.ops
        cheap = all(can_speculate(op.kind, op.args) and op.kind not in semantics.TRANSCENDENTAL for op in ops)
        if cheap and len(ops) <= _FLATTEN_LIMIT:
            return self._flatten(condition, then, otherwise)
        pairs = list(zip(then.yields, otherwise.yields, strict=True))
        differing = list(dict.fromkeys((a, b) for a, b in pairs if a is not b))
        then.yields, otherwise.yields = [a for a, _ in differing], [b for _, b in differing]
        results = self.op("if", [condition], [a.type for a, _ in differing], regions=[then, otherwise])
        merged = dict(zip(differing, results, strict=True))
        return [merged.get(pair, pair[0]) for pair in pairs]

    def _flatten(self, condition: Value, then: Region, otherwise: Region) -> list[Value]:
        moved: dict[Value, Value] = {}
        where = self.where
        for op in then.ops + otherwise.ops:
            self.where, [result] = op.where, op.results
            moved[result] = self(op.kind, *(moved.get(arg, arg) for arg in op.args), type=result.type)
        self.where = where
        pairs = zip(then.yields, otherwise.yields, strict=True)
        return [self("select", condition, moved.get(a, a), moved.get(b, b)) for a, b in pairs]

    def when(self, condition: Value, then: Callable[[], object]) -> None:
        def arm() -> Values:
            then()
            return ()

        self.branch(condition, arm, lambda: ())

    def loop(
        self,
        trips: Value,
        inits: Values,
        body: Callable[..., Values],
        attr: Loop | None = None,
        written: frozenset[Buffer] | None = None,
    ) -> list[Value]:
        """`body(trip, *carried)` gives the next carried values. Knowing what it writes lets loads move out."""
        attr = attr or Loop()
        surely_runs = isinstance(trips, Const) and trips.value > 0 and (not attr.guarded or inits[0] is TRUE)
        types = [init.type for init in inits]
        region = self.region([I32, *types], body, _Scope("loop", surely_runs, written))
        return self.op("loop", [trips, *inits], types, regions=[region], attr=attr)

    def parallel(self, extents: Values, body: Callable[..., Values], attr: Parallel | None = None) -> list[Value]:
        """`body(*indices)` gives what each iteration adds to the results."""
        # Nothing is shared with the code outside: a value that crosses the boundary costs a trip through memory.
        outer = self._scopes[0]
        outer.computed.clear()
        region = self.region([I32] * len(extents), body, _Scope("parallel"))
        types = [value.type for value in region.yields]
        attr = attr or Parallel()
        structure = attr.cells.structure if attr.cells else None
        return self.op("parallel", extents, types, regions=[region], attr=attr, buffer=structure)
