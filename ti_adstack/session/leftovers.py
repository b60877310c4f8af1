"""The gradient that one Tape leaves in an array which it wrote is added to by the next, and seeds nothing.

Taichi clears the gradients of fields when a Tape opens, but not those of ndarrays and tensors.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import taichi as ti

from ti_adstack.errors import BudgetError
from ti_adstack.executor.commands import nothing
from ti_adstack.executor.interrupts import run_and_clean_up
from ti_adstack.host import arrays, contents


class Written(NamedTuple):
    """An array with a gradient that a Tape writes."""

    owner: Any
    is_state: bool  # the Tape reads it first, so a gradient may be left there on purpose for an earlier stretch


class _Leftover(NamedTuple):
    gradient: weakref.ref
    is_state: bool
    seeds: set[tuple[int, ...]]  # the elements that Python has written since
    copy: Any  # of a tensor's, with its version, since writes to that are not seen
    version: int


class Leftovers(dict[Hashable, _Leftover]):
    """The gradients that Tapes have left in arrays, by key. Whatever else writes to one makes it the user's."""

    def forget(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self.pop(key, None)

    def note_element(self, key: Hashable, index: tuple[int, ...]) -> None:
        if key in self:
            self[key].seeds.add(index)

    @contextlib.contextmanager
    def set_aside(self, written: list[Written], keeps_gradients: bool) -> Iterator[None]:
        """Around a backward pass. A Tape that `keeps_gradients` carries on from those of a state."""
        self.forget([key for key, leftover in self.items() if leftover.gradient() is None])
        gradients = [(owner.grad, is_state) for owner, is_state in written if owner.grad is not None]
        try:
            with contextlib.ExitStack() as stack:
                for gradient, _ in gradients:
                    leftover = self.get(_key(gradient))
                    if leftover and leftover.gradient() is gradient and not (keeps_gradients and leftover.is_state):
                        stack.callback(_take_out(gradient, leftover))
                yield
        except BudgetError:  # after which the gradients are put back as they were
            gradients = []
            raise
        finally:
            run_and_clean_up(nothing, lambda: self._note(gradients))

    def _note(self, gradients: list[tuple[Any, bool]]) -> None:
        for gradient, is_state in gradients:
            is_ndarray = isinstance(gradient, ti.Ndarray)
            copy, version = (None, 0) if is_ndarray else (gradient.detach().clone(), gradient._version)
            self[_key(gradient)] = _Leftover(weakref.ref(gradient), is_state, set(), copy, version)


def _key(gradient: Any) -> Hashable:
    return arrays.describe(gradient, True).key


def _take_out(gradient: Any, leftover: _Leftover) -> Callable[[], Any]:
    """Gives what adds it back."""
    if leftover.copy is not None:
        values = gradient.detach()
        stale = values.where((values == leftover.copy) & (gradient._version == leftover.version), 0)
        values.masked_fill_(stale != 0, 0)
        return lambda: values.add_(stale)
    seeds = {index: gradient.arr.read_float(index) for index in leftover.seeds}
    for index in seeds:
        gradient.arr.write_float(index, 0.0)
    add_back = contents.take_out(gradient)
    for index, seed in seeds.items():
        gradient.arr.write_float(index, seed)
    return add_back
