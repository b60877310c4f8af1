"""What gradients through `ti.linalg` need of Taichi's insides."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import functools
import pathlib
import tempfile
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import taichi as ti
from taichi.lang import impl, kernel_arguments, ops
from taichi.lang.argpack import ArgPack
from taichi.lang.enums import AutodiffMode
from taichi.lang.kernel_impl import Kernel
from taichi.lang.matrix import MatrixType

from ti_adstack.errors import UnsupportedError, calling_line
from ti_adstack.host import fields, hooks, kernels, state
from ti_adstack.host.patches import Patches
from ti_adstack.host.storage import Array, Int, launcher

Builder: Any = ti.types.sparse_matrix_builder()

# Hooks


def around_solver(patches: Patches, function: Any, wrapper: Callable[..., Any]) -> None:
    """As `Patches.around`, for a matrix-free solver. Programs may have imported it by name, so its code is replaced."""
    hook = functools.partial(wrapper, _copy_of(function))

    def stand_in(A, b, x, tol, maxiter, quiet, *, adstack_hook):
        return adstack_hook(A, b, x, tol, maxiter, quiet)

    patches.replace(_Slots(function), "__kwdefaults__", {"adstack_hook": hook})
    patches.replace(_Slots(function), "__code__", stand_in.__code__.replace(co_name=function.__name__))


class _Slots:
    """Shows two slots of a function as plain attributes, which `Patches` can put back."""

    def __init__(self, function: Any) -> None:
        vars(self).update(function=function, __code__=function.__code__, __kwdefaults__=function.__kwdefaults__)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(vars(self)["function"], name, value)


def around_taped_calls(patches: Patches, replacement: Callable[[Any, tuple], Callable[[], Any] | None]) -> None:
    """Hooks taped calls on Taichi's general path. What `replacement` gives, if anything, runs and is taped instead."""

    def launch(original: Callable[..., Any], kernel: Any, compiled: Any, *args: Any) -> Any:
        tape = kernel.runtime.target_tape
        is_taped = tape is not None and not kernel.runtime.grad_replaced and hooks.is_watched(kernel)
        if not (is_taped and (instead := replacement(kernel, args))):
            return original(kernel, compiled, *args)
        tape.calls.pop()
        kernel.autodiff_mode = tape.modes.pop()
        return instead()

    patches.around(Kernel, "launch_kernel", launch)
    patches.around(kernel_arguments, "decl_ndarray_arg", _declare_array)


def _copy_of(function: Any) -> Any:
    parts = function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    return types.FunctionType(*parts)


# Fields and arrays of our own


def spare_field(like: Any) -> Any:
    return _own_field(like.dtype, like.shape)


def _own_field(dtype: Any, shape: tuple[int, ...]) -> Any:
    known = vars(state.runtime()).setdefault("adstack_solver_fields", {})
    if (dtype, shape) not in known:
        builder, field = fields.new_builder(), ti.field(dtype)
        (builder.dense(ti.axes(*range(len(shape))), shape) if shape else builder).place(field)
        fields.finalize(builder)
        known[dtype, shape] = field
    return known[dtype, shape]


def ndarray_of(values: np.ndarray, declared: Any = None) -> Any:
    """An ndarray with these values and a gradient, whose elements are as a kernel's parameter is `declared`."""
    scalar, element = {2: ti.f16, 4: ti.f32, 8: ti.f64}[values.dtype.itemsize], getattr(declared, "dtype", None)
    rank = values.ndim - (element.ndim if isinstance(element, MatrixType) else 0)
    make = {0: lambda dtype: dtype, 1: ti.types.vector, 2: ti.types.matrix}[values.ndim - rank]
    with kernels.unobserved():
        array = ti.ndarray(make(*values.shape[rank:], scalar), values.shape[:rank], needs_grad=True)
        array.from_numpy(np.array(values, order="C"))
    return array


def give_gradient(array: Any) -> None:
    array._set_grad(ti.ndarray(array.dtype, array.shape))


# Builders
#
# A kernel that takes a builder has a variant with an ndarray in its place: a row (i, j, value) for each `+=`.


