"""A program compiled for the CPU, and its launch."""

import functools
import math
import struct
from array import array
from collections.abc import Callable, Mapping
from typing import Any

from ti_adstack.backends.interface import Bindings
from ti_adstack.backends.llvm import sparse
from ti_adstack.backends.llvm.frame import POOL, RUN_POOL
from ti_adstack.backends.llvm.lanes import LaneChooser
from ti_adstack.backends.llvm.sparse_ops import FixedAddress
from ti_adstack.backends.llvm.tasks import ENTRY, EntryEmitter
from ti_adstack.executor import jit, threads
from ti_adstack.executor.commands import HEADER_WORDS, NativeCommand
from ti_adstack.executor.jit import Effort
from ti_adstack.ir import semantics
from ti_adstack.ir.nodes import Buffer, Op, Param, Program, Space
from ti_adstack.ir.ops import Loop, Parallel, Svd
from ti_adstack.ir.types import F16
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals

_MOST_INLINED_CALLS = 24
_LARGE_PROGRAM = 3000  # operations


def obstacle(program: Program) -> tuple[str, Op] | None:
    """What this back end cannot compile, if anything.

    Where the two back ends would round differently, an obstacle to either pass of a kernel is one to both.
    """
    kernel = list(program.prepared.walk()) if program.prepared else []
    is_bound = any(
        op.operator in semantics.TRANSCENDENTAL
        or isinstance(op, Svd)
        or (isinstance(op, Loop) and op.interleaved and op.results)
        for op in kernel
    )
    for op in (*program.body.walk(), *(kernel if is_bound else ())):
        for buffer in filter(None, (op.buffer, op.buffer.grad if is_bound and op.buffer else None)):
            if buffer.container or buffer.space is Space.STRUCTURE:
                if not sparse.can_lower(op, buffer):
                    return "this use of a sparse field, or the layout of its tree", op
            elif buffer.space is Space.FIELD and buffer.layout is None:
                return "a quantised field", op
        if any(value.type is F16 for value in (*op.args, *op.results)):
            return "f16", op
    return None


class LlvmExecutable:
    def __init__(self, program: Program, thread_count: int) -> None:
        self._program, self._thread_count = sparse.lower_addresses(program), thread_count
        chooser = LaneChooser(Intervals(Affine(self._program)), jit.target().vector_bits)
        tasks = [op for op in self._program.body.ops if op.regions]
        self._lanes = {loop: lanes for task in tasks for loop, lanes in chooser.choose(task).items() if lanes.width > 1}
        self._chooser = chooser
        self._has_scalar_stream = any(chooser.is_scalar_stream(task, self._lanes) for task in tasks)
        self._workers = [task.workers for task in tasks if isinstance(task, Parallel)]
        self._tasks = {op.buffer.handle: task for task in tasks for op in task.nested() if op.buffer}
        self._code: Any = None

    def threads_of(self, stack: Buffer, numbers: Mapping[Any, Any]) -> int:
        task = self._tasks.get(stack)  # None if flattening the addresses showed that nothing reads the stack
        if task is None or not isinstance(task, Parallel):
            return 1
        return numbers[task.workers] * (self._lanes[task].width if task in self._lanes else 1)

    @functools.cached_property
    def _module(self) -> Any:
        emitter = EntryEmitter(self._lanes, self._chooser)  # anew, in case Ctrl-C has cut an earlier one short
        module = emitter.emit(self._program)
        self._slots = emitter.frame.slots
        return module

    def source(self) -> str:
        return str(self._module)

    def compile(self) -> None:
        if self._code is None:
            ops = list(self._program.body.walk())
            inline = sum(op.operator in semantics.TRANSCENDENTAL for op in ops) <= _MOST_INLINED_CALLS
            effort = Effort.THOROUGH if self._has_scalar_stream else Effort.USUAL
            effort = Effort.QUICK if len(ops) > _LARGE_PROGRAM else effort
            helpers = sorted(self._module.helpers)
            self._code = jit.compile_module(
                self.source(), ENTRY, helpers=helpers, shared=self._module.shared, inline_helpers=inline, effort=effort
            )

    def __getstate__(self) -> dict[str, Any]:
        """Once it is compiled, only its launch matters."""
        spent = ("_frame", "_module", "_chooser", "_program") if self._code else ("_frame",)
        return {name: value for name, value in vars(self).items() if name not in spent}

    def command(self, bindings: Bindings) -> NativeCommand:
        template, numbers, spans = self._frame
        words = template[:]
        for param, offset, pack in numbers:
            pack(words, offset, bindings[param])
        held = [self._code]
        for buffer, position in spans:
            held.append(span := bindings[buffer])
            words[position] = span.address
        if any(bindings[param] > 1 for param in self._workers):
            threads.pool().use_threads(self._thread_count)
        return NativeCommand(words, held)

    @functools.cached_property
    def _frame(self) -> tuple[array, list[tuple[Param, int, Callable[..., None]]], list[tuple[Buffer, int]]]:
        """A command with what no launch changes, and where the numbers and the spans go."""
        pool = threads.pool()
        slots = {key: HEADER_WORDS + slot for key, slot in self._slots.items()}
        fixed: dict[Any, int] = {POOL: pool.address, RUN_POOL: pool.run_address}
        fixed.update({key: key.handle.address for key in slots if isinstance(key, Buffer) and key.space is Space.FIELD})
        fixed.update({key: key.source for key in slots if isinstance(key, FixedAddress)})
        return (
            array("Q", [self._code.address, 0, 0, *(fixed.get(key, 0) for key in slots)]),
            [
                (key, 8 * slot, _packer(key))
                for key, slot in slots.items()
                if isinstance(key, Param) and key not in fixed
            ],
            [(key, slot) for key, slot in slots.items() if isinstance(key, Buffer) and key not in fixed],
        )


def _packer(param: Param) -> Callable[..., None]:
    """Numbers are in range, but for floats too large for f32."""
    pack = struct.Struct(param.type.numpy.char).pack_into
    if param.type.name != "f32":
        return pack
    return lambda frame, offset, number: pack(
        frame, offset, math.inf * number if abs(number) > 3.4028235e38 else number
    )
