"""Emits the operations on memory."""

import math
from collections.abc import Callable, Mapping, Sequence

from ti_adstack.backends.llvm import access, atomics
from ti_adstack.backends.llvm.access import Address
from ti_adstack.backends.llvm.addressing import is_large, last_offset
from ti_adstack.backends.llvm.bundles import Bundle, site_of
from ti_adstack.backends.llvm.emitter import Emitter
from ti_adstack.backends.llvm.frame import Frame
from ti_adstack.backends.llvm.lanes import CACHE_LINE, WIDEST_STRIDE, LaneChooser, Lanes
from ti_adstack.backends.llvm.text import Function, Operand, constant, element_of
from ti_adstack.backends.llvm.tiles import Tile
from ti_adstack.ir.nodes import Buffer, Op, Space, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Atomic, Load, Store, defined_by
from ti_adstack.ir.types import BOOL, F32, F64


class MemoryEmitter(Emitter):
    def __init__(self, f: Function, frame: Frame, vectorised: Mapping[Op, Lanes], chooser: LaneChooser) -> None:
        super().__init__(f, frame, vectorised, chooser)
        self.tiles: dict[Op, tuple[Tile, Operand]] = {}  # with the current trip
        self.is_alone = constant("i1", 1)  # whether this is the only worker
        self._bases: dict[Buffer, Operand] = {}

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

    def emit_load(self, op: Load) -> Sequence[Operand]:
        f, bundle = self.f, self._bundle(op)
        if op in self.tiles:
            tile, trip = self.tiles[op]
            return [f.load(tile.slot(trip), tile.lanes)]
        if op.buffer.space is Space.STACK and self.lanes:
            return [self._as_result(op, f.load(self._stack_entry(op), self.lanes.width))]

        def load(address: Address) -> list[Operand]:
            columns = access.load(f, address, set(bundle.positions.values()))
            return [self._as_result(member, columns[position]) for member, position in bundle.positions.items()]

        if op is bundle.leader:
            loaded = self._at_address(bundle, load)
            self.values.update(zip((member.results[0] for member in bundle.positions), loaded, strict=True))
        return [self[op.results[0]]]

    def emit_store(self, op: Store) -> Sequence[Operand]:
        bundle = self._bundle(op)
        if op.buffer.space is Space.STACK and self.lanes:
            self.f.store(self._stack_entry(op), self.f.splat(self._stored(op.args[1]), self.lanes.width))
        elif op is bundle.leader:
            columns = {position: self._stored(member.args[1]) for member, position in bundle.positions.items()}
            self._write(bundle, lambda address: access.store(self.f, address, columns))
        return ()

    def emit_accumulate(self, op: Accumulate) -> Sequence[Operand]:
        f, bundle = self.f, self._bundle(op)
        if op in self.tiles:
            assert self.mask
            tile, trip = self.tiles[op]
            f.store(tile.slot(trip), f.or_zero(self.vector(op.args[1]), self.mask))
        elif op is bundle.leader:
            terms = _before_widening([member.args[1] for member in bundle.positions])
            columns = dict(zip(bundle.positions.values(), map(self._stored, terms), strict=True))

            def add(address: Address) -> None:
                if op.exclusive:
                    access.add(f, address, columns)
                else:
                    f.when(
                        self.is_alone, lambda: access.add(f, address, columns), lambda: atomics.add(f, address, columns)
                    )

            self._write(bundle, add)
        return ()

    def emit_atomic(self, op: Atomic) -> Sequence[Operand]:
        address, operand = self._address(self._bundle(op)), self._stored(op.args[1])
        return [
            self._as_result(op, atomics.update(self.f, address, operand, op.operation, op.buffer.type, self.is_alone))
        ]

    def _bundle(self, op: Op) -> Bundle:
        return (self.lanes and self.lanes.bundles.get(op)) or Bundle({op: 0})

    def _address(self, bundle: Bundle) -> Address:
        op = bundle.leader
        base, offset = self.f.offset(self.base(op.buffer), -bundle.positions[op]), self[op.args[0]]
        cell = math.gcd(
            *(factor for atom, factor in self.chooser.affine[op.args[0]].terms.items() if atom in self.varying)
        )
        return Address(base, offset, None if offset.lanes else self.strides.get(op.args[0], 0), self.mask, cell or 1)

    def _at_address(self, bundle: Bundle, act: Callable[[Address], Sequence[Operand]]) -> Sequence[Operand]:
        """Where the lanes' offsets are likely to be evenly spaced, that is tested, and spares a gather or a scatter."""
        f, address, op = self.f, self._address(bundle), bundle.leader
        if not self.lanes or not address.mask:
            return act(address)
        self._prefetch(op, address)
        stride = self.chooser.likely_stride(op, self.lanes.counter) if address.stride is None else None
        if stride is None or not 0 <= stride <= WIDEST_STRIDE:
            return act(address)
        # With a stride, lane 0 may be off and hold anything: the test then fails, or the mask keeps it from memory.
        lane = constant("i32", 0) if stride else f.first_lane(address.mask)
        even = address._replace(offset=f.extract(address.offset, lane), stride=stride)
        is_uneven = f.any(f.binary("and", f.binary("icmp ne", address.offset, access.offsets(f, even)), address.mask))
        return f.branch(is_uneven, lambda: act(address), lambda: act(even))

    def _prefetch(self, op: Op, address: Address) -> None:
        """Each stream of a large buffer, once for each version of the body."""
        assert self.lanes
        affine, size = self.chooser.affine, op.buffer.type.size
        if not (address.stride and 0 < address.stride * size <= 2 * CACHE_LINE and is_large(op.buffer)):
            return
        site = site_of(op, affine)
        stream = site and (site.origin, site.position * size // (4 * CACHE_LINE))
        is_innermost = affine.counters_around(op)[-1].op is self.lanes.counter.op
        if self.lanes.is_long and is_innermost and (stream or op) not in self.prefetched:
            self.prefetched.add(stream or op)
            access.prefetch(self.f, address, size)

    def _write(self, bundle: Bundle, act: Callable[[Address], None]) -> None:
        def write(address: Address) -> Sequence[Operand]:
            act(address)
            return ()

        self._at_address(bundle, write)

    def _stack_entry(self, op: Op) -> Operand:
        assert self.lanes
        entry = self.f.binary("mul", self.f.convert("sext", self[op.args[0]], "i64"), self.lanes.width)
        return self.f.offset(self.base(op.buffer), entry)

    def _stored(self, value: Value) -> Operand:
        operand = self.like(value, value)
        return self.f.convert("zext", operand, "i8") if value.type is BOOL else operand

    def _as_result(self, op: Op, value: Operand) -> Operand:
        if self.mask and op.results[0] in self.varying:
            value = self.f.splat(value, self.mask.lanes)
        elif self.mask and value.lanes:  # it came in a bundle whose leader's offset only seemed to vary
            value = self.f.extract(value, self.f.first_lane(self.mask))
        return self.f.binary("icmp ne", value, 0) if op.buffer.type is BOOL else value


def _before_widening(terms: list[Value]) -> list[Value]:
    """The terms in f32, if all were cast from that to f64."""
    casts = [defined_by(term, Operator.CAST) for term in terms]
    narrow = [cast.args[0] for cast in casts if cast and (cast.args[0].type, cast.results[0].type) == (F32, F64)]
    return narrow if len(narrow) == len(terms) else terms
