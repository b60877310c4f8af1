"""Memory that programs share, since making a field costs more than running a program."""

import ctypes
import functools

import numpy as np
import taichi as ti
from guard_pages import guarded

from ti_adstack.host.storage import launcher

from .case import BLOCK, State
from .settings import ARCH


class Pool:
    """Calls `ti.init`, and is valid until the next one."""

    def __init__(self):
        # Optimising stock's forward kernels only takes time. Generated kernels have settings of their own.
        config = {"offline_cache": False, "log_level": ti.ERROR, "advanced_optimization": False}
        ti.init(arch=getattr(ti, ARCH), enable_fallback=False, default_fp=ti.f64, **config)
        self._held = {}

    def arrays(self, specs):
        """By name."""
        for spec in specs:
            if spec not in self._held:
                self._held[spec] = (_Sparse if spec.is_sparse else _HOLDERS[spec.held])(spec)
        return {spec.name: self._held[spec].array for spec in specs}

    def load(self, specs, state):
        for spec in specs:
            self._held[spec].load(*(part.get(spec.name) for part in vars(state).values()))

    def read(self, specs):
        ti.sync()
        state = State({}, {})
        for spec in specs:
            for part, found in zip(vars(state).values(), self._held[spec].read(), strict=False):
                part[spec.name] = found
        return state


shared_pool = functools.cache(Pool)


def _element_type(spec):
    return ti.i32 if spec.ints_below else ti.types.vector(spec.components, ti.f64) if spec.components else ti.f64


def _guarded_zeros(spec):
    zeros = np.zeros(spec.full_shape, np.int32 if spec.ints_below else np.float64)
    return guarded(zeros, at_end=zeros.size % 3 > 0)


class _Ndarray:
    def __init__(self, spec, make=ti.ndarray):
        self.array = make(_element_type(spec), spec.shape, needs_grad=spec.grad)
        self._parts = [self.array, self.array.grad] if spec.grad else [self.array]

    def load(self, *state):
        for part, values in zip(self._parts, state, strict=False):
            part.from_numpy(values)

    def read(self):
        return [part.to_numpy() for part in self._parts]


class _Numpy:
    def __init__(self, spec):
        self.array = _guarded_zeros(spec)
        self._views = [self.array]

    def load(self, *state):
        for view, values in zip(self._views, state, strict=False):
            view[...] = values

    def read(self):
        return [view.copy() for view in self._views]


class _FieldOnHost(_Numpy):
    """Its memory is seen through numpy, which spares compiling two copy kernels for each field."""

    def __init__(self, spec):
        self.array = ti.field(_element_type(spec), spec.shape, needs_grad=spec.grad)
        parts = [self.array, self.array.grad] if spec.grad else [self.array]
        addresses = np.zeros(len(parts), np.uint64)
        _find_starts(tuple(part.get_scalar_field(0) if spec.components else part for part in parts), addresses)
        element = (ctypes.c_int32 if spec.ints_below else ctypes.c_double) * int(np.prod(spec.full_shape))
        self._views = [np.asarray(element.from_address(a)).reshape(spec.full_shape) for a in addresses.tolist()]


class _Tensor:
    def __init__(self, spec):
        import torch

        self.array = torch.from_numpy(_guarded_zeros(spec)).requires_grad_(spec.grad)

    def load(self, values, grads, _):
        self.array.detach().numpy()[...] = values
        if grads is not None:
            self.array.grad = self.array.new_tensor(grads)

    def read(self):
        return [part.detach().numpy().copy() for part in (self.array, self.array.grad) if part is not None]


class _Sparse:
    """The kernels that move its state are hidden from ti_adstack, which would analyse them after each `install`."""

    def __init__(self, spec):
        self._spec, self.array = spec, ti.field(_element_type(spec))
        axes, blocks = ti.axes(*range(len(spec.shape))), [extent // BLOCK for extent in spec.shape]
        if spec.held == "dynamic":
            rows = ti.root.dense(ti.i, spec.shape[0]) if len(axes) == 2 else ti.root
            # Taichi appends only to a node that holds nothing else.
            self._tops = leaves = tuple(rows.dynamic(axes[-1:], spec.shape[-1], chunk_size=BLOCK) for _ in range(2))
        elif spec.held == "bitmasked":
            self._tops = leaves = (ti.root.bitmasked(axes, spec.shape),)
        else:
            self._tops = [top] = (ti.root.pointer(axes, blocks),)
            leaves = [(top.dense if spec.held == "pointer" else top.bitmasked)(axes, BLOCK)]
        leaves[0].place(self.array)
        leaves[-1].place(self.array.grad)

    def load(self, values, grads, active):
        step = BLOCK if "pointer" in self._spec.held else 1
        rank = len(self._spec.shape) - (self._spec.held == "dynamic")
        counts = [extent // step for extent in self._spec.shape[:rank]]
        cells = np.array([(*index, 0) for index in np.ndindex(*counts)], np.int32)
        _load_sparse(
            self.array, self._tops, rank, cells, self._rows(values), self._rows(grads), active.astype(np.int32)
        )

    def read(self):
        values, grads = np.zeros(self._spec.full_shape), np.zeros(self._spec.full_shape)
        active = np.zeros(self._spec.shape, np.int32)
        _read_sparse(self.array, self._rows(values), self._rows(grads), active)
        return values, grads, active.astype(bool)

    def _rows(self, values):
        return values.reshape(*self._spec.shape, -1)


_HOLDERS = {
    "field": _FieldOnHost if ARCH == "cpu" else functools.partial(_Ndarray, make=ti.field),
    "ndarray": _Ndarray,
    "numpy": _Numpy,
    "tensor": _Tensor,
}
_Static, _Array = ti.template(), ti.types.ndarray()


@launcher
def _find_starts(fields: _Static, out: _Array):
    for i in ti.static(range(len(fields))):
        out[i] = ti.get_addr(fields[i], [0 for _ in ti.static(fields[i].shape)])


@launcher
def _load_sparse(
    x: _Static, tops: _Static, rank: _Static, cells: _Array, values: _Array, grads: _Array, active: _Array
):
    """A bitmasked cell keeps its value when it is deactivated, so all are written first."""
    for index in ti.grouped(active):
        x[index] = 0
        x.grad[index] = 0
    for k in range(cells.shape[0]):
        for top in ti.static(tops):
            ti.deactivate(top, [cells[k, axis] for axis in ti.static(range(rank))])
    for index in ti.grouped(active):
        if active[index]:
            if ti.static(hasattr(x, "n")):
                for c in ti.static(range(x.n)):
                    x[index][c], x.grad[index][c] = values[index, c], grads[index, c]
            else:
                x[index], x.grad[index] = values[index, 0], grads[index, 0]


@launcher
def _read_sparse(x: _Static, values: _Array, grads: _Array, active: _Array):
    for index in ti.grouped(active):
        if ti.static(hasattr(x, "n")):
            for c in ti.static(range(x.n)):
                values[index, c], grads[index, c] = x[index][c], x.grad[index][c]
        else:
            values[index, 0], grads[index, 0] = x[index], x.grad[index]
    for index in ti.grouped(x):
        active[index] = 1
