"""Decides which copies of a launch's log its adjoint puts back itself."""

from collections.abc import Sequence
from typing import Any

from ti_adstack.launch.forward import Forward
from ti_adstack.launch.launch import Launch
from ti_adstack.launch.logs import SlabRoom
from ti_adstack.memory.stores import Copy
from ti_adstack.passes.transforms.restoring import Restoring


def may_restore(launch: Launch, forward: Forward) -> bool:
    """On the CPU a copy is no launch. The adjoint must know each piece of memory by one name only."""
    instance, keys = launch.instance, {array.key for array in launch.arrays.values()}
    if instance.device.is_cpu or instance.is_derived or not forward.choice.is_ours or launch.case.model.is_native:
        return False
    return len(keys) == len(launch.arrays) and bool(forward.derivative.forward.saving.all_slabs)


class Restorer:
    """The slabs of one launch's adjoint. Each is idle until it is given a copy to put back."""

    def __init__(self, launch: Launch, forward: Forward, restoring: Restoring) -> None:
        self._restoring, self._intervals = restoring, restoring.at(launch.case.numbers)
        self.idle, _ = forward.log_plan(launch, ()).allocate(launch.instance.scratch.idle, has_slabs=True)

    def take(self, early: Sequence[Copy], late: Sequence[Copy]) -> tuple[dict[Any, Any], list[Copy], list[Copy]]:
        """The bindings that take the place of `idle` ones, and the copies that are left."""
        bindings: dict[Any, Any] = {}

        def is_taken(copy: Copy, is_early: bool) -> bool:
            room, restoring = copy.room, self._restoring
            if not (isinstance(room, SlabRoom) and restoring.puts_back(room.slab, copy.box, self._intervals)):
                return False
            if is_early != (room.slab.write.buffer in restoring.on_entry) or copy.store.is_gradient:
                return False
            bindings.update(room.spans | room.slab.numbers(copy.box))
            return True

        return bindings, [c for c in early if not is_taken(c, True)], [c for c in late if not is_taken(c, False)]
