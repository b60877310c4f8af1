"""A kernel over ndarrays as a bridge: which of its arguments are inputs, and which are its results."""

import copy
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import taichi as ti

from ti_adstack.compile.instance import Instance
from ti_adstack.compile.model import Model
from ti_adstack.compile.scalars import ScalarGradients
from ti_adstack.errors import OptionError, UnsupportedError, calling_line
from ti_adstack.host import arguments, kernels, state
from ti_adstack.interop.kernel_operation import CallSignature, KernelOperation
from ti_adstack.interop.operations import AnyArray, BoundCall, Framework, Needs, ResultType, dtype_name, is_float
from ti_adstack.ir.nodes import Buffer, Param, Space
from ti_adstack.ir.ops import Atomic, Load
from ti_adstack.session.dispatch import dispatcher

_MOST_SIGNATURES = 64
_AS_SIMULATION = "Pass it as an ndarray argument, or name the fields in `inputs=` and `outputs=`."


class BridgedKernel:
    """The `Bridge` of a kernel."""

    def __init__(self, kernel: Any) -> None:
        self.kernel, self._bound = kernels.unwrap(kernel)
        self.name, self.where = self.kernel.func.__name__, kernels.location_of(self.kernel)
        self._declared = [argument.annotation for argument in self.kernel.arguments]
        self._arrays = {k for k, type in enumerate(self._declared) if isinstance(type, ti.types.ndarray)}
        self._templates = [k for k, type in enumerate(self._declared) if isinstance(type, ti.template)]
        self._numbers = {k: found for k, type in enumerate(self._declared) if (found := kernels.numbers_of(type))}
        self._signatures: dict[tuple, CallSignature] = {}
        self._types: tuple[Any, dict[int, str]] = None, {}
        if any(kernels.numbers_of(type) is None for type in self.kernel.return_type or ()):
            reason = f"`{self.name}` returns a struct, which is not an array."
            raise UnsupportedError(reason, self.where, "Return its members as a tuple.")

    def bind(self, framework: Framework, args: tuple, keywords: dict[str, Any]) -> tuple[BoundCall, list[AnyArray]]:
        given = list(kernels.bind_arguments(self.kernel, self._bound + args, keywords))
        inputs: dict[int, AnyArray] = {}
        zeros = []
        for k, value in enumerate(given):
            is_array = framework.is_array(value)
            if k in self._arrays:
                if is_array and framework.is_narrow(value):
                    value = framework.as_array(value, self._type_of(k) or "float32")
                elif not is_array:
                    zeros.append(k)
                inputs[k], given[k] = value, None
            elif k not in self._numbers:
                given[k] = framework.constant(value if k in self._templates else arguments.as_it_is_now(value))
                if is_array and given[k] is None:
                    raise self._bad(k, "must be known beforehand, and can have no gradient", "Pass a Python value.")
            elif is_array or framework.is_array(value := framework.lifted(value, self._type_of(k))):
                inputs[k], given[k] = self._number(k, value), None
            elif type(value) not in (int, float):
                given[k] = copy.copy(framework.constant(arguments.as_it_is_now(value)))
        like = [array for k, array in inputs.items() if k in self._arrays and k not in zeros] if zeros else ()
        for k in zeros:
            shape, inputs[k] = inputs[k], framework.zeros(inputs[k], self._type_of(k), like)
            if inputs[k] is None:
                fix = f"Pass a {framework.name}, or a shape such as (n, 3) for an array of zeros."
                raise self._bad(k, f"is an array, and got a {type(shape).__name__}", fix)
        return BoundCall(tuple(given), {}, tuple(inputs), tuple(zeros)), list(inputs.values())

    def operation(self, call: BoundCall, inputs: Sequence[AnyArray], wanted: tuple[bool, ...]) -> KernelOperation:
        types = [(array.dtype, array.ndim) for array in inputs]
        key = (call.places, call.zeros, wanted, *types, *[call.args[k] for k in self._templates])
        signature = self._signatures.get(key)
        if signature is None or not signature.is_current:
            if len(self._signatures) >= _MOST_SIGNATURES:
                del self._signatures[next(iter(self._signatures))]
            signature = self._signatures[key] = self._signature(call, inputs, wanted)
        return KernelOperation(signature, call.args, wanted)

    def _signature(self, call: BoundCall, inputs: Sequence[AnyArray], wanted: tuple[bool, ...]) -> CallSignature:
        places: Any = call.places
        arrays = [n for n, k in enumerate(places) if k in self._arrays]
        # What a kernel writes is known only from an instance. It is most often the arrays that were given as shapes.
        written = [n for n in arrays if places[n] in call.zeros]
        for _ in range(2):
            with_gradient = {n for n in arrays if is_float(inputs[n]) and any(wanted) and (wanted[n] or n in written)}
            args = list(call.args)
            for n, k in enumerate(places):
                args[k] = self._placeholder(k, inputs[n], n in with_gradient) if n in arrays else None
            instance = dispatcher.own_instance(self.kernel, tuple(args))
            buffers = self._buffers(instance, tuple(args), {k: n for n, k in enumerate(places) if n in arrays})
            model = instance.model({}, repeatable=False)
            written = sorted(n for buffer, n in buffers.items() if buffer in model.written)
        if instance.trace.fields and not dispatcher.is_attached:
            dispatcher.attach()  # to see who writes to them
            return self._signature(call, inputs, wanted)
        self._require_pure(instance, model, written)
        numbers = [n for n in range(len(places)) if n not in arrays]
        sources = self._sources(instance, places, inputs, numbers)
        sources = {param: source for param, source in sources.items() if wanted[source[0]] and param.type.is_float}
        returned = [self._returned(type) for type in self.kernel.return_type or ()]
        loaded = {op.buffer for op in model.activity.around if isinstance(op, (Load, Atomic))}
        read = [n for buffer, n in buffers.items() if buffer in loaded]
        return CallSignature(
            instance,
            kernels.compiled_check(self.kernel, tuple(args)),
            places,
            buffers,
            written,
            [ResultType((), dtype_name(inputs[n]), is_float(inputs[n])) for n in written],
            returned,
            with_gradient,
            numbers,
            ScalarGradients(tuple(sources), any(wanted) and any(result.has_gradient for result in returned)),
            list(sources.values()),
            Needs(sorted(read + numbers), [m for m, n in enumerate(written) if n in read]),
        )

    def _placeholder(self, place: int, array: AnyArray, has_gradient: bool) -> Any:
        """All that Taichi's front end asks of an array. Only the extents of an element matter, so the rest may vary."""
        inner = getattr(self._declared[place].dtype, "ndim", 0)
        shape = [int(extent) if axis >= array.ndim - inner else 1 for axis, extent in enumerate(array.shape)]
        return SimpleNamespace(shape=tuple(shape), dtype=array.dtype, requires_grad=has_gradient)

    def _buffers(self, instance: Instance, args: tuple, inputs: dict[int, int]) -> dict[Buffer, int]:
        """The input behind each array."""
        names = {self.kernel.arguments[k].name: n for k, n in inputs.items()}
        for buffer in instance.capture(args).arrays:
            if buffer.name not in names:
                reason = f"the array `{buffer.name}` is inside an argument pack, where it cannot be followed."
                raise UnsupportedError(reason, self.where, "Make it a parameter of its own.")
        return {buffer: names[buffer.name] for buffer in instance.trace.arrays}

    def _sources(
        self, instance: Instance, places: Sequence[int], inputs: Sequence[AnyArray], numbers: Sequence[int]
    ) -> dict[Param, tuple[int, int]]:
        """For each scalar that comes from an input: which one, and where in its flattened elements."""
        found = {}
        for n in numbers:
            name, shape = self.kernel.arguments[places[n]].name, tuple(map(int, inputs[n].shape))
            probe = (np.arange(np.prod(shape, dtype=int)).reshape(shape),) * len(self._declared)
            for param, get in instance.trace.scalars.items():
                if str(param.name).partition("[")[0] == name:
                    found[param] = n, int(get(probe))
        return found

    def _require_pure(self, instance: Instance, model: Model, results: Sequence[int]) -> None:
        for buffer in instance.trace.arrays:
            if buffer.grad and buffer.grad in model.touched:
                reason = f"`{self.name}` uses `{buffer.grad.name}`, which belongs to the framework."
                raise UnsupportedError(reason, self.where, "Pass that gradient as an array of its own.")
        for field in (*instance.trace.fields, *model.written):
            if field.space in (Space.FIELD, Space.STRUCTURE) and (field.grad or field in model.written):
                reason = f"`{self.name}` writes the field `{field.name}`, or needs its gradient, and is not told of it."
                raise UnsupportedError(reason, self.where, _AS_SIMULATION)
        if not results and not self.kernel.return_type:
            reason = f"`{self.name}` returns nothing and writes none of its ndarray arguments, so it has no result."
            raise UnsupportedError(reason, self.where, "Write the result to an ndarray argument.")

    def _number(self, place: int, value: AnyArray) -> AnyArray:
        """Checks an array that is given for a scalar, a vector or a matrix."""
        shape, dtype = self._numbers[place][0], self._type_of(place)
        if tuple(value.shape) != shape:
            fix = "Declare it as ti.types.ndarray() to pass a whole array."
            raise self._bad(place, f"has the shape {shape}, and got an array of shape {tuple(value.shape)}", fix)
        if is_float(value) and "float" not in str(dtype):
            raise self._bad(place, f"is an {dtype}, and got an array of floats", "Convert it to an integer type.")
        return value

    @staticmethod
    def _returned(annotation: Any) -> ResultType:
        numbers = kernels.numbers_of(annotation)
        assert numbers
        type = kernels.scalar_type(numbers[1])
        return ResultType(numbers[0], type.numpy.name, type.is_float)

    def _type_of(self, place: int) -> str | None:
        """The declared element type of an array or a number, if any. `float` and `int` depend on `ti.init`."""
        if self._types[0] is not state.runtime():
            dtypes = {k: self._declared[k].dtype for k in self._arrays} | {k: v[1] for k, v in self._numbers.items()}
            names = {k: kernels.scalar_type(dtype).numpy.name for k, dtype in dtypes.items() if dtype is not None}
            self._types = state.runtime(), names
        return self._types[1].get(place)

    def _bad(self, place: int, problem: str, fix: str) -> OptionError:
        reason = f"argument `{self.kernel.arguments[place].name}` of `{self.name}` {problem}."
        return OptionError(reason, calling_line(), fix)
