"""JAX's arrays as a bridge sees them, and the way from a compiled computation back into Python."""

import contextlib
import ctypes
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ti_adstack.host.turns import ONE_AT_A_TIME, others_wait
from ti_adstack.interop.operations import is_float
from ti_adstack.session.dispatch import dispatcher

_C = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
_FloatMode = ctypes.c_uint64 * 8  # room for any platform's fenv_t


class Traced:
    """The `Framework` of JAX."""

    name = "JAX array"

    def is_array(self, value: Any) -> bool:
        return isinstance(value, (jax.Array, np.ndarray))

    def as_array(self, value: Any, dtype: str) -> jax.Array:
        return jnp.asarray(value, jax.dtypes.canonicalize_dtype(dtype))

    def zeros(self, shape: Any, dtype: str | None, like: Sequence[jax.Array]) -> jax.ShapeDtypeStruct | None:
        """The shape and type alone. No zeros are made, since the result starts as zeros."""
        try:
            extents = tuple(map(operator.index, shape if isinstance(shape, tuple) else (shape,)))
        except TypeError:
            return None
        type = dtype or next((array.dtype for array in like if is_float(array)), float)
        return jax.ShapeDtypeStruct(extents, jax.dtypes.canonicalize_dtype(type)) if min((0, *extents)) == 0 else None

    def is_narrow(self, array: jax.Array) -> bool:
        return array.dtype == jnp.bfloat16

    def lifted(self, value: Any, dtype: str | None) -> Any:
        """Lifts floats only, since those may be new at every call."""
        is_exact = dtype and "float" in dtype and jax.dtypes.canonicalize_dtype(dtype) == dtype
        return np.asarray(value, dtype) if is_exact and isinstance(value, (float, np.floating)) else value

    def constant(self, value: Any) -> Any:
        if self.is_array(value):
            return None if isinstance(value, jax.core.Tracer) else value.tolist()
        return value


class _Argument(np.ndarray):
    """A numpy array with the two attributes that Taichi's front end, and a launch, look for on a tensor."""

    requires_grad = False
    grad: np.ndarray | None = None


class Buffers:
    """The `ArrayAccess` of JAX: numpy's views of XLA's buffers."""

    serves_taichis_adjoint = False

    def empty(self, shape: Sequence[int], dtype: Any) -> np.ndarray:
        return np.empty(shape, dtype)

    def packed(self, array: np.ndarray) -> np.ndarray:
        return np.asarray(array, order="C")

    def assign(self, target: np.ndarray, source: Any) -> None:
        target[...] = source

    def address(self, array: np.ndarray) -> int:
        return array.ctypes.data

    def alias(self, array: np.ndarray, has_gradient: bool, gradient: np.ndarray | None = None) -> np.ndarray:
        alias = array.view(_Argument)
        alias.requires_grad = has_gradient
        alias.grad = np.empty(array.shape, array.dtype) if has_gradient and gradient is None else gradient
        return alias

    def on_host(self, array: np.ndarray) -> np.ndarray:
        return array


def callback(function: Callable[[Any, Any], None], results: Any) -> Callable[[Any], Any]:
    """A JAX function that calls `function(arrays, results)` to fill its results.

    Both are trees of numpy arrays, which on the CPU are no copies.
    """
    mode, users_thread = _FloatMode(), threading.get_ident()
    _C.fegetenv(mode)

    def in_place(context: Any, outputs: Any, inputs: Any) -> None:
        # While earlier work is pending, JAX returns to the user at once, and calls back later.
        is_meanwhile = threading.get_ident() != users_thread and dispatcher.is_attached
        with (
            ONE_AT_A_TIME,
            others_wait() if is_meanwhile else contextlib.nullcontext(),
            _float_mode(mode),
        ):
            function(*jax.tree.map(np.asarray, (inputs, outputs)))

    def through_host(inputs: Any) -> Any:
        outputs = jax.tree.map(lambda result: np.empty(result.shape, result.dtype), results)
        in_place(None, outputs, inputs)
        return outputs

    if jax.default_backend() == "cpu":
        return buffer_callback(in_place, results, vmap_method="sequential")
    return lambda inputs: jax.pure_callback(through_host, results, inputs, vmap_method="sequential")


@contextlib.contextmanager
def _float_mode(mode: Any) -> Iterator[None]:
    """Gives this thread the floating-point mode of the one that traced the call, as XLA's flush denormals."""
    xlas = _FloatMode()
    _C.fegetenv(xlas)
    _C.fesetenv(mode)
    try:
        yield
    finally:
        _C.fesetenv(xlas)
