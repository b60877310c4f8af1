"""What `jax_function` returns: an operation as two callbacks, which a custom VJP joins."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from ti_adstack.errors import AdstackError, OptionError, UnsupportedError, calling_line
from ti_adstack.host import state
from ti_adstack.host.turns import ONE_AT_A_TIME
from ti_adstack.interop import functions
from ti_adstack.interop.jax_arrays import Buffers, Traced, callback
from ti_adstack.interop.operations import BoundCall, Bridge, Operation, is_float
from ti_adstack.interop.simulation import BridgedSimulation
from ti_adstack.interop.tickets import Tickets
from ti_adstack.session.dispatch import dispatcher

_MOST_COMPILED = 256
# A simulation's Tape serves a later call, with all its commands, only once it has been let go.
_MOST_PULLED_SIMULATIONS, _MOST_PULLED_KERNELS = 4, 4096
_WORD = jax.ShapeDtypeStruct((), np.uint32)


class JaxFunction(functions.BridgedFunction):
    def __init__(self, function: Any, inputs: Any = None, outputs: Any = None) -> None:
        super().__init__(function, inputs, outputs)
        is_simulation = isinstance(self.bridge, BridgedSimulation)
        self._tickets = Tickets(self.__name__, _MOST_PULLED_SIMULATIONS if is_simulation else _MOST_PULLED_KERNELS)
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *args: Any, rng: Any = None, **keywords: Any) -> Any:
        args, keywords = tuple(map(_from_numpy, args)), {name: _from_numpy(value) for name, value in keywords.items()}
        with ONE_AT_A_TIME:
            state.config()
            state.runtime().materialize()  # which Taichi does on its own thread only
            call, inputs = self.bridge.bind(Traced(), args, keywords)
            operation = self.bridge.operation(call, inputs, (False,) * len(inputs))
            layouts = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in inputs)
            traced = tuple(isinstance(array, jax.core.Tracer) and is_float(array) for array in inputs)
            may_draw, key = operation.may_draw, (operation.key, layouts, traced)
        if key not in self._compiled:
            if len(self._compiled) >= _MOST_COMPILED:
                del self._compiled[next(iter(self._compiled))]
            self._compiled[key] = jax.jit(_TracedCall(self.bridge, call, layouts, self._tickets).differentiable(traced))
        given = [None if call.is_zeros(n) else array for n, array in enumerate(inputs)]
        outputs = self._compiled[key](_seed(rng) if may_draw else None, given)
        _wait()
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _from_numpy(value: Any) -> Any:
    """Converts a numpy array to the type that JAX would give it."""
    return np.asarray(value, jax.dtypes.canonicalize_dtype(value.dtype)) if isinstance(value, np.ndarray) else value


def _wait() -> None:
    """Waits until the call has run, unless it is being compiled, since the user may change a field next.

    Under `grad` or `vmap` its results cannot be waited for, but JAX runs computations in order.
    """
    jax.block_until_ready(jax.lax.neg(0))


def _seed(rng: Any) -> tuple[Any, bool]:
    """The seed of a call, and whether it is compiled in.

    Drawing it only when the call runs would give jax.checkpoint other numbers.
    """
    if rng is None:
        seed = next(iter(dispatcher.registry.seeds.next().values()))
        return np.uint32(seed), isinstance(jax.lax.neg(0), jax.core.Tracer)
    if not isinstance(rng, jax.Array):
        raise OptionError(f"`rng` is a {type(rng).__name__}.", calling_line(), "Pass a key from jax.random.key.")
    return jax.random.bits(rng, dtype=np.uint32), False


class _TracedCall:
    """The calls with the same shapes and the same Python arguments. Inputs that were given as shapes are None."""

    def __init__(
        self, bridge: Bridge, call: BoundCall, layouts: Sequence[jax.ShapeDtypeStruct], tickets: Tickets
    ) -> None:
        self._bridge, self._call, self._layouts, self._tickets = bridge, call, layouts, tickets
        self._where = calling_line()

    def differentiable(self, traced: tuple[bool, ...]) -> Callable[..., Any]:
        """Every traced array of floats is taken to be wanted.

        With symbolic zeros a rule would be told which really are. But JAX keeps one structure of residuals for all the
        traces of a rule, so what the last trace was told would stand for the others.
        """
        guess = self._operation(traced)
        refusals = {n: refusal for n in np.flatnonzero(traced).tolist() if (refusal := _refusal(guess, n))}
        wanted = tuple(is_traced and n not in refusals for n, is_traced in enumerate(traced))
        operation = self._operation(wanted)

        def plain(seed: Any, inputs: list[Any]) -> list[Any]:
            return self._run(self._operation((False,) * len(inputs)), seed, inputs)[0]

        def forward(seed: Any, inputs: list[Any]) -> tuple[Any, Any]:
            (outputs, ticket), needs = self._run(operation, seed, inputs), operation.may_need
            return outputs, (ticket, _only(inputs, needs.inputs), _only(outputs, needs.outputs))

        def backward(residuals: tuple, cotangents: list[Any]) -> tuple:
            with_gradient = set(range(len(cotangents))).difference(operation.without_gradient)
            gradients = _only(self._layouts, np.flatnonzero(wanted).tolist())
            pull = self._first_order(callback(functools.partial(self._pull, operation), gradients))
            return None, pull((*residuals, _only(cotangents, with_gradient)))

        function = jax.custom_vjp(plain)
        # Where the residuals go unused, as in the first pass of jax.checkpoint, JAX then runs `plain`.
        function.defvjp(forward, backward, optimize_remat=True)

        def guarded(seed: Any, inputs: list[Any]) -> list[Any]:
            inputs = [_refusing(lambda x: x, refusals[n])(x) if n in refusals else x for n, x in enumerate(inputs)]
            return function(seed, inputs)

        return guarded

    def _operation(self, wanted: tuple[bool, ...]) -> Operation:
        with ONE_AT_A_TIME:
            return self._bridge.operation(self._call, self._layouts, wanted)

    def _run(self, operation: Operation, seed: Any, inputs: list[Any]) -> tuple[list[Any], Any]:
        def run(given: tuple, results: tuple) -> None:
            (seed, inputs), (outputs, ticket) = given, results
            self._tickets.make_room(dispatcher.options_for(None))
            draw = functools.partial(self._draw, *map(int, seed or ()))
            ticket[...] = self._tickets.issue(operation.run(Buffers(), self._with_zeros(inputs), outputs, draw)[0])

        results = operation.results(self._layouts)
        layouts = [jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype)) for shape, dtype, _ in results]
        return self._first_order(callback(run, (layouts, _WORD)))((seed, inputs))

    def _pull(self, operation: Operation, given: tuple, gradients: list[Any]) -> None:
        ticket, inputs, outputs, cotangents = given
        kept = self._tickets.redeem(int(ticket), dispatcher.options_for(None), self._where)
        layouts = [(layout.shape, layout.dtype) for layout in self._layouts]
        operation.pull(Buffers(), kept, self._with_zeros(inputs), outputs, cotangents, gradients, layouts)

    def _draw(self, seed: int, is_compiled_in: int) -> int:
        if is_compiled_in:
            reason = f"`{self._bridge.name}` draws the same random numbers each time that this compiled call runs."
            dispatcher.registry.warn(reason, self._where, "Pass a key, as in function(..., rng=key).")
        return seed

    def _with_zeros(self, inputs: Sequence[Any]) -> list[Any]:
        return [
            np.broadcast_to(np.zeros((), layout.dtype), layout.shape) if self._call.is_zeros(n) else array
            for n, (array, layout) in enumerate(zip(inputs, self._layouts, strict=True))
        ]

    def _first_order(self, call_back: Callable[[Any], Any]) -> Callable[[Any], Any]:
        reason = f"`{self._bridge.name}` has no second derivative in JAX."
        return _refusing(call_back, UnsupportedError(reason, self._where, "Use ti_adstack.hvp, or torch_function."))


def _refusal(operation: Operation, position: int) -> AdstackError | None:
    try:
        operation.require_gradient(position)
    except AdstackError as error:
        return error.with_traceback(None)
    return None


def _refusing(function: Callable[[Any], Any], error: AdstackError) -> Callable[[Any], Any]:
    """The same function, which raises if it is differentiated."""

    def refuse(*_: Any) -> Any:
        raise error

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(refuse)
    return wrapped


def _only(values: Sequence[Any], positions: Any) -> list[Any]:
    return [value if k in positions else None for k, value in enumerate(values)]
