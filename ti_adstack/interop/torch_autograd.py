"""An operation as a node of torch's autograd graph.

An eager call takes `_Eager`, which costs least. One that torch traces takes the operators. The transforms of
`torch.func` cannot use an operator's gradient, so they take `_Run` and `_Pull`, which end in one of those two ways.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ti_adstack.errors import UnsupportedError, calling_line
from ti_adstack.interop import torch_operators
from ti_adstack.interop.operations import Bridge, Needs, Operation
from ti_adstack.interop.torch_tensors import Layout, is_traced, new_seed, tensors


def call(bridge: Bridge, args: tuple, keywords: dict[str, Any]) -> Any:
    framework = tensors()
    bound, inputs = bridge.bind(framework, args, keywords)
    is_transformed, is_recorded = torch._C._are_functorch_transforms_active(), torch.is_grad_enabled()
    if is_transformed:  # a tensor tells only of the innermost transform
        wanted = [is_recorded and t.is_floating_point() and not bound.is_zeros(n) for n, t in enumerate(inputs)]
    else:
        wanted = [is_recorded and tensor.requires_grad for tensor in inputs]
    operation = bridge.operation(bound, inputs, tuple(wanted))
    framework.require_device(operation, inputs)
    if is_transformed:
        outputs = _Run.apply(operation, _Draws(), *inputs)[:-2]
    else:
        _require_gradients(operation, wanted)
        if is_traced(inputs):
            seed = new_seed() if operation.may_draw else None
            outputs = torch_operators.run(torch_operators.name_of(operation), inputs, seed)[:-1]
        else:
            outputs = _Eager.apply(operation, *inputs)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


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
    """Only torch holds tensors from here on, so it frees them, and sees if they are modified."""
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
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, kept, count = ctx.saved_tensors, ctx.kept, len(ctx.layouts)
        if kept is not None and not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.kept  # as torch is about to free the saved tensors
        if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            return None, *_Pull.apply(ctx.operation, _Outcome(kept), ctx.layouts, None, *saved, *cotangents)
        return None, *tensors().pull(ctx.operation, kept, ctx.layouts, saved[:count], saved[count:], cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise _no_forward_mode(ctx.operation)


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
    """After the results come an empty tensor, which is batched wherever the run was, and the outcome."""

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
        (operation, _, *given), (*outputs, ctx.marker, ctx.outcome) = inputs, output
        _save(ctx, operation, given, outputs, Needs(range(len(given)), operation.may_need.outputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        _require_gradients(ctx.operation, ctx.needs_input_grad[2:])
        saved = ctx.saved_tensors
        return None, None, *_Pull.apply(ctx.operation, ctx.outcome, ctx.layouts, ctx.marker, *saved, *cotangents[:-2])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise _no_forward_mode(ctx.operation)

    @staticmethod
    def vmap(info: Any, axes: tuple, operation: Operation, draws: _Draws, *inputs: Tensor) -> tuple[tuple, tuple]:
        rows = [
            _Run.apply(operation, draws.for_example(index, info.randomness), *_example(inputs, axes[2:], index))
            for index in _indices(info, operation)
        ]
        stacked, stacked_axes = _stacked([row[:-1] for row in rows])
        return (*stacked, _Outcome(examples=[row[-1] for row in rows])), (*stacked_axes, None)


class _Pull(torch.autograd.Function):
    """It takes the saved inputs, the saved outputs and the cotangents, and gives the gradients."""

    @staticmethod
    def forward(operation: Operation, outcome: _Outcome, layouts: list[Layout], marker: Any, *given: Any) -> tuple:
        inputs, outputs, cotangents = _parted(given, len(layouts))
        if outcome.ticket is not None:
            return tuple(torch_operators.pull_all(operation, outcome.ticket, inputs, outputs, cotangents))
        return tuple(tensors().pull(operation, outcome.kept, layouts, inputs, outputs, cotangents))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        ctx.operation = inputs[0]

    @staticmethod
    def backward(ctx: Any, *directions: Any) -> Any:
        reason = f"`{ctx.operation.name}` has no second derivative."
        raise UnsupportedError(reason, calling_line(), "Write this step in torch.")

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise _no_forward_mode(ctx.operation)

    @staticmethod
    def vmap(
        info: Any, axes: tuple, operation: Operation, outcome: _Outcome, layouts: list[Layout], *given: Any
    ) -> tuple[tuple, tuple]:
        examples = outcome.examples if axes[3] is not None else None
        return _stacked(
            [
                _Pull.apply(operation, examples[k] if examples else outcome, layouts, *_example(given, axes[3:], k))
                for k in _indices(info, operation)
            ]
        )


def _parted(given: Sequence[Any], count: int) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
    """`count` inputs, and then as many outputs as cotangents."""
    middle = (count + len(given)) // 2
    return given[:count], given[count:middle], given[middle:]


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


def _no_forward_mode(operation: Operation) -> UnsupportedError:
    return UnsupportedError(f"`{operation.name}` has no forward mode.", calling_line(), "Use reverse mode.")
