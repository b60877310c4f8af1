"""Launches Taichi's own code for a forward kernel, in less time than Taichi's general path takes over the arguments."""

from typing import Any

import taichi as ti
from taichi.lang.exception import handle_exception_from_cpp
from taichi.lang.kernel_impl import Kernel
from taichi.lang.util import cook_dtype
from taichi.types import annotations, primitive_types
from taichi.types.ndarray_type import NdarrayType

from ti_adstack.host import state
from ti_adstack.ir.types import Type

# (kernel, compiled, *args), as it is with no hooks in place.
stock_launch = Kernel.launch_kernel


def scalar_setter(type: Type) -> str:
    """The method of a launch context that takes an argument of this type."""
    return "set_arg_float" if type.is_float else "set_arg_int" if type.is_signed else "set_arg_uint"


class ForwardLauncher:
    """The first launch takes the general path, and so does any with more than plain numbers and ndarrays."""

    def __init__(self, kernel: Any, compiled: Any) -> None:
        self._kernel, self._compiled = kernel, compiled
        self._code: Any = None
        passed = [(k, a.annotation) for k, a in enumerate(kernel.arguments) if not _is_template(a.annotation)]
        self._slots = [(position, (slot,), *_passing(annotation)) for slot, (position, annotation) in enumerate(passed)]

    def __call__(self, args: tuple) -> Any:
        kernel = self._kernel
        if self._code is None:
            return self._launch_first(args)
        context = self._compiled.make_launch_context()
        for position, slot, classes, setter in self._slots:
            value: Any = args[position]
            if not isinstance(args[position], classes):
                return stock_launch(kernel, self._compiled, *args)
            if setter:
                getattr(context, setter)(slot, value)
            elif value.grad is None:
                context.set_arg_ndarray(slot, value.arr)
            else:
                context.set_arg_ndarray_with_grad(slot, value.arr, value.grad.arr)
        try:
            return kernel.runtime.prog.launch_kernel(self._code, context)
        except Exception as error:
            raise handle_exception_from_cpp(error) from None

    def _launch_first(self, args: tuple) -> Any:
        kernel, program = self._kernel, self._kernel.runtime.prog
        returned = stock_launch(kernel, self._compiled, *args)
        if kernel.return_type is None and not kernel.has_print:
            self._code = program.compile_kernel(program.config(), program.get_device_caps(), self._compiled)
        return returned


def _is_template(annotation: Any) -> bool:
    return isinstance(annotation, annotations.template)


def _passing(annotation: Any) -> tuple[tuple[type, ...], str | None]:
    if isinstance(annotation, NdarrayType):
        return (ti.ScalarNdarray, ti.VectorNdarray, ti.MatrixNdarray), None
    if id(annotation) not in primitive_types.type_ids:
        return (), None
    scalar = state.ir_type(cook_dtype(annotation))
    return (int, float) if scalar.is_float else (int,), scalar_setter(scalar)
