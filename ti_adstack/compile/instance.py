"""A user's kernel with its template arguments filled in."""

import contextlib
import copy
import functools
from collections.abc import Container, Iterator
from typing import Any

from ti_adstack.capture.lowering import lower
from ti_adstack.capture.trace import CellCall, Trace, walk, written_by
from ti_adstack.compile import disk_cache, notices
from ti_adstack.compile.model import Model
from ti_adstack.compile.runnable import Context
from ti_adstack.compile.scalars import NO_SCALARS, ScalarGradients, with_scalar_gradients
from ti_adstack.errors import AdstackError, UnsupportedError
from ti_adstack.executor.commands import Clock
from ti_adstack.host import frontend, kernels, state
from ti_adstack.host.arguments import Arrays, Binder
from ti_adstack.host.arrays import is_ndarray
from ti_adstack.host.function_derivatives import takes_derivatives
from ti_adstack.host.launching import ForwardLauncher
from ti_adstack.host.native.adjoint import NativeAdjoint
from ti_adstack.host.turns import ONE_AT_A_TIME
from ti_adstack.ir.nodes import Buffer, written_buffers
from ti_adstack.memory.scratch import Scratch
from ti_adstack.options import Options


class Instance:
    """One kernel as Taichi's front end built it, with its options, its trace and its models."""

    is_derived = False  # so that Taichi has no code for it

    def __init__(
        self, kernel: Any, compiled: Any, options: Options | None, scratch: Scratch, seen: Trace | None
    ) -> None:
        """With no `options` the gradient is Taichi's own, and the kernel is only watched for what it overwrites."""
        self.kernel, self.scratch, self.seen = kernel, scratch, seen
        self.launch_stock = ForwardLauncher(kernel, compiled)
        self.is_ours, self.options, self.device = options is not None, options or Options(), state.device()
        self.name, self.where = kernel.func.__name__, kernels.location_of(kernel)
        self.is_validated, self.is_taichis_own = kernels.is_validated(kernel), kernels.is_taichis_own(kernel)
        self.takes_derivatives = takes_derivatives(kernel, compiled)  # so that Taichi cannot run it
        self.warn = notices.Warner()
        self.forward_clock, self.backward_clock = Clock(), Clock()
        self.has_run, self.takes_arrays = False, kernels.may_take_arrays(kernel)
        self._trace: Trace | AdstackError | None = None
        self._models: dict[tuple, Model | AdstackError] = {}

    def capture(self, args: tuple) -> Trace:
        """Its trace, which is made at the first call. A failure is remembered, and raised again."""
        if self._trace is None:
            try:
                with self.analysing():
                    self._trace = frontend.capture(self.kernel, args, self.seen)
            except AdstackError as error:
                self._trace = error.with_traceback(None)  # whose frames would keep the user's arrays alive
        return self.trace

    @property
    def trace(self) -> Trace:
        assert self._trace
        if isinstance(self._trace, AdstackError):
            raise copy.copy(self._trace) from self._trace.__cause__
        return self._trace

    @functools.cached_property
    def binder(self) -> Binder:
        return Binder(self.kernel, self.trace, self.device.is_cpu)

    def model(self, arrays: Arrays, repeatable: bool, scalars: ScalarGradients = NO_SCALARS) -> Model:
        """The model for the way in which these arrays alias. If `repeatable`, every run gives the same bits."""
        is_ordered = (repeatable or self.options.deterministic) and self._may_differ_on_replay
        key: tuple = (is_ordered, scalars, True)
        if arrays:
            key = (is_ordered, scalars, all(array.is_direct for array in arrays.values()), *_aliases(arrays))
        if key not in self._models:
            try:
                with self.analysing(), notices.compiling(self.name, self.where):
                    self._models[key] = self._analyse(*key)
            except AdstackError as error:
                self._models[key] = error.with_traceback(None)
        model = self._models[key]
        if isinstance(model, AdstackError):
            raise copy.copy(model) from model.__cause__
        return model

    def native_adjoint(self, model: Model) -> NativeAdjoint:
        program, budget = model.lowered.program, self.options.budget
        return model.remember(NativeAdjoint, NativeAdjoint, self.kernel, self.trace, program, budget)

    def may_write(self, field: Buffer) -> bool:
        trace = self._trace or self.seen
        if not isinstance(trace, Trace) or trace.refusal or trace.real_call:
            return True
        return field in trace.fields and field in self._written

    @property
    def may_touch_gradients(self) -> bool:
        trace = self._trace or self.seen
        return not isinstance(trace, Trace) or any(field.is_gradient for field in trace.fields)

    def memory_of(self, args: tuple) -> list[tuple[Any, bool]]:
        """The buffers of its fields, and its ndarrays, each with whether it is written. It needs no analysis."""
        if self.seen is None and (self.takes_arrays or self.is_taichis_own):  # it was compiled before `install`
            with contextlib.suppress(AdstackError):
                self.capture(args)
        trace = self._trace or self.seen
        if not isinstance(trace, Trace):
            return []
        given = [(get(args), buffer in self._assigned) for buffer, get in trace.arrays.items()]
        fields = dict.fromkeys(trace.fields, False) | dict.fromkeys(self._assigned - trace.arrays.keys(), True)
        return [pair for pair in fields.items() if not pair[0].is_gradient] + [
            pair for pair in given if is_ndarray(pair[0])
        ]

    def writes_other_arrays(self, args: tuple) -> bool:
        """Whether it may write to an array that is no ndarray. It needs no analysis."""
        return any(buffer in self._assigned and not is_ndarray(get(args)) for buffer, get in self.trace.arrays.items())

    @functools.cached_property
    def _assigned(self) -> set[Buffer]:
        trace = self._trace or self.seen
        assert isinstance(trace, Trace)
        nodes = list(walk([trace.body]))
        cleared = (field for node in nodes if isinstance(node, CellCall) for field in node.fields)
        return {*cleared, *(buffer for node in nodes for buffer in written_by(node))}

    def writes_out(self, args: tuple) -> bool:
        """Whether it writes to a numpy array or a tensor."""
        arrays = self.capture(args).arrays and self.binder.bind(args)[1]
        return any(array.is_external and buffer in self._written for buffer, array in (arrays or {}).items())

    @contextlib.contextmanager
    def analysing(self) -> Iterator[None]:
        """Guards any use of the compiler.

        One thread at a time. A fault of the compiler becomes an error of ours, which need not stop a launch.
        """
        try:
            with ONE_AT_A_TIME:
                yield
        except AdstackError:
            raise
        except Exception as error:
            reason = f"internal error while compiling `{self.name}`: {error!r}."
            raise AdstackError(reason, self.where, "Please report this kernel.") from error

    @functools.cached_property
    def _may_differ_on_replay(self) -> bool:
        return self.trace.may_differ_on_replay

    @functools.cached_property
    def _written(self) -> Container[Buffer]:
        trace = self._trace or self.seen
        assert isinstance(trace, Trace)
        return written_buffers(lower(trace).program.body)

    def _analyse(
        self, repeatable: bool, scalars: ScalarGradients, is_direct: bool, *aliases: tuple[Buffer, Buffer]
    ) -> Model:
        trace = self.trace
        if any(field.handle.tree.destroyed for field in trace.fields):
            raise AdstackError(f"`{self.name}` uses a field whose SNode tree was destroyed.", self.where)
        if trace.refusal:
            construct, where = trace.refusal
            fix = "Move it to a kernel under ti.ad.no_grad, or supply that kernel's gradient with ti.ad.grad_replaced."
            raise UnsupportedError(f"{construct} cannot be differentiated.", where, fix)
        context = Context(self.options, self.device, self.scratch, trace.check_bounds, is_direct)
        return self._model(dict(aliases), scalars, repeatable, context)

    def _model(
        self, aliases: dict[Buffer, Buffer], scalars: ScalarGradients, repeatable: bool, context: Context
    ) -> Model:
        return disk_cache.model_of(with_scalar_gradients(lower(self.trace, aliases), scalars), repeatable, context)


def _aliases(arrays: Arrays) -> list[tuple[Buffer, Buffer]]:
    """Arrays that were passed more than once, each with the first of its names."""
    first: dict[tuple, Buffer] = {}
    pairs = []
    for buffer, array in arrays.items():
        original = first.setdefault((array.key, buffer.grad and id(array.owner)), buffer)
        if original is not buffer:
            pairs += [(buffer, original), *([(buffer.grad, original.grad)] if buffer.grad and original.grad else [])]
    return pairs
