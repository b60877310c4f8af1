"""What the dispatcher asks of a mode."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ti_adstack.compile.derived import DerivedInstance, Recipe, Views
from ti_adstack.compile.instance import Instance
from ti_adstack.errors import AdstackError, UnsupportedError, calling_line
from ti_adstack.executor.commands import Command
from ti_adstack.host.elements import Element
from ti_adstack.launch.launch import Launch
from ti_adstack.session.python.follower import has_tracked
from ti_adstack.session.registry import Registry


class Mode(abc.ABC):
    """While one is on, it replaces each launch by a derived one. It lasts as long as the launches that it knows."""

    def __init__(self, registry: Registry) -> None:
        self.registry, self.views = registry, Views(registry.twins)
        self._instances: dict[tuple, DerivedInstance] = {}

    def instance(self, base: Instance, key: Hashable, recipe: Callable[[], Recipe]) -> DerivedInstance:
        if (base, key) not in self._instances:
            self._instances[base, key] = DerivedInstance(base, self.views, recipe())
        return self._instances[base, key]

    @abc.abstractmethod
    def route(self, launch: Launch, args: tuple) -> Launch | Command:
        """The launch to run in its place, or a command that does all that is to be done."""

    @abc.abstractmethod
    def route_all(self, launches: list[Launch], untaped: Callable[[], Command]) -> tuple[list[Launch], Callable]:
        """Routes a frozen function's launches. Also returns what makes their one command for outside a Tape."""

    @abc.abstractmethod
    def route_unknown(self, instance: Instance, args: tuple, error: AdstackError) -> Command | None:
        """The command to run in place of a kernel that we cannot analyse. None lets it run as in no mode."""

    @abc.abstractmethod
    def run_adjoint(self, launch: Launch, args: tuple) -> None:
        """Carries out `kernel.grad()`."""

    @abc.abstractmethod
    def before_read(self) -> None:
        """Called before Python reads an element."""

    @abc.abstractmethod
    def before_write(self, element: Element, value: Any, write: Command) -> None:
        """Called before Python writes an element, which `write` would do."""

    def track(self, element: Element, value: Any) -> Any:
        """What Python is to get for an element that it reads with no Tape open."""
        return value

    def stand_in(self, memory: Any) -> Callable[[tuple[int, ...]], Element] | None:
        """For a field's buffer or an ndarray with no gradient: what finds the element that has one in its place."""
        return None

    def before_tape(self) -> None:
        """Called before a Tape opens."""
        return

    def before_clearing(self, places: Sequence[Any]) -> None:
        """Called before these gradients are cleared with no launch."""
        return


def require_plain(tapes: Sequence[Any], values: Sequence[Any]) -> None:
    """Refuses tracked floats, which carry a gradient through Python but no tangent."""
    if any(has_tracked(tape, values) for tape in tapes):
        reason = "this float has a derivative and has passed through Python, where its tangent is lost."
        fix = "Keep it in a field. If no derivative is meant, say so with float()."
        raise UnsupportedError(reason, calling_line(), fix)


def floats_among(launch: Launch, args: tuple) -> list[Any]:
    return launch.scalars_among(args) if args and launch.takes_floats else []


def too_deep() -> AdstackError:
    reason = "this derivative is inside two others, and third derivatives are not supported."
    return UnsupportedError(reason, calling_line(), "Take the innermost one inside its kernel, with ti_adstack.func.")
