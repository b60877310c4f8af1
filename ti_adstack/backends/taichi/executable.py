"""A program compiled by Taichi, and its launch."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ti_adstack.backends.interface import Bindings
from ti_adstack.backends.taichi.commands import KernelCommand
from ti_adstack.backends.taichi.library import NAMESPACE
from ti_adstack.backends.taichi.listing import Names
from ti_adstack.backends.taichi.settings import settings_for
from ti_adstack.backends.taichi.signature import Getter
from ti_adstack.backends.taichi.stacks import StackLayout
from ti_adstack.backends.taichi.tasks import KernelWriter
from ti_adstack.executor.commands import Command
from ti_adstack.host.generated import GeneratedKernel, KernelSource
from ti_adstack.host.state import Device
from ti_adstack.ir.nodes import Buffer, Param, Program, Space

_LARGEST_JOINED = 1200  # operations


class TaichiExecutable:
    def __init__(self, program: Program, device: Device, deterministic: bool) -> None:
        self._settings = settings_for(program)
        self._program, self._deterministic = program, deterministic
        self._stacks = StackLayout(program, device)
        self._kernel: GeneratedKernel | None = None
        self._joined: dict[tuple[TaichiExecutable, ...], GeneratedKernel] = {}

    def threads_of(self, stack: Buffer, numbers: Mapping[Param, Any]) -> int:
        return self._stacks.copies(stack, numbers)

    @functools.cached_property
    def _written(self) -> tuple[KernelSource, list[Getter]]:
        return self._write(None)

    def _write(self, names: Names | None) -> tuple[KernelSource, list[Getter]]:
        writer = KernelWriter(self._program, self._stacks, self._deterministic, names)
        return writer.write(), writer.signature.getters

    def source(self) -> str:
        return str(self._written[0])

    def compile(self) -> None:
        if self._kernel is None:
            self._kernel = GeneratedKernel(self._written[0], self._settings)

    def __getstate__(self) -> dict[str, Any]:
        """Taichi has a cache of its own for the kernel."""
        return {name: value for name, value in vars(self).items() if name != "_written"} | {
            "_kernel": None,
            "_joined": {},
        }

    def command(self, bindings: Bindings) -> Command:
        assert self._kernel
        arguments = [get(bindings) for get in self._written[1]]
        if not self._stacks.device.is_cpu and self._kernel.fits_graph(arguments):
            return KernelCommand(self, self._kernel, arguments)
        return functools.partial(self._kernel, arguments)

    def can_join(self, executables: Sequence["TaichiExecutable"]) -> bool:
        """Taichi decides for a whole kernel which sparse cells it may activate."""
        ops = [op for executable in executables for op in executable._program.body.walk()]
        is_dense = not any(op.buffer and (op.buffer.container or op.buffer.space is Space.STRUCTURE) for op in ops)
        return is_dense and len(ops) <= _LARGEST_JOINED and all(e._settings == self._settings for e in executables)

    def joined(self, executables: Sequence["TaichiExecutable"]) -> GeneratedKernel:
        key = tuple(executables)
        if key not in self._joined:
            names = Names(NAMESPACE)
            sources = [executable._write(names)[0] for executable in executables]
            parameters = [parameter for source in sources for parameter in source.parameters]
            body = [line for source in sources for line in source.body]
            namespace = {name: value for source in sources for name, value in source.namespace.items()}
            source = KernelSource(names.fresh(f"{self._program.name}_joined"), parameters, body, namespace)
            self._joined[key] = GeneratedKernel(source, self._settings)
        return self._joined[key]
