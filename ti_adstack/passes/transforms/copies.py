"""The copies of a recipient: cleared before its loop, added to in place of it, and merged into it afterwards."""

import functools
from collections.abc import Callable, Sequence

from ti_adstack.ir import recipes, types
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Buffer, Const, Space, Value, const, i32
from ti_adstack.ir.ops import Parallel
from ti_adstack.ir.types import F32, F64, I64
from ti_adstack.passes.transforms.schedule import AdditionMode, AdditionPlan, Recipient, Scheduler, is_scattered
from ti_adstack.passes.transforms.sums import Bins

_FEW_ELEMENTS = 256  # which a CPU clears and merges in a serial loop, since that is less to compile


class CopiedRecipient:
    def __init__(self, b: Builder, recipient: Recipient, choice: AdditionPlan, scheduler: Scheduler) -> None:
        self.b, self.recipient, self.choice, self.copies = b, recipient, choice, recipient.copies
        self.starts, self.extents = list[Value](self.copies.starts), list[Value](self.copies.extents)
        for axis, (start, end) in recipient.fixed_spans.items():
            self.starts[axis], self.extents[axis] = i32(start), i32(end - start)
        volume = self._volume()
        self.is_small = scheduler.machine.is_cpu and isinstance(volume, Const) and volume.value <= _FEW_ELEMENTS
        # A scatter finds an element's components side by side. Other loops find each component's elements so.
        self.by_element = any(is_scattered(access.ops[0], scheduler.intervals.affine) for access in recipient.additions)
        type = recipient.buffer.type
        type = F64 if choice.is_wide else types.promote(type, F32) if type.is_float else type
        shape = (self.copies.number, self.copies.stride)
        self.memory = Buffer(f"{recipient.buffer.name}.copies", type, shape, Space.SCRATCH)

    def offset(self, buffer: Buffer, index: Sequence[Value]) -> Value:
        """Within a copy."""
        return self._place(buffer, [self.b.sub(i, start) for i, start in zip(index, self.starts, strict=True)])

    def add(self, copy: Value, offset: Value, term: Value) -> None:
        is_private = self.choice.mode is AdditionMode.PRIVATE
        self.b.accumulate(self.memory, [copy, offset], self.b.cast(term, self.memory.type), exclusive=is_private)

    def clear(self) -> None:
        used = self.b.mul(self._volume(), len(self.recipient.buffers))
        self._for_each([self.copies.number, used], self._clear_element)

    def merge(self) -> None:
        b, buffers = self.b, self.recipient.buffers

        def element(offsets: Sequence[Value]) -> None:
            totals = self._totals([self._place(buffer, offsets) for buffer in buffers])
            index = [b.add(offset, start) for offset, start in zip(offsets, self.starts, strict=True)]
            for buffer, total in zip(buffers, totals, strict=True):
                b.accumulate(buffer, index, b.cast(total, buffer.type), exclusive=True)

        self._for_each(self.extents, element)

    def _clear_element(self, index: Sequence[Value]) -> None:
        self.b.store(self.memory, index, self._zero)

    def _totals(self, places: Sequence[Value]) -> list[Value]:
        b = self.b

        def add_copy(copy: Value, *sums: Value) -> list[Value]:
            return [b.add(s, b.load(self.memory, [copy, place])) for s, place in zip(sums, places, strict=True)]

        return b.loop(self.copies.number, [self._zero] * len(places), add_copy)

    @property
    def _zero(self) -> Value:
        return const(self.memory.type, 0)

    def _volume(self) -> Value:
        return functools.reduce(self.b.mul, [i32(1), *self.extents])

    def _place(self, buffer: Buffer, offsets: Sequence[Value]) -> Value:
        b, buffers = self.b, self.recipient.buffers
        flat, component = recipes.flat_index(b, offsets, self.extents), buffers.index(buffer)
        if self.by_element:
            return b.add(b.mul(flat, len(buffers)), component)
        return b.add(flat, b.mul(self._volume(), component))

    def _for_each(self, extents: Sequence[Value], act: Callable[[Sequence[Value]], None]) -> None:
        def body(index: Sequence[Value], *_: object) -> Sequence[Value]:
            act(index)
            return ()

        if self.is_small:
            recipes.loop_nest(self.b, extents, [], body)
        else:
            self.b.parallel(extents, lambda *index: body(index), Parallel(workers=self.copies.workers))


class BinnedRecipient(CopiedRecipient):
    """Each element of a copy has bins, and only infinities and NaNs go to the element itself."""

    def __init__(self, b: Builder, recipient: Recipient, choice: AdditionPlan, scheduler: Scheduler) -> None:
        super().__init__(b, recipient, choice, scheduler)
        self.bins = Bins(self.memory.type)
        shape = (self.copies.number, i32(self.bins.count), self.copies.stride)
        self.counts = Buffer(f"{recipient.buffer.name}.bins", I64, shape, Space.SCRATCH)

    def add(self, copy: Value, offset: Value, term: Value) -> None:
        b, is_finite = self.b, recipes.is_finite(self.b, term)

        def add_pieces() -> None:
            for position, piece in self.bins.pieces(b, term):
                b.accumulate(self.counts, [copy, position, offset], piece)

        b.when(b.not_(is_finite), lambda: CopiedRecipient.add(self, copy, offset, term))
        b.when(b.and_(is_finite, b.ne(term, 0)), add_pieces)

    def _clear_element(self, index: Sequence[Value]) -> None:
        super()._clear_element(index)
        copy, place = index

        def clear(position: Value) -> Sequence[Value]:
            self.b.store(self.counts, [copy, position, place], const(I64, 0))
            return ()

        self.b.loop(i32(self.bins.count), [], clear)

    def _totals(self, places: Sequence[Value]) -> list[Value]:
        b = self.b

        def content(place: Value, position: Value) -> Value:
            def add_copy(copy: Value, count: Value) -> list[Value]:
                return [b.add(count, b.load(self.counts, [copy, position, place]))]

            return b.loop(self.copies.number, [const(I64, 0)], add_copy)[0]

        pairs = zip(places, super()._totals(places), strict=True)
        return [self.bins.total(b, functools.partial(content, place), special) for place, special in pairs]
