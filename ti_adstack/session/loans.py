"""Lends annexed gradients to a `grad_for` function, which looks for them in their cells."""

import contextlib
from collections.abc import Iterable, Iterator

from ti_adstack.host import annexes
from ti_adstack.host.stores import Stores
from ti_adstack.ir.nodes import Buffer
from ti_adstack.memory.stores import Copy, sparing
from ti_adstack.tape.steps import Step


def gradients_written_apart(steps: Iterable[Step]) -> set[Buffer]:
    """Those that may be in an annex although the steps have written to their fields."""
    written = (store.buffer for step in steps for store, _, _ in step.touches.writes)
    return {field.grad for field in written if field.grad and field.is_apart_from_grad}


class Loan:
    """The cells that it activates go again afterwards, or the adjoint of an earlier loop would visit them."""

    def __init__(self, stores: Stores, gradients: Iterable[Buffer] = ()) -> None:
        self._stores, self._gradients = stores, gradients
        self._cells_before: list[Copy] = []

    def lend(self) -> None:
        for annex in {annexes.annex_of(gradient) for gradient in self._gradients}:
            if annex and not annex.is_empty:
                cells = self._stores.of(annex.structure)
                self._cells_before.append(sparing(cells.save(cells.whole), with_own=True))
                annex.hand_over()

    def take_back(self) -> None:
        while self._cells_before:
            cells = self._cells_before.pop()
            if not any(field.is_destroyed for field in cells.store.inside):
                cells.restore()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For an adjoint of ours, which knows the annex."""
        self.take_back()
        yield
        self.lend()
