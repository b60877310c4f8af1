"""Measures one peer on one workload, inside that peer's own process."""

import importlib.util

import numpy as np

from suite import problems
from suite.isolated import failure
from suite.measure import median_of, peak_bytes, relative_error, repeated, reset_peak, seconds, verdict
from suite.oracle import oracle_error
from suite.peers import OPTIONAL


def measure(workload, scale, peer, arch, reference, repeats):
    """The hand-written adjoint writes the file `reference`; every other peer is checked against it."""
    if peer in OPTIONAL and not importlib.util.find_spec(peer):
        yield {"status": "skipped", "detail": "not installed"}
        return
    runner = _runner(workload, problems.make(workload, scale), peer, arch)
    runner.seed()  # touches the gradients' pages and compiles the helpers that fill them
    yield {"version": runner.version, "setup_bytes": reset_peak()}

    # A peer may do part of its compiling at the forward launch, so both are timed.
    forward = seconds(runner.forward, runner.sync)
    try:
        backward = seconds(runner.backward, runner.sync)
    except Exception as error:
        yield failure("refused", error)
        return
    yield {"first_forward_seconds": forward, "first_gradient_seconds": forward + backward, "peak_bytes": peak_bytes()}

    if peer != "by_hand":
        yield _check(runner, reference)
    else:
        np.savez(reference, *runner.gradients())
        if scale == problems.TINY:
            yield verdict(oracle_error(workload, problems.make(workload, scale), runner.gradients()))

    if times := repeated(runner.backward, runner.sync, repeats, runner.seed):
        yield median_of("seconds", times)
        # A repeat that did less than the first pass would look fast.
        if (last := _check(runner, reference)).get("status"):
            yield last


def _check(runner, reference):
    with np.load(reference) as expected:
        return verdict(relative_error(runner.gradients(), (expected[name] for name in expected.files)))


def _runner(workload, problem, peer, arch):
    # Imported late: a peer's environment need not hold the other peers.
    if peer == "jax":
        from suite.jax_runner import JaxRunner

        return JaxRunner(workload, problem)
    from suite.kernel_runner import KernelRunner

    return KernelRunner(workload, problem, peer, arch)
