"""Emits the operations of one function.

In vector code a value is uniform (one scalar for all lanes), linear (the scalar of lane 0, and a constant stride) or
varying (a vector). Control flow that differs between lanes runs under a mask, and is skipped when the mask is empty.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from ti_adstack.backends.llvm import access, arithmetic, printing
from ti_adstack.backends.llvm.addressing import last_offset
from ti_adstack.backends.llvm.frame import Frame
from ti_adstack.backends.llvm.lanes import Lanes
from ti_adstack.backends.llvm.text import Function, Operand, constant, element_of, sequence
from ti_adstack.backends.llvm.tiles import Tile
from ti_adstack.ir.nodes import Buffer, Const, Op, Region, Space, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Atomic, Load, Loop, Print, Scalar, Store, Svd, Worker, defined_by
from ti_adstack.ir.types import BOOL, F32, F64
from ti_adstack.passes.analysis import flow

_STAYS_IN_CACHE = 2**17  # elements


class Emitter:
    """Straight-line code and memory. `control` adds branches and loops."""

    def __init__(self, f: Function, frame: Frame, vectorised: Mapping[Op, Lanes]) -> None:
        self.f, self.frame, self.vectorised = f, frame, vectorised
        self.values: dict[Value, Operand] = {}
        self.strides: dict[Value, int] = {}  # of linear values
        self.varying: set[Value] = set()  # linear ones too
        self.mask: Operand | None = None
        self.lanes: Lanes | None = None
        self.tiles: dict[Op, tuple[Tile, Operand]] = {}  # with the current trip
        self.worker = constant("i32", 0)
        self.is_alone: Operand | None = None  # whether this is the only worker; None where that is certain
        self._bases: dict[Buffer, Operand] = {}

    def __getitem__(self, value: Value) -> Operand:
        if isinstance(value, Const):
            return constant(element_of(value.type), value.value)
        if value not in self.values:
            self.values[value] = self.frame.read(self.f, value, element_of(value.type))
        return self.values[value]

    def vector(self, value: Value) -> Operand:
        assert self.lanes
        spread = self.f.splat(self[value], self.lanes.width)
        if stride := self.strides.get(value):
            return self.f.binary("add", spread, sequence(spread.element, (k * stride for k in range(spread.lanes))))
        return spread

    def like(self, value: Value, model: Value) -> Operand:
        """A vector if `model` differs between lanes."""
        return self.vector(value) if model in self.varying else self[value]

    def across_lanes(
        self, op: Op, lanes: Lanes, first: Operand, remaining: Operand, body: Callable[[], Sequence[Operand]]
    ) -> Sequence[Operand]:
        """Emit `body` with the lanes holding the values of a counter from `first`, of which `remaining` are valid.

        A small body gets a second version for full vectors: masked accesses stream from memory at half the speed.
        """
        f, width, extent = self.f, lanes.width, op.args[lanes.counter.index]
        self.lanes, self.values[lanes.counter], self.strides[lanes.counter] = lanes, first, 1
        self.varying = _varying_values(op, lanes.counter)

        def version(is_full: bool) -> Sequence[Operand]:
            self.mask = constant("i1", 1, width)
            if not is_full:
                self.mask = f.binary("icmp slt", sequence("i32", range(width)), f.splat(remaining, width))
            return body()

        if isinstance(extent, Const) and extent.value % width == 0:
            results = version(True)
        elif lanes.is_streaming and not (isinstance(extent, Const) and extent.value < width):
            results = f.branch(f.binary("icmp sge", remaining, width), lambda: version(True), lambda: version(False))
        else:
            results = version(False)
        self.lanes, self.mask, self.varying = None, None, set()
        return results

    def region(self, region: Region) -> None:
        for op in region.ops:
            results = [self.scalar(op)] if isinstance(op, Scalar) else getattr(self, "emit_" + op.name)(op)
            self.values.update(zip(op.results, results, strict=True))

    def scalar(self, op: Scalar) -> Operand:
        [result] = op.results
        if result in self.varying:
            if (stride := self._stride(op)) is None:
                return arithmetic.emit(self.f, op, [self.vector(arg) for arg in op.args])
            self.strides[result] = stride
        return arithmetic.emit(self.f, op, [self[arg] for arg in op.args])

    def _stride(self, op: Op) -> int | None:
        if op.results[0].type.is_float or any(self[arg].lanes for arg in op.args):
            return None
        strides, last = [self.strides.get(arg, 0) for arg in op.args], op.args[-1]
        match op.operator:
            case Operator.ADD:
                return strides[0] + strides[1]
            case Operator.SUB:
                return strides[0] - strides[1]
            case Operator.MUL if isinstance(last, Const):
                return strides[0] * last.value
        return None

    def emit_worker(self, op: Worker) -> Sequence[Operand]:
        return [self.worker]

    def emit_svd(self, op: Svd) -> Sequence[Operand]:
        entries = [self.like(arg, op.results[0]) for arg in op.args]
        return arithmetic.call_helper(self.f, "svd", "svd3", [entries], len(op.results), constant("i32", op.sweeps))

    def emit_print(self, op: Print) -> Sequence[Operand]:
        printing.emit(self.f, op, [self[arg] for arg in op.args])
        return ()

    # Memory

    def base(self, buffer: Buffer) -> Operand:
        if buffer not in self._bases:
            f, element = self.f, "i8" if buffer.type is BOOL else element_of(buffer.type)
            base = self.frame.read(f, buffer.handle, f"{element}*")
            if buffer.space is Space.STACK:
                capacity = self[buffer.handle.shape[0]]
                with f.at_entry():
                    entries = f.binary("mul", f.convert("sext", capacity, "i64"), self.lanes.width if self.lanes else 1)
                    base = f.offset(base, f.binary("mul", entries, f.convert("sext", self.worker, "i64")))
            self._bases[buffer] = base
        return self._bases[buffer]

    def size(self, buffer: Buffer) -> Operand:
        if buffer.space is Space.FIELD:
            return constant("i32", last_offset(buffer.handle) + 1)
        size = constant("i32", 1)
        for extent in buffer.handle.shape:
            size = self.f.binary("mul", size, self[extent])
        return size

    def address(self, op: Op) -> access.Address:
        index, base = op.args[0], self.base(op.buffer)
        offset = self[index]
        if op.buffer.space is Space.STACK and self.lanes:
            return access.Address(
                base, self.f.binary("mul", self.f.convert("sext", offset, "i64"), self.lanes.width), 1, None
            )
        address = access.Address(base, offset, None if offset.lanes else self.strides.get(index, 0), self.mask)
        if self.lanes and self.lanes.is_streaming and address.is_contiguous and self._is_large(op.buffer):
            access.prefetch(self.f, address, op.buffer.type.size)
        return address

    def _is_large(self, buffer: Buffer) -> bool:
        return buffer.space is Space.ARRAY or (
            buffer.space is Space.FIELD and last_offset(buffer.handle) > _STAYS_IN_CACHE
        )

    def operand(self, op: Op) -> Operand:
        is_pushed = op.buffer.space is Space.STACK and self.lanes
        value = self.vector(op.args[1]) if is_pushed else self.like(op.args[1], op.args[1])
        return self.f.convert("zext", value, "i8") if op.buffer.type is BOOL else value

    def emit_load(self, op: Load) -> Sequence[Operand]:
        f, [result] = self.f, op.results
        if op in self.tiles:
            tile, trip = self.tiles[op]
            return [f.load(tile.slot(trip), tile.lanes)]
        address = self.address(op)
        if op.buffer.space is Space.STACK and self.lanes:
            value = f.load(f.offset(address.base, address.offset), self.lanes.width)
        else:
            value = access.load(f, address)
        value = f.splat(value, self.lanes.width) if self.lanes and result in self.varying else value
        return [f.binary("icmp ne", value, 0) if result.type is BOOL else value]

    def emit_store(self, op: Store) -> Sequence[Operand]:
        access.store(self.f, self.address(op), self.operand(op))
        return ()

    def emit_accumulate(self, op: Accumulate) -> Sequence[Operand]:
        f = self.f
        if op in self.tiles:
            assert self.mask
            (tile, trip), term = self.tiles[op], self.vector(op.args[1])
            f.store(tile.slot(trip), f.select(self.mask, term, constant(term.element, 0, term.lanes)))
            return ()
        address, value = self.address(op), self.operand(op)
        widened = defined_by(op.args[1], Operator.CAST)
        if address.mask and address.stride == 0 and widened and (widened.args[0].type, op.buffer.type) == (F32, F64):
            # The lanes are added as a tree, which loses too little in f32 to pay for widening each one.
            value = f.convert("fpext", access.sum_of_lanes(f, self.vector(widened.args[0]), address.mask), "double")
            address = address._replace(mask=None)
        if op.exclusive or self.is_alone is None:
            access.add(f, address, value)
        else:
            f.when(
                self.is_alone, lambda: access.add(f, address, value), lambda: access.add_atomically(f, address, value)
            )
        return ()

    def emit_atomic(self, op: Atomic) -> Sequence[Operand]:
        old = access.update_atomically(self.f, self.address(op), self.operand(op), op.operation, op.buffer.type)
        return [self.f.binary("icmp ne", old, 0) if op.buffer.type is BOOL else old]


def _varying_values(op: Op, counter: Value) -> set[Value]:
    """Those that can differ between lanes when `counter` does."""
    users: dict[Value, list[Value]] = defaultdict(list)
    start = [counter, *op.body.params[1:]] if isinstance(op, Loop) else [counter]
    for inner in op.nested():
        if isinstance(inner, Atomic) or (inner.buffer and inner.buffer.space is Space.STACK):
            start += inner.results
        for value in flow.defined_values(inner):
            for source in flow.sources(value):
                users[source].append(value)
        if isinstance(inner, Loop):
            for param, result in zip(inner.body.params[1:], inner.results, strict=True):
                users[result].append(param)
    return flow.closure(start, users.__getitem__)
