"""Memory that a command needs only while it runs."""

from ti_adstack import limits
from ti_adstack.ir.nodes import Buffer
from ti_adstack.memory.heap import Heap
from ti_adstack.memory.spans import Allocate, Group, Layout, Span


class Scratch:
    """The one block for stacks and private copies, which all commands share since they run one after another."""

    def __init__(self, allocate: Allocate, allocate_zeros: Allocate) -> None:
        self.allocate, self.allocate_zeros = allocate, allocate_zeros  # on the device
        self.idle = Heap(allocate)  # for buffers that a command is given and never touches
        self._spans: dict[Group, Span] = {}
        self._sizes: dict[Group, int] = {}

    def provide(self, layout: Layout) -> dict[Buffer, Span]:
        """Places a layout, in a larger block if need be. Older commands keep theirs, and doubling bounds the sum."""
        for group, count in layout.sizes.items():
            if count > (size := self._sizes.get(group, 0)):
                size = min(max(count, 2 * size), limits.MAX_SCRATCH_ELEMENTS)
                self._spans[group], self._sizes[group] = self.allocate(group[1], size), size
        return layout.place(self._spans)
