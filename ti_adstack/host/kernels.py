"""Taichi's kernel objects: making them, launching them past the hooks, and reading their arguments."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from taichi._lib import core
from taichi.lang import kernel_impl
from taichi.lang.argpack import ArgPack, ArgPackType
from taichi.lang.enums import AutodiffMode
from taichi.lang.exception import TaichiAssertionError
from taichi.lang.matrix import MatrixType
from taichi.lang.snode import SNode
from taichi.lang.struct import StructType
from taichi.lang.util import cook_dtype
from taichi.types import annotations, primitive_types
from taichi.types.ndarray_type import NdarrayType

from ti_adstack.errors import AdstackError, Location, OptionError
from ti_adstack.host import arguments, state
from ti_adstack.ir.types import Type

Getter = Callable[[tuple], Any]


class AssertionFailure(AdstackError, TaichiAssertionError):
    """A failed `assert`, or an access out of bounds, under `debug=True`."""


def new_kernel(function: Callable[..., Any], reverse: bool = False, like: Any = None) -> Any:
    """A kernel of our own: not recorded, not taped, and not kept alive by Taichi's list of kernels."""
    mode = AutodiffMode.REVERSE if reverse else AutodiffMode.NONE
    kernel = kernel_impl.Kernel(function, mode, _classkernel=like is not None and like.classkernel)
    state.runtime().kernels.pop()
    kernel.is_adstack_internal = True
    return kernel


def run_unobserved(kernel: Any, *args: Any) -> Any:
    """Launch without telling an open Tape or FwdMode."""
    if kernel.runtime is not state.runtime():
        kernel.reset()
        kernel.mapper.mapping.clear()
    return kernel.launch_kernel(compiled_for(kernel, args), *args)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides a block from the open Tape or FwdMode, which would take `to_numpy` for a launch of the user's."""
    runtime = state.runtime()
    before = runtime.target_tape, runtime.fwd_mode_manager
    runtime.target_tape = runtime.fwd_mode_manager = None
    try:
        yield
    finally:
        runtime.target_tape, runtime.fwd_mode_manager = before


def must_see_each_call() -> bool:
    """Whether Taichi does more with the calls of the moment than list them."""
    runtime = state.runtime()
    tape = runtime.target_tape
    return bool(runtime.fwd_mode_manager or (tape and (tape.validation or tape.grad_checker)))


def run_as_block(call: tuple[Any, tuple] | None, is_no_grad: bool, run: Callable[[], None]) -> None:
    """Calls `run` as the wrapper of a `grad_replaced` function would. `call` is what an open Tape is to list."""
    runtime = state.runtime()
    runtime.grad_replaced, runtime.adstack_no_grad = True, is_no_grad
    try:
        if call:
            runtime.target_tape.insert(*call)
        run()
    finally:
        runtime.grad_replaced = False


def is_argument_pack(value: Any) -> bool:
    return isinstance(value, ArgPack)


def identity_of_node(value: Any) -> tuple | None:
    """A lasting key for an SNode or an expression, which Taichi wraps anew each time that it hands one out."""
    if isinstance(value, SNode):
        return SNode, value.ptr.id
    return (core.Expr, value.get_underlying_ptr_address()) if isinstance(value, core.Expr) else None


def unwrap(kernel: Any) -> tuple[Any, tuple]:
    """The forward kernel behind what a user calls, and the arguments that are bound to it already."""
    primal = getattr(kernel, "_primal", None)
    if not isinstance(primal, kernel_impl.Kernel):
        raise OptionError(
            f"{kernel!r} is not a Taichi kernel.", fix="Pass a function that is decorated with @ti.kernel."
        )
    is_bound = isinstance(kernel, kernel_impl._BoundedDifferentiableMethod) and not kernel._is_staticmethod
    return primal, (kernel._kernel_owner,) if is_bound else ()


def unwrap_function(function: Any) -> Any:
    inner = getattr(function, "func", None)
    if not isinstance(inner, kernel_impl.Func) or inner.is_real_function:
        raise OptionError(
            f"{function!r} is not a Taichi function.", fix="Pass a function that is decorated with @ti.func."
        )
    return inner


def is_kernel(candidate: Any) -> bool:
    return isinstance(candidate, kernel_impl.Kernel)


def primal_of(adjoint: Any) -> Any:
    if not hasattr(adjoint, "adstack_primal"):
        adjoint.adstack_primal = next(kernel for kernel in reversed(state.runtime().kernels) if kernel.grad is adjoint)
    return adjoint.adstack_primal


def compiled_for(kernel: Any, args: tuple) -> Any:
    """What Taichi's front end makes of a kernel, for the templates and array types among `args`."""
    return kernel.compiled_kernels[kernel.ensure_compiled(*args)]


