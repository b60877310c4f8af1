"""Taichi arrays that programs share, since making a field costs more than running a program."""

import ctypes

import numpy as np
import taichi as ti

from .case import State
from .settings import ARCH


class Pool:
    """Calls `ti.init`, and is valid until the next one."""

    def __init__(self):
        # Optimising stock's forward kernels only takes time. Generated kernels have settings of their own.
        config = {"offline_cache": False, "log_level": ti.ERROR, "advanced_optimization": False}
        ti.init(arch=getattr(ti, ARCH), enable_fallback=False, default_fp=ti.f64, **config)
        self._arrays = {}
        self._memory = {}  # id(field) -> numpy view, which spares compiling two copy kernels for each field

    def load(self, specs, state):
        """Returns the arrays by name, holding `state`."""
        self._allocate([spec for spec in specs if spec not in self._arrays])
        for spec in specs:
            self._write(self._arrays[spec], state.values[spec.name])
            if spec.grad:
                self._write(self._arrays[spec].grad, state.grads[spec.name])
        return {spec.name: self._arrays[spec] for spec in specs}

    def read(self, specs):
        ti.sync()
        return State(
            {spec.name: self._read(self._arrays[spec]) for spec in specs},
            {spec.name: self._read(self._arrays[spec].grad) for spec in specs if spec.grad},
        )

    def _write(self, array, values):
        if id(array) in self._memory:
            self._memory[id(array)][...] = values
        else:
            array.from_numpy(values)

    def _read(self, array):
        return self._memory[id(array)].copy() if id(array) in self._memory else array.to_numpy()

    def _allocate(self, specs):
        fields = []
        for spec in specs:
            dtype = ti.i32 if spec.ints_below else ti.f64
            if spec.components:
                array = ti.Vector.field(spec.components, dtype, spec.shape, needs_grad=spec.grad)
            else:
                array = (ti.ndarray if spec.ndarray else ti.field)(dtype, spec.shape, needs_grad=spec.grad)
            self._arrays[spec] = array
            if not spec.ndarray:
                fields += [(spec, field) for field in ([array, array.grad] if spec.grad else [array])]
        if fields and ARCH == "cpu":
            scalars = [field.get_scalar_field(0) if spec.components else field for spec, field in fields]
            for (spec, field), address in zip(fields, _addresses(scalars), strict=False):
                pointer = ctypes.cast(address, ctypes.POINTER(ctypes.c_int32 if spec.ints_below else ctypes.c_double))
                flat = np.ctypeslib.as_array(pointer, (int(np.prod(spec.full_shape)),))
                self._memory[id(field)] = flat.reshape(spec.full_shape)


def _addresses(fields):
    """Where each dense field starts."""
    origins = [[0] * len(field.shape) for field in fields]

    @ti.kernel
    def find(out: ti.types.ndarray()):
        for i in ti.static(range(len(fields))):
            out[i] = ti.get_addr(fields[i], origins[i])

    addresses = np.zeros(len(fields), np.uint64)
    find(addresses)
    return addresses.tolist()
