"""Copies of the gradients from before a way down that may yet be refused."""

from collections.abc import Iterable, Sequence

from ti_adstack.executor.commands import run_each
from ti_adstack.host import state
from ti_adstack.host.elements import Element
from ti_adstack.host.stores import HostStore, Stores
from ti_adstack.launch.launch import Launch
from ti_adstack.memory.parts import Part, Touches
from ti_adstack.memory.snapshots import Snapshot
from ti_adstack.session.steps import LaunchStep, SolveStep
from ti_adstack.tape.steps import Step


class GradientBackup:
    """It starts with all that the steps' adjoints may change. A `grad_for` function's writes are added as they come."""

    def __init__(self, stores: Stores, steps: Sequence[Step], elements: Iterable[Element]) -> None:
        """`elements` are those that Python has read or written."""
        self._stores, self._snapshot, self._runtime = stores, Snapshot(), state.runtime()
        self._of_elements = [(element, element.gradient()) for element in elements if not element.is_destroyed]
        for step in steps:
            if isinstance(step, LaunchStep):
                self.before_adjoint(step.launch, step.touches)
            elif isinstance(step, SolveStep):
                for store, box, _ in _values_in(step.touches):
                    if isinstance(store, HostStore) and (gradient := stores.gradient_of(store)):
                        self._snapshot.save(gradient, box)

    def before_adjoint(self, launch: Launch, touches: Touches) -> None:
        for _, box, op in _values_in(touches):
            if op and op.buffer.grad:
                self._snapshot.save(self._stores.of(op.buffer.grad, launch.array_of(op.buffer.grad)), box)

    def before_writes(self, parts: Iterable[Part]) -> None:
        for store, _, _ in parts:
            if store.is_gradient and not store.is_destroyed:
                self._snapshot.save(store, store.whole)

    def put_back(self) -> None:
        run_each(self._snapshot.restoring())
        for element, old in self._of_elements if self._runtime.prog else ():
            if not element.is_destroyed and element.gradient() != old:
                element.take_gradient()  # a plain write would activate its cell
                if old:
                    element.add_gradient(old)


def _values_in(touches: Touches) -> list[Part]:
    return [part for part in (*touches.reads, *touches.writes) if not (part[0].is_structure or part[0].is_destroyed)]
