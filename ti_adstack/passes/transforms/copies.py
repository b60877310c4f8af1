"""The copies of a recipient: cleared before its loop, added to in place of it, and merged into it afterwards."""

import functools
from collections.abc import Callable, Sequence

from ti_adstack.ir import recipes, types
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Buffer, Const, Space, Value, const, i32
from ti_adstack.ir.ops import Parallel
from ti_adstack.ir.types import F32, F64
from ti_adstack.passes.transforms.schedule import Choice, Recipient, Scheduler, is_scattered

_FEW_ELEMENTS = 256  # which a CPU clears and merges in a serial loop, since that is less to compile


class CopiedRecipient:
    def __init__(self, b: Builder, recipient: Recipient, choice: Choice, scheduler: Scheduler) -> None:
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

    def clear(self) -> None:
        used = self.b.mul(self._volume(), len(self.recipient.buffers))
        self._for_each([self.copies.number, used], lambda index: self.b.store(self.memory, index, self._zero))

    def merge(self) -> None:
        b, buffers = self.b, self.recipient.buffers

        def element(offsets: Sequence[Value]) -> None:
            places = [self._place(buffer, offsets) for buffer in buffers]

            def add_copy(copy: Value, *sums: Value) -> list[Value]:
                return [b.add(s, b.load(self.memory, [copy, place])) for s, place in zip(sums, places, strict=True)]

            totals = b.loop(self.copies.number, [self._zero] * len(buffers), add_copy)
            index = [b.add(offset, start) for offset, start in zip(offsets, self.starts, strict=True)]
            for buffer, total in zip(buffers, totals, strict=True):
                b.accumulate(buffer, index, b.cast(total, buffer.type), exclusive=True)

        self._for_each(self.extents, element)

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
