"""A program compiled by Taichi, and its launch."""

import functools
from collections.abc import Mapping
from typing import Any

from ti_adstack.backends.interface import Bindings
from ti_adstack.backends.taichi.settings import settings_for
from ti_adstack.backends.taichi.signature import Getter
from ti_adstack.backends.taichi.stacks import StackLayout
from ti_adstack.backends.taichi.tasks import KernelWriter
from ti_adstack.executor.commands import Command
from ti_adstack.host.generated import GeneratedKernel, KernelSource
from ti_adstack.host.state import Device
from ti_adstack.ir.nodes import Buffer, Param, Program


class TaichiExecutable:
    def __init__(self, program: Program, device: Device, deterministic: bool) -> None:
        self._settings = settings_for(program)
        self._program, self._deterministic = program, deterministic
        self._stacks = StackLayout(program, device)
        self._kernel: GeneratedKernel | None = None

    def threads_of(self, stack: Buffer, numbers: Mapping[Param, Any]) -> int:
        return self._stacks.copies(stack, numbers)

    @functools.cached_property
    def _written(self) -> tuple[KernelSource, list[Getter]]:
        writer = KernelWriter(self._program, self._stacks, self._deterministic)
        return writer.write(), writer.signature.getters

    def source(self) -> str:
        return str(self._written[0])

    def compile(self) -> None:
        if self._kernel is None:
            self._kernel = GeneratedKernel(self._written[0], self._settings)

    def __getstate__(self) -> dict[str, Any]:
        """Taichi has a cache of its own for the kernel."""
        return {name: value for name, value in vars(self).items() if name != "_written"} | {"_kernel": None}

    def command(self, bindings: Bindings) -> Command:
        assert self._kernel
        return functools.partial(self._kernel, [get(bindings) for get in self._written[1]])
