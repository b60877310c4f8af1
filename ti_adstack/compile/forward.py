"""The forward programs of one kernel, given which of its values they record."""

import dataclasses
import functools
from collections.abc import Callable

from ti_adstack.compile.runnable import Context, Runnable
from ti_adstack.ir.nodes import Buffer, Program
from ti_adstack.passes.transforms.saving import Saving


class ForwardPrograms:
    """The plain forward program, and its variants that save what they overwrite."""

    def __init__(self, make: Callable[[], Program], context: Context) -> None:
        # The choice of the LLVM back end is about adjoints. It does not stop a forward pass.
        backend = "taichi" if context.options.backend == "taichi" else "auto"
        self.context = dataclasses.replace(context, options=dataclasses.replace(context.options, backend=backend))
        self._make = make
        self._runnables: dict[tuple[bool, bool, frozenset[Buffer]], Runnable] = {}

    @functools.cached_property
    def program(self) -> Program:
        return self._make()

    @functools.cached_property
    def saving(self) -> Saving:
        return Saving(self.program)

    def runnable(self, deterministic: bool, with_slabs: bool, trailed: frozenset[Buffer]) -> tuple[Runnable, bool]:
        """The program to run, and whether it has slabs.

        One with slabs is reused where none are wanted, since idle ones cost less than a second compilation.
        """
        key = (deterministic, with_slabs or (deterministic, True, trailed) in self._runnables, trailed)
        if key not in self._runnables:
            options = self.context.options
            options = dataclasses.replace(options, deterministic=options.deterministic or deterministic)
            program = self.saving.program(with_slabs, trailed) if with_slabs or trailed else self.program
            self._runnables[key] = Runnable(program, dataclasses.replace(self.context, options=options))
        return self._runnables[key], key[1]
