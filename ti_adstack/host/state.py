"""Taichi's current program and configuration."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import taichi as ti
from taichi._lib import core
from taichi.lang import impl

from ti_adstack.errors import AdstackError
from ti_adstack.ir import types
from ti_adstack.ir.types import Type

SUPPORTED_VERSIONS = ((1, 7, 0), (1, 7, 4))


def require_supported_taichi() -> None:
    oldest, newest = SUPPORTED_VERSIONS
    if not oldest <= tuple(ti.__version__) <= newest:
        found, low, high = (".".join(map(str, version)) for version in (ti.__version__, oldest, newest))
        raise AdstackError(
            f"ti_adstack works with Taichi {low} to {high}, and this is Taichi {found}.",
            fix=f"Run: pip install taichi=={high}",
        )


def runtime() -> Any:
    return impl.get_runtime()


def config() -> Any:
    if runtime().prog is None:
        raise AdstackError("Taichi is not initialised.", fix="Call ti.init() first.")
    return runtime().prog.config()


@dataclasses.dataclass(frozen=True)
class Device:
    name: str
    is_cpu: bool
    has_f64: bool
    threads: int  # that can be live at once

    @property
    def page(self) -> int:
        """Taichi rounds each allocation on a GPU up to this many bytes."""
        return 1 if self.is_cpu else 4096


def share_cores() -> None:
    """Divides the cores among the processes that torchrun starts on one machine. Each would take them all."""
    settings, processes = config(), os.environ.get("LOCAL_WORLD_SIZE", "")
    if processes.isdecimal() and settings.cpu_max_num_threads == os.cpu_count():
        settings.cpu_max_num_threads = max(settings.cpu_max_num_threads // max(int(processes), 1), 1)


def device() -> Device:
    settings = config()
    is_cpu = settings.arch == core.host_arch()
    # Taichi sizes its grid at twice what fits on the GPU, in blocks of up to `max_block_dim` threads.
    resident = settings.saturating_grid_dim * 32 or 2**16
    return Device(
        core.arch_name(settings.arch),
        is_cpu,
        core.is_extension_supported(settings.arch, core.Extension.data64) and settings.arch != core.vulkan,
        settings.cpu_max_num_threads if is_cpu else resident,
    )


@contextlib.contextmanager
def configured(**settings: Any) -> Iterator[None]:
    """A kernel keeps the configuration that it meets at its first launch."""
    current = config()
    before = {name: getattr(current, name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(current, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(current, name, value)


def ir_type(dtype: Any) -> Type:
    """The scalar type in which Taichi computes with elements of `dtype`."""
    name = dtype.element_type().to_string()
    if name in types.BY_NAME:
        return types.BY_NAME[name]
    # Quantised types, which Python cannot ask for their compute type.
    default = {"qi": runtime().default_ip, "qu": runtime().default_up}.get(name[:2], runtime().default_fp)
    return types.BY_NAME[default.to_string()]


def taichi_type(type: Type) -> Any:
    return getattr(ti, type.name)
