"""Marks, during capture, the calls that have a derivative of their own: decompositions, and users' custom rules."""

import functools
import numbers
import warnings
from collections.abc import Callable
from typing import Any

import taichi as ti
from taichi import _funcs
from taichi._lib import core
from taichi.lang import impl, kernel_impl
from taichi.lang.enums import AutodiffMode
from taichi.lang.exception import TaichiCompilationError
from taichi.lang.expr import Expr
from taichi.lang.matrix import Matrix
from taichi.lang.struct import Struct
from taichi.types import annotations, primitive_types

from ti_adstack import limits
from ti_adstack.capture import trace
from ti_adstack.errors import AdstackError, AdstackWarning, OptionError, UnsupportedError, describe
from ti_adstack.host import kernels, state
from ti_adstack.host.patches import Patches
from ti_adstack.host.recorder import Recorder
from ti_adstack.ir.ops import KnownRule

# Differentiating these through their iterations and special cases is slow, and wrong for diagonal matrices.
_DECOMPOSITIONS = {
    "_svd2d": KnownRule.SVD,
    "_svd3d": KnownRule.SVD,
    "_polar_decompose3d": KnownRule.POLAR,
    "_sym_eig2x2": KnownRule.SYM_EIG,
    "_sym_eig3x3": KnownRule.SYM_EIG,
}


def listen(recorder: Recorder, patches: Patches) -> None:
    for name, rule in _DECOMPOSITIONS.items():
        patches.around(_funcs, name, functools.partial(_decomposition, recorder, rule))
    patches.around(kernel_impl.Func, "__call__", functools.partial(_function_call, recorder))


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, Struct):
        value = list(value.entries.values())
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, (list, tuple)) else [value]


def _floats(recorder: Recorder, value: Any) -> list[Any]:
    exprs = (leaf for leaf in _leaves(value) if isinstance(leaf, Expr))
    return [recorder.node(expr.ptr) for expr in exprs if core.is_real(expr.element_type())]


def _decomposition(recorder: Recorder, rule: KnownRule, decompose: Callable[..., Any], matrix: Any, *args: Any) -> Any:
    matrix = impl.expr_init(matrix)
    factors = impl.expr_init(decompose(matrix, *args))
    recorder.emit(trace.Custom(_floats(recorder, matrix), _floats(recorder, factors), rule))
    return factors


def give_rule(function: Any, derivative: Any) -> None:
    rule = kernels.unwrap_function(derivative)
    if len(rule.arguments) != len(function.arguments) + 2:
        expected = ", ".join([*(declared.name for declared in function.arguments), "result", "result_grad"])
        raise OptionError(
            f"the derivative of `{function.func.__name__}` must take {len(function.arguments) + 2} arguments, "
            f"and `{rule.func.__name__}` takes {len(rule.arguments)}.",
            kernels.location_of(rule),
            f"Declare it as `def {rule.func.__name__}({expected}):`.",
        )
    function.adstack_derivative, function.__class__ = derivative, _FunctionWithRule


class _FunctionWithRule(kernel_impl.Func):
    """A `ti.func` with a custom derivative.

    It can tell when Taichi's own autodiff passes over its rule, even with no hook in place.
    """

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        kernel = state.runtime().current_kernel if impl.inside_kernel() else None
        if kernel and kernel.autodiff_mode is AutodiffMode.REVERSE:
            reason = f"`{kernel.func.__name__}` uses Taichi's own adjoint, which ignores this custom derivative."
            fix = "Call ti_adstack.install(), or put @ti_adstack.differentiable on the kernel."
            where = kernels.location_of(self.adstack_derivative.func)
            warnings.warn_explicit(describe(reason, where, fix), AdstackWarning, *where)
        return kernel_impl.Func.__call__(self, *args, **keywords)


def mistake_behind(error: BaseException | None) -> AdstackError | None:
    """Our own error inside this one, if any, since Taichi's front end wraps whatever is raised inside it."""
    return error if error is None or isinstance(error, AdstackError) else mistake_behind(error.__context__)


