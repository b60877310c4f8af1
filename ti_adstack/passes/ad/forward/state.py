"""What the tangents of all constructs share while one region is differentiated."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Buffer, Op, Region, Space, Value
from ti_adstack.ir.ops import Atomic, Load, Write
from ti_adstack.passes.ad.rules import Differential
from ti_adstack.passes.ad.tangents import Tangents
from ti_adstack.passes.analysis import flow
from ti_adstack.passes.analysis.activity import differentiable_sources


class TangentDirection(NamedTuple):
    """Whatever it does not name has a zero tangent."""

    # The tangents of a region's parameters and free values. A load's result may be given one too.
    values: Mapping[Value, Value] = MappingProxyType({})
    buffers: Mapping[Buffer, Buffer] = MappingProxyType({})  # where the tangents of their elements are kept


class ForwardSweep(Tangents):
    """Directions go by their position."""

    def __init__(self, b: Builder, region: Region, directions: Sequence[TangentDirection], again: bool) -> None:
        """`again` says that the tangents will be differentiated in their turn."""
        self.directions, self.again = directions, again
        self.memories = [{**_private_tangents(region, way), **way.buffers} for way in directions]
        pairs = enumerate(zip(directions, self.memories, strict=True))
        super().__init__({k: _moving(region, way.values, memory) for k, (way, memory) in pairs}, Differential)
        self.b = b

    def seed(self, values: Iterable[Value]) -> None:
        for value in values:
            for k, way in enumerate(self.directions):
                if value in way.values:
                    self.tangents[value, k] = way.values[value]

    def tangents_of(self, buffer: Buffer) -> list[tuple[int, Buffer]]:
        return [(k, memory[buffer]) for k, memory in enumerate(self.memories) if buffer in memory]

    def moves(self, op: Op) -> list[int]:
        """The directions along which any result does."""
        return [k for k in range(len(self.directions)) if not self.moving[k].isdisjoint(op.results)]


def _private_tangents(region: Region, way: TangentDirection) -> dict[Buffer, Buffer]:
    """Stacks and scratch last for one launch, and so do their tangents."""
    buffers = dict.fromkeys(op.buffer for op in region.walk() if op.buffer and op.buffer.type.is_float)
    return {
        buffer: Buffer(f"{buffer.name}.tangent", buffer.type, buffer.shape, buffer.space, handle=buffer.handle)
        for buffer in buffers
        if buffer.space in (Space.STACK, Space.SCRATCH) and buffer not in way.buffers
    }


def _moving(region: Region, seeds: Mapping[Value, Value], memory: Mapping[Buffer, Buffer]) -> set[Value]:
    """The values on a path from a seed, or from memory with a tangent, to such memory or to a yield."""
    ends = [op.args[-1] for op in region.walk() if isinstance(op, Write) and op.buffer in memory]

    def sources(value: Value) -> Sequence[Value]:
        return () if value in seeds or value not in inside else differentiable_sources(value)

    inside = {value for op in region.walk() for value in flow.defined_values(op)}
    useful = flow.closure([*ends, *region.yields], sources)
    users: dict[Value, list[Value]] = defaultdict(list)
    for value in useful:
        for source in sources(value):
            users[source].append(value)

    def is_start(value: Value) -> bool:
        op = value.op
        reads = value in inside and (isinstance(op, Atomic) or (isinstance(op, Load) and not op.detached))
        return value in seeds or bool(op and reads and (op.buffer in memory or op.buffer.space is Space.RECORD))

    return flow.closure((value for value in useful if value.type.is_float and is_start(value)), users.__getitem__)
