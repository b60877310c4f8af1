"""Runs the user's function under a Tape, again and again from the same memory and with the same random draws."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import taichi as ti

from ti_adstack.compile.instance import Instance
from ti_adstack.errors import AdstackError, Location, calling_line
from ti_adstack.host import kernels, observation, state
from ti_adstack.host.stores import HostStore
from ti_adstack.ir.nodes import Buffer
from ti_adstack.ir.ops import Atomic, Custom, KnownRule, Load
from ti_adstack.ir.types import Type
from ti_adstack.launch.launch import Launch
from ti_adstack.launch.records import Seeds
from ti_adstack.memory.parts import BoxSet
from ti_adstack.passes.analysis import boxes
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.session.dispatch import dispatcher
from ti_adstack.tools.gradcheck.memory import TouchedMemory

_DECOMPOSITIONS = (KnownRule.SVD, KnownRule.POLAR, KnownRule.SYM_EIG)


@dataclasses.dataclass
class TapedCall:
    """A kernel or a block, as the Tape sees it."""

    callee: observation.Callee
    where: Location | None
    reads: BoxSet = dataclasses.field(default_factory=BoxSet)  # of values that were there before the call
    writes: BoxSet = dataclasses.field(default_factory=BoxSet)


class RunPurpose:
    """What one run is for. Boundary k comes before call k, and the last one after all calls."""

    def on_the_way_up(self, boundary: int) -> None:
        pass

    def on_the_way_down(self, boundary: int) -> None:
        pass

    def before_read(self, store: HostStore, box: Box) -> None:
        pass


class Runner:
    def __init__(self, function: Callable[[], Any], memory: TouchedMemory, loss: HostStore | None) -> None:
        self.function, self.memory, self.loss = function, memory, loss
        self.types: set[Type] = set()  # in which gradients are computed
        self.decomposition_error = 0.0  # of the roughest that a gradient passes through
        self.kernels: set[Any] = set()
        self.count = 0
        self._calls: list[TapedCall] = []
        self._purpose = RunPurpose()
        self._is_descending = False
        self._unused_loss = ti.ndarray(ti.f32, 1, needs_grad=True)

    def reset(self, inputs: Mapping[HostStore, np.ndarray], backward: bool) -> None:
        memory = self.memory
        memory.restore()
        for store, values in inputs.items():
            memory.write(store, values)
        for store in [*(memory.gradients.values() if backward else ()), *([self.loss] if self.loss else ())]:
            memory.clear(store)
        dispatcher.registry.seeds = Seeds(state.config().random_seed)

    def plain_tape(self) -> Any:
        return ti.ad.Tape(self._unused_loss, clear_gradients=False)

    def run(
        self, purpose: RunPurpose, inputs: Mapping[HostStore, np.ndarray], backward: bool = False
    ) -> list[TapedCall]:
        self.reset(inputs, backward)
        self._calls, self._purpose, self._is_descending = [], purpose, False
        self.count += 1
        tape = observation.MarkedTape(self._before_call, self._unused_loss, backward)
        with observation.observed_by(self), tape:
            self.function()
            dispatcher.close_nesting(tape, has_failed=False)  # so that the gradients are free to be seeded
            purpose.on_the_way_up(len(self._calls))
            self._is_descending = True
        return self._calls

    def _before_call(self, callee: observation.Callee) -> Callable[[], None]:
        boundary, purpose = len(self._calls), self._purpose
        purpose.on_the_way_up(boundary)
        self._calls.append(TapedCall(callee, calling_line()))
        return lambda: purpose.on_the_way_down(boundary)

    def before_access(self, memory: Any) -> None:
        if not self.memory.is_busy:
            self.memory.meet_object(memory)

    def before_launch(self, kernel: Any, args: tuple) -> None:
        if self.memory.is_busy:
            return
        instance = dispatcher.instance_for(kernel, args)
        if instance.capture(args).may_differ_on_replay and not instance.has_run:
            instance.options = dataclasses.replace(instance.options, deterministic=True)
        if not kernels.is_taichis_own(kernel):
            self.kernels.add(kernel)
        reads, writes = self._touched(instance, args)
        if self._is_descending or not self._calls:
            return
        call = self._calls[-1]
        for store, box in reads:
            self._purpose.before_read(store, box)
            call.reads.add((store, piece, None) for piece in boxes.without([box], call.writes.get(store, ())))
        call.writes.add((store, box, None) for store, box in writes)

    def _touched(
        self, instance: Instance, args: tuple
    ) -> tuple[list[tuple[HostStore, Box]], list[tuple[HostStore, Box]]]:
        """Adding to an element does not count as reading it."""
        try:
            launch = Launch(instance, args)
        except AdstackError:  # it may yet be under `no_grad`
            found: dict[Buffer, Any] = {**instance.trace.fields, **instance.binder.bind(args)[1]}
            stores = [self.memory.meet(buffer, array, may_change=True) for buffer, array in found.items()]
            everything = [(store, store.whole) for store in stores]
            return everything, everything
        model, footprint = launch.case.model, launch.case.footprint
        loaded = launch.case.remember(
            (Runner,), lambda: {op.buffer for op in model.activity.around if isinstance(op, (Load, Atomic))}
        )
        self.types |= launch.case.remember((Type,), lambda: {value.type for value in model.activity.useful})
        error = launch.case.remember((Activity,), _decomposition_error, model.activity)
        self.decomposition_error = max(self.decomposition_error, error)
        reads, writes = (
            [(buffer, self.memory.meet(buffer, launch.array_of(buffer), may_change), box) for buffer, box, _ in parts]
            for parts, may_change in ((footprint.reads, False), (footprint.writes, True))
        )
        return [(store, box) for buffer, store, box in reads if buffer in loaded], [part[1:] for part in writes]


def _decomposition_error(activity: Activity) -> float:
    """Taichi's 2x2 SVD takes a shear below 1e-5 for none. Near repeated values, the rest are no better than f32."""
    found = [op for op in activity.ops if isinstance(op, Custom) and op.rule in _DECOMPOSITIONS]
    is_rough = any(op.rule is KnownRule.SVD and len(op.args) - len(op.results) == 4 for op in found)
    return 1e-5 if is_rough else 4e-7 if found else 0.0
