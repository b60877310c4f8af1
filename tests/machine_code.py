"""Runs IR on the LLVM back end with no Taichi, so that it also runs where Taichi has no wheel."""

import dataclasses

import numpy as np

from ti_adstack.backends.llvm.executable import LlvmExecutable
from ti_adstack.executor import jit
from ti_adstack.ir.nodes import Space
from ti_adstack.memory import spans
from ti_adstack.passes.transforms import schedule
from ti_adstack.passes.transforms.accumulation import apply_schedule


def use_machine(monkeypatch, vector_bits):
    """Even a small loop gets workers. LLVM splits the vectors that the host has no registers for."""
    processor = dataclasses.replace(jit.target(), vector_bits=vector_bits)
    monkeypatch.setattr(jit, "target", lambda: processor)
    monkeypatch.setattr(schedule, "_OPERATIONS_PER_WORKER", 1)
    monkeypatch.setattr(schedule, "_OPERATIONS_PER_COPIED", 0)


def execute(program, arrays, params, threads):
    scheduler = schedule.Scheduler(program, schedule.Machine(threads, True, True, False, True, False))
    choices, scheduled = scheduler.schedule(scheduler.intervals.at(params))
    program, numbers = apply_schedule(scheduler, choices, frozenset()), {**params, **scheduled}
    executable, memory = LlvmExecutable(program, threads), dict(arrays)
    for buffer in program.buffers():
        if buffer.space in (Space.SCRATCH, Space.STACK):
            copies = executable.threads_of(buffer, numbers) if buffer.space is Space.STACK else 1
            memory[buffer] = np.ones(copies * spans.elements(buffer, numbers), buffer.type.numpy)
    executable.compile()
    executable.command({**numbers, **{buffer: spans.Span(a, a.ctypes.data) for buffer, a in memory.items()}})()
