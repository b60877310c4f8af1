"""The points at which Taichi hands over to us. They are all put in place together, and all taken out together."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol

import taichi as ti
from taichi._snode.snode_tree import SNodeTree
from taichi.lang._ndarray import NdarrayHostAccessor
from taichi.lang.enums import AutodiffMode
from taichi.lang.field import SNodeHostAccessor
from taichi.lang.impl import PyTaichi
from taichi.lang.kernel_impl import Kernel

from ti_adstack.host import fields, kernels
from ti_adstack.host.patches import Patches

_FORWARD_MODES = (AutodiffMode.NONE, AutodiffMode.VALIDATION)
_REVERSE = AutodiffMode.REVERSE


class Listener(Protocol):
    def compile(self, kernel: Any, run_front_end: Callable[[], Any]) -> None: ...

    def launch(self, kernel: Any, compiled: Any, args: tuple) -> Any: ...

    def differentiates(self, kernel: Any) -> bool: ...

    def launch_adjoint(self, kernel: Any, args: tuple) -> None: ...

    def write_element(self, key: Hashable, index: tuple[int, ...], write: Callable[[], None]) -> None:
        """`key` is a field's buffer, if any kernel has met it, or the key of an ndarray."""

    def fill_needs_launch(self, key: Hashable) -> bool: ...

    def cross_edge_of_block(self) -> None:
        """A `grad_replaced` or `no_grad` block is about to begin or end."""

    def open_tape(self) -> None: ...

    def evaluate_tape(self, tape: Any, evaluate: Callable[[], None]) -> None: ...

    def close_tape(self, tape: Any, failed: bool, close: Callable[[], None]) -> None: ...

    def forget_kernels(self) -> None: ...


def attach(listener: Listener, patches: Patches) -> None:
    call, materialize = Kernel.__call__, Kernel.materialize

    def __call__(kernel: Any, *args: Any, **keywords: Any) -> Any:
        if kernel.autodiff_mode is _REVERSE and listener.differentiates(primal := kernels.primal_of(kernel)):
            return listener.launch_adjoint(primal, kernels.bind_arguments(primal, args, keywords))
        return call(kernel, *args, **keywords)

    def compile_once(kernel: Any, key: Any = None, args: Any = None, arg_features: Any = None) -> None:
        if key in kernel.compiled_kernels or not is_watched(kernel):
            materialize(kernel, key, args, arg_features)
        else:
            listener.compile(kernel, functools.partial(run_front_end, kernel, key, args, arg_features))

    def run_front_end(kernel: Any, key: Any, *rest: Any) -> Any:
        materialize(kernel, key, *rest)
        return kernel.compiled_kernels.get(key)

    def fill(original: Callable[..., None], array: Any, value: Any) -> None:
        array._fill_by_kernel(value) if listener.fill_needs_launch(id(array.arr)) else original(array, value)

    def destroy(original: Callable[..., None], tree: Any) -> None:
        if not tree.destroyed and tree.prog is ti.lang.impl.get_runtime().prog:
            fields.catalogue().forget_tree(tree.id)
            listener.forget_kernels()
        original(tree)

    def enter(original: Callable[..., Any], tape: Any) -> Any:
        listener.open_tape()
        return original(tape)

    def close(original: Callable[..., None], tape: Any, error_type: Any, *rest: Any) -> None:
        listener.close_tape(tape, error_type is not None, lambda: original(tape, error_type, *rest))

    launch = listener.launch
    patches.replace(Kernel, "__call__", __call__)
    patches.replace(Kernel, "materialize", compile_once)
    patches.replace(Kernel, "launch_kernel", lambda kernel, compiled, *args: launch(kernel, compiled, args))
    patches.replace(SNodeHostAccessor, "setter", _watched_setter(listener, "snode", fields.known_buffer))
    patches.replace(NdarrayHostAccessor, "setter", _watched_setter(listener, "ndarray", id))
    patches.around(ti.Ndarray, "fill", fill)
    patches.around(SNodeTree, "destroy", destroy)
    patches.replace(PyTaichi, "grad_replaced", _BlockFlag(listener))
    patches.around(ti.ad.Tape, "__enter__", enter)
    patches.around(ti.ad.Tape, "grad", lambda grad, tape: listener.evaluate_tape(tape, lambda: grad(tape)))
    patches.around(ti.ad.Tape, "__exit__", close)


def is_watched(kernel: Any) -> bool:
    """Whether this is a forward kernel that we did not make."""
    return kernel.autodiff_mode in _FORWARD_MODES and not hasattr(kernel, "is_adstack_internal")


def _watched_setter(listener: Listener, variable: str, key_of: Callable[[Any], Hashable]) -> property:
    """Each accessor makes its own setter, perhaps before the hooks are in place. A property goes in front of it."""

    def get(accessor: Any) -> Callable[..., None]:
        attributes = vars(accessor)
        setter = attributes["setter"]
        if "adstack_target" not in attributes:
            attributes["adstack_target"] = inspect.getclosurevars(setter).nonlocals[variable]
        key = key_of(attributes["adstack_target"])
        return lambda value, *index: listener.write_element(key, index, lambda: setter(value, *index))

    return property(get, lambda accessor, setter: vars(accessor).update(setter=setter))


class _BlockFlag:
    """It has no `__get__`, so reading the flag, which every launch does, costs no call."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def __set__(self, runtime: Any, is_in_block: bool) -> None:
        try:
            if is_in_block or vars(runtime).get("grad_replaced"):
                self._listener.cross_edge_of_block()
        finally:
            vars(runtime)["grad_replaced"] = is_in_block


def call_first(kernel: Any, prepare: Callable[[], None]) -> None:
    """Make a kernel and its adjoint call `prepare` before each launch, whether or not the hooks are in place."""

    class PreparedKernel(Kernel):
        def __call__(self, *args: Any, **keywords: Any) -> Any:
            prepare()
            return Kernel.__call__(self, *args, **keywords)

    kernel.__class__ = kernel.grad.__class__ = PreparedKernel


class _Calls(list):
    """Forwards, the calls of a Tape, which its gradient check runs again. Backwards, one call."""

    def __reversed__(self) -> Iterator[Any]:
        return iter([(self, ())])


@contextlib.contextmanager
def backward_replaced(tape: Any, backward: Callable[[], None]) -> Iterator[None]:
    """Make `tape.grad()` call `backward` in place of its own walk down the calls."""

    calls, tape.calls = tape.calls, _Calls(tape.calls)
    tape.calls.grad = backward
    try:
        with kernels.unobserved():
            yield
    finally:
        tape.calls = calls
