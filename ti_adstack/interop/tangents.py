"""Forward mode through a function on fields or tensors, and through its pullback."""

# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import taichi as ti

from ti_adstack.derivatives.products import along
from ti_adstack.host.storage import Int, Static

Ndarray: Any = ti.types.ndarray()


def push(
    function: Callable[[], Any],
    inputs: Sequence[Any],
    vectors: Sequence[Any],
    outputs: Sequence[Any],
    cotangents: Sequence[Any] | None,
) -> tuple[list[np.ndarray], list[np.ndarray] | None]:
    """The tangents of the outputs, and with `cotangents` those of the inputs' gradients."""

    def run() -> None:
        # So that whatever Python writes to an input replaces it, and is not taken for its true starting value.
        for memory in inputs:
            if isinstance(memory, (ti.Field, ti.Ndarray)):
                (_add_to_field if isinstance(memory, ti.Field) else _add_to_ndarray)(memory, 0)
        function()

    with along(inputs, vectors, with_gradients=cotangents is not None) as motion:
        for memory in outputs:
            motion.meet(memory, "an output")
        if cotangents is None:
            run()
            return list(map(motion.tangent, outputs)), None
        with ti.ad.Tape(ti.ndarray(ti.f32, 1, needs_grad=True), clear_gradients=False):
            run()
            tangents = list(map(motion.tangent, outputs))
            for memory, cotangent in zip(outputs, cotangents, strict=True):
                if cotangent is not None:
                    motion.seed(memory, cotangent.numpy(force=True))
        return tangents, list(map(motion.tangent_of_gradient, inputs))


@ti.kernel
def _add_to_field(field: Static, number: Int):
    for index in ti.grouped(field):
        field[index] += number


@ti.kernel
def _add_to_ndarray(array: Ndarray, number: Int):
    for index in ti.grouped(array):
        array[index] += number
