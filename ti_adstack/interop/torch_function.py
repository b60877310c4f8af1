"""What `torch_function` returns."""

from typing import Any

import numpy as np
import taichi as ti
import torch
from torch.fx.experimental import symbolic_shapes

from ti_adstack.interop import functions, torch_autograd
from ti_adstack.interop.kernel import BridgedKernel
from ti_adstack.interop.operations import Bridge

_held: dict[str, Any] = {}  # arguments that a graph cannot hold, by the strings that stand for them there


class TorchFunction(functions.BridgedFunction):
    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return torch_autograd.call(self.bridge, args, keywords)
        is_kernel = isinstance(self.bridge, BridgedKernel)
        given = [_lifted(value, is_kernel) for value in (*args, *keywords.values())]
        if any(isinstance(value, (ti.Matrix, ti.Struct)) for value in given):
            return _call_with_taichi_vector_or_struct(self.bridge, args, keywords)
        return _call_in_graph(self.handle, _for_graph(given), tuple(keywords))


@torch.compiler.disable
def _call_with_taichi_vector_or_struct(bridge: Bridge, args: tuple, keywords: dict[str, Any]) -> Any:
    """Breaks the graph, which cannot follow changes to those. Torch's message for the break quotes this name."""
    return torch_autograd.call(bridge, args, keywords)


def _lifted(value: Any, is_kernel: bool) -> Any:
    """Makes a tensor of a float that varies, since torch would compile anew for each value."""
    if isinstance(value, float) and not symbolic_shapes.has_static_value(value):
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
