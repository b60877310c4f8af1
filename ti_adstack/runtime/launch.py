"""One launch of a kernel: its forward pass, what that leaves for the adjoint, and the adjoint."""

import itertools
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from ti_adstack.backends.interface import Memory
from ti_adstack.errors import OptionError
from ti_adstack.host import arrays, kernels, state
from ti_adstack.ir.nodes import Buffer, Op, Space
from ti_adstack.passes.transforms.randomness import SEEDS
from ti_adstack.runtime import recording
from ti_adstack.runtime.derivative import Derivative
from ti_adstack.runtime.instance import Instance
from ti_adstack.runtime.runnable import RUNNING
from ti_adstack.runtime.stores import Saved, Store, Stores

_NOTHING_RECORDED = frozenset[Op]()


class Seeds:
    """A stream that `ti.init(random_seed=...)` decides."""

    def __init__(self) -> None:
        self._seed, self._launches = state.config().random_seed % 2**32, itertools.count()

    def next(self) -> Iterator[tuple[Any, int]]:
        return zip(
            SEEDS, np.random.SeedSequence([self._seed, next(self._launches)]).generate_state(2).tolist(), strict=True
        )


class Launch:
    __slots__ = ("args", "arrays", "bindings", "case", "derivative", "instance", "records", "runs_forward")

    def __init__(self, instance: Instance, args: tuple, taped: bool = False, repeatable: bool = False) -> None:
        """`taped` promises that the adjoint will find memory as the case's resolution asks."""
        self.instance, self.args = instance, args
        self.bindings, self.arrays = instance.bind(args)
        model = instance.model(self.arrays, repeatable)
        self.case = model.case(self.bindings)
        recorded = self.case.resolution.recorded if taped and not model.is_native else _NOTHING_RECORDED
        self.derivative: Derivative = model.derivative(recorded)
        self.runs_forward = (
            model.runs_forward
            or bool(recorded)
            or (model.prefers_forward and (not kernels.is_taichis_own(instance.kernel)))
        )
        if repeatable and not model.foreign and kernels.takes_mutable_values(instance.kernel):
            self.runs_forward = True  # with the numbers as they were, whatever has become of the user's objects
        self.records = recording.NOTHING

    def forward(self, seeds: Seeds | None) -> Any:
        """With no `seeds` this is a replay, which draws the same numbers and prints nothing."""
        instance, model = self.instance, self.case.model
        if not self.runs_forward:
            return instance.launch_stock(self.args)
        if seeds and model.draws:
            self.bindings.update(seeds.next())
        self.bind_gradients()
        with RUNNING:
            self.records, run = recording.run_forward(
                self.derivative, self.case, self.bindings, bool(seeds), self.save_written
            )
            returned = [run.variant.read(buffer)[0] for buffer in model.returned]
        return kernels.rebuild_return(instance.kernel, returned)

    def save_written(self, among: Container[Buffer] | None = None) -> list[tuple[Store, Saved]]:
        stores = Stores(self.instance.device.is_cpu)
        parts = [part for part in self.case.footprint.writes if among is None or part.buffer in among]
        located = [(stores.of(part.buffer, self.array_of(part.buffer)), part.box) for part in parts]
        return [(store, store.save(box)) for store, box in located]

    def array_of(self, buffer: Buffer) -> arrays.Array | None:
        if buffer.space is not Space.ARRAY:
            return None
        if buffer in self.arrays:
            return self.arrays[buffer]
        owner = next(array.owner for primal, array in self.arrays.items() if primal.grad is buffer)
        gradient = arrays.gradient_of(owner)
        if gradient is None or gradient.shape != owner.shape or gradient.dtype != owner.dtype:
            reason = (
                f"`{self.instance.name}` needs `{buffer.name}`, and the array has no gradient of its shape and type."
            )
            raise OptionError(reason, self.instance.where, "Create it with needs_grad=True, or requires_grad=True.")
        return arrays.describe(gradient, self.instance.device.is_cpu)

    def bind_gradients(self) -> None:
        """As late as possible, since users replace the gradients of tensors."""
        for buffer in self.arrays:
            if buffer.grad and (gradient := self.array_of(buffer.grad)):
                self.bindings[buffer.grad] = Memory(gradient.owner, gradient.start)
