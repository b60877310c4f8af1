"""What one run of a frozen function did, written down so that it can be compared and done again."""

import numbers
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import taichi as ti

from ti_adstack.errors import FreezeError, Location, calling_line
from ti_adstack.host import arguments, forward_mode, kernels
from ti_adstack.launch.launch import Launch
from ti_adstack.session.variables import Variables, base_of


class CallAction(NamedTuple):
    kernel: Any
    args: tuple
    launch: Launch | None  # None if only Taichi's general path can make it


class WriteAction(NamedTuple):
    again: Callable[[], None]


class BlockAction(NamedTuple):
    call: tuple[Any, tuple] | None  # as the open Tape has it
    actions: list
    is_no_grad: bool


class TapeAction(NamedTuple):
    loss: Any
    clear_gradients: bool
    actions: list


Action = CallAction | WriteAction | BlockAction | TapeAction


class _Same:
    """Equal to another that holds the very same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def argument_key(value: Any) -> Hashable:
    """Numbers, and what is made of them, go by value. Fields, arrays and all else go by identity."""
    if isinstance(value, (numbers.Number, np.generic)):
        return type(value).__name__, repr(value)
    if value is None or isinstance(value, (str, bytes, range)):
        return value
    if isinstance(value, (tuple, list)):
        return tuple(map(argument_key, value))
    if isinstance(value, dict):
        return argument_key(list(value.items()))
    if isinstance(value, ti.Struct) or kernels.is_argument_pack(value):
        return argument_key(list(value.items))
    if isinstance(value, ti.Matrix):
        return argument_key(value.to_list())
    return kernels.identity_of_node(value) or _Same(value)


class Script:
    """The actions of one run of a frozen function, in order."""

    def __init__(self, name: str, earlier: "Script | None", variables: Variables) -> None:
        """It raises at the first thing that it sees done otherwise than in the `earlier` run."""
        self.name, self._earlier, self._variables = name, earlier, variables
        self.actions: list[Action] = []
        self.has_met_other_thread = False  # which may have launched on the function's behalf
        self._open: list[list[Action]] = [self.actions]
        self._marks: list[tuple[Hashable, Location | None]] = []
        # Python changes numpy arrays and tensors unseen, so each is compared with what the last launch left in it.
        self._arrays: dict[int, Any] = dict(earlier._arrays) if earlier else {}
        self._contents = {key: _contents(array) for key, array in self._arrays.items()}

    def call(
        self, kernel: Any, args: tuple, writes_arrays: Callable[[], bool], run: Callable[[], Launch | None]
    ) -> None:
        """`run` makes the call, and gives its launch if that can be run again with no help from Taichi."""
        name = kernel.func.__name__
        if kernel.return_type is not None:
            self.refuse_read(f"takes the value that `{name}` returns")
        keys = [
            self._array_key(arg, writes_arrays()) if isinstance(arg, np.ndarray) else argument_key(arg) for arg in args
        ]
        self._mark((kernel, *keys), f"this launch of `{name}`")
        arrays = {id(arg): arg for arg in args if isinstance(arg, np.ndarray) or hasattr(arg, "data_ptr")}
        self._arrays |= arrays
        self._require_unchanged(arrays)
        self._open[-1].append(CallAction(kernel, tuple(map(arguments.as_it_is_now, args)), run()))
        self._contents |= {key: _contents(array) for key, array in arrays.items()}

    def note_write(self, again: Callable[[], None], memory: Hashable, index: tuple[int, ...], value: Any) -> None:
        self._mark((memory, index, argument_key(value)), "this write")
        self._open[-1].append(WriteAction(again))

    def note_edge_of_block(self, is_entering: bool, tape: Any) -> None:
        self._mark(is_entering, "this block")
        if is_entering:
            self._open.append([])
            self._is_no_grad = forward_mode.opens_no_grad()
        elif len(self._open) > 1:
            call = tape.calls[-1] if tape else None
            self._mark(call and (call[0], argument_key(call[1])), "this block")
            actions = self._open.pop()
            self._open[-1].append(BlockAction(call, actions, self._is_no_grad))

    def open_tape(self, tape: Any) -> None:
        if tape.grad_checker or tape.validation:
            self.refuse("opens a Tape that checks its gradients")
        self._mark((_Same(tape.loss), tape.clear_gradients), "this Tape")
        self._open.append([])

    def close_tape(self, tape: Any) -> None:
        if not tape.eval_on_exit:
            self.refuse("opens a Tape whose gradient is put off")
        actions = self._open.pop()
        self._open[-1].append(TapeAction(tape.loss, tape.clear_gradients, actions))

    def finish(self, result: Any) -> None:
        self._require_unchanged(self._arrays)
        self._mark(("result", argument_key(result)), "what it returns, or the place where it ends,")
        self._earlier = None
        self._variables.settle(list(self._arrays.values()))

    def refuse_read(self, what: str) -> NoReturn:
        self.refuse(f"{what} here, and a replay has no Python to give the value to")

    def refuse(self, what: str) -> NoReturn:
        raise FreezeError(
            f"the frozen function `{self.name}` {what}.", calling_line(), "Move this out of the function."
        )

    def _array_key(self, array: np.ndarray, may_be_written: bool) -> Hashable:
        """One that the function makes anew, from variables that are watched, is as good as the last one like it."""
        is_new = self._variables.is_complete and not self._variables.reaches(base_of(array))
        is_constant = is_new and not (may_be_written or self._variables.reaches(array))
        return array.shape, array.strides, array.dtype, _contents(array) if is_constant else (array.ctypes.data,)

    def _mark(self, key: Hashable, what: str) -> None:
        position, where = len(self._marks), calling_line()
        self._marks.append((key, where))
        marks = self._earlier._marks if self._earlier else None
        if marks is not None and (position >= len(marks) or marks[position][0] != key):
            before = f" At this point, the first call was at {marks[position][1]}." if position < len(marks) else ""
            raise FreezeError(
                f"the frozen function `{self.name}` was called with the same arguments as before, and yet {what} "
                f"differs from the first call.{before}",
                where,
                "Pass what changes as an argument, or keep it in a field. "
                "Create arrays that kernels write outside the function.",
            )

    def _require_unchanged(self, arrays: dict[int, Any]) -> None:
        if any(key in self._contents and self._contents[key] != _contents(array) for key, array in arrays.items()):
            self.refuse("has changed a numpy array or a tensor from Python, which a replay would not do")


def _contents(array: Any) -> int:
    return hash((array if isinstance(array, np.ndarray) else array.detach().cpu().numpy()).tobytes())
