"""Takes a program the last steps to machine code, and runs it."""

import dataclasses
import threading
from collections.abc import Mapping
from typing import Any

from ti_adstack.backends.interface import Executable, Memory
from ti_adstack.errors import LimitError, Location, NotFiniteError, OverwriteError, UnsupportedError
from ti_adstack.host.kernels import AssertionFailure
from ti_adstack.host.state import Device
from ti_adstack.ir.nodes import Buffer, Param, Program, Space
from ti_adstack.ir.verifier import verify
from ti_adstack.options import Options
from ti_adstack.passes.transforms.accumulation import apply_schedule, sums_to_memory
from ti_adstack.passes.transforms.faults import DETAILS, STATUS, lower_checks, worded
from ti_adstack.passes.transforms.schedule import Machine, Scheduler
from ti_adstack.runtime import notices, scratch

# Our code runs without the GIL, and all launches share the scratch memory. Hold this to run, and to read the results.
RUNNING = threading.RLock()

_NO_SCRATCH: dict[Buffer, Memory] = {}
_ERRORS = {"assertion": AssertionFailure, "limit": LimitError, "not_finite": NotFiniteError, "race": OverwriteError}
_FIXES = {
    "race": "Give each iteration elements of its own, or put ti.loop_config(serialize=True) before the loop.",
    "limit": "Give the loop a lower bound, or make its exit less sensitive to rounding.",
    "not_finite": "Keep the operand away from the singular point, for instance with norm(eps) or ti.max(x, eps).",
}


@dataclasses.dataclass(frozen=True)
class Context:
    """What every program of one kernel is compiled for."""

    options: Options
    device: Device
    arena: scratch.Arena
    check_bounds: bool
    has_direct_arrays: bool


class Runnable:
    def __init__(self, program: Program, context: Context) -> None:
        self.context, device = context, context.device
        program, self.faults = lower_checks(program, context.check_bounds)
        self.backend, self.backend_reason = _choose_backend(program, context)
        is_llvm = self.backend == "llvm"
        machine = Machine(
            device.threads, device.is_cpu, device.has_f64, device.name == "cuda", is_llvm, context.options.deterministic
        )
        self.scheduler = Scheduler(sums_to_memory(program, device.has_f64), machine)
        self._variants: dict[tuple, Variant] = {}

    def at(self, numbers: Mapping[Param, int]) -> "Run":
        """`numbers` holds whatever decides indices, trip counts and the shapes of our own buffers."""
        scheduler = self.scheduler
        choices, scheduled = scheduler.schedule(scheduler.intervals.at(numbers))
        alone = frozenset(task for task in scheduler.tasks if task.buffer and scheduled[scheduler.workers[task]] == 1)
        if (choices, alone) not in self._variants:
            self._variants[choices, alone] = Variant(verify(apply_schedule(scheduler, choices, alone)), self)
        return Run(self._variants[choices, alone], {**numbers, **scheduled})


class Variant:
    """A program with its schedule carried out."""

    def __init__(self, program: Program, runnable: Runnable) -> None:
        self.program, self.runnable, self.arena = program, runnable, runnable.context.arena
        self.executable = _executable(program, runnable.backend, runnable.context)
        buffers = program.buffers()
        self.scratch = [buffer for buffer in buffers if buffer.space in (Space.STACK, Space.SCRATCH)]
        results = {buffer: scratch.elements(buffer, {}) for buffer in buffers if buffer.space is Space.RESULT}
        self.results = scratch.Layout(results, program.where).allocate(on_host=True)
        self.is_compiled = False
        self._layouts: dict[tuple[int, ...], scratch.Layout] = {}

    def compile(self) -> None:
        with notices.compiling(self.program.name, self.program.where):
            self.executable.compile()
        self.is_compiled = True

    def layout(self, counts: dict[Buffer, int]) -> scratch.Layout:
        key = tuple(counts.values())
        if key not in self._layouts:
            self._layouts = {key: scratch.Layout(counts, self.program.where)}
        return self._layouts[key]

    def read(self, result: Buffer) -> list[Any]:
        owner, _, offset = self.results[result]
        return owner[offset : offset + scratch.elements(result, {})].tolist()


class Run:
    """A variant with the numbers of one launch."""

    __slots__ = ("_layout", "numbers", "variant")

    def __init__(self, variant: Variant, numbers: dict[Param, int]) -> None:
        self.variant, self.numbers = variant, numbers
        self._layout: scratch.Layout | None = None

    def threads_of(self, buffer: Buffer) -> int:
        return self.variant.executable.threads_of(buffer, self.numbers) if buffer.space is Space.STACK else 1

    def elements(self, buffer: Buffer) -> int:
        return scratch.elements(buffer, self.numbers) * self.threads_of(buffer)

    def prepare(self) -> scratch.Layout:
        """Do all that can fail short of running."""
        variant = self.variant
        self._layout = self._layout or variant.layout({buffer: self.elements(buffer) for buffer in variant.scratch})
        if not variant.is_compiled:
            variant.compile()
        return self._layout

    def __call__(self, given: Mapping[Any, int | float | Memory]) -> None:
        variant = self.variant
        layout = self._layout if self._layout and variant.is_compiled else self.prepare()
        for result in variant.results.values():
            result.owner.fill(0)
        memory = variant.arena.provide(layout) if variant.scratch else _NO_SCRATCH
        variant.executable({**given, **self.numbers, **memory, **variant.results})
        if STATUS in variant.results and (status := variant.read(STATUS)[0]):
            fault, where = variant.runnable.faults[status - 1]
            message = worded(fault, variant.read(DETAILS) if DETAILS in variant.results else ())
            raise _ERRORS[fault.kind](message, where, _FIXES.get(fault.kind))


def runs_on_llvm(program: Program, context: Context) -> bool:
    return context.options.backend != "taichi" and _obstacle(program, context) is None


def _obstacle(program: Program, context: Context) -> tuple[str, Location] | None:
    if not context.device.is_cpu:
        return f"arch={context.device.name}", program.where
    if not context.has_direct_arrays:
        return "an array that is not row-major in the host's memory", program.where
    from ti_adstack.backends.llvm.executable import obstacle

    found = obstacle(program)
    return found and (found[0], found[1].where or program.where)


def _choose_backend(program: Program, context: Context) -> tuple[str, str | None]:
    """The back end, and why if it is not the first choice."""
    if context.options.backend == "taichi":
        return "taichi", None
    found = _obstacle(program, context)
    if found is None:
        return "llvm", None
    reason = f"the LLVM back end does not serve {found[0]}"
    if context.options.backend == "llvm":
        raise UnsupportedError(f"{reason}.", found[1], "Use backend='auto', which falls back to the Taichi back end.")
    return "taichi", reason


def _executable(program: Program, backend: str, context: Context) -> Executable:
    """Each back end is imported on first use, since llvmlite is slow to load."""
    if backend == "llvm":
        from ti_adstack.backends.llvm.executable import LlvmExecutable

        return LlvmExecutable(program, context.device.threads, context.options.deterministic)
    from ti_adstack.backends.taichi.executable import TaichiExecutable

    return TaichiExecutable(program, context.device, context.options.deterministic)
