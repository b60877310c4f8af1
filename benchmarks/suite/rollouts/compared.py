"""Runs one simulation on several peers, and compares what they find."""

import sys

from suite import peers
from suite.isolated import run_isolated
from suite.measure import relative_error, verdict


def measure_each(target, program, threads_and_peers, options, tolerance):
    """Yields what `target` measures, each time in a process of its own. The first results are the reference."""
    reference = None
    for threads, peer in threads_and_peers:
        case = {"program": program, "scale": options.scale, "threads": threads, "peer": peer}
        result = run_isolated(
            target,
            {**case, "arch": options.arch, "repeats": options.repeats},
            timeout=options.timeout,
            environment=peers.environment(peer, options.arch),
        )
        if found := result.pop("results", None):
            result.update(verdict(relative_error(found, reference), tolerance) if reference else {})
            reference = reference or found
        print(f"{program}, {peer}: {result['status']}", file=sys.stderr)
        yield {**case, **result}
