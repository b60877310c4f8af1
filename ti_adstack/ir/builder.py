"""Builds IR that is already clean: constants folded, repeats shared and invariants placed outside their loops."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ti_adstack.errors import Location
from ti_adstack.ir import semantics
from ti_adstack.ir.folding import fold
from ti_adstack.ir.nodes import FALSE, TRUE, Buffer, Const, Number, Op, Region, Space, Value, const
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Atomic, Check, Fault, If, Load, Loop, Parallel, Scalar, Store, Svd
from ti_adstack.ir.types import BOOL, I32, Type

Values = Sequence[Value]

# A branch whose arms have no more than this many cheap operations becomes a `select`.
_FLATTEN_LIMIT = 8


@dataclasses.dataclass
class _Scope:
    owner: type[Op] | None = None  # `Loop` or `Parallel`, if it is the body of one
    surely_runs: bool = False
    written: frozenset[Buffer] | None = None  # by the whole of a loop's body; None if not known in advance
    ops: list[Op] = dataclasses.field(default_factory=list)
    computed: dict[tuple, list[Value]] = dataclasses.field(default_factory=dict)
    contents: dict[Buffer, dict[tuple, Value]] = dataclasses.field(default_factory=dict)
    stale: set[Buffer] = dataclasses.field(default_factory=set)  # written since the scope opened

    def hides(self, buffer: Buffer) -> bool:
        """Whether what outer scopes know of `buffer` may be out of date in here."""
        if self.owner and (self.written is None or {buffer, buffer.structure} & self.written):
            return True
        return buffer in self.stale


def can_speculate(operator: Operator | None, args: Values) -> bool:
    """Whether an operation may run where the source would have skipped it."""
    if operator in semantics.INTEGER_DIVISIONS and not args[0].type.is_float:
        return isinstance(args[1], Const) and args[1].value > 0
    return operator is not None


def _method(operator: Operator) -> Callable[..., Value]:
    return lambda builder, *operands: builder(operator, *operands)


class Builder:
    def __init__(self, where: Location | None = None) -> None:
        self.where = where
        self._scopes = [_Scope()]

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

    def __call__(self, operator: Operator, *operands: Value | Number, type: Type | None = None) -> Value:
        """A scalar operation. Python numbers take the type of the other operands."""
        like = I32
        for x in operands:
            if isinstance(x, Value):
                like = x.type
        args = [x if isinstance(x, Value) else const(like, x) for x in operands]
        if operator in semantics.COMMUTATIVE and isinstance(args[0], Const):
            args.reverse()
        type = type or (BOOL if operator in semantics.COMPARISONS else like)
        return fold(self, operator, args, type) or self._scalar(operator, args, type)

    add = _method(Operator.ADD)
    sub = _method(Operator.SUB)
    mul = _method(Operator.MUL)
    div = _method(Operator.DIV)
    rem = _method(Operator.REM)
    floordiv = _method(Operator.FLOORDIV)
    mod = _method(Operator.MOD)
    neg = _method(Operator.NEG)
    abs = _method(Operator.ABS)
    min = _method(Operator.MIN)
    max = _method(Operator.MAX)
    lt = _method(Operator.LT)
    le = _method(Operator.LE)
    eq = _method(Operator.EQ)
    ne = _method(Operator.NE)
    and_ = _method(Operator.AND)
    or_ = _method(Operator.OR)
    xor = _method(Operator.XOR)
    not_ = _method(Operator.NOT)
    shl = _method(Operator.SHL)
    shr = _method(Operator.SHR)
    popcnt = _method(Operator.POPCNT)
    clz = _method(Operator.CLZ)
    sqrt = _method(Operator.SQRT)
    exp = _method(Operator.EXP)
    log = _method(Operator.LOG)
    sin = _method(Operator.SIN)
    cos = _method(Operator.COS)
    tan = _method(Operator.TAN)
    tanh = _method(Operator.TANH)
    asin = _method(Operator.ASIN)
    acos = _method(Operator.ACOS)
    atan2 = _method(Operator.ATAN2)
    pow = _method(Operator.POW)
    floor = _method(Operator.FLOOR)
    ceil = _method(Operator.CEIL)
    round = _method(Operator.ROUND)
    scale = _method(Operator.SCALE)
    detach = _method(Operator.DETACH)
    select = _method(Operator.SELECT)

    def cast(self, value: Value, type: Type) -> Value:
        return value if value.type is type else self(Operator.CAST, value, type=type)

    def bitcast(self, value: Value, type: Type) -> Value:
        return self(Operator.BITCAST, value, type=type)

    def all(self, conditions: Sequence[Value]) -> Value:
        result: Value = TRUE
        for condition in conditions:
            result = self.and_(result, condition)
        return result

    def sum(self, terms: Sequence[Value]) -> Value:
        result = terms[0]
        for term in terms[1:]:
            result = self.add(result, term)
        return result

    def svd(self, entries: Values, sweeps: int) -> list[Value]:
        key = (Svd, sweeps, *entries)
        if not (results := self._computed(key)):
            results = self._scopes[-1].computed[key] = self.op(Svd(sweeps), entries, [entries[0].type] * 21)
        return results

    def _scalar(self, operator: Operator, args: Values, type: Type) -> Value:
        key = (operator, type, frozenset(args) if operator in semantics.COMMUTATIVE else tuple(args))
        if known := self._computed(key):
            return known[0]
        depth = len(self._scopes) - 1
        if can_speculate(operator, args):
            for outer in range(max([arg.depth for arg in args]), depth):
                if self._scopes[outer + 1].owner is Loop:
                    depth = outer
                    break
        results = self._scopes[depth].computed[key] = self._place(depth, Scalar(operator), args, [type])
        return results[0]

    def _computed(self, key: tuple) -> list[Value] | None:
        for scope in reversed(self._scopes):
            if key in scope.computed:
                return scope.computed[key]
        return None

    def op(self, like: Any, args: Values, types: Sequence[Type] = (), regions: Sequence[Region] = ()) -> list[Value]:
        """An operation of the class of `like`, and with its attributes, that is neither moved nor shared."""
        if like.writes:
            self._forget(like.buffer)
        return self._place(self.depth, dataclasses.replace(like), args, types, regions)

    def _place(
        self, depth: int, op: Op, args: Values, types: Sequence[Type], regions: Sequence[Region] = ()
    ) -> list[Value]:
        results = [Value(type, depth) for type in types]
        op.connect(args, list(results), regions, self.where)
        self._scopes[depth].ops.append(op)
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
        [value] = self._place(depth, Load(buffer, detached), index, [buffer.type])
        self._scopes[depth].contents.setdefault(buffer, {})[key] = value
        return value

    def store(self, buffer: Buffer, index: Values, value: Value) -> None:
        self.op(Store(buffer), [*index, value])
        if buffer.is_users and (buffer.layout is not None or buffer.space is Space.ARRAY):
            stops_gradient = buffer.type.is_float and buffer.grad is None
            self._scopes[-1].contents[buffer] = {(False, *index): self.detach(value) if stops_gradient else value}

    def accumulate(self, buffer: Buffer, index: Values, value: Value, exclusive: bool = False) -> None:
        self.op(Accumulate(buffer, exclusive), [*index, value])

    def atomic(self, operation: Operator, buffer: Buffer, index: Values, value: Value) -> Value:
        return self.op(Atomic(buffer, operation), [*index, value], [buffer.type])[0]

    def check(self, condition: Value, fault: Fault, *details: Value) -> None:
        if condition is not TRUE:
            self.op(Check(fault), [condition, *details])

    def _forget(self, buffer: Buffer) -> None:
        for scope in self._scopes:
            # Deactivating a cell changes every field of its tree.
            for known in [buffer, *(other for other in scope.contents if other.structure is buffer)]:
                scope.contents.pop(known, None)
                scope.stale.add(known)

    # Control flow

    def region(self, types: Sequence[Type], body: Callable[..., Values], scope: _Scope | None = None) -> Region:
        self._scopes.append(scope or _Scope())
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
        cheap = all(can_speculate(op.operator, op.args) and op.operator not in semantics.TRANSCENDENTAL for op in ops)
        if cheap and len(ops) <= _FLATTEN_LIMIT:
            return self._flatten(condition, then, otherwise)
        pairs = list(zip(then.yields, otherwise.yields, strict=True))
        differing = list(dict.fromkeys((a, b) for a, b in pairs if a is not b))
        then.yields, otherwise.yields = [a for a, _ in differing], [b for _, b in differing]
        results = self.op(If(), [condition], [a.type for a, _ in differing], regions=[then, otherwise])
        merged = dict(zip(differing, results, strict=True))
        return [merged.get(pair, pair[0]) for pair in pairs]

    def _flatten(self, condition: Value, then: Region, otherwise: Region) -> list[Value]:
        moved: dict[Value, Value] = {}
        where = self.where
        for op in then.ops + otherwise.ops:
            self.where, [result] = op.where, op.results
            assert op.operator
            moved[result] = self(op.operator, *(moved.get(arg, arg) for arg in op.args), type=result.type)
        self.where = where
        pairs = zip(then.yields, otherwise.yields, strict=True)
        return [self.select(condition, moved.get(a, a), moved.get(b, b)) for a, b in pairs]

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
        like: Loop | None = None,
        written: frozenset[Buffer] | None = None,
    ) -> list[Value]:
        """`body(trip, *carried)` gives the next carried values. Knowing what it writes lets loads move out."""
        like = like or Loop()
        surely_runs = isinstance(trips, Const) and trips.value > 0 and (not like.guarded or inits[0] is TRUE)
        types = [init.type for init in inits]
        region = self.region([I32, *types], body, _Scope(Loop, surely_runs, written))
        return self.op(like, [trips, *inits], types, [region])

    def parallel(self, extents: Values, body: Callable[..., Values], like: Parallel | None = None) -> list[Value]:
        """`body(*indices)` gives what each iteration adds to the results."""
        # Nothing is shared with the code outside: a value that crosses the boundary costs a trip through memory.
        outer = self._scopes[0]
        outer.computed.clear()
        region = self.region([I32] * len(extents), body, _Scope(Parallel))
        types = [value.type for value in region.yields]
        return self.op(like or Parallel(), extents, types, [region])
