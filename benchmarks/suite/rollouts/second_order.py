"""Measures one peer's tangent and Hessian-vector product of one rollout, inside that peer's own process."""

import importlib.util
import os

import numpy as np

from suite.measure import median_of, repeated
from suite.rollouts import data

_WARM_UPS = 3  # `freeze` runs the Python twice, and the third run makes the commands


def measure(program, scale, threads, peer, arch, repeats):
    if peer == "jax" and not importlib.util.find_spec(peer):
        yield {"status": "skipped", "detail": "not installed"}
        return
    if threads:  # XLA sizes its thread pool by this, and has no option for it
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    numbers = getattr(data, program)(scale)
    if peer == "jax":
        yield from _jax(program, numbers, repeats)
    else:
        yield from _taichi(program, numbers, arch, threads, repeats)


def _timed(name, action, sync, repeats, warm_ups):
    for _ in range(warm_ups):
        action()
    return median_of(name, repeated(action, sync, repeats))


def _vectors(shapes):
    return [np.random.default_rng(5).uniform(0.5, 1.5, shape).astype(np.float32) for shape in shapes]


def _taichi(program, numbers, arch, threads, repeats):
    import ti_adstack
    from suite.language import start, ti
    from suite.rollouts import kernels
    from ti_adstack.derivatives.products import along

    start("frozen", arch, **({"cpu_max_num_threads": threads} if threads else {}))
    simulate, loss, inputs = getattr(kernels, program)(numbers)
    simulate, vectors = ti_adstack.freeze(simulate), _vectors(field.to_numpy().shape for field in inputs)

    def gradient():
        with ti.ad.Tape(loss):
            simulate()

    def hvp():
        return ti_adstack.hvp(simulate, loss=loss, inputs=inputs, vectors=vectors)

    yield _timed("forward", simulate, ti.sync, repeats, _WARM_UPS)
    # As `ti.ad.FwdMode`, which takes only one scalar field with a dual.
    with along(inputs, vectors, with_gradients=False):
        tangent = _timed("tangent", simulate, ti.sync, repeats, _WARM_UPS)
    yield tangent
    yield _timed("gradient", gradient, ti.sync, repeats, _WARM_UPS)
    yield _timed("hvp", hvp, ti.sync, repeats, _WARM_UPS)
    yield {"results": [product.tolist() for product in hvp()]}


def _jax(program, numbers, repeats):
    import jax

    from suite.rollouts import twins

    jax.config.update("jax_default_matmul_precision", "highest")  # on a GPU the default is coarser than f32
    loss, inputs, arrays = getattr(twins, program)(numbers)
    inputs, vectors, arrays = jax.device_put([inputs, _vectors(np.shape(x) for x in inputs), arrays])

    def along(function):
        return lambda inputs, vectors, arrays: jax.jvp(lambda x: function(x, *arrays), [inputs], [vectors])[1]

    def plain(function):
        return lambda inputs, _, arrays: function(inputs, *arrays)

    gradient = jax.grad(loss)
    passes = {"forward": plain(loss), "tangent": along(loss), "gradient": plain(gradient), "hvp": along(gradient)}
    for name, function in passes.items():
        compiled = jax.jit(function)

        def run(compiled=compiled):
            return jax.block_until_ready(compiled(inputs, vectors, arrays))

        yield _timed(name, run, tuple, repeats, 1)
    yield {"results": [np.asarray(product).tolist() for product in run()]}
