"""What a framework's side of a bridge and Taichi's side know of each other.

An operation is a pure function from arrays to arrays, with a pullback. The framework allocates every result.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

AnyArray = Any  # a tensor or a numpy array; before anything runs, whatever has a `shape`, an `ndim` and a `dtype`
Seed = Callable[[], int]  # called only if something draws


class ResultType(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    has_gradient: bool


class Needs(NamedTuple):
    """The positions of the arrays that the pullback reads."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    again: Sequence[int] = ()  # further inputs, on which the pullback depends through the outputs or what was kept


class Framework(Protocol):
    """What a bridge asks of torch or JAX about the arrays that users pass, which may be traced."""

    name: str  # of an array, for messages

    def is_array(self, value: Any) -> bool: ...

    def as_array(self, value: Any, dtype: str) -> AnyArray:
        """Converts a value to this type, in a way that gradients pass through."""

    def zeros(self, shape: Any, dtype: str | None, like: Sequence[AnyArray]) -> AnyArray | None:
        """An array of zeros. None if `shape` is not a shape."""

    def is_narrow(self, array: AnyArray) -> bool:
        """Whether it holds floats that are to be widened before a kernel computes with them."""

    def lifted(self, value: Any, dtype: str | None) -> Any:
        """A number as an array, if that spares the framework a trace for each value. `dtype` is what a kernel takes."""

    def constant(self, value: Any) -> Any:
        """A value with Python's numbers in place of the framework's.

        None for a traced array, or one with a gradient.
        """


class ArrayAccess(Protocol):
    """What an operation asks of torch or JAX about real arrays, while it runs."""

    serves_taichis_adjoint: bool

    def empty(self, shape: Sequence[int], dtype: Any) -> AnyArray: ...

    def packed(self, array: AnyArray) -> AnyArray:
        """The array in row-major order. It is a copy only if it has to be."""

    def assign(self, target: AnyArray, source: Any) -> None: ...

    def address(self, array: AnyArray) -> int: ...

    def alias(self, array: AnyArray, has_gradient: bool, gradient: AnyArray | None = None) -> AnyArray:
        """The same memory, as an argument of a kernel."""

    def on_host(self, array: AnyArray) -> np.ndarray | None:
        """The same memory, if numpy can reach it."""


class Operation(Protocol):
    """A kernel or a simulation, with all its arguments but the arrays."""

    name: str
    wanted: Sequence[bool]  # for each input, whether a gradient may be asked for
    without_gradient: Sequence[int]  # among the results

    @property
    def key(self) -> Hashable:
        """Operations with equal keys do the same."""

    @property
    def outline(self) -> str:
        """All that decides the shapes and types of the results and the gradients, apart from those of the inputs."""

    @property
    def may_draw(self) -> bool: ...

    @property
    def may_keep(self) -> bool:
        """Whether `run` may return anything for `pull`."""

    @property
    def may_need(self) -> Needs:
        """The arrays that the pullback may read, whatever the shapes and the numbers."""

    def is_by_value(self, position: int) -> bool:
        """Whether this input may be on the host, whatever the device."""

    def results(self, inputs: Sequence[AnyArray]) -> list[ResultType]: ...

    def require_gradient(self, position: int) -> None:
        """Raises if this input can have none. Where `wanted` is a guess, it is called once the truth is known."""

    def run(
        self, memory: ArrayAccess, inputs: Sequence[AnyArray], outputs: Sequence[AnyArray], seed: Seed
    ) -> tuple[Any, Needs]:
        """Fills `outputs`. What it keeps for `pull` is None, or has `nbytes`."""

    def pull(
        self,
        memory: ArrayAccess,
        kept: Any,
        inputs: Sequence[AnyArray | None],
        outputs: Sequence[AnyArray | None],
        cotangents: Sequence[AnyArray | None],
        gradients: Sequence[AnyArray | None],
        layouts: Sequence[tuple[Sequence[int], Any]],
    ) -> None:
        """Fills `gradients`, of which there is one for each wanted input. `layouts` has the inputs' shapes and types.

        Cotangents may have any strides, and None stands for zeros.
        """

    def push(
        self,
        memory: ArrayAccess,
        kept: Any,
        inputs: Sequence[AnyArray],
        tangents: Sequence[AnyArray | None],
        cotangents: Sequence[AnyArray | None] | None,
    ) -> tuple[list[np.ndarray | None], list[np.ndarray | None]]:
        """The tangent of each result; and with `cotangents`, which stay as they are, that of each gradient."""

    def require_tangent(self, position: int) -> None:
        """As `require_gradient`, for a tangent of this input or of its gradient."""


class BoundCall(NamedTuple):
    """The arguments of a call apart from its inputs, which are the arrays that the framework follows."""

    args: tuple  # with None in place of each input
    keywords: dict[str, Any]
    places: tuple[int | str, ...]  # of the inputs among them
    zeros: tuple[int, ...] = ()  # the places at which the user gave a shape

    def is_zeros(self, position: int) -> bool:
        return position < len(self.places) and self.places[position] in self.zeros


class Bridge(Protocol):
    """A kernel or a simulation, which turns the arguments of a call into an operation and its inputs."""

    name: str

    def bind(self, framework: Framework, args: tuple, keywords: dict[str, Any]) -> tuple[BoundCall, list[AnyArray]]: ...

    def operation(self, call: BoundCall, inputs: Sequence[AnyArray], wanted: tuple[bool, ...]) -> Operation: ...


def dtype_name(array: AnyArray) -> str:
    return str(array.dtype).removeprefix("torch.")


def is_float(array: AnyArray) -> bool:
    return "float" in str(array.dtype)


def spread(values: Sequence[Any] | None, positions: Sequence[int], count: int) -> list[Any]:
    """A list with the values at these positions, and None elsewhere."""
    found = dict(zip(positions, values, strict=True)) if values else {}
    return [found.get(position) for position in range(count)]
