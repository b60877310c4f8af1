"""A workload's gradient by JAX: one compiled call, which redoes whatever it needs of the forward pass."""

import jax
import numpy as np

from suite import array_programs


class _JaxOps:
    xp = jax.numpy

    @staticmethod
    def fold(step, state, count):
        return jax.lax.scan(lambda state, index: (step(state, index), None), state, jax.numpy.arange(count))[0]

    @staticmethod
    def add_at(array, index, values):
        return array.at[index].add(values)


class JaxRunner:
    version = jax.__version__

    def __init__(self, workload, problem):
        jax.config.update("jax_default_matmul_precision", "highest")  # on a GPU the default is coarser than f32
        program = getattr(array_programs, workload)
        # Arrays go in as arguments: as constants, XLA would do part of the work at compile time.
        arrays = {name: value for name, value in problem.constants.items() if isinstance(value, np.ndarray)}
        scalars = {name: value for name, value in problem.constants.items() if name not in arrays}

        def pull_back(spare, inputs, seeds, arrays):
            return jax.vjp(lambda *inputs: program(_JaxOps, *inputs, **arrays, **scalars), *inputs)[1](seeds)

        # The last result's memory is reused, as a field's is. Otherwise page faults dominate at large sizes.
        self._pull_back = jax.jit(pull_back, donate_argnums=0, keep_unused=True)
        self._arguments = jax.block_until_ready(jax.device_put((problem.inputs, problem.seeds, arrays)))
        self._gradients = tuple(jax.numpy.zeros_like(values) for values in problem.inputs)

    def forward(self):
        """Nothing to do ahead of the gradient."""

    def seed(self):
        """The seeds are arguments, which nothing consumes."""

    def backward(self):
        self._gradients = self._pull_back(self._gradients, *self._arguments)

    def sync(self):
        jax.block_until_ready(self._gradients)

    def gradients(self):
        return [np.asarray(gradient) for gradient in self._gradients]
