"""The Taichi side of the PyTorch bridge: which arguments of a kernel are arrays, and which of them it writes."""

import weakref
from typing import Any

import taichi as ti

from ti_adstack.capture.lowering import lower
from ti_adstack.compile.instance import Instance
from ti_adstack.errors import OptionError, UnsupportedError, calling_line
from ti_adstack.host import kernels, state
from ti_adstack.ir.nodes import Buffer, Space, written_buffers
from ti_adstack.ir.types import Type
from ti_adstack.session.dispatch import dispatcher


class BridgedKernel:
    def __init__(self, kernel: Any) -> None:
        self.kernel, self.bound = kernels.unwrap(kernel)
        self.name, self.where = self.kernel.func.__name__, kernels.location_of(self.kernel)
        self._declared = self.kernel.arguments
        self.array_positions = [k for k, a in enumerate(self._declared) if isinstance(a.annotation, ti.types.ndarray)]
        self._written: weakref.WeakKeyDictionary[Instance, list[int]] = weakref.WeakKeyDictionary()
        if self.kernel.return_type is not None:
            reason = f"`{self.name}` returns a value, which cannot have a gradient."
            raise UnsupportedError(reason, self.where, "Write the value to an ndarray argument.")

    def instance(self, args: tuple) -> Instance:
        return dispatcher.own_instance(self.kernel, args)

    def positions_of(self, instance: Instance) -> dict[Buffer, int]:
        names = {self._declared[k].name: k for k in self.array_positions}
        for buffer in instance.trace.arrays:
            if buffer.name not in names:
                reason = f"the array `{buffer.name}` is inside an argument pack, where torch cannot follow it."
                raise UnsupportedError(reason, self.where, "Make it a parameter of its own.")
        return {buffer: names[buffer.name] for buffer in instance.trace.arrays}

    def written(self, args: tuple) -> list[int]:
        """The positions of the results."""
        instance = self.instance(args)
        if instance not in self._written:
            trace = instance.capture(args)
            written = written_buffers(lower(trace).program.body)
            for field in (*trace.fields, *written):
                if field.space in (Space.FIELD, Space.STRUCTURE) and (field.grad or field in written):
                    raise UnsupportedError(
                        f"`{self.name}` writes the field `{field.name}`, or needs its gradient, unseen by torch.",
                        self.where,
                        "Pass it as an ndarray argument. Only constant fields without needs_grad can stay fields.",
                    )
            positions = sorted(k for buffer, k in self.positions_of(instance).items() if buffer in written)
            if not positions:
                reason = f"`{self.name}` writes none of its ndarray arguments, so the torch function has no result."
                raise UnsupportedError(reason, self.where, "Write the result to an ndarray argument.")
            self._written[instance] = positions
        return self._written[instance]

    def declared_type(self, position: int) -> Type | None:
        dtype = self._declared[position].annotation.dtype
        scalar = getattr(dtype, "dtype", dtype)
        return None if scalar is None else state.ir_type(scalar)

    def bad_argument(self, position: int, problem: str, fix: str) -> OptionError:
        reason = f"argument `{self._declared[position].name}` of `{self.name}` {problem}."
        return OptionError(reason, calling_line(), fix)
