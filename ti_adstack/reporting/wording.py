"""Facts as phrases, the same in the terminal and on the page."""

import os
from collections.abc import Sequence

from ti_adstack.options import format_size
from ti_adstack.reporting import facts
from ti_adstack.reporting.loops import STOCK_STACK_SIZE

NOTHING_YET = "No kernel has been differentiated yet. Call ti_adstack.install() before the Tape or kernel.grad()."
OTHER_KERNELS = "Other forward passes"
_UNKNOWN = "depends on data"


def printable(text: object) -> str:
    """Control characters in a user's source or file names must not reach a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text).expandtabs(4))


def size(count: int | None) -> str:
    return _UNKNOWN if count is None else format_size(count)


def number(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def counted(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"


def place(file: str | None, line: int | None, within: str | None = None) -> str:
    if file is None:
        return "Python"
    return f"line {line}" if file == within else f"{os.path.basename(file)}:{line}"


def trips(loop: facts.Loop) -> str:
    count, expression = number(loop.trips), loop.trip_expression
    if loop.trips_basis == "computed":
        return count if expression in (None, str(loop.trips)) else f"{expression} = {count}"
    phrase = {"measured": f"up to {count}, measured", "bound": f"at most {count}"}.get(loop.trips_basis, _UNKNOWN)
    return phrase if expression is None or expression.isdigit() else f"{expression}: {phrase}"


def chains(loop: facts.Loop) -> list[str]:
    return [f"{variable.name}: {number(variable.depth)}" for variable in loop.variables] or ["none"]


def strategy(loop: facts.Loop) -> str:
    return f"checkpoint, {loop.stack_levels} levels" if loop.strategy == "checkpoint" else loop.strategy


def stacks(owner: facts.Kernel | facts.Loop) -> str:
    if isinstance(owner, facts.Loop) and owner.strategy == "native":
        return "Taichi's own"
    if owner.stack_bytes == 0:
        return "none"
    return size(owner.stack_bytes) + (
        f" ({size(owner.stack_bytes_per_thread)} per thread)" if owner.stack_bytes else ""
    )


def stock_need(kernel: facts.Kernel) -> str:
    if kernel.native_ad_stack_size is None:
        return f"no ad_stack_size is known to be enough; its default of {STOCK_STACK_SIZE} may overflow"
    if not kernel.native_ad_stack_size:
        return "no inner loop, so no stack to size"
    verdict = "would overflow" if kernel.native_default_overflows else "is large enough"
    return f"needs ad_stack_size={kernel.native_ad_stack_size}; its default of {STOCK_STACK_SIZE} {verdict}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.1f} {unit}"


def forward_pass(kernel: facts.Kernel | facts.OtherKernel) -> str:
    return f"compiled by {'Taichi' if kernel.forward == 'taichi' else kernel.forward}: {kernel.forward_reason}"


def others_summary(others: Sequence[facts.OtherKernel]) -> dict[str, str]:
    return {f"{kernel.name} ({place(kernel.file, kernel.line)})": forward_pass(kernel) for kernel in others}


def kernel_summary(kernel: facts.Kernel) -> dict[str, str]:
    summary = {
        "gradient": counted(kernel.launches, "launch", "launches") if kernel.launches else "analysed, not run",
        "forward pass": forward_pass(kernel),
        "back end": (kernel.backend or "none") + (f" ({kernel.backend_reason})" if kernel.backend_reason else ""),
        "stacks": stacks(kernel),
    }
    times = {"forward": kernel.forward_seconds, "backward": kernel.backward_seconds}
    if measured := [f"{duration(seconds)} {name}" for name, seconds in times.items() if seconds is not None]:
        summary["each launch"] = ", ".join(measured)
    if kernel.recorded_bytes != 0:
        summary["recorded"] = size(kernel.recorded_bytes)
    if kernel.loops:
        summary["stock Taichi"] = stock_need(kernel)
    return summary


def tape_summary(tape: facts.Tape) -> dict[str, str]:
    saved = (
        f"{size(tape.saved_bytes)} in all; {size(tape.peak_bytes)} at the peak, of {size(tape.budget_bytes)} allowed"
    )
    replays = counted(tape.replays, "launch", "launches")
    return {
        "launches": number(tape.launches),
        "saved": saved if tape.saved_bytes or tape.peak_bytes else "nothing",
        "checkpoints": f"{tape.checkpoints:,}, with {replays} replayed" if tape.checkpoints else "none",
        "time": duration(tape.seconds)
        + ("" if tape.python_share is None else f", {tape.python_share:.0%} of it Python"),
    } | ({"hint": tape.hint} if tape.hint else {})


def distinct_tapes(tapes: list[facts.Tape]) -> list[tuple[facts.Tape, str]]:
    """An optimisation opens the same Tape on every step. The latest of each is shown, with a note of how often."""
    distinct = [tape for position, tape in enumerate(tapes) if tape not in tapes[position + 1 :]]
    return [(tape, f"{tapes.count(tape)} alike" if tapes.count(tape) > 1 else "") for tape in distinct]
