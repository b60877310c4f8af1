"""Switching ti_adstack on and off, and the decorators for kernels and functions."""

import contextlib
import importlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from ti_adstack import options as known_options
from ti_adstack.derivatives.linalg import hooks as linalg_hooks
from ti_adstack.errors import AdstackError, OptionError, calling_line
from ti_adstack.host import derivatives, hooks, kernels
from ti_adstack.session.dispatch import dispatcher
from ti_adstack.session.frozen import Frozen

dispatcher.extensions.append(linalg_hooks.attach)


def install(**options: Any) -> None:
    """From here on, `kernel.grad()` and `ti.ad.Tape` use our adjoints, through any later `ti.init` or `ti.reset`.

    The options are `strategy`, `backend`, `forward`, `memory_budget`, `deterministic`, `check_finite` and
    `check_races`. A second call replaces those of the first.
    """
    dispatcher.install(known_options.checked(options))


def uninstall() -> None:
    """Put Taichi back as it was. A Tape that is open still ends with our backward pass."""
    dispatcher.detach()


def differentiable(kernel: Any = None, /, **options: Any) -> Any:
    """Use our adjoint for one kernel, with or without `install()`. It takes the same options, and these win."""
    checked = known_options.checked(options)

    def decorate(kernel: Any) -> Any:
        primal, _ = kernels.unwrap(kernel)
        primal.adstack_options = checked
        hooks.call_first(primal, dispatcher.attach)
        dispatcher.attach()
        dispatcher.forget_options(primal)
        return kernel

    return decorate if kernel is None else decorate(kernel)


def freeze(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that launches what `function` launches, inside a Tape or outside, without running its Python again.

    For each set of arguments, the first call is recorded, the second is compared with it, and later ones are replays.
    It serves as a decorator, on methods too.
    """
    if not callable(function):
        raise OptionError(f"{function!r} is not a function.", calling_line(), "Write freeze(simulate), with no call.")
    return Frozen(function)


def custom_derivative(function: Any) -> Callable[[Any], Any]:
    """Decorate a `ti.func` to make it the derivative of `function`, which is a `ti.func` too.

    The derivative takes the arguments of `function`, then its result, then the gradient of that result. It returns a
    gradient for each floating-point argument.
    """
    target = kernels.unwrap_function(function)

    def decorate(derivative: Any) -> Any:
        derivatives.give_rule(target, derivative)
        dispatcher.forget_kernels()
        return derivative

    return decorate


def hessian(function: Callable[..., Any], *args: Any, loss: Any, inputs: Sequence[Any], project: bool = False) -> Any:
    """The Hessian of `loss` in the `inputs`, as a `scipy.sparse.csr_array`.

    `function(*args)` is what would stand inside `with ti.ad.Tape(loss):`. The inputs come one after another, each
    flattened as `to_numpy().ravel()`. `project=True` makes each iteration's block positive semi-definite first. Fields
    and gradients are left as they were.
    """
    from ti_adstack.derivatives.sparse import matrices

    return matrices.hessian(function, args, loss, inputs, project)


def jacobian(function: Callable[..., Any], *args: Any, outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
    """As `hessian`, with a row for each element of the `outputs`."""
    from ti_adstack.derivatives.sparse import matrices

    return matrices.jacobian(function, args, outputs, inputs)


def implicit(
    function: Callable[..., Any],
    *args: Any,
    unknowns: Sequence[Any],
    residuals: Sequence[Any] | None = None,
    loss: Any = None,
    fixed: Sequence[Any] | None = None,
    solver: Callable[..., Any] | None = None,
) -> contextlib.AbstractContextManager[None]:
    """A `with` block that solves for `unknowns` by any means, and that the Tape does not record.

    Its gradient comes from `function(*args)`, which makes `residuals` zero, or `loss` stationary, at the solution.
    `fixed` has a mask for each unknown, of the elements that are held. `solver(A, b)` solves the adjoint system.
    """
    from ti_adstack.derivatives.implicit import context

    return context.implicit(function, args, unknowns, residuals, loss, fixed, solver)


def torch_function(
    function: Any = None, inputs: Any = None, outputs: Any = None, *, kernel: Any = None
) -> Callable[..., Any]:
    """Make a differentiable torch function of a kernel over ndarrays, or of a whole simulation on fields.

    Of a kernel: it takes the kernel's arguments, with a tensor for each array, or a shape for an array of zeros, and
    changes none of them. It returns the arrays that the kernel writes, and then what the kernel returns.

    With `inputs` and `outputs`, which are lists of fields and ndarrays: it takes a tensor for each input and then the
    arguments of `function`, which may launch any kernels, and returns the outputs.

    `kernel` is another name for `function`.
    """
    if (function is None) == (kernel is None):
        raise OptionError("torch_function takes one kernel or function.", calling_line(), "Pass it first.")
    _require("torch", "PyTorch", "2.5")
    from ti_adstack.interop.torch_function import TorchFunction

    return TorchFunction(kernel if function is None else function, inputs, outputs)


def jax_function(function: Any, inputs: Any = None, outputs: Any = None) -> Callable[..., Any]:
    """As `torch_function`, for JAX. The function also takes `rng=`, a key that decides its random draws."""
    _require("jax", "JAX", "0.6.1")
    from ti_adstack.interop.jax_function import JaxFunction

    return JaxFunction(function, inputs, outputs)


def _require(package: str, title: str, oldest: str) -> None:
    try:
        version = importlib.import_module(package).__version__
    except ImportError as error:
        fix = f"Run `pip install {package}`, or install ti_adstack with its extra `{package}`."
        raise AdstackError(f"{package}_function needs {title}, which is missing.", calling_line(), fix) from error
    found, least = ([int(number) for number in re.findall(r"\d+", text)] for text in (version, oldest))
    if found < least:
        reason = f"{package}_function needs {title} {oldest} or later, and this is {version}."
        raise AdstackError(reason, calling_line(), f"Run `pip install --upgrade {package}`.")
