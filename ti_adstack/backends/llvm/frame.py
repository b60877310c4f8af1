"""The block of 8-byte slots through which Python, the serial code and the workers pass values."""

from collections.abc import Hashable

from ti_adstack.backends.llvm.text import Function, Operand

# Keys other than parameters, buffers and IR values.
POOL, RUN_POOL = "pool", "run_pool"


class Frame:
    def __init__(self) -> None:
        self.slots: dict[Hashable, int] = {}

    def pointer(self, f: Function, key: Hashable, element: str) -> Operand:
        """The frame is the first parameter of every function."""
        return f.view(f.offset(f.params[0], 8 * self.slots.setdefault(key, len(self.slots))), element)

    def read(self, f: Function, key: Hashable, element: str) -> Operand:
        with f.at_entry():
            return f.load(self.pointer(f, key, element))

    def write(self, f: Function, key: Hashable, value: Operand) -> None:
        f.store(self.pointer(f, key, value.element), value)
