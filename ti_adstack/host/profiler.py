"""Adds the commands that do not go through Taichi to what Taichi's kernel profiler reports."""

import re
import time
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from taichi.profiler.kernel_profiler import KernelProfiler

from ti_adstack.executor.commands import Command
from ti_adstack.host import state
from ti_adstack.host.patches import Patches


class _Record(NamedTuple):
    """One timed launch, with the attributes of Taichi's own records for the CPU."""

    name: str
    kernel_time: float  # in milliseconds
    register_per_thread: int = 0
    metric_values: tuple = ()


def _records() -> list[_Record]:
    return vars(state.runtime()).setdefault("adstack_profile", [])


def profiled(command: Command, name: str) -> Command:
    if not state.config().kernel_profiler:
        return command
    records = _records()

    def run() -> None:
        start = time.perf_counter()
        command()
        records.append(_Record(name, (time.perf_counter() - start) * 1e3))

    return run


def attach(patches: Patches) -> None:
    def update(original: Callable[..., None], profiler: Any) -> None:
        original(profiler)
        profiler._traced_records = [*profiler._traced_records, *_records()]

    def clear(original: Callable[..., None], profiler: Any) -> None:
        original(profiler)
        _records().clear()

    def query(original: Callable[..., Any], profiler: Any, name: str) -> Any:
        """Taichi adds up the tasks that match and have run equally often."""
        found = original(profiler, name)
        times: dict[str, list[float]] = defaultdict(list)
        for record in _records():
            if re.match(name, record.name):
                times[record.name].append(record.kernel_time)
        if found is None or not times:
            return found
        total = SimpleNamespace(counter=found.counter, min=found.min, max=found.max, avg=found.avg)
        for runs in times.values():
            if total.counter in (0, len(runs)):
                total.counter, total.avg = len(runs), total.avg + sum(runs) / len(runs)
                total.min, total.max = total.min + min(runs), total.max + max(runs)
        return total

    patches.around(KernelProfiler, "_update_records", update)
    patches.around(KernelProfiler, "clear_info", clear)
    patches.around(KernelProfiler, "query_info", query)
