"""Shows an observer all that a stretch of the user's Python does to Taichi's memory, before it is done."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import taichi as ti
from taichi.lang.enums import AutodiffMode
from taichi.lang.kernel_impl import Kernel

from ti_adstack.host import hooks, kernels, state
from ti_adstack.host.patches import Patches


class Observer(Protocol):
    def before_launch(self, kernel: Any, args: tuple) -> None:
        """`kernel` is the forward kernel, even if it is its adjoint that runs."""

    def before_access(self, memory: Any) -> None:
        """Python reads or writes a field or an ndarray."""


@contextlib.contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    def launch(original: Callable[..., Any], kernel: Any, compiled: Any, *args: Any) -> Any:
        if hooks.is_watched(kernel):
            observer.before_launch(kernel, args)
        return original(kernel, compiled, *args)

    def call(original: Callable[..., Any], kernel: Any, /, *args: Any, **keywords: Any) -> Any:
        if kernel.autodiff_mode is AutodiffMode.REVERSE:
            observer.before_launch(kernels.primal_of(kernel), kernels.bind_arguments(kernel, args, keywords))
        return original(kernel, *args, **keywords)

    def access(original: Callable[..., Any], memory: Any, /, *args: Any, **keywords: Any) -> Any:
        observer.before_access(memory)
        return original(memory, *args, **keywords)

    patches = Patches()
    try:
        patches.around(Kernel, "launch_kernel", launch)
        patches.around(Kernel, "__call__", call)
        patches.around(ti.Field, "_initialize_host_accessors", access)
        patches.around(ti.Ndarray, "_initialize_host_accessor", access)
        patches.around(ti.Ndarray, "fill", access)
        yield
    finally:
        patches.undo()


class Callee(NamedTuple):
    name: str
    is_block: bool  # under `grad_replaced` or `no_grad`
    is_taichis_own: bool


class _Mark:
    autodiff_mode = AutodiffMode.NONE

    def __init__(self, reached: Callable[[], None]) -> None:
        self.grad = reached


class MarkedTape(ti.ad.Tape):
    """A Tape that clears no gradients, and that runs its backward pass only if `backward`.

    It calls `before_call` ahead of each kernel or block. What that returns is called at the same point on the way down.
    """

    def __init__(self, before_call: Callable[[Callee], Callable[[], None]], loss: Any, backward: bool) -> None:
        super().__init__(loss, clear_gradients=False)
        self._before_call, self.eval_on_exit = before_call, backward

    def insert(self, func: Any, args: tuple) -> None:
        super().insert(_Mark(self._before_call(_callee(func))), ())
        super().insert(func, args)


def _callee(func: Any) -> Callee:
    if kernels.is_kernel(func):
        return Callee(func.func.__name__, False, kernels.is_taichis_own(func))
    # Taichi's wrapper of a block does not take over its name.
    wrapped = dict(zip(func.__code__.co_freevars, func.__closure__ or (), strict=True)).get("func")
    return Callee(getattr(wrapped and wrapped.cell_contents, "__name__", "block"), True, False)


def is_taping() -> bool:
    return state.runtime().target_tape is not None or state.runtime().fwd_mode_manager is not None
