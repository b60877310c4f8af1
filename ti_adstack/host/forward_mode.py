"""What forward mode needs of Taichi: its own forward mode to fall back on, and the kind of a block."""

import types
from typing import Any

import numpy as np
import taichi as ti

from ti_adstack.errors import Location, calling_line
from ti_adstack.host import kernels, state
from ti_adstack.host.launching import stock_launch

_NO_GRAD = {code for code in ti.ad.no_grad.__code__.co_consts if isinstance(code, types.CodeType)}


def note_block(runtime: Any, setter: types.CodeType) -> None:
    """Both kinds of block set one flag, so only the code that sets it tells them apart."""
    runtime.adstack_no_grad = setter in _NO_GRAD


def opens_no_grad() -> bool:
    """Whether the block that began last is a `no_grad` one."""
    return getattr(state.runtime(), "adstack_no_grad", False)


def is_in_no_grad() -> bool:
    return state.runtime().grad_replaced and opens_no_grad()


def take_over(manager: Any) -> None:
    """Takes a `ti.ad.FwdMode` that has just been entered away from Taichi, which then compiles no kernel for it."""
    state.runtime().fwd_mode_manager = None
    param = manager.param
    if len(manager.seed) > 1 and param.dtype == ti.f64:  # which Taichi has rounded to f32
        param.dual.from_numpy(np.array(manager.seed, np.float64))


def call_in_stock_mode(manager: Any, kernel: Any, args: tuple) -> Any:
    runtime, mode = state.runtime(), kernel.autodiff_mode
    runtime.fwd_mode_manager = manager
    try:
        if runtime.grad_replaced:  # where it is not differentiated
            return stock_launch(kernel, kernels.compiled_for(kernel, args), *args)
        return kernel(*args)
    finally:
        runtime.fwd_mode_manager, kernel.autodiff_mode = None, mode


def users_line(kernel: Any, where: Location | None) -> Location | None:
    return calling_line() if kernels.is_taichis_own(kernel) else where
