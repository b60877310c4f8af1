"""What the runtime hands to a compiled program."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from ti_adstack.ir.nodes import Buffer, Param, Space
from ti_adstack.ir.types import BOOL, BY_NAME, Type


class Memory(NamedTuple):
    """An array, or a stretch of one."""

    owner: Any  # a numpy array, a Taichi ndarray or a tensor
    address: int = 0  # of the first element, if the host can reach it
    offset: int = 0  # in elements, within `owner`


# A number for each parameter, and `Memory` for each buffer that is not a field.
Bindings = Mapping[Any, Any]


def pool_of(buffer: Buffer) -> tuple[Space, Type]:
    """Buffers of our own that have the same pool are stretches of one flat array of this type."""
    return Space.SCRATCH if buffer.space is Space.STACK else buffer.space, BY_NAME[
        "i8"
    ] if buffer.type is BOOL else buffer.type


class Executable(Protocol):
    """Making one is cheap. It is compiled when it is first run, or by `compile`."""

    def threads_of(self, stack: Buffer, numbers: Mapping[Param, Any]) -> int:
        """How many copies of a stack are live at once."""

    def compile(self) -> None: ...

    def source(self) -> str: ...

    def __call__(self, bindings: Bindings) -> None: ...
