"""A function that launches kernels on fields as a bridge, and one call of it as an operation."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ti_adstack.errors import OptionError, UnsupportedError, calling_line
from ti_adstack.host import arguments, state
from ti_adstack.interop import tangents as forward_mode
from ti_adstack.interop.operations import (
    AnyArray,
    ArrayAccess,
    BoundCall,
    Framework,
    Needs,
    ResultType,
    Seed,
    dtype_name,
    is_float,
    spread,
)
from ti_adstack.interop.ports import Port, require_port
from ti_adstack.session.dispatch import dispatcher
from ti_adstack.session.pullbacks import Pullback, Pullbacks, other_results
from ti_adstack.session.sandbox import require_nothing_open, unwatched
from ti_adstack.session.scripts import argument_key


class _Resolved(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    pullbacks: Pullbacks


class BridgedSimulation:
    """The `Bridge` of a simulation."""

    def __init__(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> None:
        if not callable(function):
            raise OptionError(f"{function!r} is not a function.", calling_line(), "Pass `simulate`, with no call.")
        self.function, self.name = function, getattr(function, "__name__", None) or type(function).__name__
        self.inputs, self.outputs = _listed(inputs), _listed(outputs)
        if not self.outputs:
            raise OptionError(f"`{self.name}` has no outputs.", calling_line(), "Name its results in `outputs=[...]`.")
        self._runtime = state.runtime()
        self._resolved: _Resolved | None = None

    def resolved(self) -> _Resolved:
        if self._runtime is not state.runtime():
            reason = f"ti.init or ti.reset was called after the fields of `{self.name}` were made."
            raise OptionError(reason, calling_line(), "Make the fields, and then the function, again.")
        dispatcher.attach()
        if self._resolved is None or not self._resolved.pullbacks.sandbox.is_current:
            state.runtime().materialize()
            inputs, outputs = list(map(Port, self.inputs)), list(map(Port, self.outputs))
            stores = [[store for port in ports for store in port.stores] for ports in (inputs, outputs)]
            if any(len(set(listed)) < len(listed) for listed in stores):
                reason = f"a field is listed twice among the inputs, or among the outputs, of `{self.name}`."
                raise OptionError(reason, calling_line(), "List each field once.")
            if any(store.is_destroyed for listed in stores for store in listed):
                raise OptionError(
                    f"`{self.name}` has an input or output whose SNode tree was destroyed.", calling_line()
                )
            self._resolved = _Resolved(inputs, outputs, Pullbacks(self.name, *stores))
        return self._resolved

    def bind(self, framework: Framework, args: tuple, keywords: dict[str, Any]) -> tuple[BoundCall, list[AnyArray]]:
        ports = self.resolved().inputs
        if len(args) < len(ports):
            reason = f"`{self.name}` has {len(ports)} inputs, and got {len(args)} arguments."
            raise OptionError(reason, calling_line(), "Pass an array for each input, then the function's arguments.")
        inputs = [self._input(framework, n, port, args[n]) for n, port in enumerate(ports)]
        own: dict[Any, Any] = {**dict(enumerate(args[len(ports) :])), **keywords}
        own = {place: framework.lifted(value, None) for place, value in own.items()}
        places = tuple(place for place, value in own.items() if framework.is_array(value))
        inputs += [own[place] for place in places]
        own = {k: None if k in places else framework.constant(arguments.as_it_is_now(v)) for k, v in own.items()}
        return BoundCall(*_split(own), places), inputs

    def operation(self, call: BoundCall, inputs: Sequence[AnyArray], wanted: tuple[bool, ...]) -> "SimulationOperation":
        return SimulationOperation(self, call, wanted)

    def _input(self, framework: Framework, position: int, port: Port, value: Any) -> AnyArray:
        shape, dtype, _ = port.result
        if not (framework.is_array(value) or isinstance(value, (int, float, list, np.ndarray, np.number))):
            problem = f"must be a {framework.name}, and is a {type(value).__name__}"
        elif framework.is_array(value) and is_float(value) and "float" not in dtype:
            problem = f"holds {dtype}, and got {dtype_name(value)}"
        elif tuple((array := framework.as_array(value, dtype)).shape) != shape:
            problem = f"has the shape {shape}, and got {tuple(array.shape)}"
        else:
            return array
        fix = "Pass an array with the shape of the field's `to_numpy()`."
        raise OptionError(f"input {position} of `{self.name}` {problem}.", calling_line(), fix)


def _listed(owners: Any) -> list[Any]:
    listed = list(owners) if isinstance(owners, (list, tuple)) else [] if owners is None else [owners]
    for owner in listed:
        require_port(owner)
    return listed


def _split(arguments: dict[Any, Any]) -> tuple[tuple, dict[str, Any]]:
    args = tuple(value for place, value in arguments.items() if isinstance(place, int))
    return args, {place: value for place, value in arguments.items() if isinstance(place, str)}


class _Kept(NamedTuple):
    pullback: Pullback
    resolved: _Resolved

    @property
    def nbytes(self) -> int:
        return self.pullback.nbytes


class SimulationOperation:
    """The `Operation` of a simulation."""

    may_draw = True
    without_gradient: Sequence[int]

    def __init__(self, bridge: BridgedSimulation, call: BoundCall, wanted: Sequence[bool]) -> None:
        self._bridge, self._call, self.name, self.wanted = bridge, call, bridge.name, wanted
        self.may_keep, self.may_need = any(wanted), Needs((), (), range(len(bridge.inputs)))
        self._results = [port.result for port in bridge.resolved().outputs]
        self.without_gradient = [m for m, result in enumerate(self._results) if not result.has_gradient]

    @property
    def key(self) -> Hashable:
        call = self._call
        return self._bridge, argument_key(call.args), argument_key(call.keywords), call.places, self.wanted

    @property
    def outline(self) -> str:
        return repr(([tuple(result) for result in self._results], self.wanted))

    def is_by_value(self, position: int) -> bool:
        return position >= len(self._bridge.inputs)

    def results(self, inputs: Sequence[AnyArray]) -> list[ResultType]:
        return self._results

    def require_gradient(self, position: int) -> None:
        resolved, name = self._bridge.resolved(), self.name
        if position >= len(resolved.inputs):
            reason = f"an array among the own arguments of `{name}` needs a gradient, which only inputs get."
            raise UnsupportedError(reason, calling_line(), "Give it a field in `inputs`, or cut its gradient.")
        if not resolved.inputs[position].gradient or not any(port.gradient for port in resolved.outputs):
            where = "its outputs have" if resolved.inputs[position].gradient else "its field has"
            reason = f"input {position} of `{name}` needs a gradient, and {where} none."
            raise OptionError(reason, calling_line(), "Create the fields with needs_grad=True.")

    def run(
        self, memory: ArrayAccess, inputs: Sequence[AnyArray], outputs: Sequence[AnyArray], seed: Seed
    ) -> tuple[Any, Needs]:
        require_nothing_open(self.name)
        call, resolved = self._call, self._bridge.resolved()
        own: dict[Any, Any] = {**dict(enumerate(call.args)), **call.keywords}
        for place, array in zip(call.places, inputs[len(resolved.inputs) :], strict=True):
            own[place] = _private_copy(memory, array) if array.ndim else array.tolist()
        args, keywords = _split(own)
        function, kept = functools.partial(self._bridge.function, *args, **keywords), None
        for port, array in zip(resolved.inputs, inputs, strict=False):
            port.write(memory, array)
        if self.may_keep:
            kept = _Kept(resolved.pullbacks.vjp(function, seed), resolved)
        else:
            with resolved.pullbacks.sandbox.entered(seed):
                function()
        for port, array in zip(resolved.outputs, outputs, strict=True):
            port.read(memory, array)
        return kept, self.may_need

    def pull(
        self,
        memory: ArrayAccess,
        kept: _Kept,
        inputs: Sequence[AnyArray | None],
        outputs: Sequence[AnyArray | None],
        cotangents: Sequence[AnyArray | None],
        gradients: Sequence[AnyArray | None],
        layouts: Sequence[tuple[Sequence[int], Any]],
    ) -> None:
        resolved = kept.resolved

        def take() -> None:
            for port, gradient in zip(resolved.inputs, gradients, strict=False):
                if port.gradient and gradient is not None:
                    port.gradient.read(memory, gradient)

        for n, gradient in enumerate(gradients):
            if gradient is not None and not (n < len(resolved.inputs) and resolved.inputs[n].gradient):
                memory.assign(gradient, 0)  # `require_gradient` is there for those that are asked for
        give = functools.partial(_give, memory, resolved.outputs, cotangents)
        kept.pullback(give, take, functools.partial(_comparison, resolved.outputs))

    def require_tangent(self, position: int) -> None:
        self.require_gradient(position)

    def push(
        self,
        memory: ArrayAccess,
        kept: _Kept,
        inputs: Sequence[AnyArray],
        tangents: Sequence[AnyArray | None],
        cotangents: Sequence[AnyArray | None] | None,
    ) -> tuple[list[np.ndarray | None], list[np.ndarray | None]]:
        ports, results = kept.resolved.inputs, kept.resolved.outputs
        moving = [n for n, port in enumerate(ports) if port.gradient]
        moved = [m for m, port in enumerate(results) if port.gradient]
        vectors = [np.zeros(ports[n].shape) if tangents[n] is None else tangents[n] for n in moving]
        seeds = cotangents and [cotangents[m] for m in moved]

        def run_again(function: Callable[[], Any]) -> None:
            function()
            if not agrees():
                raise other_results(self.name)

        with kept.pullback.rewound(functools.partial(_comparison, results)) as (function, agrees):
            sources, targets = [ports[n].owner for n in moving], [results[m].owner for m in moved]
            of_results, of_gradients = forward_mode.push(lambda: run_again(function), sources, vectors, targets, seeds)
        return spread(of_results, moved, len(results)), spread(of_gradients, moving, len(inputs))


def _give(memory: ArrayAccess, ports: Sequence[Port], cotangents: Sequence[AnyArray | None]) -> None:
    for port, cotangent in zip(ports, cotangents, strict=True):
        if port.gradient and cotangent is not None:
            port.gradient.write(memory, cotangent)


def _private_copy(memory: ArrayAccess, array: AnyArray) -> AnyArray:
    copy = memory.empty(array.shape, array.dtype)
    memory.assign(copy, array)
    return copy


def _comparison(ports: Sequence[Port]) -> Callable[[], bool]:
    """Tells later whether the ports hold what they hold now, apart from the order in which sums were added."""

    def read() -> list[np.ndarray]:
        with unwatched():
            return [port.to_numpy() for port in ports]

    def is_close(old: np.ndarray, new: np.ndarray) -> bool:
        if old.dtype.kind != "f":
            return np.array_equal(old, new)
        scale = np.abs(old[np.isfinite(old)]).max(initial=0)
        return np.allclose(old, new, rtol=0, atol=scale * np.finfo(old.dtype).eps ** 0.6, equal_nan=True)

    before = read()
    return lambda: all(map(is_close, before, read()))
