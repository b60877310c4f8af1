"""Runs Taichi's front end on a kernel with the recorder listening."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from taichi.lang import kernel_impl
from taichi.lang.ast.ast_transformer_utils import ASTTransformerContext
from taichi.lang.exception import TaichiCompilationError

from ti_adstack.capture.trace import Trace
from ti_adstack.host import derivatives, kernels, state
from ti_adstack.host.patches import Patches
from ti_adstack.host.real_functions import Inliner
from ti_adstack.host.recorder import Recorder, listen


@contextlib.contextmanager
def recording(kernel: Any, inline_real_functions: bool = False) -> Iterator[Trace]:
    state.config()
    state.runtime().materialize()  # fields have no layout before this
    recorder, patches = Recorder(kernel), Patches()
    try:
        patches.replace(Recorder, "listening", recorder)
        listen(recorder, patches)
        derivatives.listen(recorder, patches)
        _remember_quotations(patches)
        # Taichi finds and tokenises a function's source again at every call.
        patches.replace(kernel_impl, "getsourcelines", functools.cache(kernel_impl.getsourcelines))
        if inline_real_functions:
            Inliner().attach(patches)
        yield recorder.trace
    except TaichiCompilationError as error:
        raise derivatives.mistake_behind(error) or error from None
    finally:
        patches.undo()


def _remember_quotations(patches: Patches) -> None:
    """Caches the quotations that Taichi typesets at each syntax node, which take half its time on unrolled code."""
    typeset, known = ASTTransformerContext.get_pos_info, dict[tuple, str]()

    def quote(context: Any, node: Any) -> str:
        key = (context.func, type(node), node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)
        if key not in known:
            known[key] = typeset(context, node)
        return known[key]

    patches.replace(ASTTransformerContext, "get_pos_info", quote)


def compile_recording(kernel: Any, run_front_end: Callable[[], Any]) -> dict[Any, Trace]:
    """The trace, by what the front end built. Nothing if recording failed, which shows when a gradient is asked for."""
    patches, unfinished = Patches(), []

    def compile_function(compile: Callable[..., None], function: Any, **details: Any) -> None:
        unfinished.append(function)
        compile(function, **details)
        unfinished.pop()

    patches.around(kernel_impl.Func, "do_compile", compile_function)
    try:
        with recording(kernel) as trace:
            return {run_front_end(): trace}
    except Exception:
        if unfinished:
            raise  # Taichi keeps the half-built real function, so a second run would succeed with it
    finally:
        patches.undo()
    run_front_end()  # raises what is the user's fault
    return {}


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
