"""What `ti_adstack.func` does while Taichi's front end builds a kernel.

Taichi sees a plain call, and locals that hold zeros. Only our trace says that those are derivatives.
"""

import inspect
import math
import numbers
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import taichi as ti
from taichi._lib import core
from taichi.lang import impl
from taichi.lang.enums import AutodiffMode
from taichi.lang.exception import TaichiCompilationError
from taichi.lang.expr import Expr
from taichi.lang.matrix import Matrix, make_matrix_with_shape
from taichi.lang.struct import Struct

from ti_adstack.capture import trace
from ti_adstack.errors import OptionError, UnsupportedError, calling_line
from ti_adstack.host import state
from ti_adstack.host.recorder import Recorder

Argnums = int | tuple[int, ...]

_NOT_FOR_TAICHI = (
    "This kernel takes a derivative with ti_adstack.func, so Taichi cannot compile it by itself, as it would for a "
    "graph or an AOT module. Call the kernel directly. What follows is only how Taichi was stopped."
)


class MisuseError(UnsupportedError, TaichiCompilationError):
    """A wrong use of `ti_adstack.func`. Taichi's front end keeps this class, and quotes the user's lines."""


def allow_in_kernels(*functions: Callable[..., Any]) -> None:
    """Marks functions as `ti.func`s, since Taichi warns of a call to any other."""
    for function in functions:
        vars(function).update(_is_taichi_function=True, func=SimpleNamespace(has_print=False))


def derivative_of(
    function: Callable[..., Any],
    argnums: Argnums,
    claim_kernel: Callable[[], None],
    of_scalar: bool = False,
    with_value: bool = False,
) -> Callable[..., Any]:
    """A plain function, so that it serves as a method, a template argument or the operand of `ti.static`."""
    positions = argnums if isinstance(argnums, tuple) else (argnums,)
    if not callable(function) or hasattr(function, "_primal"):
        raise _bad_option(f"{_name(function)} is not a Taichi function.", "Write func.grad(f)(x), for a ti.func f.")
    if not positions or any(type(k) is not int or k < 0 for k in positions) or len({*positions}) < len(positions):
        raise _bad_option(f"argnums={argnums!r} is not a position or a tuple of different ones.", "Count from 0.")
    inner = getattr(function, "func", None)
    takes_self = getattr(inner, "classfunc", False) and not inspect.ismethod(function)
    call = _FunctionDerivative(function, positions, not isinstance(argnums, tuple), of_scalar, with_value)
    details = SimpleNamespace(has_print=False, classfunc=takes_self)

    def derivative(*args: Any, **keywords: Any) -> Any:
        recorder = _begin(claim_kernel)
        result = call.build(recorder, args[: int(takes_self)], args[int(takes_self) :], keywords)
        details.has_print = getattr(inner, "has_print", False)
        _keep_from_taichi(recorder)
        return result

    derivative.__name__ = getattr(function, "__name__", "function")
    # Taichi lets a local hold whatever is data-oriented.
    vars(derivative).update(_is_taichi_function=True, _data_oriented=True, func=details)
    return derivative


class _FunctionDerivative(NamedTuple):
    function: Callable[..., Any]
    positions: tuple[int, ...]
    is_single: bool  # as against a tuple of derivatives
    of_scalar: bool
    with_value: bool

    def build(self, recorder: Recorder | None, owner: tuple, args: tuple, keywords: dict[str, Any]) -> Any:
        given = list(args)
        for position in self.positions:
            given[position] = self._argument(args, position)
        inputs = given[self.positions[0]] if self.is_single else tuple(given[k] for k in self.positions)
        body = trace.Body()
        if recorder:
            recorder.open.append((None, body))
        result = self._checked(self.function(*owner, *given, **keywords))
        if recorder:
            recorder.close()
        slopes = _mapped(result, lambda y: _mapped(inputs, lambda x: _zeros_for(y, x)))
        if recorder:
            blocks, xs, ys = _leaves(slopes), list(_leaves(inputs)), list(_leaves(result))
            rows = [[next(blocks) for _ in xs] for _ in ys]
            nodes = [[recorder.node(leaf.ptr) for leaf in leaves] for leaves in (xs, ys, *rows)]
            recorder.emit(trace.Jacobian(nodes[0], body, nodes[1], nodes[2:]))
        return (result, slopes) if self.with_value else slopes

    def _argument(self, args: tuple, position: int) -> Any:
        """A copy, so that the derivative is for this argument alone, whatever else holds the same value."""
        if position >= len(args):
            raise MisuseError(f"argnums has {position}, and {_name(self.function)} has no argument in that position.")
        value = _copied(args[position], f"argument {position} of {_name(self.function)}")
        if not any(map(_is_float, _leaves(value))):
            reason = f"argument {position} of {_name(self.function)} holds no float, so there is no derivative for it."
            raise MisuseError(reason, fix="Pass a float, or name another argument with argnums=.")
        return value

    def _checked(self, returned: Any) -> Any:
        result = _copied(returned, f"the result of {_name(self.function)}")
        if self.of_scalar and not (isinstance(result, Expr) and _is_float(result) and not result.is_tensor()):
            reason = f"{_name(self.function)} does not return one float, so it has no gradient."
            raise MisuseError(reason, fix="Use func.jacobian for a vector, a matrix, a struct or a tuple.")
        return result


