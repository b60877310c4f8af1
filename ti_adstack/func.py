"""Derivatives of functions, for use inside kernels and `ti.func`s.

Each of these takes a function and gives another with the same arguments. `argnums` is the position of the argument to
differentiate for; with a tuple of positions, the derivatives come in a tuple. The results are differentiable too.
"""

from collections.abc import Callable
from typing import Any

from ti_adstack.host import hooks
from ti_adstack.host.function_derivatives import Argnums, allow_in_kernels, derivative_of, detached, user_kernel
from ti_adstack.session.dispatch import dispatcher

__all__ = ["detach", "grad", "hessian", "jacobian", "value_and_grad"]


def grad(function: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """The gradient of a function that returns one float. It has the shape of the argument."""
    return derivative_of(function, argnums, _claim_kernel, of_scalar=True)


def value_and_grad(function: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """The function's value, and its gradient."""
    return derivative_of(function, argnums, _claim_kernel, of_scalar=True, with_value=True)


def jacobian(function: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """A matrix with a row for each component of the result, and a column for each component of the argument."""
    return derivative_of(function, argnums, _claim_kernel)


def hessian(function: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """The Jacobian of the gradient."""
    return jacobian(grad(function, argnums), argnums)


def detach(value: Any) -> Any:
    """The value, with no derivative of any order."""
    return detached(value, _claim_kernel)


def _claim_kernel() -> None:
    """The kernel that is being compiled is ours from here on, as if it were decorated with `differentiable`."""
    kernel = user_kernel()
    if kernel is None:
        return
    if not hasattr(kernel, "adstack_options"):
        was_ours, kernel.adstack_options = dispatcher.differentiates(kernel), {}
        hooks.call_first(kernel, dispatcher.attach)
        if not was_ours:
            dispatcher.forget_options(kernel)
    dispatcher.attach()


allow_in_kernels(grad, value_and_grad, jacobian, hessian, detach)
