"""Whether the gradient that was asked for depends on a value that a race or an overwrite spoils.

It does not if no gradient arrives at anything that the launch computes from that value.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from ti_adstack.host.stores import HostStore, Stores
from ti_adstack.ir.nodes import Buffer
from ti_adstack.launch import checks
from ti_adstack.launch.launch import Launch
from ti_adstack.session.steps import LaunchStep
from ti_adstack.tape.steps import Step


def spoiled(launch: Launch, buffer: Buffer) -> list[Buffer]:
    """What it writes with a gradient, from the values of this buffer or into it."""
    influence = launch.case.model.influence
    return [written for written, sources in influence.items() if written.grad and buffer in (written, *sources)]


def matters_now(launch: Launch, stores: Stores, buffer: Buffer) -> bool:
    """For a bare call, whose seeds are in place."""
    return any(not output.is_users or _is_seeded(launch, output, stores) for output in spoiled(launch, buffer))


def _is_seeded(launch: Launch, buffer: Buffer, stores: Stores) -> bool:
    assert buffer.grad
    return bool(stores.of(buffer.grad, launch.array_of(buffer.grad)).contents().any())


class TapeRaces:
    """The launches of a Tape that race, each with all that later steps compute from what its race spoils."""

    def __init__(self, steps: Sequence[Step], stores: Stores) -> None:
        self._launches: dict[Launch, None] = {}
        # None where a gradient may arrive in a way that memory does not show.
        self._reached: dict[Hashable, dict[HostStore, tuple[Launch, Buffer]] | None] = {}
        for position, step in enumerate(steps):
            if isinstance(step, LaunchStep) and step.is_differentiated and not step.is_idle:
                for race in checks.races_of(step.launch):
                    self._launches[step.launch] = None
                    if (key := _key(step.launch, race.write.buffer)) not in self._reached:
                        self._reached[key] = _reach(step.launch, race.write.buffer, steps[position + 1 :], stores)

    def check(self, stores: Stores, loss: Any, used_by_python: set[Hashable]) -> None:
        """`loss` is the key of its store, or a tensor. With None, the seeds are still to come."""
        verdicts: dict[Hashable, bool] = {}

        def is_asked_for(store: HostStore, launch: Launch, buffer: Buffer) -> bool:
            is_loss = id(loss) in store.leaves if hasattr(loss, "data_ptr") else store.key == loss
            return is_loss or store.key in used_by_python or _is_seeded(launch, buffer, stores)

        def matters(launch: Launch, buffer: Buffer) -> bool:
            if (key := _key(launch, buffer)) not in verdicts:
                reached = None if loss is None else self._reached[key]
                verdicts[key] = reached is None or any(is_asked_for(store, *how) for store, how in reached.items())
            return verdicts[key]

        for launch in self._launches:
            checks.check_races(launch, matters)


def _key(launch: Launch, buffer: Buffer) -> Hashable:
    return launch.case.model, buffer, *(array.key for array in launch.arrays.values())


def _reach(
    first: Launch, buffer: Buffer, later: Sequence[Step], stores: Stores
) -> dict[HostStore, tuple[Launch, Buffer]] | None:
    reached: dict[HostStore, tuple[Launch, Buffer]] = {}

    def spread(launch: Launch, source: Buffer) -> bool:
        """False if it gets to a returned float."""
        outputs = spoiled(launch, source)
        for output in outputs:
            if output.is_users:
                reached.setdefault(stores.of(output, launch.array_of(output)), (launch, output))
        return all(output.is_users for output in outputs)

    if not spread(first, buffer):
        return None
    for step in later:
        if isinstance(step, LaunchStep) and not step.is_idle:
            for source in [op.buffer for store, _, op in step.touches.reads if store in reached]:
                if not (step.is_differentiated and spread(step.launch, source)):
                    return None
    return reached
