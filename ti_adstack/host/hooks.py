"""The points at which Taichi hands over to us. They are all put in place together, and all taken out together."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

import taichi as ti
from taichi import _kernels
from taichi._snode.snode_tree import SNodeTree
from taichi.lang.argpack import ArgPack
from taichi.lang.enums import AutodiffMode
from taichi.lang.impl import PyTaichi
from taichi.lang.kernel_impl import Kernel

from ti_adstack.executor.interrupts import finish_context_managers
from ti_adstack.host import arguments, carriers, elements, fields, forward_mode, graphs, kernels, profiler
from ti_adstack.host.patches import Patches
from ti_adstack.host.turns import ONE_AT_A_TIME

_FORWARD_MODES = (AutodiffMode.NONE, AutodiffMode.VALIDATION)
_NONE, _REVERSE = AutodiffMode.NONE, AutodiffMode.REVERSE


class Listener(elements.ElementListener, Protocol):
    """What the hooks call. `session.dispatch.Dispatcher` is the one implementation."""

    script: Any  # if it is set, each call goes through `call_in_script`, and it is told of each write
    mode: Any  # if it is set, every adjoint is ours

    def compile(self, kernel: Any, run_front_end: Callable[[], Any]) -> None: ...

    def known_launch(self, kernel: Any, args: tuple) -> Any:
        """The launch that an earlier call with these arguments made, if any. It skips Taichi's general path."""

    def stand_in(self, kernel: Any, args: tuple) -> Any:
        """Failing that, one with other floats, which `run` replaces."""

    def run(self, launch: Any, args: tuple) -> Any: ...

    def launch(self, kernel: Any, compiled: Any, args: tuple) -> Any: ...

    def call_in_script(self, kernel: Any, args: tuple, call: Callable[[], None]) -> None: ...

    def differentiates(self, kernel: Any) -> bool: ...

    def launch_adjoint(self, kernel: Any, args: tuple) -> None: ...

    def run_graph(self, calls: graphs.GraphCalls, run: Callable[[], None]) -> None: ...

    def current_carriers(self) -> carriers.Carriers | None: ...

    def fill_needs_launch(self, key: Hashable, value: Any) -> bool: ...

    def clear_gradients(self, places: Sequence[Any], launch_kernel: Callable[[], None]) -> None: ...

    def note_gradients(self) -> None: ...

    def cross_edge_of_block(self, is_entering: bool) -> None:
        """A `grad_replaced` or `no_grad` block is about to begin or end."""

    def open_tape(self, tape: Any, enter: Callable[[], Any]) -> Any: ...

    def evaluate_tape(self, tape: Any, evaluate: Callable[[], None]) -> None: ...

    def close_tape(self, tape: Any, failed: bool, close: Callable[[], None]) -> None: ...

    def abandon_tape(self, tape: Any) -> None:
        """Opening or closing it has raised, at any point."""

    def open_forward_mode(self, manager: Any, enter: Callable[[], Any]) -> Any: ...

    def close_forward_mode(self, manager: Any, close: Callable[[], None]) -> None: ...

    def forget_kernels(self) -> None: ...


def attach(listener: Listener, patches: Patches) -> None:
    _attach_to_kernels(listener, patches)
    _attach_to_memory(listener, patches)
    _attach_to_tapes(listener, patches)
    elements.attach(listener, patches)
    carriers.attach_to_fill(listener.current_carriers, patches)
    graphs.attach(listener.run_graph, patches)
    profiler.attach(patches)


