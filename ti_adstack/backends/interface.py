"""What the runtime hands to a compiled program."""

from collections.abc import Mapping
from typing import Any, Protocol

from ti_adstack.executor.commands import Command
from ti_adstack.ir.nodes import Buffer, Param

# A number for each parameter, and a `Span` for each buffer that is not a field.
Bindings = Mapping[Any, Any]


class Executable(Protocol):
    """Making one is cheap. Compiling it is not."""

    def threads_of(self, stack: Buffer, numbers: Mapping[Param, Any]) -> int:
        """How many copies of a stack are live at once."""

    def compile(self) -> None: ...

    def source(self) -> str: ...

    def command(self, bindings: Bindings) -> Command:
        """It must have been compiled."""
