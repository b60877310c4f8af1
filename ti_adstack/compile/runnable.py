"""Takes a program the last steps to machine code, and runs it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ti_adstack.backends.interface import Bindings, Executable
from ti_adstack.compile import notices
from ti_adstack.compile.schedules import Schedules
from ti_adstack.errors import LimitError, Location, NotFiniteError, OverwriteError, UnsupportedError
from ti_adstack.executor import commands
from ti_adstack.executor.availability import has_machine_code
from ti_adstack.executor.commands import Clock, Command
from ti_adstack.host import profiler, status
from ti_adstack.host.kernels import AssertionFailure
from ti_adstack.host.state import Device
from ti_adstack.host.turns import ONE_AT_A_TIME
from ti_adstack.ir.nodes import Buffer, Param, Program, Space
from ti_adstack.ir.ops import Parallel
from ti_adstack.ir.verifier import verify
from ti_adstack.memory import spans
from ti_adstack.memory.scratch import Scratch
from ti_adstack.memory.spans import Layout, Span
from ti_adstack.options import Options
from ti_adstack.passes.analysis.shifts import Origin, Shifts
from ti_adstack.passes.transforms.accumulation import apply_schedule, sums_to_memory
from ti_adstack.passes.transforms.faults import DETAILS, STATUS, faults_in, lower_checks, worded
from ti_adstack.passes.transforms.schedule import Machine, Scheduler

_MOST_FAMILIES = 1024
_ERRORS = {"assertion": AssertionFailure, "limit": LimitError, "not_finite": NotFiniteError, "race": OverwriteError}
_FIXES = {
    "race": "Give each iteration elements of its own, or put ti.loop_config(serialize=True) before the loop.",
    "limit": "Give the loop a lower bound, or make its exit less sensitive to rounding.",
    "not_finite": "Keep the operand away from the singular point, for instance with norm(eps) or ti.max(x, eps).",
}


@dataclasses.dataclass(eq=False)
class Progress:
    has_compiled: bool = False  # something that the disk cache lacks


@dataclasses.dataclass(frozen=True)
class Context:
    """What every program of one kernel is compiled for."""

    options: Options
    device: Device
    scratch: Scratch
    check_bounds: bool
    has_direct_arrays: bool
    progress: Progress = dataclasses.field(default_factory=Progress)


class Runnable:
    """A program that is ready to be scheduled. `at` does that for the numbers of one launch."""

    def __init__(self, program: Program, context: Context, role: str = "forward") -> None:
        self.context, device, self.name = context, context.device, f"{program.name}_adstack_{role}"
        program, self.faults = lower_checks(program, context.check_bounds)
        self.backend, self.backend_reason = _choose_backend(program, context)
        is_llvm = self.backend == "llvm"
        machine = Machine(
            device.threads, device.is_cpu, device.has_f64, device.name == "cuda", is_llvm, context.options.deterministic
        )
        self.scheduler = Scheduler(sums_to_memory(program, device.has_f64), machine)
        self._schedules = Schedules(self.scheduler)
        self._variants: dict[tuple, Variant] = {}
        self._origins: dict[tuple, tuple[Origin | None, Variant, dict[Param, int]]] = {}  # by family

    def at(self, numbers: Mapping[Param, int]) -> "Run":
        """`numbers` holds whatever decides indices, trip counts and the shapes of our own buffers."""
        family = self._shifts.family(numbers) if self._variants else None
        if family is None:
            return Run(*self._scheduled(numbers), numbers)
        if (known := self._origins.get(family)) and known[0] and (offsets := known[0].offsets(numbers)):
            _, variant, scheduled = known
            moved = {
                start: scheduled[start] + offset
                for buffer, starts in self._copy_starts
                for start, offset in zip(starts, offsets.get(buffer, ()), strict=False)
                if start in scheduled
            }
            return Run(variant, scheduled | moved, numbers)
        variant, scheduled = self._scheduled(numbers)
        if not (known and known[0]) and len(self._origins) < _MOST_FAMILIES:
            self._origins[family] = self._shifts.origin(numbers), variant, scheduled
        return Run(variant, scheduled, numbers)

    @functools.cached_property
    def _shifts(self) -> Shifts:
        return Shifts(self.scheduler.intervals)

    @functools.cached_property
    def _copy_starts(self) -> list[tuple[Buffer, list[Param]]]:
        return [(one.buffer, one.copies.starts) for many in self.scheduler.recipients.values() for one in many]

    def _scheduled(self, numbers: Mapping[Param, int]) -> tuple["Variant", dict[Param, int]]:
        scheduler = self.scheduler
        choices, scheduled = self._schedules.at(numbers)
        alone = frozenset(task for task in scheduler.tasks if task.buffer and scheduled[scheduler.workers[task]] == 1)
        if self.backend == "llvm":  # which keeps to one worker by itself
            alone = frozenset()
        if (choices, alone) not in self._variants:
            self._variants[choices, alone] = Variant(verify(apply_schedule(scheduler, choices, alone)), self)
        return self._variants[choices, alone], scheduled


class Variant:
    """A program with its schedule carried out."""

    def __init__(self, program: Program, runnable: Runnable) -> None:
        self.program, self.runnable = program, runnable
        self.executable = _executable(program, runnable.backend, runnable.context)
        buffers = program.buffers()
        self.scratch = [buffer for buffer in buffers if buffer.space in (Space.STACK, Space.SCRATCH)]
        results = {buffer: spans.elements(buffer, {}) for buffer in buffers if buffer.space is Space.RESULT}
        self._results, self._is_read_back = Layout(results, program.where), bool(results.keys() - {STATUS, DETAILS})
        # The other faults are there for debugging, so each is raised by the launch that meets it.
        can_wait = all(fault.kind in ("limit", "warning") for fault, _ in runnable.faults)
        self.has_status_on_device = not runnable.context.device.is_cpu and can_wait and results.keys() == {STATUS}
        self._is_compiled = False
        runnable.context.progress.has_compiled = True

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_shared_results"} | {
            "_is_compiled": False
        }

    @functools.cached_property
    def _shared_results(self) -> dict[Buffer, Span]:
        if self.has_status_on_device:
            return {STATUS: status.words().add(lambda word: self.fail({STATUS: Span(np.array([word]))}))}
        return self._results.allocate(spans.zeros_on_host)

    def compile(self) -> None:
        if not self._is_compiled:
            with ONE_AT_A_TIME, notices.compiling(self.program.name, self.program.where):
                self.executable.compile()
            self._is_compiled = True

    def new_results(self) -> dict[Buffer, Span]:
        """Zeroed memory for the results.

        Commands share a status word, which is zero except between a fault and its error.
        """
        return self._results.allocate(spans.zeros_on_host) if self._is_read_back else self._shared_results

    def fail(self, results: Mapping[Buffer, Span]) -> None:
        found = faults_in(int(_result(results, STATUS)[0]), self.runnable.faults)
        fault, where = found[0]
        if fault.kind == "warning":
            _result(results, STATUS).fill(0)
            for fault, where in found:
                notices.warn(fault.message, where)
            return
        message = worded(fault, _result(results, DETAILS).tolist() if DETAILS in results else ())
        for span in results.values():
            span.owner.fill(0)
        raise _ERRORS[fault.kind](message, where, _FIXES.get(fault.kind))


class Run:
    """A variant with the numbers of one launch."""

    __slots__ = ("_layout", "numbers", "variant")

    def __init__(self, variant: Variant, scheduled: dict[Param, int], numbers: Mapping[Param, int]) -> None:
        self.variant, self.numbers = variant, {**numbers, **scheduled}
        self._layout: Layout | None = None

    def threads_of(self, buffer: Buffer) -> int:
        return self.variant.executable.threads_of(buffer, self.numbers) if buffer.space is Space.STACK else 1

    def with_most_workers(self, most: int) -> "Run":
        """In the loops that have stacks. A schedule holds for fewer workers than it was made for."""
        tasks = (op for op in self.variant.program.body.ops if isinstance(op, Parallel) and op.workers)
        stacked = (task for task in tasks if any(op.buffer and op.buffer.space is Space.STACK for op in task.nested()))
        fewer = {task.workers: min(self.numbers[task.workers], most) for task in stacked if task.workers}
        return Run(self.variant, fewer, self.numbers)

    def elements(self, buffer: Buffer) -> int:
        return spans.elements(buffer, self.numbers) * self.threads_of(buffer)

    def command(self, given: Bindings, clock: Clock | None = None) -> tuple[Command, Callable[[Buffer], list]]:
        """The command for these bindings, and a function that reads a result once it has run.

        Whatever can fail short of running fails here.
        """
        variant, runnable = self.variant, self.variant.runnable
        if self._layout is None:
            self._layout = Layout({buffer: self.elements(buffer) for buffer in variant.scratch}, variant.program.where)
        variant.compile()
        results = variant.new_results()
        scratch = runnable.context.scratch.provide(self._layout)
        command = variant.executable.command({**given, **self.numbers, **scratch, **results})
        if variant.has_status_on_device:
            command = commands.followed(command, status.words().after_launch)
        elif STATUS in results:
            command = commands.checked(command, _result(results, STATUS), functools.partial(variant.fail, results))
        if clock:
            command = commands.timed(command, clock)
        if runnable.backend == "llvm":
            command = profiler.profiled(command, runnable.name)
        return command, lambda buffer: _result(results, buffer).tolist()


def _result(results: Mapping[Buffer, Span], buffer: Buffer) -> np.ndarray:
    owner, _, offset = results[buffer]
    return owner[offset : offset + spans.elements(buffer, {})]


def runs_on_llvm(program: Program, context: Context) -> bool:
    return context.options.backend != "taichi" and _obstacle(program, context) is None


def _obstacle(program: Program, context: Context) -> tuple[str, Location] | None:
    if not context.device.is_cpu:
        return f"arch={context.device.name}", program.where
    if not has_machine_code():
        return "this machine, on which it cannot start", program.where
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

        return LlvmExecutable(program, context.device.threads)
    from ti_adstack.backends.taichi.executable import TaichiExecutable

    return TaichiExecutable(program, context.device, context.options.deterministic)
