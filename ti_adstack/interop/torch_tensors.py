"""Tensors as a bridge sees them, and an operation's passes on real ones."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import taichi as ti
import torch
from torch import Tensor

from ti_adstack.errors import OptionError, calling_line
from ti_adstack.host import state
from ti_adstack.host.turns import ONE_AT_A_TIME
from ti_adstack.interop.operations import Needs, Operation, Seed, dtype_name

_SYMBOLS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}

ShapeAndType = tuple[Sequence[int], torch.dtype]


class Tensors:
    """The `Framework` and the `ArrayAccess` of torch, for the device that Taichi computes on."""

    name, serves_taichis_adjoint = "tensor", True

    def __init__(self) -> None:
        self._arch = state.device()
        is_shared = self._arch.name == "cuda" and torch.cuda.is_available()
        self.device = torch.device("cuda", 0) if is_shared else torch.device("cpu")
        self.is_on_host = not is_shared

    # As users pass them

    def is_array(self, value: Any) -> bool:
        return isinstance(value, Tensor)

    def as_array(self, value: Any, dtype: str) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(getattr(torch, dtype))
        return torch.tensor(value, dtype=getattr(torch, dtype), device=self.device)

    def zeros(self, shape: Any, dtype: str | None, like: Sequence[Tensor]) -> Tensor | None:
        """One zero expanded to this shape, which takes no memory."""
        try:
            extents = shape if isinstance(shape, tuple) else (shape,)
            extents = tuple([n if isinstance(n, torch.SymInt) else operator.index(n) for n in extents])
        except TypeError:
            return None
        if any(isinstance(extent, int) and extent < 0 for extent in extents):
            return None
        for extent in extents:
            if isinstance(extent, torch.SymInt):
                torch._check(extent >= 0)
        type = getattr(torch, dtype) if dtype else next((t.dtype for t in like if t.is_floating_point()), None)
        return torch.zeros((), dtype=type, device=self.device).expand(extents)

    def is_narrow(self, array: Tensor) -> bool:
        if array.dtype is torch.float16:
            return torch.is_autocast_enabled(self.device.type)
        return array.dtype is torch.bfloat16

    def lifted(self, value: Any, dtype: str | None) -> Any:
        return torch.full((), value, dtype=_SYMBOLS[type(value)], device="cpu") if type(value) in _SYMBOLS else value

    def constant(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return None if value.requires_grad or is_traced([value]) else value.tolist()
        if type(value) in (tuple, list, torch.Size) and any(type(entry) in _SYMBOLS for entry in value):
            return type(value)(map(self.constant, value))
        return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(value), lambda v: v)(value)

    def on_device(self, operation: Operation, inputs: list[Tensor]) -> list[Tensor]:
        """Copies tensors on the host to Taichi's GPU, and refuses those on another device."""
        for tensor in inputs:
            if tensor.device != self.device and not tensor.is_cpu:
                raise OptionError(
                    f"`{operation.name}` got a tensor on {tensor.device}, and with arch={self._arch.name} "
                    f"Taichi takes tensors on {self.device}.",
                    calling_line(),
                    f'Move it with .to("{self.device}"), or call ti.init for its device.',
                )
            if tensor.layout is not torch.strided or tensor.is_complex():
                reason = f"`{operation.name}` got a sparse or complex tensor, which Taichi cannot read."
                raise OptionError(reason, calling_line(), "Call .to_dense(), or torch.view_as_real().")
        if self.is_on_host:
            return inputs
        return [tensor if operation.is_by_value(n) else tensor.to(self.device) for n, tensor in enumerate(inputs)]

    # While an operation runs

    def empty(self, shape: Sequence[int], dtype: Any) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def packed(self, array: Tensor) -> Tensor:
        return array.resolve_neg().contiguous()

    def assign(self, target: Tensor, source: Any) -> None:
        if isinstance(source, np.ndarray):
            source = torch.from_numpy(source)
        target.copy_(source) if isinstance(source, Tensor) else target.fill_(source)

    address = staticmethod(Tensor.data_ptr)

    def alias(self, array: Tensor, has_gradient: bool, gradient: Tensor | None = None) -> Tensor:
        alias = array.detach().requires_grad_(has_gradient)
        alias.grad = gradient
        return alias

    def on_host(self, array: Tensor) -> np.ndarray | None:
        """A numpy view. `Tensor.numpy` would forbid for good that the user's storage be resized, as FSDP does."""
        if not array.is_cpu:
            return None
        array, type = array.resolve_neg(), np.dtype(dtype_name(array))
        strides = tuple([stride * type.itemsize for stride in array.stride()])
        interface = {"shape": tuple(array.shape), "strides": strides, "typestr": type.str, "version": 3}
        interface["data"] = array.data_ptr(), False
        return np.asarray(SimpleNamespace(__array_interface__=interface, tensor=array))

    def run(self, operation: Operation, inputs: Sequence[Tensor], seed: Seed) -> tuple[list[Tensor], Any, Needs]:
        outputs = [self.empty(shape, getattr(torch, dtype)) for shape, dtype, _ in operation.results(inputs)]
        kept, needs = self.in_step(operation.run, inputs, outputs, seed)
        return outputs, kept, needs

    def pull(
        self,
        operation: Operation,
        kept: Any,
        layouts: Sequence[ShapeAndType],
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor | None],
        cotangents: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        pairs = zip(layouts, operation.wanted, strict=True)
        gradients = [self.empty(*layout) if is_wanted else None for layout, is_wanted in pairs]
        self.in_step(operation.pull, kept, inputs, outputs, cotangents, gradients, layouts)
        return gradients

    def push(
        self,
        operation: Operation,
        kept: Any,
        layouts: Sequence[ShapeAndType],
        inputs: Sequence[Tensor | None],
        tangents: Sequence[Tensor | None],
        cotangents: Sequence[Tensor | None] | None,
    ) -> tuple[Tensor | None, ...]:
        """Runs `operation.push`. Zeros stand for inputs that were not saved, which have no bearing on the result."""
        pairs = zip(inputs, layouts, strict=True)
        filled = [self.empty(*layout).zero_() if tensor is None else tensor for tensor, layout in pairs]
        of_outputs, of_gradients = self.in_step(operation.push, kept, filled, tangents, cotangents)
        found = [*of_outputs, *(of_gradients if cotangents else ())]
        return tuple(None if values is None else torch.from_numpy(values).to(self.device) for values in found)

    def in_step(self, run: Callable[..., Any], *args: Any) -> Any:
        """Calls `run` in order with torch's work. On CUDA, nothing waits if both use the default stream."""
        with ONE_AT_A_TIME:
            if self._arch.is_cpu:
                return run(self, *args)
            if self.device.type == "cpu":
                result = run(self, *args)
                ti.sync()
                return result
            current, default = torch.cuda.current_stream(self.device), torch.cuda.default_stream(self.device)
            if current == default:
                return run(self, *args)
            default.wait_stream(current)
            try:
                with torch.cuda.stream(default):
                    return run(self, *args)
            finally:
                current.wait_stream(default)


@functools.lru_cache(maxsize=1)
def _tensors_for(runtime: Any) -> Tensors:
    return Tensors()


def tensors() -> Tensors:
    return _tensors_for(state.runtime())


def is_traced(values: Sequence[Tensor | None]) -> bool:
    """Whether torch must see an operator, since it records the call or has no data."""
    plain = (Tensor, torch.nn.Parameter, type(None))
    return bool(torch._C._len_torch_dispatch_stack()) or any(type(value) not in plain for value in values)


def new_seed() -> Tensor:
    """A seed from torch's generator for the CPU, which `manual_seed` sets and activation checkpoints put back."""
    return torch.randint(2**32, (), device="cpu")