def _function_call(recorder: Recorder, call: Callable[..., Any], function: Any, *args: Any, **keywords: Any) -> Any:
    derivative = getattr(function, "adstack_derivative", None)
    if derivative is None:
        return call(function, *args, **keywords)
    given = zip(function.arguments, kernel_impl._process_args(function, args, keywords), strict=True)
    held, by_value = [], {}
    for declared, value in given:
        is_template = isinstance(declared.annotation, annotations.template)
        if is_template and _floats(recorder, value):
            reason = f"`{declared.name}` is passed by reference, so the custom derivative cannot give its gradient."
            raise UnsupportedError(reason, recorder.where, "Take ti.template() off that parameter.")
        if not is_template and isinstance(value, (Expr, Matrix, Struct, numbers.Real, list, tuple)):
            # A copy: a constant needs a gradient slot like any other input, and `ti.random()` must be drawn once.
            is_cast = id(declared.annotation) in primitive_types.type_ids
            value = by_value[declared.name] = impl.expr_init(ti.cast(value, declared.annotation) if is_cast else value)
        held.append(value)
    inputs = _floats(recorder, list(by_value.values()))
    first_statement = len(recorder.body.statements)
    result = call(function, *held)
    if not trace.is_pure(recorder.body.statements[first_statement:]):
        raise UnsupportedError(
            f"`{function.func.__name__}` has a custom derivative, yet writes to a field or reads one with needs_grad.",
            recorder.where,
            "Pass what it reads as arguments, and return what it writes.",
        )
    if result is None or not inputs:
        return result
    result = impl.expr_init(result)
    seeds, outputs = impl.expr_init(result), _floats(recorder, result)
    if outputs and recorder.open_rules == limits.MAX_NESTED_RULES:
        recorder.emit(trace.Custom(inputs, outputs, KnownRule.TOO_DEEP))
    elif outputs:
        body, gradients = _build_rule(recorder, derivative, [*held, result, seeds])
        adjoints = _matched(recorder, derivative, by_value, gradients)
        recorder.emit(trace.Custom(inputs, outputs, None, _floats(recorder, seeds), body, adjoints))
    return result


def _build_rule(recorder: Recorder, derivative: Any, args: list[Any]) -> tuple[trace.Body, Any]:
    """The rule is built where the forward kernel never goes."""
    builder, where = state.runtime().compiling_callable.ast_builder(), kernels.location_of(derivative.func)
    impl.begin_frontend_if(builder, Expr(0), core.DebugInfo(state.runtime().get_current_src_info()))
    builder.begin_frontend_if_true()
    recorder.open_rules += 1
    try:
        gradients = derivative(*args)
    except TaichiCompilationError as error:
        reason = f"this custom derivative does not compile:\n{str(error).strip()}"
        raise UnsupportedError(reason, where, "Correct the derivative.") from None
    gradients = () if gradients is None else impl.expr_init(gradients)
    recorder.open_rules -= 1
    builder.pop_scope()
    builder.begin_frontend_if_false()
    builder.pop_scope()
    unreached = recorder.body.statements.pop()
    assert isinstance(unreached, trace.If)
    if not trace.is_pure(unreached.then.statements):
        reason = "this custom derivative writes to a field, or reads one with needs_grad."
        raise UnsupportedError(reason, where, "Compute the gradients from its arguments, and return them.")
    return unreached.then, gradients


def _matched(recorder: Recorder, derivative: Any, by_value: dict[str, Any], returned: Any) -> list[Any]:
    """The nodes of the gradients of the floating-point arguments.

    A rule may give one for every argument, since a parameter with no type can be passed `2` here and `2.5` there.
    """
    where = kernels.location_of(derivative.func)
    floating = {name: value for name, value in by_value.items() if _floats(recorder, value)}
    gradients = list(returned) if isinstance(returned, (list, tuple)) else [returned]
    names = next((names for names in (floating, by_value) if len(names) == len(gradients)), None)
    fix = f"Return a gradient for each of these, in its shape: {', '.join(floating)}."
    if names is None:
        raise UnsupportedError(
            f"this custom derivative returns {len(gradients)} of {len(floating)} gradients.", where, fix
        )
    kept = {name: gradient for name, gradient in zip(names, gradients, strict=True) if name in floating}
    for name, gradient in kept.items():
        if _shape(gradient) != _shape(floating[name]):
            reason = f"the gradient of `{name}` is {_shape(gradient)}, and `{name}` is {_shape(floating[name])}."
            raise UnsupportedError(reason, where, fix)
    pairs = zip(_leaves(list(floating.values())), _leaves(list(kept.values())), strict=True)
    return [recorder.node(gradient.ptr) for value, gradient in pairs if _floats(recorder, value)]


def _shape(value: Any) -> str:
    if isinstance(value, (Struct, list, tuple)):
        return f"a group of ({', '.join(map(_shape, _leaves(value)))})"
    shape = value.get_shape() if isinstance(value, Expr) and value.is_tensor() else ()
    return f"of shape {tuple(shape)}" if shape else "a scalar"