def compiled_check(kernel: Any, args: tuple) -> Callable[[], bool]:
    """Tells later whether Taichi still has what it made for these arguments. It drops that when a tree is destroyed."""
    key = kernel.ensure_compiled(*args)
    compiled = kernel.compiled_kernels[key]
    return lambda: kernel.compiled_kernels.get(key) is compiled


def check_arguments(kernel: Any, args: tuple) -> None:
    """Raises Taichi's error for an array whose type, rank or elements are not as declared."""
    kernel.mapper.extract(args)


def numbers_of(annotation: Any) -> tuple[tuple[int, ...], Any] | None:
    """The shape and the element type of a scalar, a vector or a matrix. None for any other annotation."""
    if isinstance(annotation, MatrixType):
        return tuple(annotation.get_shape()), annotation.dtype
    return ((), annotation) if id(annotation) in primitive_types.type_ids else None


def scalar_type(dtype: Any) -> Type:
    """The element type of a declared scalar, vector or matrix."""
    return state.ir_type(cook_dtype(dtype.dtype if isinstance(dtype, MatrixType) else dtype))


def takes_mutable_values(kernel: Any) -> bool:
    return any(isinstance(declared.annotation, (ArgPackType, MatrixType, StructType)) for declared in kernel.arguments)


def may_take_arrays(kernel: Any) -> bool:
    return any(isinstance(declared.annotation, (ArgPackType, NdarrayType)) for declared in kernel.arguments)


def is_taichis_own(kernel: Any) -> bool:
    return (kernel.func.__module__ or "").startswith("taichi.")


def is_validated(kernel: Any) -> bool:
    return kernel.autodiff_mode is AutodiffMode.VALIDATION


def location_of(kernel: Any) -> Location:
    return Location(kernel.func.__code__.co_filename, kernel.func.__code__.co_firstlineno)


def bind_arguments(kernel: Any, args: tuple, keywords: dict[str, Any]) -> tuple:
    if not keywords and len(args) == len(kernel.arguments):
        return args
    return tuple(kernel_impl._process_args(kernel, args, keywords))


def rebuild_return(kernel: Any, numbers: Sequence[Any]) -> Any:
    """What Taichi would hand back from a launch that returned these scalars."""
    if kernel.return_type is None:
        return None
    context = _ReturnedNumbers(iter(numbers))
    values = [kernel.construct_kernel_ret(context, type, (k,)) for k, type in enumerate(kernel.return_type)]
    return values[0] if len(values) == 1 else values


class _ReturnedNumbers:
    def __init__(self, numbers: Iterator[Any]) -> None:
        self.get_struct_ret_float = lambda _: number if isinstance(number := next(numbers), float) else float(number)
        self.get_struct_ret_int = self.get_struct_ret_uint = lambda _: int(next(numbers))


class Argument(NamedTuple):
    name: str
    annotation: Any
    get: Getter

    def member(self, position: int) -> "Argument":
        """An element of a matrix argument, or a member of a struct or an argument pack."""
        key: Any
        if isinstance(self.annotation, MatrixType):
            key = divmod(position, self.annotation.m) if self.annotation.ndim == 2 else position
            name, annotation = f"{self.name}[{position}]", self.annotation.dtype
        else:
            key, annotation = list(self.annotation.members.items())[position]
            name = f"{self.name}.{key}"
        return Argument(name, annotation, functools.partial(_member, self.get, key))


def _member(get: Getter, key: Any, args: tuple) -> Any:
    return arguments.member(get(args), key)


def arguments_by_slot(kernel: Any) -> dict[tuple[int, ...], Argument]:
    """The arguments by Taichi's numbering, which skips templates and puts arrays in argument packs last."""
    slots: dict[tuple[int, ...], Argument] = {}
    deferred: list[Argument] = []

    def place(slot: tuple[int, ...], argument: Argument) -> None:
        slots[slot] = argument
        if isinstance(argument.annotation, ArgPackType):
            members = [argument.member(k) for k in range(len(argument.annotation.members))]
            count = 0
            for member in members:
                if _is_passed_by_value(member.annotation):
                    place((*slot, count), member)
                    count += 1
                else:
                    deferred.append(member)

    passed = [(k, a) for k, a in enumerate(kernel.arguments) if not isinstance(a.annotation, annotations.template)]
    for slot, (position, argument) in enumerate(passed):
        place((slot,), Argument(argument.name, argument.annotation, operator.itemgetter(position)))
    slots.update({(len(passed) + k,): argument for k, argument in enumerate(deferred)})
    return slots


def _is_passed_by_value(annotation: Any) -> bool:
    return isinstance(annotation, (ArgPackType, MatrixType, StructType)) or id(annotation) in primitive_types.type_ids
