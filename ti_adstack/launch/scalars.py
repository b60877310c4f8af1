"""The memory in which one launch finds its float arguments, and exchanges their gradients and those of its results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ti_adstack.compile.model import Model
from ti_adstack.compile.scalars import ScalarGradients, argument_buffer
from ti_adstack.ir.nodes import Buffer
from ti_adstack.memory.spans import Layout, zeros_on_host


class ScalarMemory:
    """The cells of one launch, on the host whatever the device. Call `seed`, run the adjoint, and call `take`."""

    def __init__(self, model: Model, scalars: ScalarGradients, numbers: Mapping[Any, Any]) -> None:
        self.scalars = scalars
        arguments = [argument_buffer(k, param.type) for k, param in enumerate(scalars.arguments)]
        buffers = [*arguments, *(buffer.grad for buffer in (*arguments, *model.lowered.returned) if buffer.grad)]
        self.bindings = Layout(dict.fromkeys(buffers, 1), model.program.where).allocate(zeros_on_host)
        self._gradients = [self._cell(buffer.grad) for buffer in arguments]
        self._seeds = [self._cell(buffer.grad) for buffer in model.lowered.returned if buffer.grad]
        self._arguments = [self._cell(buffer) for buffer in arguments]
        self.set_arguments(numbers)

    def set_arguments(self, numbers: Mapping[Any, Any]) -> None:
        with np.errstate(over="ignore"):
            for cell, param in zip(self._arguments, self.scalars.arguments, strict=True):
                cell[0] = numbers[param]

    def seed(self, gradients: Sequence[float]) -> None:
        """Sets the gradient of each float that the kernel returns, with vectors, matrices and structs flattened."""
        for cell, gradient in zip(self._seeds, gradients, strict=True):
            cell[0] = gradient

    def add_seed(self, position: int, gradient: float) -> None:
        with np.errstate(over="ignore"):
            self._seeds[position] += gradient

    def clear(self) -> None:
        """Zeroes the gradients, since a backward pass that raised may have left some."""
        for cell in (*self._seeds, *self._gradients):
            cell[0] = 0

    def take(self) -> list[float]:
        """The gradient of each of `scalars.arguments`. They are zero again afterwards."""
        gradients = [float(cell[0]) for cell in self._gradients]
        for cell in self._gradients:
            cell[0] = 0
        return gradients

    def _cell(self, buffer: Buffer | None) -> np.ndarray:
        assert buffer
        owner, _, offset = self.bindings[buffer]
        return owner[offset : offset + 1]
