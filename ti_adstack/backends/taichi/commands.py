"""Launches on a GPU, and lists of them.

For each call of a kernel, Taichi allocates two buffers and uploads the arguments, which costs more than a small launch
does. So where a long list repeats a few small programs, several launches become one call of a kernel that has them all.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from ti_adstack.executor.commands import Command, DeviceCommand
from ti_adstack.host.generated import GeneratedKernel, KernelGraph

_FEWEST_TO_JOIN = 64  # launches that a joined kernel must stand for, since it has to be compiled
_LONGEST_JOIN, _LONGEST_PERIOD = 8, 16  # launches

Call = tuple[GeneratedKernel, Sequence[Any]]


class Joinable(Protocol):
    """A compiled program that can share a kernel with others."""

    def can_join(self, executables: Sequence[Any]) -> bool: ...

    def joined(self, executables: Sequence[Any]) -> GeneratedKernel:
        """It takes all their arguments in turn."""


class KernelCommand(DeviceCommand):
    """A generated kernel with its arguments."""

    def __init__(self, executable: Joinable, kernel: GeneratedKernel, arguments: Sequence[Any]) -> None:
        self.executable, self.kernel, self.arguments = executable, kernel, arguments

    def launch(self) -> None:
        self.kernel(self.arguments)

    @staticmethod
    def together(commands: Sequence[Any]) -> Command:
        return _KernelList(commands)


class _KernelList:
    """Many lists run only once, so the second run does the joining. A kernel's first launch must be Python's."""

    def __init__(self, commands: Sequence[KernelCommand]) -> None:
        self._commands, self._has_run = commands, False
        self._graph: KernelGraph | None = None

    def __call__(self) -> None:
        if self._graph:
            return self._graph()
        repeated = _repeated(self._commands) if self._has_run else []
        calls = list(_calls(self._commands, repeated))
        graph = KernelGraph(calls) if self._has_run else None
        if graph and not repeated:
            graph()
        else:
            for kernel, arguments in calls:
                kernel(arguments)
        self._graph, self._has_run = graph, True


def _repeated(commands: Sequence[KernelCommand]) -> list[Joinable]:
    """The sequence that is worth joining, if the middle of the list has one."""
    order, middle = [command.executable for command in commands], len(commands) // 2
    stretch = order[max(middle - _FEWEST_TO_JOIN // 2, 0) :][:_FEWEST_TO_JOIN]
    period = next((k for k in range(1, _LONGEST_PERIOD + 1) if stretch[k:] == stretch[:-k]), None)
    if period is None or len(stretch) < _FEWEST_TO_JOIN:
        return []
    # Lists that are cut at different places are to share a kernel.
    cycle = min((stretch[k : k + period] for k in range(period)), key=lambda turned: list(map(id, turned)))
    sequences = (cycle * times for times in range(max(_LONGEST_JOIN // period, 1), 0, -1))
    return next((sequence for sequence in sequences if len(sequence) > 1 and cycle[0].can_join(sequence)), [])


def _calls(commands: Sequence[KernelCommand], repeated: list[Joinable]) -> Iterator[Call]:
    position = 0
    while position < len(commands):
        group = commands[position : position + len(repeated)]
        if repeated and [command.executable for command in group] == repeated:
            yield repeated[0].joined(repeated), [argument for command in group for argument in command.arguments]
            position += len(group)
        else:
            yield commands[position].kernel, commands[position].arguments
            position += 1
