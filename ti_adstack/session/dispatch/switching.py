"""Switches the modes on and off."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ti_adstack.errors import AdstackError, UnsupportedError, calling_line
from ti_adstack.host import forward_mode, observation, state
from ti_adstack.launch.derived import flows
from ti_adstack.launch.launch import Launch
from ti_adstack.session.leftovers import Leftovers
from ti_adstack.session.modes.mode import too_deep
from ti_adstack.session.modes.nesting import NestedMode
from ti_adstack.session.modes.refusals import can_nest, refusal
from ti_adstack.session.modes.tangents import Keeper, TangentMode
from ti_adstack.session.python.follower import close_floats
from ti_adstack.session.session import Session


class ModeSwitch(Session):
    """The part of the dispatcher that handles `ti.ad.FwdMode`, `hvp` and derivatives inside a Tape."""

    # Forward mode

    def open_forward_mode(self, manager: Any, enter: Callable[[], Any]) -> Any:
        if self.script:
            self.script.refuse("uses ti.ad.FwdMode")
        if self.mode or observation.is_taping():
            reason = "this FwdMode is inside a Tape or another FwdMode, which cannot differentiate its tangents."
            raise UnsupportedError(reason, calling_line(), "Put the Tape inside the FwdMode, or use ti_adstack.hvp.")
        self.note_gradients()
        entered = enter()
        forward_mode.take_over(manager)
        is_continued = self.registry.modes.get("last") is (mode := self._tangent_mode(uses_duals=True))
        mode.begin(manager, None)
        if manager.clear_gradients or not is_continued:
            mode.clear_twins()
        self.mode = self.registry.modes["last"] = mode
        return entered

    def close_forward_mode(self, manager: Any, close: Callable[[], None]) -> None:
        close_floats(manager)
        if isinstance(self.mode, TangentMode):
            self.mode.begin(None, None)
            self.mode = None
        try:
            close()
        finally:
            if self._detach_after_tape:
                self.detach()

    @contextlib.contextmanager
    def with_tangents(self, keeper: Keeper) -> Iterator[TangentMode]:
        """Runs a block in forward mode, with every tangent in a twin. The keeper must clear those."""
        state.config()
        self.attach()
        if self.script:
            self.script.refuse_read("takes a derivative")
        if self.mode or observation.is_taping():
            raise AdstackError("this cannot be called inside a Tape or FwdMode.", calling_line(), "Close that first.")
        self.note_gradients()
        mode = self._tangent_mode(uses_duals=False)
        mode.begin(None, keeper)
        self.mode = self.registry.modes["last"] = mode
        leftovers, self.registry.leftovers = self.registry.leftovers, Leftovers()
        try:
            yield mode
        finally:
            self.mode, mode.registry.leftovers = None, leftovers
            mode.begin(None, None)

    def _tangent_mode(self, uses_duals: bool) -> TangentMode:
        modes = self.registry.modes
        if (TangentMode, uses_duals) not in modes:
            modes[TangentMode, uses_duals] = TangentMode(self, uses_duals)
        return modes[TangentMode, uses_duals]

    # Derivatives inside a Tape

    def nested_mode(self) -> NestedMode:
        """The open Tape's `NestedMode`, which is switched on if it was off."""
        if self.mode is None:
            modes = self.registry.modes
            self.mode = modes[NestedMode] = modes.get(NestedMode) or NestedMode(self)
            self.mode.begin(state.runtime().target_tape)
        if not isinstance(self.mode, NestedMode):
            raise too_deep()
        return self.mode

    def is_inner_adjoint(self, launch: Launch) -> bool:
        """Whether a `grad` call is an inner derivative of the open Tape.

        One in a block that cannot be nested is left to the block, which must clear up.
        """
        runtime = self.registry.runtime
        return runtime.target_tape is not None and not (runtime.grad_replaced and refusal(launch, self.registry, True))

    def close_nesting(self, tape: Any, has_failed: bool) -> bool:
        """Tells the mode that a Tape closes. Returns True for an inner Tape, which needs nothing more."""
        mode = self.mode
        if not isinstance(mode, NestedMode):
            return False
        if tape.runtime is not state.runtime():
            self.mode = None
        elif mode.inner and mode.inner.tape is tape:
            mode.close_inner(has_failed)
            return True
        elif mode.tape is tape:
            self.mode = None
            mode.end(has_failed)
        return False


def makes_seeds(launch: Launch) -> bool:
    """Whether it fills a gradient from values that have one. An inner derivative may go on from those."""
    model = launch.case.model
    return model.changes_gradients and any(
        op.buffer.is_gradient and any(source.grad for source in sources) and can_nest(launch, op.buffer)
        for op, sources in flows(model)
    )