def _attach_to_kernels(listener: Listener, patches: Patches) -> None:
    general_call, materialize = Kernel.__call__, Kernel.materialize
    known_launch, stand_in, run, launch = listener.known_launch, listener.stand_in, listener.run, listener.launch

    def __call__(kernel: Any, *args: Any, **keywords: Any) -> Any:
        with ONE_AT_A_TIME:
            try:
                if listener.script:
                    args = kernels.bind_arguments(kernel, args, keywords)
                    return listener.call_in_script(kernel, args, lambda: call(kernel, args, {}))
                if (
                    kernel.autodiff_mode is _NONE
                    and not keywords
                    and (known := known_launch(kernel, args) or stand_in(kernel, args))
                ):
                    runtime = kernel.runtime
                    if (tape := runtime.target_tape) and not runtime.grad_replaced:
                        tape.modes.append(_NONE)  # as `Tape.insert` does without validation
                        tape.calls.append((kernel, args))
                    return run(known, args)
                return call(kernel, args, keywords)
            except KeyboardInterrupt as interrupt:
                finish_context_managers(interrupt)
                raise

    def call(kernel: Any, args: tuple, keywords: dict[str, Any]) -> Any:
        primal = kernel.autodiff_mode is _REVERSE and kernels.primal_of(kernel)
        if primal and (listener.mode or listener.differentiates(primal)):
            return listener.launch_adjoint(primal, kernels.bind_arguments(primal, args, keywords))
        return general_call(kernel, *args, **keywords)

    def compile_once(kernel: Any, key: Any = None, args: Any = None, arg_features: Any = None) -> None:
        if key in kernel.compiled_kernels or not is_watched(kernel):
            materialize(kernel, key, args, arg_features)
        else:
            listener.compile(kernel, functools.partial(run_front_end, kernel, key, args, arg_features))

    def run_front_end(kernel: Any, key: Any, *rest: Any) -> Any:
        materialize(kernel, key, *rest)
        return kernel.compiled_kernels.get(key)

    def make_pack(original: Callable[..., None], pack: Any, *args: Any, **keywords: Any) -> None:
        original(pack, *args, **keywords)
        arguments.note_sent(pack, *pack.keys)

    def set_member(original: Callable[..., None], pack: Any, name: str, value: Any) -> None:
        original(pack, name, value)
        arguments.note_sent(pack, name)

    patches.replace(Kernel, "__call__", __call__)
    patches.replace(Kernel, "materialize", compile_once)
    patches.replace(Kernel, "launch_kernel", lambda kernel, compiled, *args: launch(kernel, compiled, args))
    patches.around(ArgPack, "__init__", make_pack)
    patches.around(ArgPack, "__setitem__", set_member)


def _attach_to_memory(listener: Listener, patches: Patches) -> None:
    def fill(original: Callable[..., None], array: Any, value: Any) -> None:
        array._fill_by_kernel(value) if listener.fill_needs_launch(id(array.arr), value) else original(array, value)

    def set_gradient(original: Callable[..., None], array: Any, gradient: Any) -> None:
        listener.note_gradients()
        original(array, gradient)

    def clear(original: Callable[..., None], places: tuple) -> None:
        if not fields.catalogue().is_destroyed(places[0]):  # Taichi goes on visiting a destroyed tree
            listener.clear_gradients(places, lambda: original(places))

    def destroy(original: Callable[..., None], tree: Any) -> None:
        if not tree.destroyed and tree.prog is ti.lang.impl.get_runtime().prog:
            fields.catalogue().forget_tree(tree.id)
            listener.forget_kernels()
        original(tree)

    patches.around(ti.Ndarray, "fill", fill)
    patches.around(ti.Ndarray, "_set_grad", set_gradient)
    patches.around(_kernels, "clear_gradients", clear)
    patches.around(SNodeTree, "destroy", destroy)


