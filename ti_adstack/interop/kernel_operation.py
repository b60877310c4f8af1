"""One launch of a kernel as an operation.

The kernel sees aliases of the framework's arrays, whose gradients are ours alone, and writes only to the results.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ti_adstack.compile.instance import Instance
from ti_adstack.compile.model import Case
from ti_adstack.compile.scalars import NO_SCALARS, ScalarGradients
from ti_adstack.errors import AdstackError, UnsupportedError, calling_line
from ti_adstack.executor.commands import Command
from ti_adstack.host import kernels, state
from ti_adstack.interop import tangents as forward_mode
from ti_adstack.interop.constants import Constants, SavedConstants
from ti_adstack.interop.operations import AnyArray, ArrayAccess, Needs, ResultType, Seed, spread
from ti_adstack.ir.nodes import Buffer, Space
from ti_adstack.launch.backward import AdjointStats, Backward
from ti_adstack.launch.forward import Forward
from ti_adstack.launch.launch import Launch
from ti_adstack.launch.records import NOTHING, Recorded, Seeds
from ti_adstack.launch.templates import BackwardTemplate, ForwardTemplate, RecordingTemplate
from ti_adstack.memory.spans import Span
from ti_adstack.session.dispatch import dispatcher
from ti_adstack.session.sandbox import Sandbox
from ti_adstack.session.scripts import argument_key

_MOST_PLANS = 256


@dataclasses.dataclass(eq=False)
class _Plan:
    """What the launches with the same shapes and integers have in common."""

    needs: Needs
    on_entry: set[int]  # the inputs that the adjoint must find as they were before
    constants: Constants | None
    # Once a launch has shown that the next differs only in its addresses and its floats.
    forward: ForwardTemplate | None = None
    recording: RecordingTemplate | None = None
    backward: BackwardTemplate | None = None


@dataclasses.dataclass(eq=False)
class CallSignature:
    """What the calls with the same types and templates have in common. Inputs go by their position among the inputs."""

    instance: Instance
    is_compiled: Callable[[], bool]
    places: Sequence[int]  # of the inputs among the kernel's parameters
    buffers: dict[Buffer, int]
    written: list[int]
    results: list[ResultType]  # of those, without their shapes
    returned: list[ResultType]
    with_gradient: set[int]
    numbers: list[int]  # the inputs that are passed by value
    scalars: ScalarGradients
    sources: list[tuple[int, int]]  # of each of `scalars.arguments`: its input, and its place in the flattened input
    may_need: Needs

    def __post_init__(self) -> None:
        self._sandbox: Sandbox | None = None
        self.plans: dict[tuple, _Plan] = {}
        self.runtime, self._launches = state.runtime(), dispatcher.registry.launches
        self.draws = self.instance.model({}, repeatable=False).draws
        self.integers = [param for param in self.instance.trace.scalars if not param.type.is_float]
        self.arrays = [n for n in range(len(self.places)) if n not in self.numbers]
        self.only_read = [n for n in self.arrays if n not in self.written]
        self.without_gradient = [m for m, result in enumerate(self.results + self.returned) if not result.has_gradient]

    def sandbox(self) -> Sandbox:
        """The sandbox for forward mode, which has to go through the hooks."""
        if self._sandbox is None or not self._sandbox.is_current:
            self._sandbox = Sandbox(self.instance.name)
        return self._sandbox

    @property
    def is_current(self) -> bool:
        return dispatcher.registry.launches is self._launches and self.is_compiled()


class _Kept(NamedTuple):
    constants: SavedConstants | None
    seed: int
    recorded: Recorded
    recorder: tuple[Case, Forward] | None

    @property
    def nbytes(self) -> int:
        return self.recorded.nbytes + (self.constants.nbytes if self.constants else 0)


class KernelOperation:
    """The `Operation` of a kernel."""

    __slots__ = ("_args", "_signature", "name", "wanted", "without_gradient")

    def __init__(self, signature: CallSignature, args: tuple, wanted: Sequence[bool]) -> None:
        self._signature, self._args, self.name, self.wanted = signature, args, signature.instance.name, wanted
        self.without_gradient: Sequence[int] = signature.without_gradient

    @property
    def key(self) -> Hashable:
        return self._signature, argument_key(self._args)

    @property
    def outline(self) -> str:
        signature = self._signature
        return repr((signature.written, [tuple(result) for result in signature.returned], self.wanted))

    @property
    def may_draw(self) -> bool:
        return self._signature.draws

    @property
    def may_keep(self) -> bool:
        signature = self._signature
        model = signature.instance.model({}, False, signature.scalars)
        may_record = model.leaves_records or not model.read.isdisjoint(model.written)
        return any(self.wanted) and (may_record or model.draws or bool(signature.instance.trace.fields))

    @property
    def may_need(self) -> Needs:
        return self._signature.may_need

    def is_by_value(self, position: int) -> bool:
        return position in self._signature.numbers

    def results(self, inputs: Sequence[AnyArray]) -> list[ResultType]:
        signature = self._signature
        written = zip(signature.written, signature.results, strict=True)
        return [ResultType(inputs[n].shape, kind[1], kind[2]) for n, kind in written] + signature.returned

    def require_gradient(self, position: int) -> None:
        signature = self._signature
        if any(n == position and not buffer.grad for buffer, n in signature.buffers.items()):
            name = signature.instance.kernel.arguments[signature.places[position]].name
            reason = f"argument `{name}` of `{self.name}` needs a gradient, and is declared with needs_grad=False."
            raise UnsupportedError(reason, calling_line(), "Change the declaration, or cut the gradient of the array.")

    def run(
        self, memory: ArrayAccess, inputs: Sequence[AnyArray], outputs: Sequence[AnyArray], seed: Seed
    ) -> tuple[Any, Needs]:
        signature, arrays = self._signature, list(inputs)
        self._require_fields()
        for n in signature.only_read:
            arrays[n] = memory.packed(arrays[n])
        for n, output in zip(signature.written, outputs, strict=False):
            arrays[n] = output

        def start_outputs() -> None:
            for n in signature.written:
                memory.assign(arrays[n], inputs[n])

        start_outputs()
        args, numbers, key = self._numbers(inputs, [array.shape for array in inputs])
        plan, recorder = signature.plans.get(key), None
        number = seed() if signature.draws else 0
        recorded = Recorded(Seeds(number).next(), {}, {}) if signature.draws else NOTHING
        if plan and plan.forward:
            returned = plan.forward(self._with_spans(memory, numbers | recorded.seeds, arrays, None))
        elif plan and (template := plan.recording):
            recorded = template(self._with_spans(memory, numbers, arrays, None), recorded.seeds, start_outputs)
            recorder = template.case, template.forward
            returned = _flattened(template.forward.result) if signature.returned else []
        else:
            launch = self._launch(memory, args, arrays, [None] * len(arrays))
            forward = Forward(launch, any(self.wanted), keeps_records=any(self.wanted))
            plan = plan or self._plan(key, launch)
            with kernels.unobserved():
                if forward.is_recording:
                    recorded = forward.recorder(launch, (), None)[0](recorded.seeds, True, None, start_outputs)
                    recorder = (launch.case, forward) if recorded.sizes else None
                else:
                    forward.once(launch)()
            is_template = self._is_template(launch, forward)
            if is_template and recorder:
                plan.recording = RecordingTemplate(launch, forward)
            elif is_template:
                plan.forward = ForwardTemplate(launch, forward)
            returned = _flattened(forward.result) if signature.returned else []
        for output in outputs[len(signature.written) :]:
            count = math.prod(output.shape)
            memory.assign(output, np.reshape(returned[:count], output.shape) if output.ndim else returned[0])
            del returned[:count]
        if not any(self.wanted) or (recorded is NOTHING and not plan.constants):
            return None, plan.needs
        return _Kept(plan.constants.now() if plan.constants else None, number, recorded, recorder), plan.needs

    def pull(
        self,
        memory: ArrayAccess,
        kept: _Kept | None,
        inputs: Sequence[AnyArray | None],
        outputs: Sequence[AnyArray | None],
        cotangents: Sequence[AnyArray | None],
        gradients: Sequence[AnyArray | None],
        layouts: Sequence[tuple[Sequence[int], Any]],
    ) -> None:
        signature, arrays, adjoints = self._signature, list(inputs), list(gradients)
        self._require_fields()
        args, numbers, key = self._numbers(inputs, [shape for shape, _ in layouts])
        plan = signature.plans.get(key)
        for n in signature.arrays:
            is_given = arrays[n] is not None and n not in signature.written
            arrays[n] = memory.packed(arrays[n]) if is_given else memory.empty(*layouts[n])
            if n in signature.with_gradient and adjoints[n] is None:
                adjoints[n] = memory.empty(*layouts[n])
        given = dict(zip(signature.written, cotangents, strict=False))
        for n, gradient in enumerate(adjoints):
            if gradient is not None:  # the adjoint of a store clears its gradient, so a cotangent is copied
                memory.assign(gradient, 0 if given.get(n) is None else given[n])
        plan = plan or self._plan(key, self._launch(memory, args, arrays, adjoints))
        for m, n in enumerate(signature.written):
            if n in plan.on_entry:
                memory.assign(arrays[n], inputs[n])
            elif m in plan.needs.outputs:
                arrays[n] = memory.packed(outputs[m])

        adjoint: Command
        recorded_by = kept.recorder[1].derivative if kept and kept.recorder else None
        if plan.backward and plan.backward.recorded_by is recorded_by:
            bindings, scalars = self._with_spans(memory, numbers, arrays, adjoints), plan.backward.scalars
            adjoint = functools.partial(plan.backward, bindings, kept.recorded if kept else NOTHING)
        else:
            launch = self._launch(memory, args, arrays, adjoints)
            adjoint, scalars = self._adjoint(memory, launch, plan, kept), launch.scalars
        if scalars:
            scalars.clear()
            scalars.seed(self._seeds_of_returned(cotangents[len(signature.written) :]))
        kept.constants.around(adjoint) if kept and kept.constants else adjoint()
        dispatcher.metrics.launches[signature.instance] += 1
        if scalars:
            found = {n: np.zeros(layouts[n][0]) for n, _ in signature.sources}
            for (n, element), value in zip(signature.sources, scalars.take(), strict=True):
                found[n].flat[element] = value
            for n, values in found.items():
                memory.assign(gradients[n], values)

    def require_tangent(self, position: int) -> None:
        self.require_gradient(position)
        signature = self._signature
        if position in signature.numbers or any(result.has_gradient for result in signature.returned):
            reason = (
                f"`{self.name}` returns a float, or takes a tensor by value, "
                "and those have neither tangents nor second derivatives."
            )
            raise UnsupportedError(reason, calling_line(), "Pass the number as a ti.types.ndarray(ndim=0).")

    def push(
        self,
        memory: ArrayAccess,
        kept: _Kept | None,
        inputs: Sequence[AnyArray],
        tangents: Sequence[AnyArray | None],
        cotangents: Sequence[AnyArray | None] | None,
    ) -> tuple[list[np.ndarray | None], list[np.ndarray | None]]:
        signature, args = self._signature, list(self._numbers(inputs, ())[0])
        self._require_fields()
        arrays = {n: memory.empty(inputs[n].shape, inputs[n].dtype) for n in signature.arrays}
        for n, array in arrays.items():
            memory.assign(array, inputs[n])
            args[signature.places[n]] = arrays[n] = memory.alias(array, n in signature.with_gradient)
        moving = sorted(n for buffer, n in signature.buffers.items() if buffer.grad)
        moved = [m for m, n in enumerate(signature.written) if n in moving]
        vectors = [np.zeros(arrays[n].shape) if tangents[n] is None else tangents[n] for n in moving]
        sources, targets = [arrays[n] for n in moving], [arrays[signature.written[m]] for m in moved]
        seeds, found = cotangents and [cotangents[m] for m in moved], list[Any]()

        def run() -> None:
            launch = functools.partial(signature.instance.kernel, *args)
            with signature.sandbox().entered(lambda: kept.seed if kept else 0):
                found.extend(forward_mode.push(launch, sources, vectors, targets, seeds))

        kept.constants.around(run) if kept and kept.constants else run()
        count = len(signature.written) + len(signature.returned)
        return spread(found[0], moved, count), spread(found[1], moving, len(inputs))

    def _adjoint(self, memory: ArrayAccess, launch: Launch, plan: _Plan, kept: _Kept | None) -> Command:
        if kept and kept.recorder:
            launch.case, forward = kept.recorder  # for which two arrays may have been one and the same
        else:
            forward = Forward(launch, is_taped=True)
        if launch.case.model.is_native and not memory.serves_taichis_adjoint:
            reason = f"`{self.name}` uses Taichi's own adjoint, which cannot reach the gradients of these arrays."
            raise UnsupportedError(reason, launch.instance.where, "Use fields, with `inputs=` and `outputs=`.")
        backward = Backward(launch, forward, launch.instance.options.budget)
        backward.compile()
        if backward.sizing and self._is_template(launch, forward):
            plan.backward = BackwardTemplate(backward, _note)
        return kernels.unobserved()(backward.command(kept.recorded if kept else NOTHING, False, _note))

    def _seeds_of_returned(self, cotangents: Sequence[AnyArray | None]) -> list[float]:
        seeds: list[float] = []
        for result, cotangent in zip(self._signature.returned, cotangents, strict=True):
            if result.has_gradient:
                seeds += np.ravel(np.zeros(result.shape) if cotangent is None else cotangent.tolist()).tolist()
        return seeds

    def _with_spans(
        self, memory: ArrayAccess, bindings: dict, arrays: Sequence[AnyArray], adjoints: Any
    ) -> dict[Any, Any]:
        for buffer, n in self._signature.buffers.items():
            bindings[buffer] = Span(arrays[n], memory.address(arrays[n]))
            if adjoints and buffer.grad:
                bindings[buffer.grad] = Span(adjoints[n], memory.address(adjoints[n]))
        return bindings

    def _numbers(self, inputs: Sequence[Any], shapes: Sequence[Any]) -> tuple[tuple, dict[Any, Any], tuple]:
        """The arguments with those that are passed by value in place, the scalars among them, and the plan's key."""
        signature, args = self._signature, self._args
        if signature.numbers:
            filled = list(args)
            for n in signature.numbers:
                filled[signature.places[n]] = np.array(inputs[n].tolist()) if inputs[n].ndim else inputs[n].tolist()
            args = tuple(filled)
        numbers = signature.instance.binder.numbers(args)
        return args, numbers, (*shapes, *[numbers[param] for param in signature.integers])

    def _launch(self, memory: ArrayAccess, args: tuple, arrays: Sequence[AnyArray], adjoints: Sequence[Any]) -> Launch:
        signature, filled = self._signature, list(args)
        for n in signature.arrays:
            filled[signature.places[n]] = memory.alias(arrays[n], n in signature.with_gradient, adjoints[n])
        kernels.check_arguments(signature.instance.kernel, tuple(filled))
        launch = Launch(signature.instance, tuple(filled))
        return launch if signature.scalars == NO_SCALARS else launch.with_scalar_gradients(signature.scalars)

    def _plan(self, key: tuple, launch: Launch) -> _Plan:
        signature, footprint = self._signature, launch.case.footprint
        needs = [*footprint.needs_on_entry, *footprint.needs_on_exit] if any(self.wanted) else []
        # Arrays that were one and the same in this launch may differ in the next.
        merged = {n for buffer, n in signature.buffers.items() if self._is_merged(launch, buffer)}
        needed = merged | {signature.buffers[part.buffer] for part in needs if part.buffer in signature.buffers}
        on_entry = {signature.buffers[part.buffer] for part in footprint.needs_on_entry}
        outputs = [m for m, n in enumerate(signature.written) if n in needed - on_entry]
        inputs = {*signature.numbers, *on_entry, *needed.difference(signature.written)}
        fields = [part for part in needs if part.buffer.space in (Space.FIELD, Space.STRUCTURE)]
        if len(signature.plans) >= _MOST_PLANS:
            del signature.plans[next(iter(signature.plans))]
        is_indirect = outputs or launch.case.derivative(is_taped=True).records.buffers
        again = sorted(set(signature.may_need.inputs) - inputs) if is_indirect else ()
        plan = signature.plans[key] = _Plan(Needs(sorted(inputs), outputs, again), on_entry, Constants.of(fields))
        return plan

    def _is_template(self, launch: Launch, forward: Forward) -> bool:
        return forward.choice.is_ours and not any(self._is_merged(launch, buffer) for buffer in launch.arrays)

    @staticmethod
    def _is_merged(launch: Launch, buffer: Buffer) -> bool:
        key = launch.arrays[buffer].key
        return not buffer.grad and sum(not b.grad and array.key == key for b, array in launch.arrays.items()) > 1

    def _require_fields(self) -> None:
        signature = self._signature
        if signature.runtime is not state.runtime():
            reason = f"ti.init or ti.reset was called after `{self.name}` was called, or traced, and before this pass."
            raise AdstackError(reason, calling_line(), "Call backward() first, and compile again after ti.init.")
        if any(field.handle.tree.destroyed for field in signature.instance.trace.fields):
            raise AdstackError(f"`{self.name}` uses a field whose SNode tree was destroyed.", signature.instance.where)


def _flattened(value: Any) -> list:
    if isinstance(value, list):
        return [number for part in value for number in _flattened(part)]
    return np.ravel(value.to_numpy()).tolist() if hasattr(value, "to_numpy") else [value]


def _note(stats: AdjointStats) -> None:
    dispatcher.metrics.note_adjoint(stats)