def detached(value: Any, claim_kernel: Callable[[], None]) -> Any:
    recorder, result = _begin(claim_kernel), _copied(value, "the argument of func.detach")
    for leaf in filter(_is_float, _leaves(result)):
        if recorder:
            variable = recorder.node(leaf.ptr)
            recorder.assign(variable, recorder.located(trace.Apply("detach", [variable])))
    return result


def user_kernel() -> Any:
    """The one that is being compiled, unless it is a copy of ours."""
    kernel = state.runtime().current_kernel
    return None if hasattr(kernel, "is_adstack_internal") else kernel


def takes_derivatives(kernel: Any, compiled: Any) -> bool:
    return compiled in getattr(kernel, "adstack_with_derivatives", ())


def _begin(claim_kernel: Callable[[], None]) -> Recorder | None:
    """With no recorder listening, the front end will be run again for our trace."""
    runtime = state.runtime()
    if not impl.inside_kernel():
        reason = "ti_adstack.func works only inside kernels and Taichi functions."
        raise OptionError(reason, calling_line(), "From Python, use ti.ad.Tape.")
    if runtime.compiling_callable is not runtime.current_kernel.kernel_cpp:
        raise MisuseError("ti_adstack.func does not work inside a real function.", fix="Use @ti.func.")
    if runtime.current_kernel.autodiff_mode in (AutodiffMode.REVERSE, AutodiffMode.FORWARD):
        fix = "Call ti_adstack.install() first, with any strategy but 'native'."
        raise MisuseError("Taichi's own autodiff cannot differentiate ti_adstack.func.", fix=fix)
    claim_kernel()
    return Recorder.listening


def _keep_from_taichi(recorder: Recorder | None) -> None:
    """A type error that the front end lets by, and at which Taichi's compiler stops, whoever asks it to run."""
    runtime = state.runtime()
    vars(runtime.current_kernel).setdefault("adstack_with_derivatives", set()).add(runtime.compiling_callable)
    place = core.DebugInfo(f"{runtime.get_current_src_info()}{_NOT_FOR_TAICHI}\n")
    left = recorder and recorder.trace.left_to_taichi
    runtime.compiling_callable.ast_builder().create_assert_stmt(Expr(0.5).ptr, "", [], place)
    if recorder:
        recorder.body.statements.pop()
        recorder.trace.left_to_taichi = left or None


def _bad_option(reason: str, fix: str) -> Exception:
    return MisuseError(reason, fix=fix) if impl.inside_kernel() else OptionError(reason, calling_line(), fix)


def _name(function: Any) -> str:
    return f"`{getattr(function, '__name__', type(function).__name__)}`"


# Structs and tuples, with scalars, vectors and matrices as their leaves


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (Struct, tuple, list)):
        for member in value.entries.values() if isinstance(value, Struct) else value:
            yield from _leaves(member)
    else:
        yield value


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, (tuple, list)):
        return (tuple if isinstance(value, tuple) else list)(_mapped(member, change) for member in value)
    if not isinstance(value, Struct):
        return change(value)
    # Taichi would take a tuple among the members for a vector.
    struct = Struct({**dict.fromkeys(value.keys, 0), "__struct_methods": value.methods})
    struct.entries.update({key: _mapped(member, change) for key, member in value.entries.items()})
    return struct


def _copied(value: Any, role: str) -> Any:
    def local(leaf: Any) -> Expr:
        if not isinstance(leaf, (Expr, Matrix, numbers.Real)):
            raise MisuseError(f"{role} is not a number, a vector, a matrix or a struct, but {type(leaf).__name__}.")
        return impl.expr_init(leaf)

    return _mapped(value, local)


def _is_float(leaf: Expr) -> bool:
    return core.is_real(leaf.element_type())


def _zeros_for(y: Expr, x: Expr) -> Expr:
    """A local for the derivative of `y` for `x`."""
    shapes = [tuple(leaf.get_shape()) for leaf in (y, x) if leaf.is_tensor()]
    shape = tuple(map(math.prod, shapes)) if len(shapes) == 2 else sum(shapes, ())
    type = (x if _is_float(x) else y).element_type()
    zero = ti.cast(0, type)
    return impl.expr_init(make_matrix_with_shape([zero] * math.prod(shape), list(shape), type) if shape else zero)
