"""Products of the Jacobian and of the Hessian with vectors, through whole simulations."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import taichi as ti

from ti_adstack.compile.derived import Home
from ti_adstack.derivatives.operands import require_function
from ti_adstack.errors import OptionError, calling_line
from ti_adstack.executor.commands import Command, nothing
from ti_adstack.executor.interrupts import run_and_clean_up
from ti_adstack.host import arrays, fields, kernels, state, twins
from ti_adstack.host.elements import Element
from ti_adstack.host.stores import HostStore
from ti_adstack.ir.nodes import Buffer
from ti_adstack.launch.launch import Launch
from ti_adstack.passes.analysis import boxes
from ti_adstack.session.dispatch import dispatcher
from ti_adstack.session.modes.tangents import TangentMode


def hvp(
    function: Callable[..., Any], *args: Any, loss: Any, inputs: Sequence[Any], vectors: Sequence[Any]
) -> list[Any]:
    """The Hessian of `loss` in the `inputs`, times `vectors`: a numpy array for each input, like its `to_numpy()`.

    `function(*args)` is what would stand inside `with ti.ad.Tape(loss):`. Fields and gradients are left as they were.
    """
    require_function(function)
    with along(inputs, vectors) as motion:
        motion.meet(loss, "loss")
        with ti.ad.Tape(loss, clear_gradients=False):
            function(*args)
        return [motion.tangent_of_gradient(memory) for memory in inputs]


def jvp(
    function: Callable[..., Any], *args: Any, outputs: Sequence[Any], inputs: Sequence[Any], vectors: Sequence[Any]
) -> list[Any]:
    """The Jacobian of the `outputs` in the `inputs`, times `vectors`. Fields are left as they were."""
    require_function(function)
    with along(inputs, vectors, with_gradients=False) as motion:
        function(*args)
        return [motion.tangent(memory) for memory in outputs]


@contextlib.contextmanager
def along(inputs: Sequence[Any], vectors: Sequence[Any], with_gradients: bool = True) -> Iterator["Motion"]:
    """Forward mode, in which the inputs move along the vectors. All that the block changes is put back at its end.

    With `with_gradients`, every gradient starts at zero, and a Tape or `kernel.grad()` in the block gives it a tangent.
    """
    if not all(isinstance(x, (list, tuple)) for x in (inputs, vectors)) or len(inputs) != len(vectors) or not inputs:
        raise OptionError("`inputs` and `vectors` must be lists, with a vector for each input.", calling_line())
    if len(set(map(id, inputs))) < len(inputs):
        raise OptionError("an input is given twice.", calling_line(), "Give it once, with the sum of its vectors.")
    motion = Motion(with_gradients)
    try:
        with dispatcher.with_tangents(motion) as motion.mode:
            for position, (memory, vector) in enumerate(zip(inputs, vectors, strict=True)):
                motion.set_tangent(memory, vector, f"input {position}")
            yield motion
    finally:
        run_and_clean_up(nothing, motion.put_back)


class Motion:
    """The keeper of an `along` block.

    It saves each field and array, and clears its tangents, when it first meets them.
    """

    mode: TangentMode

    def __init__(self, with_gradients: bool) -> None:
        self._with_gradients = with_gradients
        self._met: set[HostStore] = set()
        self._saved: set[Hashable] = set()
        self._cleared: set[Hashable] = set()
        self._models: set[Hashable] = set()
        self._undo: list[Command] = []
        self._held: list[Any] = []  # since stores hold ndarrays weakly

    # For callers

    def meet(self, memory: Any, title: str) -> list[HostStore]:
        """Saves a field, an ndarray or a tensor that may be written, and returns its stores.

        It must have a gradient.
        """
        stores = self._stores(memory, title)
        for store in stores:
            self._meet(store, is_written=True)
        return stores

    def set_tangent(self, memory: Any, vector: Any, title: str) -> None:
        if isinstance(memory, ti.StructField):
            if not isinstance(vector, dict) or set(vector) != set(_moving_members(memory)):
                fix = f"Give a dict with the keys {_moving_members(memory)}."
                raise OptionError(f"the vector of {title} must have an array for each member.", calling_line(), fix)
            for key, part in vector.items():
                self.set_tangent(memory.get_member_field(key), part, f"{title}.{key}")
            return
        stores, shape = self._stores(memory, title), _shape(memory)
        values = np.asarray(vector.detach().cpu() if hasattr(vector, "detach") else vector)
        if values.shape != shape or values.dtype.kind not in "fiub":
            reason = (
                f"the vector of {title} must hold real numbers in the shape {shape}, and has the shape {values.shape}."
            )
            raise OptionError(reason, calling_line(), "Shape it like the input's to_numpy().")
        parts = values.reshape(*boxes.extents(stores[0].whole), len(stores))
        for component, store in enumerate(stores):
            self._meet(store, is_written=False)
            twins.write_all(self._tangent(store), parts[..., component])

    def seed(self, memory: Any, values: np.ndarray) -> None:
        """Sets the gradient of an output, for a Tape in the block. Of a sparse field, only in the active cells."""
        stores = self._stores(memory, "an output")
        parts = np.reshape(values, (*boxes.extents(stores[0].whole), len(stores)))
        for component, store in enumerate(stores):
            self._meet(store, is_written=False)
            gradient = self.mode.stores.gradient_of(store)
            assert gradient
            if gradient.is_sparse:
                with kernels.unobserved():
                    gradient.buffer.handle.field.from_numpy(parts[..., component].astype(store.buffer.type.numpy))
            else:
                is_spared = self.mode.scratch(gradient.buffer).layer
                twins.write_all(self.mode.twins_of(gradient)[-1] if is_spared else gradient, parts[..., component])

    def tangent(self, memory: Any) -> Any:
        return self._read(memory, self._tangent)

    def tangent_of_gradient(self, memory: Any) -> Any:
        return self._read(memory, lambda store: self._tangent(self.mode.stores.gradient_of(store)))

    def put_back(self) -> None:
        with kernels.unobserved():
            while self._undo:
                self._undo[-1]()
                self._undo.pop()

    # For the mode

    def before_launch(self, launch: Launch) -> None:
        model = launch.case.model
        if model in self._models:
            return
        if not launch.arrays:
            self._models.add(model)
        for buffer in model.touched:
            source, layer = self.mode.views.homes.get(buffer) or Home(buffer)
            array = launch.array_of(source)
            # A numpy array may not outlive the launch.
            if buffer.is_users and not (array and isinstance(array.owner, np.ndarray)):
                store = self.mode.stores.of(source, array)
                self._meet(store, buffer in model.written and layer is None)
                if not launch.instance.is_derived and buffer in model.written:
                    self._save_gradient(store)

    def before_write(self, element: Element) -> None:
        memory = element.memory
        store = self.mode.stores.of(memory) if isinstance(memory, Buffer) else self._array_store(memory, "array")
        self._meet(store, is_written=True)
        self._save_gradient(store)

    # Memory

    def _meet(self, store: HostStore, is_written: bool) -> None:
        movers = self.mode.movers
        if store not in self._met:
            self._met.add(store)
            self._held.append(store.array and store.array.owner)
            for twin in self.mode.twins_of(store):
                if movers.unit(twin) not in self._cleared:
                    self._cleared.add(movers.unit(twin))
                    movers.clear_unit(twin)
            if self._with_gradients and store.buffer.grad:
                self._meet_gradient(store)
        if is_written and movers.unit(store) not in self._saved:
            self._saved.add(movers.unit(store))
            if structure := store.buffer.structure:
                self._meet(self.mode.stores.of(structure), is_written=True)
            self._undo.append(movers.save(store))

    def _meet_gradient(self, store: HostStore) -> None:
        owner: Any = store.array and store.array.owner
        if getattr(owner, "requires_grad", False) and owner.grad is None:
            self._undo.append(functools.partial(setattr, owner, "grad", None))
        if (gradient := self.mode.stores.gradient_of(store)) and gradient not in self._met:
            is_used = self.mode.scratch(gradient.buffer).layer is None
            self._meet(gradient, is_written=is_used)
            if is_used:
                self.mode.movers.clear(gradient)

    def _save_gradient(self, store: HostStore) -> None:
        """Saves the user's own gradient, which a Tape cuts where Python writes."""
        if self._with_gradients and (gradient := self.mode.stores.gradient_of(store)):
            self._meet(gradient, is_written=True)

    def _tangent(self, store: HostStore | None) -> HostStore:
        tangent = store and self.mode.tangent_store(store)
        assert tangent
        return tangent

    def _read(self, memory: Any, twin_of: Callable[[HostStore], HostStore]) -> Any:
        if isinstance(memory, ti.StructField):
            return {key: self._read(memory.get_member_field(key), twin_of) for key in _moving_members(memory)}
        stores = self._stores(memory, "an output")
        for store in stores:
            self._meet(store, is_written=False)
        return np.stack([twin_of(store).contents() for store in stores], axis=-1).reshape(_shape(memory))

    def _stores(self, memory: Any, title: str) -> list[HostStore]:
        if isinstance(memory, HostStore):
            return [self.mode.stores.of(memory.buffer, memory.array)]
        if isinstance(memory, ti.Field) and not isinstance(memory, ti.StructField):
            state.runtime().materialize()
            if all(buffer.grad for buffer in fields.buffers_of(memory)):
                return [self.mode.stores.of(buffer) for buffer in fields.buffers_of(memory)]
        elif getattr(memory, "requires_grad", False) or (isinstance(memory, ti.Ndarray) and memory.grad is not None):
            return [self._array_store(memory, title)]
        fix = "Pass a field or an ndarray with needs_grad=True, or a tensor with requires_grad=True."
        raise OptionError(f"{title} has no gradient.", calling_line(), fix)

    def _array_store(self, memory: Any, title: str) -> HostStore:
        return self.mode.stores.of(arrays.buffer_for(memory, title), arrays.describe(memory, state.device().is_cpu))


def _shape(memory: Any) -> tuple[int, ...]:
    return boxes.extents(memory.whole) if isinstance(memory, HostStore) else arrays.numpy_shape(memory)


def _moving_members(memory: Any) -> list[str]:
    def moves(member: Any) -> bool:
        return (
            bool(_moving_members(member))
            if isinstance(member, ti.StructField)
            else bool(fields.buffers_of(member)[0].grad)
        )

    return [key for key in memory.keys if moves(memory.get_member_field(key))]
