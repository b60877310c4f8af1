"""Turns what the runtime knows into plain facts."""

from collections import Counter
from collections.abc import Sequence

from ti_adstack.errors import Location
from ti_adstack.executor.commands import Clock
from ti_adstack.ir.nodes import Buffer
from ti_adstack.launch.backward import AdjointStats
from ti_adstack.launch.choice import Choice
from ti_adstack.reporting import facts, hints, sources
from ti_adstack.reporting.inspection import Inspection
from ti_adstack.reporting.loops import Loops, native_reason, overflows_default
from ti_adstack.session.metrics import Metrics, Round


def describe_program(inspections: Sequence[Inspection]) -> list[facts.Kernel]:
    """Describes kernels that ran together, so that a field which none of them reads is known to be only an output."""
    read = {buffer for found in inspections for buffer in hints.passed_on(found.stats.case.model.program)}
    return [describe_kernel(inspection, read) for inspection in inspections]


def describe_kernel(inspection: Inspection, read: set[Buffer] | None = None) -> facts.Kernel:
    stats, loops = inspection.stats, Loops(inspection)
    where, described, native_size = stats.instance.where, loops.describe(), loops.native_stack_size
    backend, backend_reason = _backend(stats)
    return facts.Kernel(
        name=stats.instance.name,
        file=where.file,
        line=where.line,
        source=sources.function_text(where),
        launches=inspection.launches,
        forward=_compiler(stats.choice),
        forward_reason=stats.choice.reason,
        forward_seconds=_mean_seconds(stats, stats.instance.forward_clock),
        backward_seconds=_mean_seconds(stats, stats.instance.backward_clock),
        backend=backend,
        backend_reason=backend_reason,
        stack_bytes=stats.stack_bytes if inspection.knows_stack_bytes else None,
        stack_bytes_per_thread=_per_thread(stats, described) if inspection.knows_stack_bytes else None,
        recorded_bytes=stats.record_bytes if inspection.knows_record_bytes else None,
        native_ad_stack_size=native_size,
        native_default_overflows=overflows_default(native_size),
        loops=described,
        hints=hints.hints_for(stats, read),
    )


def describe_others(metrics: Metrics) -> list[facts.OtherKernel]:
    differentiated = {(instance.name, instance.where) for instance in metrics.kernels}
    others = sorted((key for key in metrics.choices if key not in differentiated), key=lambda key: key[1])
    return [
        facts.OtherKernel(key[0], *key[1], _compiler(metrics.choices[key]), metrics.choices[key].reason)
        for key in others
    ]


def describe_tape(summary: Round) -> facts.Tape:
    statistics = summary.statistics
    is_timed = summary.is_on_cpu and summary.seconds > 0
    python_share = max(1 - summary.command_seconds / summary.seconds, 0.0) if is_timed else None
    saved: Counter[tuple[str, Location | None]] = Counter()
    for (name, where), size in statistics.saved.items():
        saved[sources.whole_name(name), where] += size
    return facts.Tape(
        *_file_and_line(summary.where),
        launches=summary.launches,
        budget_bytes=statistics.budget,
        saved_bytes=saved.total(),
        peak_bytes=statistics.peak_bytes,
        checkpoints=statistics.checkpoints,
        replays=statistics.replays,
        saved=[
            facts.Saved(name, *_file_and_line(where), where.text if where else "", size)
            for (name, where), size in saved.most_common()
            if size
        ],
        seconds=summary.seconds,
        python_share=python_share,
        hint=hints.freeze_hint(summary, python_share),
    )


def _compiler(choice: Choice) -> facts.Compiler:
    return "ti_adstack" if choice.is_ours else "taichi"


def _mean_seconds(stats: AdjointStats, clock: Clock) -> float | None:
    """The mean time of a launch. None on a GPU, which is not waited for."""
    return clock.seconds / clock.runs if clock.runs and stats.instance.device.is_cpu else None


def _backend(stats: AdjointStats) -> tuple[str | None, str | None]:
    model = stats.case.model
    if stats.sizing:
        runnable = stats.sizing.run.variant.runnable
        return runnable.backend, runnable.backend_reason
    if model.activity.ops:
        return "taichi", f"Taichi's own adjoint, since {native_reason(model.foreign)}"
    return None, "there is no gradient to compute"


def _per_thread(stats: AdjointStats, loops: list[facts.Loop]) -> int:
    if stats.sizing:
        return sum(loop.stack_bytes_per_thread or 0 for loop in loops)
    return stats.stack_bytes // stats.instance.device.threads


def _file_and_line(where: Location | None) -> tuple[str | None, int | None]:
    return where or (None, None)
