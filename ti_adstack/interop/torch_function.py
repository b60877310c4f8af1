"""What `torch_function` returns."""

from typing import Any

import numpy as np
import taichi as ti
import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from ti_adstack.interop import functions, torch_autograd
from ti_adstack.interop.kernel import BridgedKernel

_held: dict[str, Any] = {}  # arguments that a graph cannot hold, by the strings that stand for them there


class TorchFunction(functions.BridgedFunction):
    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return torch_autograd.call(self.bridge, args, keywords)
        is_kernel = isinstance(self.bridge, BridgedKernel)
        given = [_lifted(value, is_kernel) for value in (*args, *keywords.values())]
        if any(isinstance(value, (ti.Matrix, ti.Struct)) for value in given):
            return _call_outside_graph(self.bridge, args, keywords)
        return _call_in_graph(self.handle, _for_graph(given), tuple(keywords))


_call_outside_graph = torch.compiler.disable(
    torch_autograd.call, reason="A graph cannot follow changes to a Taichi vector or struct. Pass a tuple or a tensor."
)


def _lifted(value: Any, is_kernel: bool) -> Any:
    """Makes a tensor of a float that varies, since torch would compile anew for each value."""
    if isinstance(value, float) and not has_static_value(value):
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    return value.entries if is_kernel and isinstance(value, ti.Matrix) else value


def _for_graph(value: Any) -> Any:
    if value is None or isinstance(value, (torch.Tensor, torch.Size, int, float, str)):
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        tensor = torch.as_tensor(value)  # which is what Dynamo has made of it already
        return tensor if tensor.ndim or tensor.is_floating_point() else tensor.item()
    if type(value) in (tuple, list):
        return type(value)([_for_graph(entry) for entry in value])
    return _hold(value)


@torch.compiler.assume_constant_result
def _hold(value: Any) -> str:
    handle = f"\0object {id(value)}"
    _held[handle] = value
    return handle


def _from_graph(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return (tuple if isinstance(value, tuple) else list)(map(_from_graph, value))
    return _held.get(value, value) if isinstance(value, str) else value


@torch.compiler.allow_in_graph
def _call_in_graph(handle: str, given: list, names: tuple[str, ...]) -> Any:
    """The call as one node for Dynamo. The next stage runs it on tensors without data, and finds the operators."""
    values, count = _from_graph(given), len(given) - len(names)
    keywords = dict(zip(names, values[count:], strict=True))
    return torch_autograd.call(functions.by_handle[handle].bridge, tuple(values[:count]), keywords)
