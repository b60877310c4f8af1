"""Makes Taichi's front end inline real functions, whose bodies would otherwise be compiled out of our sight."""

from collections.abc import Callable
from typing import Any

from taichi._lib import core
from taichi.lang import kernel_impl, ops
from taichi.lang.exception import TaichiSyntaxError
from taichi.lang.matrix import MatrixType
from taichi.types import primitive_types

from ti_adstack.host.patches import Patches


class Inliner:
    def __init__(self) -> None:
        self._open: list[Any] = []

    def attach(self, patches: Patches) -> None:
        patches.around(kernel_impl.Func, "__call__", self._call)
        patches.around(core.ASTBuilder, "begin_frontend_range_for", self._range_for)

    def _range_for(self, begin: Callable[..., Any], builder: Any, *args: Any) -> Any:
        if self._open:
            builder.strictly_serialize()  # as every loop of a real function is, wherever the call stands
        return begin(builder, *args)

    def _call(self, call: Callable[..., Any], function: Any, *args: Any, **keywords: Any) -> Any:
        if function in self._open:
            raise TaichiSyntaxError("A recursive function cannot be inlined.")
        if not function.is_real_function:
            return call(function, *args, **keywords)
        if any(isinstance(argument.annotation, primitive_types.RefType) for argument in function.arguments):
            raise TaichiSyntaxError("A function that takes a reference cannot be inlined.")
        # An ordinary function fails to convert a tuple of results, so that is done here.
        declared, function.return_type, function.is_real_function = function.return_type, None, False
        self._open.append(function)
        try:
            result = call(function, *args, **keywords)
        finally:
            self._open.pop()
            function.return_type, function.is_real_function = declared, True
        if not declared:
            return None
        return _converted(result, declared[0]) if len(declared) == 1 else tuple(map(_converted, result, declared))


def _converted(value: Any, declared: Any) -> Any:
    if isinstance(declared, MatrixType):
        return ops.cast(value, declared.dtype)
    return ops.cast(value, declared) if id(declared) in primitive_types.type_ids else value