def has_builder(args: tuple) -> bool:
    if any(isinstance(pack, ArgPack) and has_builder(tuple(value for _, value in pack.items)) for pack in args):
        reason = "no gradient can pass through a SparseMatrixBuilder in an argument pack."
        raise UnsupportedError(reason, calling_line(), "Pass the builder as an argument of its own.")
    return any(isinstance(value, ti.linalg.SparseMatrixBuilder) for value in args)


def with_triplets(kernel: Any) -> Any:
    if not hasattr(kernel, "adstack_variant"):
        function = _copy_of(kernel.func)
        declared = [(argument.name, argument.annotation) for argument in kernel.arguments]
        function.adstack_builders = [name for name, kind in declared if isinstance(kind, type(Builder))]
        function.__annotations__ = kernel.func.__annotations__ | dict.fromkeys(function.adstack_builders, _TRIPLETS)
        variant = kernel.adstack_variant = Kernel(function, AutodiffMode.NONE, _classkernel=kernel.classkernel)
        variant.grad = Kernel(function, AutodiffMode.REVERSE, _classkernel=kernel.classkernel)
        variant.adstack_options = getattr(kernel, "adstack_options", {})
    return kernel.adstack_variant


def counters() -> Any:
    """The field that counts the rows which a variant has written, for each of its builders."""
    return _own_field(ti.i32, (_MOST_BUILDERS, 1, 1, 1))  # in a shape that no solver's vectors have


_TRIPLETS = ti.types.ndarray(ti.f64, 2, needs_grad=True)
_MOST_BUILDERS = 64  # as Taichi takes no more arguments


def _declare_array(declare: Callable[..., Any], type: Any, rank: int, name: str, *rest: Any) -> Any:
    array, kernel = declare(type, rank, name, *rest), state.runtime().current_kernel
    builders = [f"_{name}" for name in getattr(kernel and kernel.func, "adstack_builders", ())]  # as Taichi names them
    return _Triplets(array, builders.index(name)) if name in builders else array


class _Triplets(kernel_arguments.SparseMatrixProxy):
    def __init__(self, array: Any, position: int) -> None:
        self.array, self.position = array, position

    def subscript(self, i: Any, j: Any) -> Any:
        return types.SimpleNamespace(_augassign=functools.partial(self._add, i, j))

    def _add(self, i: Any, j: Any, value: Any, operation: str) -> None:
        assert operation in ("Add", "Sub")  # Taichi has compiled the kernel itself
        value = ops.cast(value, ti.f64)
        row = impl.expr_init(ops.atomic_add(impl.subscript(None, counters(), self.position, 0, 0, 0), 1))
        row = impl.expr_init(ops.min(row, self.array.shape[0] - 1))
        for column, entry in enumerate((i, j, value if operation == "Add" else -value)):
            impl.subscript(None, self.array, row, column)._assign(ops.cast(entry, ti.f64))


@launcher
def add_triplets(builder: Builder, triplets: Array, count: Int):
    ti.loop_config(serialize=True)
    for k in range(count):
        builder[ti.i32(triplets[k, 0]), ti.i32(triplets[k, 1])] += triplets[k, 2]


# Matrices


def scalar_type(matrix: Any) -> np.dtype:
    """The type of a sparse matrix, from the name of its class. Taichi calls the result of any arithmetic f32."""
    return np.dtype(np.float64 if type(matrix.matrix).__name__.startswith("d") else np.float32)


def reads_one_triangle(solver: Any) -> bool:
    return "LU" not in type(solver.solver).__name__


def entries(matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, columns and values. Taichi shows the pattern only in a file, where the values have six digits."""
    with tempfile.TemporaryDirectory() as folder:
        matrix.mmwrite(str(path := pathlib.Path(folder, "matrix.mtx")))
        lines = [line.split()[:2] for line in path.read_text().splitlines() if not line.startswith("%")][1:]
    rows, columns = np.array(lines, int).reshape(-1, 2).T - 1
    return rows, columns, np.array(list(map(matrix.matrix.get_element, rows.tolist(), columns.tolist())))
