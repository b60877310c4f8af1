"""Moves a framework's arrays into and out of the fields and ndarrays that are a simulation's inputs and outputs."""

import math
from typing import Any

import numpy as np
import taichi as ti

from ti_adstack.errors import OptionError, calling_line
from ti_adstack.host import arrays, copies, fields
from ti_adstack.interop.operations import AnyArray, ArrayAccess, ResultType
from ti_adstack.ir.nodes import Buffer
from ti_adstack.memory.spans import Span
from ti_adstack.session.dispatch import dispatcher


def require_port(owner: Any) -> None:
    if isinstance(owner, ti.StructField):
        raise OptionError("a struct field is not one array.", calling_line(), "List its members, such as `p.x`.")
    if not isinstance(owner, (ti.Field, ti.Ndarray)):
        reason = f"`inputs` and `outputs` take fields and ndarrays, and got a {type(owner).__name__}."
        raise OptionError(reason, calling_line(), "Pass the fields here, and the arrays when you call the function.")


class Port:
    """One input or output of a simulation. Its array is shaped like `to_numpy()`."""

    def __init__(self, owner: Any, buffers: list[Buffer] | None = None) -> None:
        self.owner, registry = owner, dispatcher.registry
        self._events, self._is_ndarray = registry.events, isinstance(owner, ti.Ndarray)
        array = arrays.describe(owner, registry.device.is_cpu) if self._is_ndarray else None
        buffers = buffers or ([arrays.buffer_for(owner, "ndarray")] if array else fields.buffers_of(owner))
        self.stores, self.shape = [registry.stores.of(buffer, array) for buffer in buffers], arrays.numpy_shape(owner)
        gradients = [buffer.grad for buffer in buffers if buffer.grad]
        self.gradient = Port(owner.grad, gradients) if gradients else None
        self.result = ResultType(self.shape, buffers[0].type.numpy.name, self.gradient is not None)
        self._views: list[Any] = [store.view for store in self.stores]
        self._is_viewed = all(view is not None for view in self._views)

    def write(self, memory: ArrayAccess, array: AnyArray) -> None:
        """Copies an array in. Of a sparse field, only the active cells are written."""
        values = memory.on_host(array)
        self._events.extend((store.array.key if store.array else store.buffer, ()) for store in self.stores)
        if values is not None and self._is_viewed:
            for view, component in zip(self._views, self._components(values), strict=True):
                view[...] = component
        elif values is not None:
            self.owner.from_numpy(np.array(values, order="C"))
        elif self._is_ndarray:
            self._transfer(array.contiguous(), is_write=True)
        else:
            self.owner.from_torch(array.detach().contiguous())

    def read(self, memory: ArrayAccess, array: AnyArray) -> None:
        values = memory.on_host(array)
        if values is not None and self._is_viewed:
            for view, component in zip(self._views, self._components(values), strict=True):
                component[...] = view
        elif values is not None:
            values[...] = self.owner.to_numpy()
        elif self._is_ndarray:
            self._transfer(array, is_write=False)
        else:
            memory.assign(array, self.owner.to_torch(device=array.device))

    def to_numpy(self) -> np.ndarray:
        return np.stack(self._views) if self._is_viewed else self.owner.to_numpy()

    def _components(self, values: np.ndarray) -> list[np.ndarray]:
        element = self.shape[self._views[0].ndim :]
        return [values[(..., *index)] for index in np.ndindex(*element)]

    def _transfer(self, tensor: AnyArray, is_write: bool) -> None:
        [store], flat = self.stores, tensor.detach().view(math.prod(self.shape))
        copies.transfer(store.buffer, store.array, store.whole, Span(flat), is_write)()
