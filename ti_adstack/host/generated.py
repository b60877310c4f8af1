"""Kernels that are defined by source text, and what that text may call beyond Taichi's public names."""

import contextlib
import functools
import itertools
import linecache
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import taichi as ti
from taichi import _funcs
from taichi._lib import core
from taichi.lang import impl
from taichi.lang.ast.ast_transformer_utils import ASTTransformerContext

from ti_adstack.host import kernels, state
from ti_adstack.host.launching import scalar_setter
from ti_adstack.ir.types import F16, Type

svd3 = _funcs._svd3d

_serial_numbers = itertools.count()


def macro(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `ti.func` for straight-line code, without the cost of parsing the function again at every call."""

    @functools.wraps(function)
    def expand(*operands: Any) -> Any:
        return function(*map(variable, operands))

    return _callable_in_kernels(expand)


def _callable_in_kernels(function: Any) -> Callable[..., Any]:
    function._is_taichi_function = False  # Taichi warns of any function that lacks the attribute
    return function


def variable(value: Any) -> Any:
    """An expression is a lazy tree, which Taichi would otherwise evaluate at each use."""
    return impl.expr_init(value)


def type_of(value: Any) -> Type:
    return state.ir_type(value.ptr.get_rvalue_type())


@_callable_in_kernels
def hidden_zero() -> Any:
    """Some thread of a warp is always active, but no compiler knows that. On the CPU, Taichi's mask is empty."""
    mask = impl.call_internal("cuda_active_mask", with_runtime_context=False)
    return ti.cast(mask == 0 if state.config().arch == ti.cuda else mask, ti.i32)


@_callable_in_kernels
def formatted(value: Any, specification: str) -> list[Any]:
    """What an f-string hands to `print`."""
    return ["__ti_fmt_value__", value, specification]


class Parameter(NamedTuple):
    """A scalar, or an array if it has a rank. The rank leaves out the axes of a vector or matrix element."""

    name: str
    type: Type
    rank: int | None = None
    element_shape: tuple[int, ...] = ()

    def __str__(self) -> str:
        dtype = f"ti.{self.type}"
        if self.element_shape:
            kind = "vector" if len(self.element_shape) == 1 else "matrix"
            dtype = f"ti.types.{kind}({', '.join(map(str, self.element_shape))}, {dtype})"
        if self.rank is None:
            return f"{self.name}: {dtype}"
        return f"{self.name}: ti.types.ndarray({dtype}, ndim={self.rank}, needs_grad=False)"

    @property
    def example(self) -> Any:
        return 0 if self.rank is None else np.zeros((1,) * self.rank + self.element_shape, self.type.numpy)


class KernelSource(NamedTuple):
    """Bare literals in the body are f32 and i32, whatever `ti.init` was told."""

    name: str
    parameters: Sequence[Parameter]
    body: Sequence[str]
    namespace: Mapping[str, Any]

    @property
    def heading(self) -> list[str]:
        return ["@ti.kernel", f"def {self.name}(", *(f"    {parameter}," for parameter in self.parameters), "):"]

    def __str__(self) -> str:
        return "\n".join([*self.heading, *self.body, ""])


class GeneratedKernel:
    """Compiled when it is made, once for every kind of array. It lasts as long as Taichi's current program."""

    def __init__(self, source: KernelSource, settings: Mapping[str, Any]) -> None:
        # Not its program: one that outlives ti.reset frees memory of the next when it is collected.
        self._runtime = state.runtime()
        self._parameters = source.parameters
        self._first_settings: Mapping[str, Any] | None = settings
        kernel = kernels.new_kernel(self._define(source))
        with state.configured(**settings), _plain_front_end():
            self._kernel = kernel.compiled_kernels[kernel.ensure_compiled(*(p.example for p in source.parameters))]
            program = self._runtime.prog
            self._code = program.compile_kernel(state.config(), program.get_device_caps(), self._kernel)
        self._prints, self._is_cuda = kernel.has_print, state.config().arch == ti.cuda
        slots = [((slot,), parameter) for slot, parameter in enumerate(source.parameters)]
        self._slots = [(slot, p.rank, scalar_setter(p.type)) for slot, p in slots]

    def __call__(self, arguments: Sequence[Any]) -> None:
        """Taichi's own launch refuses more than 64 arguments, and takes several times as long over each."""
        context = self._kernel.make_launch_context()
        staged: list[tuple[Any, Any]] = []
        for (slot, rank, setter), argument in zip(self._slots, arguments, strict=True):
            if rank is None:
                getattr(context, setter)(slot, argument)
            elif isinstance(argument, ti.Ndarray):
                context.set_arg_ndarray(slot, argument.arr)
            else:
                address = self._address(argument, staged)
                context.set_arg_external_array_with_shape(slot, address, argument.nbytes, argument.shape[:rank], 0)
        if self._first_settings is None:
            self._runtime.prog.launch_kernel(self._code, context)
        else:
            # CUDA's machine code is made only now, by the configuration of this moment.
            with state.configured(**self._first_settings):
                self._runtime.prog.launch_kernel(self._code, context)
            self._first_settings = None
        if self._prints:
            ti.sync()
        for tensor, copy in staged:
            if isinstance(tensor, np.ndarray):
                np.copyto(tensor, copy)
            else:
                tensor.detach().copy_(copy)

    def fits_graph(self, arguments: Sequence[Any]) -> bool:
        """A graph takes only ndarrays, and numbers other than f16."""
        return not self._prints and all(
            parameter.type is not F16 if parameter.rank is None else isinstance(argument, ti.Ndarray)
            for parameter, argument in zip(self._parameters, arguments, strict=True)
        )

    def _address(self, array: Any, staged: list[tuple[Any, Any]]) -> int:
        if isinstance(array, np.ndarray):
            if array.flags.c_contiguous:
                return array.ctypes.data
            staged.append((array, np.ascontiguousarray(array)))
            return staged[-1][1].ctypes.data
        if array.device.type != "cpu" and not (array.is_cuda and self._is_cuda):
            staged.append((array, array.detach().cpu()))
            return staged[-1][1].data_ptr()
        return array.data_ptr()

    def _define(self, source: KernelSource) -> Callable[..., None]:
        """Taichi reads the body from `linecache`. Python gets none, since it cannot nest more than 20 loops."""
        file, text = f"<ti_adstack kernel {next(_serial_numbers)}>", str(source)
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        weakref.finalize(self, linecache.cache.pop, file, None)
        namespace = dict(source.namespace)
        exec(compile("\n".join(["", *source.heading[1:], "    pass"]), file, "exec"), namespace)
        return namespace[source.name]


class KernelGraph:
    """A `ti.graph` of launches with fixed arguments. Each kernel must have been launched before, for its settings."""

    def __init__(self, launches: Sequence[tuple[GeneratedKernel, Sequence[Any]]]) -> None:
        self._runtime, self._launches = state.runtime(), launches
        self._values: dict[str, Any] = {}
        self._symbols: dict[tuple, Any] = {}  # equal arguments share one, since every run converts them all
        builder = core.GraphBuilder()
        for kernel, arguments in launches:
            builder.dispatch(kernel._kernel, list(map(self._symbol, kernel._parameters, arguments)))
        self._graph = builder.compile()

    def __call__(self) -> None:
        self._graph.jit_run(self._runtime.prog.config(), self._values)

    def _symbol(self, parameter: Parameter, argument: Any) -> Any:
        _, type, rank, element_shape = parameter
        value = np.array(argument).astype(type.numpy).item() if rank is None else argument.arr
        key = (type, repr(value) if rank is None else id(value))
        if key not in self._symbols:
            name, kind = str(len(self._symbols)), core.ArgKind.SCALAR if rank is None else core.ArgKind.NDARRAY
            self._symbols[key] = core.Arg(kind, name, state.taichi_type(type), rank or 0, list(element_shape))
            self._values[name] = value
        return self._symbols[key]


@contextlib.contextmanager
def _plain_front_end() -> Iterator[None]:
    """Fixes the types of literals. Skips the underlined quotation that Taichi would typeset for every syntax node."""
    runtime = state.runtime()
    before = runtime.default_fp, runtime.default_ip, ASTTransformerContext.get_pos_info
    runtime.default_fp, runtime.default_ip = ti.f32, ti.i32
    ASTTransformerContext.get_pos_info = lambda context, node: f"{context.file}, line {node.lineno + 1}\n"
    try:
        yield
    finally:
        runtime.default_fp, runtime.default_ip, ASTTransformerContext.get_pos_info = before