def _attach_to_tapes(listener: Listener, patches: Patches) -> None:
    enter, leave = ti.ad.Tape.__enter__, ti.ad.Tape.__exit__

    def __enter__(tape: Any) -> Any:
        try:
            with ONE_AT_A_TIME:
                if _Exit.has_been_missed(open_tape := tape.runtime.target_tape):
                    listener.abandon_tape(open_tape)
                return listener.open_tape(tape, lambda: enter(tape))
        except BaseException as error:
            finish_context_managers(error)
            listener.abandon_tape(tape)
            raise

    def __exit__(tape: Any, error_type: Any, *rest: Any) -> None:
        try:
            listener.close_tape(tape, error_type is not None, lambda: leave(tape, error_type, *rest))
        except BaseException as error:
            finish_context_managers(error)
            listener.abandon_tape(tape)
            raise
        finally:
            if tape.validation:
                _restore_modes([function for function, _ in tape.calls], tape.modes)

    def close_forward(original: Callable[..., None], manager: Any, *error: Any) -> None:
        listener.close_forward_mode(manager, lambda: original(manager, *error))

    def recover(original: Callable[..., None], manager: Any) -> None:
        original(manager)
        _restore_modes(manager.calls, manager.modes)

    patches.replace(PyTaichi, "grad_replaced", _BlockFlag(listener))
    patches.replace(ti.ad.Tape, "__enter__", __enter__)
    patches.around(ti.ad.Tape, "grad", lambda grad, tape: listener.evaluate_tape(tape, lambda: grad(tape)))
    patches.replace(ti.ad.Tape, "__exit__", _Exit(__exit__))
    patches.around(ti.ad.FwdMode, "__enter__", lambda enter, fwd: listener.open_forward_mode(fwd, lambda: enter(fwd)))
    patches.around(ti.ad.FwdMode, "__exit__", close_forward)
    patches.around(ti.ad.FwdMode, "recover_kernels", recover)


def _restore_modes(called: Sequence[Any], modes: Sequence[Any]) -> None:
    """Gives kernels back their autodiff modes, last call first.

    Taichi goes from first to last, which leaves a kernel that was called twice in the changed mode.
    """
    for kernel, mode in reversed(list(zip(called, modes, strict=False))):
        kernel.autodiff_mode = mode


def is_watched(kernel: Any) -> bool:
    """Whether this is a forward kernel that we did not make."""
    return kernel.autodiff_mode in _FORWARD_MODES and not hasattr(kernel, "is_adstack_internal")


class _Exit:
    """A Tape's `__exit__`. Ctrl-C can raise before its first instruction, and later Tapes would then be inner ones.

    A `with` statement holds the bound method, so once that is gone, the statement has ended.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __get__(self, tape: Any, kind: type | None = None) -> Callable[..., None]:
        if tape is None:
            return self._function
        tape.adstack_exit = weakref.ref(method := self._function.__get__(tape))
        return method

    @staticmethod
    def has_been_missed(open_tape: Any) -> bool:
        return hasattr(open_tape, "adstack_exit") and open_tape.adstack_exit() is None


class _BlockFlag:
    """A descriptor for `runtime.grad_replaced`, which tells the listener when a block begins or ends.

    It has no `__get__`, so reading the flag, which every launch does, costs no call.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def __set__(self, runtime: Any, is_in_block: bool) -> None:
        flags, is_crossed = runtime.__dict__, False
        try:
            forward_mode.note_block(runtime, sys._getframe(1).f_code)
            if is_in_block or flags.get("grad_replaced"):
                self._listener.cross_edge_of_block(is_in_block)
            is_crossed = True
        finally:
            flags["grad_replaced"] = is_in_block and is_crossed  # Taichi never leaves a block that it failed to enter


def call_first(kernel: Any, prepare: Callable[[], None]) -> None:
    """Make a kernel and its adjoint call `prepare` before each launch, whether or not the hooks are in place."""

    class PreparedKernel(Kernel):
        def __call__(self, *args: Any, **keywords: Any) -> Any:
            prepare()
            return Kernel.__call__(self, *args, **keywords)

    kernel.__class__ = kernel.grad.__class__ = PreparedKernel


class _Calls(list):
    """Stands in for `tape.calls`.

    Read forwards it has the real calls, for Taichi's gradient check. Read backwards it has one, whose `grad` is our
    backward pass.
    """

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
