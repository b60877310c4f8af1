"""Time, resident memory, and the distance between two gradients."""

import contextlib
import math
import statistics
import sys
import time
from pathlib import Path

import numpy as np

TOLERANCE = 1e-4
_LEAST_REPEATS, _TIME_FOR_REPEATS = 3, 1.5
_STATUS = Path("/proc/self/status")


def seconds(action, sync):
    sync()
    start = time.perf_counter()
    action()
    sync()
    return time.perf_counter() - start


def repeated(action, sync, repeats, prepare=tuple):
    """The seconds of each of `repeats` runs, or of fewer if they are slow. `prepare` runs untimed before each."""
    times, deadline = [], time.perf_counter() + _TIME_FOR_REPEATS
    while len(times) < repeats and (len(times) < _LEAST_REPEATS or time.perf_counter() < deadline):
        prepare()
        times.append(seconds(action, sync))
    return times


def median_of(key, times):
    """A result with the median under `key`, and its spread: half the interquartile range, as a share of the median."""
    if len(times) < 2:
        return {key: times[0]} if times else {}
    low, median, high = statistics.quantiles(times, method="inclusive")
    return {key: median, f"{key}_spread": (high - low) / 2 / median, f"{key}_runs": len(times)}


def peak_bytes():
    """The most host memory that this process has held. Device memory is not counted."""
    if _STATUS.exists():  # Linux carries getrusage's figure over from the parent process
        line = next(line for line in _STATUS.read_text().splitlines() if line.startswith("VmHWM"))
        return int(line.split()[1]) * 1024
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak():
    """Forgets temporaries freed so far, where the system allows it, and returns the new peak."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def relative_error(gradients, references):
    """The worst difference in any gradient, relative to the largest element of its reference."""
    worst = 0.0
    for gradient, reference in zip(gradients, references, strict=True):
        difference = float(np.abs(np.subtract(gradient, reference)).max())
        if not math.isfinite(difference):
            return math.inf
        worst = max(worst, difference / max(float(np.abs(reference).max()), sys.float_info.min))
    return worst


def verdict(error, tolerance=TOLERANCE):
    if error <= tolerance:
        return {"error": error}
    return {"error": error, "status": "wrong", "detail": f"off by {error:.1e}"}
