"""Measures one peer on one rollout, inside that peer's own process."""

import importlib.util
import os

import numpy as np

from suite.measure import median_of, repeated, seconds
from suite.rollouts import data

_STOCK_STACK = 40  # the ad_stack_size that `policy` needs


def measure(program, scale, threads, peer, arch, repeats):
    if peer == "jax" and not importlib.util.find_spec(peer):
        yield {"status": "skipped", "detail": "not installed"}
        return
    if threads:  # XLA sizes its thread pool by this, and has no option for it
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    numbers = getattr(data, program)(scale)
    runner = _Jax(program, numbers) if peer == "jax" else _Taichi(program, numbers, peer, arch, threads)
    yield {"first_seconds": seconds(runner.step, runner.sync)}
    # `freeze` runs the Python once more, to compare. A GPU's lists of launches then take a few runs to be joined.
    for _ in range(1 if arch == "cpu" else 5):
        runner.step()
    yield median_of("seconds", repeated(runner.step, runner.sync, repeats))
    # From the last step, since one that did less than the first would look fast.
    yield {"results": [np.asarray(result).tolist() for result in runner.results()]}


class _Taichi:
    def __init__(self, program, numbers, peer, arch, threads):
        from suite.language import start, ti
        from suite.rollouts import kernels

        config = {"cpu_max_num_threads": threads} if threads else {}
        start(peer, arch, **config, **({"ad_stack_size": _STOCK_STACK} if peer == "stock" else {}))
        self._simulate, self._loss, self._inputs = getattr(kernels, program)(numbers)
        self._tape, self.sync = ti.ad.Tape, ti.sync
        if peer == "frozen":
            import ti_adstack

            self._simulate = ti_adstack.freeze(self._simulate)

    def step(self):
        with self._tape(self._loss):
            self._simulate()

    def results(self):
        return [self._loss[None], *(field.grad.to_numpy() for field in self._inputs)]


class _Jax:
    def __init__(self, program, numbers):
        import jax

        from suite.rollouts import twins

        jax.config.update("jax_default_matmul_precision", "highest")  # on a GPU the default is coarser than f32
        loss, inputs, arrays = getattr(twins, program)(numbers)
        self._function, self._arguments = jax.jit(jax.value_and_grad(loss)), jax.device_put([inputs, *arrays])
        self._outputs, self._wait = None, jax.block_until_ready

    def step(self):
        self._outputs = self._function(*self._arguments)

    def sync(self):
        self._wait((self._arguments, self._outputs))

    def results(self):
        return [self._outputs[0], *self._outputs[1]]
