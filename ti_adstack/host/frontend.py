"""Runs Taichi's front end on a kernel with the recorder listening."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from taichi.lang import kernel_impl
from taichi.lang.exception import TaichiCompilationError, TaichiSyntaxError
from taichi.types import primitive_types

from ti_adstack.capture.trace import Trace
from ti_adstack.host import derivatives, kernels, state
from ti_adstack.host.patches import Patches
from ti_adstack.host.recorder import Recorder


@contextlib.contextmanager
def recording(kernel: Any, inline_real_functions: bool = False) -> Iterator[Trace]:
    state.config()
    state.runtime().materialize()  # fields have no layout before this
    recorder, patches = Recorder(kernel), Patches()
    try:
        recorder.listen(patches)
        derivatives.listen(recorder, patches)
        if inline_real_functions:
            patches.around(kernel_impl.Func, "__call__", _inlined)
        yield recorder.trace
    except TaichiCompilationError as error:
        raise derivatives.mistake_behind(error) or error from None
    finally:
        patches.undo()


def capture(kernel: Any, args: tuple, seen: Trace | None = None) -> Trace:
    """The trace of a kernel, from a copy that is never launched unless its forward compilation was `seen`."""
    trace = seen or _capture_copy(kernel, args, inline_real_functions=False)
    if trace.real_call:
        try:
            return _capture_copy(kernel, args, inline_real_functions=True)
        except (TaichiCompilationError, RecursionError):
            construct = "a real function that recurses, returns from a branch or takes a reference"
            trace.refusal = (construct, trace.real_call)
    return trace


def _capture_copy(kernel: Any, args: tuple, inline_real_functions: bool) -> Trace:
    copy = kernels.new_kernel(kernel.func, like=kernel)
    with recording(copy, inline_real_functions) as trace, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the forward compilation gives them
        copy.ensure_compiled(*args)
    return trace


def _inlined(call: Callable[..., Any], function: Any, *args: Any, **keywords: Any) -> Any:
    if not function.is_real_function:
        if getattr(function, "adstack_inlining", False):
            raise TaichiSyntaxError("A recursive function cannot be inlined.")
        return call(function, *args, **keywords)
    if any(isinstance(argument.annotation, primitive_types.RefType) for argument in function.arguments):
        raise TaichiSyntaxError("A function that takes a reference cannot be inlined.")
    function.is_real_function, function.adstack_inlining = False, True
    try:
        return call(function, *args, **keywords)
    finally:
        function.is_real_function, function.adstack_inlining = True, False
