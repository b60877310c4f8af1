"""Marks, during capture, the calls that have a derivative of their own: decompositions, and users' custom rules."""

import functools
from collections.abc import Callable
from typing import Any

from taichi import _funcs
from taichi._lib import core
from taichi.lang import impl, kernel_impl
from taichi.lang.expr import Expr
from taichi.lang.matrix import Matrix
from taichi.lang.struct import Struct
from taichi.types import annotations

from ti_adstack.capture import trace
from ti_adstack.host import state
from ti_adstack.host.patches import Patches
from ti_adstack.host.recorder import Recorder

# Differentiating these through their iterations and special cases is slow, and wrong for diagonal matrices.
_DECOMPOSITIONS = {
    "_svd2d": "svd",
    "_svd3d": "svd",
    "_polar_decompose3d": "polar",
    "_sym_eig2x2": "sym_eig",
    "_sym_eig3x3": "sym_eig",
}


def listen(recorder: Recorder, patches: Patches) -> None:
    for name, rule in _DECOMPOSITIONS.items():
        patches.around(_funcs, name, functools.partial(_decomposition, recorder, rule))
    patches.around(kernel_impl.Func, "__call__", functools.partial(_function_call, recorder))


def _floats(recorder: Recorder, value: Any) -> list[Any]:
    if isinstance(value, Struct):
        value = list(value.entries.values())
    if isinstance(value, (list, tuple)):
        return [node for item in value for node in _floats(recorder, item)]
    return [recorder.node(value.ptr)] if isinstance(value, Expr) and core.is_real(value.element_type()) else []


def _decomposition(recorder: Recorder, rule: str, decompose: Callable[..., Any], matrix: Any, *args: Any) -> Any:
    matrix = impl.expr_init(matrix)
    factors = impl.expr_init(decompose(matrix, *args))
    recorder.emit(trace.Custom(_floats(recorder, matrix), _floats(recorder, factors), rule))
    return factors


def _function_call(recorder: Recorder, call: Callable[..., Any], function: Any, *args: Any, **keywords: Any) -> Any:
    derivative = getattr(function, "adstack_derivative", None)
    if derivative is None or recorder.in_custom_derivative:
        return call(function, *args, **keywords)
    given = zip(function.arguments, kernel_impl._process_args(function, args, keywords), strict=True)
    passed = [(isinstance(declared.annotation, annotations.template), value) for declared, value in given]
    # Copies: the function may assign to its parameters, and a constant needs a gradient slot like any other input.
    held = [
        impl.expr_init(value) if not is_template and isinstance(value, (Expr, Matrix, Struct, float)) else value
        for is_template, value in passed
    ]
    inputs = _floats(recorder, [value for value, (is_template, _) in zip(held, passed, strict=True) if not is_template])
    first_statement = len(recorder.body.statements)
    result = impl.expr_init(call(function, *held))
    if not trace.is_pure(recorder.body.statements[first_statement:]):
        recorder.refuse("a function with a custom derivative that writes to a field, or reads one with needs_grad,")
    seeds = impl.expr_init(result)

    # The rule is built where the forward kernel never goes.
    builder = state.runtime().compiling_callable.ast_builder()
    impl.begin_frontend_if(builder, Expr(0), core.DebugInfo(state.runtime().get_current_src_info()))
    builder.begin_frontend_if_true()
    recorder.in_custom_derivative = True
    adjoints = _floats(recorder, impl.expr_init(derivative(*held, result, seeds)))
    recorder.in_custom_derivative = False
    builder.pop_scope()
    builder.begin_frontend_if_false()
    builder.pop_scope()
    unreached = recorder.body.statements.pop()
    assert isinstance(unreached, trace.If)
    outputs = _floats(recorder, result)
    if inputs and outputs:
        recorder.emit(trace.Custom(inputs, outputs, None, _floats(recorder, seeds), unreached.then, adjoints))
    return result
