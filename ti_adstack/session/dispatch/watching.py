"""Lets a stretch of the user's Python run apart from the Tape, under a watcher that sees what it does to memory."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

from ti_adstack.compile.instance import Instance
from ti_adstack.errors import AdstackError, UnsupportedError, calling_line
from ti_adstack.host import kernels, state
from ti_adstack.host.elements import Element
from ti_adstack.launch.launch import Launch
from ti_adstack.session.session import Session


class Watcher(Protocol):
    """Is told of each launch, and of each read and write from Python, in a `watched_by` block."""

    def before_launch(self, launch: Launch, args: tuple) -> Launch:
        """Returns the launch to run, which may be another form of this one."""

    def before_unknown(self, instance: Instance, args: tuple, error: AdstackError) -> None:
        """Called in place of `before_launch` for a kernel that we cannot analyse."""

    def before_adjoint(self, launch: Launch) -> None: ...

    def before_write(self, element: Element) -> None: ...

    def after_read(self, element: Element, value: float) -> float:
        """Called when Python has read an element with a gradient. Returns the value that Python is to get."""


class Watching(Session):
    """The part of the dispatcher that solvers and sparse derivatives use."""

    watcher: Any = None

    @contextlib.contextmanager
    def watched_by(self, watcher: Watcher | None) -> Iterator[None]:
        outer, self.watcher = self.watcher, watcher
        try:
            yield
        finally:
            self.watcher = outer

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Runs a block as if no Tape, mode, watcher or `grad_replaced` block were open."""
        flags = vars(state.runtime())
        before = self._journal, self.mode, self.watcher, flags["grad_replaced"], self._detach_after_tape
        self._journal = self.mode = self.watcher = None
        flags["grad_replaced"] = self._detach_after_tape = False
        try:
            with kernels.unobserved():
                yield
        finally:
            self._journal, self.mode, self.watcher, flags["grad_replaced"], self._detach_after_tape = before

    @property
    def is_plainly_taping(self) -> bool:
        runtime = state.runtime()
        return runtime.target_tape is not None and not (runtime.grad_replaced or self.mode or self.script)

    def require_plain_tape(self) -> None:
        """Refuses a solve under a mode, or on a Tape inside a frozen function."""
        if self.mode:
            reason = "a solve has no forward mode and no second derivative, and cannot follow a derivative on its Tape."
            fix = "Take forces with ti_adstack.func, or take them inside a ti_adstack.implicit block."
            raise UnsupportedError(reason, calling_line(), fix)
        if self.script and state.runtime().target_tape is not None:
            self.script.refuse("runs a solver")
