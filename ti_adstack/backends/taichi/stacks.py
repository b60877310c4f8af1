"""Where each worker's entries lie within a stack.

CPU:  worker * spacing + entry     a stretch for each worker, with a gap if it is short
GPU:  entry * threads + worker     neighbouring threads touch neighbouring elements
"""

from collections.abc import Mapping
from typing import Any

from ti_adstack.host.state import Device
from ti_adstack.ir.nodes import Buffer, Const, Op, Param, Program, Space
from ti_adstack.ir.ops import Parallel

_GAP = 64  # entries, which fill a cache line whatever their type
_LONG_STACK = 512  # entries; one shared line at its end is touched too seldom to matter


class StackLayout:
    def __init__(self, program: Program, device: Device) -> None:
        self.device = device
        self._loops = {
            op.buffer: loop
            for loop in program.body.ops
            if isinstance(loop, Parallel)
            for op in loop.nested()
            if op.buffer and op.buffer.space is Space.STACK
        }

    def loop_of(self, stack: Buffer) -> Parallel | None:
        """None for a stack of serial code."""
        return self._loops.get(stack)

    def stacks_of(self, loop: Op) -> list[Buffer]:
        return [stack for stack, owner in self._loops.items() if owner is loop]

    def copies(self, stack: Buffer, numbers: Mapping[Param, Any]) -> int:
        """How many times its capacity the stack takes, gaps included."""
        return self._threads(stack, numbers) * self._copies_per_thread(stack, numbers)

    def stride(self, stack: Buffer, numbers: Mapping[Param, Any]) -> int:
        """From one worker to the next on the CPU; from one entry to the next on a GPU."""
        if self.device.is_cpu:
            return _capacity(stack, numbers) * self._copies_per_thread(stack, numbers)
        return self._threads(stack, numbers)

    def _threads(self, stack: Buffer, numbers: Mapping[Any, Any]) -> int:
        loop = self.loop_of(stack)
        if loop is None:
            return 1
        # Taichi shares out active cells among all of its threads, however few workers were asked for.
        return self.device.threads if loop.cells else numbers[loop.workers]

    def _copies_per_thread(self, stack: Buffer, numbers: Mapping[Param, Any]) -> int:
        if not self.device.is_cpu or self._threads(stack, numbers) == 1:
            return 1
        capacity = _capacity(stack, numbers)
        return 1 - -_GAP // capacity if 0 < capacity < _LONG_STACK else 1


def _capacity(stack: Buffer, numbers: Mapping[Any, Any]) -> int:
    [extent] = stack.shape
    return extent.value if isinstance(extent, Const) else numbers[extent]
