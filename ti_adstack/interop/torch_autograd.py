"""An operation as a node of torch's autograd graph.

An eager call takes `_Eager`, which costs least. One that torch traces takes the operators. The transforms of
`torch.func` cannot use an operator's gradient, so they take `_Run` and `_Pull`, which end in one of those two ways.
So does forward mode, with `_Push`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ti_adstack.errors import AdstackError, UnsupportedError, calling_line
from ti_adstack.interop import torch_operators
from ti_adstack.interop.operations import Bridge, Needs, Operation
from ti_adstack.interop.torch_tensors import ShapeAndType, is_traced, new_seed, tensors


def call(bridge: Bridge, args: tuple, keywords: dict[str, Any]) -> Any:
    framework = tensors()
    bound, inputs = bridge.bind(framework, args, keywords)
    is_transformed, is_recorded = torch._C._are_functorch_transforms_active(), torch.is_grad_enabled()
    if _is_in_forward_mode():
        is_transformed = is_recorded = True
    if is_transformed:  # a tensor tells only of the innermost transform
        wanted = [is_recorded and t.is_floating_point() and not bound.is_zeros(n) for n, t in enumerate(inputs)]
    else:
        wanted = [is_recorded and tensor.requires_grad for tensor in inputs]
    operation = bridge.operation(bound, inputs, tuple(wanted))
    given, inputs = inputs, framework.on_device(operation, inputs)
    if is_transformed:
        outputs = _Run.apply(operation, _Draws(), *inputs)[:-2]
    else:
        _require_gradients(operation, wanted)
        if is_traced(inputs):
            seed = new_seed() if operation.may_draw else None
            outputs = torch_operators.run(torch_operators.name_of(operation), inputs, seed)[:-1]
        else:
            outputs = _Eager.apply(operation, *inputs)
    if not framework.is_on_host:  # results go where the first array came from
        arrays = (t for n, t in enumerate(given) if not (bound.is_zeros(n) or operation.is_by_value(n)))
        home = next((tensor.device for tensor in arrays), framework.device)
        outputs = [output.to(home) for output in outputs]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _is_in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def _require_gradients(operation: Operation, are_needed: Sequence[bool]) -> None:
    for n, is_needed in enumerate(are_needed):
        if is_needed:
            operation.require_gradient(n)


@dataclasses.dataclass(slots=True)
class _Outcome:
    """What a run leaves for its pullback. Under `vmap` there is one for each example."""

    kept: Any = None
    ticket: Tensor | None = None  # if it was traced
    examples: "list[_Outcome] | None" = None


def _save(ctx: Any, operation: Operation, inputs: Sequence[Tensor], outputs: Sequence[Tensor], needs: Needs) -> None:
    """Saves tensors in the context. Only torch holds them from here on, so it frees them and sees any change."""
    ctx.operation, ctx.layouts = operation, [(tensor.shape, tensor.dtype) for tensor in inputs]
    saved = [tensor if n in needs.inputs else None for n, tensor in enumerate(inputs)]
    ctx.save_for_backward(*saved, *[tensor if m in needs.outputs else None for m, tensor in enumerate(outputs)])
    ctx.set_materialize_grads(False)
    if operation.without_gradient:
        ctx.mark_non_differentiable(*[outputs[m] for m in operation.without_gradient])


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, ctx.kept, needs = tensors().run(operation, inputs, lambda: int(new_seed()))
        _save(ctx, operation, inputs, outputs, needs)
        # Only a second derivative needs these, so the user may change them if there is to be none.
        again = [n for n in needs.again if not inputs[n].is_inference()]
        ctx.again = {n: (inputs[n], inputs[n]._version) for n in again}
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, kept, again, count = list(ctx.saved_tensors), ctx.kept, ctx.again, len(ctx.layouts)
        if (kept is not None or again) and not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.kept, ctx.again  # as torch is about to free the saved tensors
        if not (torch.is_grad_enabled() or torch._C._are_functorch_transforms_active() or _is_in_forward_mode()):
            return None, *tensors().pull(ctx.operation, kept, ctx.layouts, saved[:count], saved[count:], cotangents)
        for n, (tensor, version) in again.items() if torch.is_grad_enabled() else ():
            if tensor._version != version:
                reason = f"a second derivative needs an input of `{ctx.operation.name}` that was modified in place."
                raise AdstackError(reason, calling_line(), "Pass a clone of it.")
            saved[n] = tensor
        node = _RunContext(ctx.operation, _Outcome(kept), ctx.layouts, ctx.needs_input_grad[1:])
        return None, *_Pull.apply(node, None, *saved, *cotangents)


@dataclasses.dataclass(frozen=True)
class _Draws:
    """Gives the seeds under `vmap`. Examples share one, unless they differ along an axis whose draws are to differ."""

    example: tuple[int, ...] = ()
    is_forbidden: bool = False
    seeds: dict[tuple[int, ...], Tensor] = dataclasses.field(default_factory=dict)

    def for_example(self, index: int, randomness: str) -> "_Draws":
        example = (*self.example, index) if randomness == "different" else self.example
        return _Draws(example, self.is_forbidden or randomness == "error", self.seeds)

    def seed(self) -> Tensor:
        if self.example not in self.seeds:
            self.seeds[self.example] = new_seed()
        return self.seeds[self.example]

    def drawn(self, operation: Operation) -> int:
        if self.is_forbidden:
            reason = f"`{operation.name}` draws random numbers inside vmap."
            raise UnsupportedError(reason, calling_line(), 'Pass randomness="different" or "same" to vmap.')
        return int(self.seed())


class _Run(torch.autograd.Function):
    """An operation under `torch.func` or forward mode.

    After the results come an empty tensor, which is batched wherever the run was, and the outcome.
    """

    @staticmethod
    def forward(operation: Operation, draws: _Draws, *inputs: Tensor) -> tuple:
        if is_traced(inputs):
            seed = draws.seed() if operation.may_draw else None
            *outputs, ticket = torch_operators.run(torch_operators.name_of(operation), list(inputs), seed)
            outcome = _Outcome(ticket=ticket)
        else:
            outputs, kept, _ = tensors().run(operation, inputs, lambda: draws.drawn(operation))
            outcome = _Outcome(kept)
        return *outputs, torch.empty(0, dtype=torch.uint8, device="cpu"), outcome

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        (operation, _, *given), (*outputs, ctx.marker, outcome) = inputs, output
        _save(ctx, operation, given, outputs, Needs(range(len(given)), operation.may_need.outputs))
        ctx.node = _RunContext(operation, outcome, ctx.layouts)
        ctx.save_for_forward(*given)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        _require_gradients(ctx.operation, ctx.needs_input_grad[2:])
        node = dataclasses.replace(ctx.node, needed=ctx.needs_input_grad[2:])
        return None, None, *_Pull.apply(node, ctx.marker, *ctx.saved_tensors, *cotangents[:-2])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        _require_tangents(ctx.operation, [tangent is not None for tangent in tangents[2:]])
        return *_Push.apply(ctx.node, ctx.marker, *ctx.saved_tensors, *tangents[2:]), None, None

    @staticmethod
    def vmap(info: Any, axes: tuple, operation: Operation, draws: _Draws, *inputs: Tensor) -> tuple[tuple, tuple]:
        rows = [
            _Run.apply(operation, draws.for_example(index, info.randomness), *_example(inputs, axes[2:], index))
            for index in _indices(info, operation)
        ]
        stacked, stacked_axes = _stacked([row[:-1] for row in rows])
        return (*stacked, _Outcome(examples=[row[-1] for row in rows])), (*stacked_axes, None)


@dataclasses.dataclass(frozen=True)
class _RunContext:
    """What the derivatives of one run need to know of it."""

    operation: Operation
    outcome: _Outcome
    layouts: list[ShapeAndType]
    needed: Sequence[bool] = ()  # the gradients that a backward pass was asked for

    def parted(self, given: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """The inputs, the outputs and the cotangents."""
        count = len(self.layouts)
        middle = (count + len(given)) // 2
        return given[:count], given[count:middle], given[middle:]


def _mapped(function: Any, info: Any, axes: tuple, node: _RunContext, *given: Any) -> tuple[tuple, tuple]:
    """The rule for `vmap` of a derivative, whose first tensor is batched wherever the run was."""
    examples = node.outcome.examples if axes[1] is not None else None
    nodes = [
        dataclasses.replace(node, outcome=examples[k]) if examples else node for k in _indices(info, node.operation)
    ]
    return _stacked([function.apply(each, *_example(given, axes[1:], k)) for k, each in enumerate(nodes)])


class _Pull(torch.autograd.Function):
    """From the saved inputs, the saved outputs and the cotangents to the gradients."""

    @staticmethod
    def forward(node: _RunContext, marker: Any, *given: Any) -> tuple:
        operation, outcome = node.operation, node.outcome
        if outcome.ticket is not None:
            return tuple(torch_operators.pull_all(operation, outcome.ticket, *node.parted(given)))
        return tuple(tensors().pull(operation, outcome.kept, node.layouts, *node.parted(given)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        ctx.node, ctx.marker, *given = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*given)
        ctx.save_for_forward(*given)

    @staticmethod
    def backward(ctx: Any, *directions: Any) -> Any:
        """The Hessian is symmetric, so this is forward mode along the directions. It accounts for the outputs too."""
        node = ctx.node
        inputs, outputs, cotangents = node.parted(ctx.saved_tensors)
        needed = zip(directions, ctx.needs_input_grad[2:], strict=False)
        _require_tangents(node.operation, [direction is not None or is_needed for direction, is_needed in needed])
        found = _Push.apply(node, ctx.marker, *inputs, *directions, *cotangents)
        of_outputs, of_gradients = found[: len(outputs)], found[len(outputs) :]
        return None, None, *_for(inputs, of_gradients), *[None] * len(outputs), *_for(cotangents, of_outputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        node = ctx.node
        inputs, outputs, cotangents = node.parted(ctx.saved_tensors)
        of_inputs, _, of_cotangents = node.parted(tangents[2:])
        linear = _Pull.apply(node, ctx.marker, *inputs, *outputs, *of_cotangents)
        if all(tangent is None for tangent in of_inputs):
            return linear
        _require_tangents(
            node.operation, [t is not None or needed for t, needed in zip(of_inputs, node.needed, strict=True)]
        )
        curved = _Push.apply(node, ctx.marker, *inputs, *of_inputs, *cotangents)[len(outputs) :]
        pairs = zip(linear, curved, strict=True)
        return tuple(a if a is None or b is None else a + b for a, b in pairs)

    @staticmethod
    def vmap(info: Any, axes: tuple, node: _RunContext, *given: Any) -> tuple[tuple, tuple]:
        return _mapped(_Pull, info, axes, node, *given)


class _Push(torch.autograd.Function):
    """From the inputs and their tangents to those of the outputs; and if cotangents follow, of the gradients too."""

    @staticmethod
    def forward(node: _RunContext, marker: Any, *given: Any) -> tuple:
        operation, count = node.operation, len(node.layouts)
        if node.outcome.ticket is not None or is_traced(given):
            reason = f"`{operation.name}` has no forward mode and no second derivative inside a traced graph."
            raise UnsupportedError(reason, calling_line(), "Take this derivative outside torch.compile.")
        inputs, tangents, cotangents = given[:count], given[count : 2 * count], given[2 * count :]
        return tensors().push(operation, node.outcome.kept, node.layouts, inputs, tangents, cotangents or None)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        ctx.name = inputs[0].operation.name

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        reason = f"a tangent or a second derivative of `{ctx.name}` cannot be differentiated again."
        raise UnsupportedError(reason, calling_line(), "For a second derivative, take the gradient first.")

    jvp = backward

    @staticmethod
    def vmap(info: Any, axes: tuple, node: _RunContext, *given: Any) -> tuple[tuple, tuple]:
        return _mapped(_Push, info, axes, node, *given)


def _require_tangents(operation: Operation, are_needed: Sequence[bool]) -> None:
    for n, is_needed in enumerate(are_needed):
        if is_needed:
            operation.require_tangent(n)


def _for(given: Sequence[Tensor | None], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else gradient for tensor, gradient in zip(given, gradients, strict=True)]


def _indices(info: Any, operation: Operation) -> range:
    if not info.batch_size:
        raise UnsupportedError(f"`{operation.name}` is mapped over an empty batch.", calling_line(), "Skip the call.")
    return range(info.batch_size)


def _example(values: Sequence[Any], axes: Sequence[int | None], index: int) -> list[Any]:
    return [value if axis is None else value.select(axis, index) for value, axis in zip(values, axes, strict=True)]


def _stacked(rows: Sequence[Sequence[Tensor | None]]) -> tuple[tuple, tuple]:
    columns: list[Any] = list(zip(*rows, strict=True))
    stacked = tuple(None if column[0] is None else torch.stack(column) for column in columns)
    return stacked, tuple(None if tensor is None else 0 for tensor in stacked)
