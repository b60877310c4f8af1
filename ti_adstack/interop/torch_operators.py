"""The operators `ti_adstack::run` and `ti_adstack::pull`, which stand for operations in the graphs that torch traces.

A string names the operation. What a run keeps for its pullback lives as long as the storage of an extra result, its
ticket, which the graph hands to `pull`.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ti_adstack.errors import AdstackError, UnsupportedError, calling_line
from ti_adstack.interop.operations import Operation
from ti_adstack.interop.torch_tensors import tensors

# Written out, since older torch cannot infer them from `list[Tensor]`.
_RUN = "(str name, Tensor[] inputs, Tensor? seed) -> Tensor[]"
_PULL = "(str name, Tensor ticket, Tensor[] inputs, Tensor?[] outputs, Tensor?[] cotangents) -> Tensor[]"

_operations: dict[str, Operation] = {}
_names: dict[Hashable, str] = {}
_kept: dict[int, Any] = {}  # by the address of the ticket


def name_of(operation: Operation) -> str:
    """The string that stands for an operation in a graph.

    It tells the types of the results, since torch's compile cache takes equal graphs for the same in any process.
    """
    if operation.key not in _names:
        name = _names[operation.key] = f"{operation.name} #{len(_names)} {operation.outline}"
        _operations[name] = operation
    return _names[operation.key]


@torch.library.custom_op("ti_adstack::run", mutates_args=(), schema=_RUN)
def run(name: str, inputs: list[Tensor], seed: Tensor | None) -> list[Tensor]:
    """The results, and then the ticket."""
    outputs, kept, _ = tensors().run(_operation(name), inputs, lambda: int(seed))  # type: ignore[arg-type]
    ticket = torch.full((1,), kept is not None, dtype=torch.uint8, device="cpu")
    if kept is not None:
        _kept[ticket.data_ptr()] = kept
        weakref.finalize(ticket.untyped_storage(), _kept.pop, ticket.data_ptr()).atexit = False
    return [*outputs, ticket]


@run.register_fake
def _(name: str, inputs: list[Tensor], seed: Tensor | None) -> list[Tensor]:
    outputs = [tensors().empty(shape, getattr(torch, dtype)) for shape, dtype, _ in _operation(name).results(inputs)]
    return [*outputs, torch.empty(1, dtype=torch.uint8, device="cpu")]


@torch.library.custom_op("ti_adstack::pull", mutates_args=(), schema=_PULL)
def pull(
    name: str, ticket: Tensor, inputs: list[Tensor], outputs: list[Tensor | None], cotangents: list[Tensor | None]
) -> list[Tensor]:
    """The gradient of each wanted input."""
    operation, kept = _operation(name), _kept.get(ticket.data_ptr())
    if kept is None and ticket.item():
        reason = f"the tensors that a compiled graph saved for `{operation.name}` were copied, which loses its Tape."
        raise AdstackError(reason, calling_line(), "Call it outside saved_tensors_hooks, or outside torch.compile.")
    layouts = [(tensor.shape, tensor.dtype) for tensor in inputs]
    gradients = tensors().pull(operation, kept, layouts, inputs, outputs, cotangents)
    return [gradient for gradient in gradients if gradient is not None]


@pull.register_fake
def _(name: str, ticket: Tensor, inputs: list[Tensor], outputs: Any, cotangents: Any) -> list[Tensor]:
    pairs = zip(inputs, _operation(name).wanted, strict=True)
    return [tensors().empty(tensor.shape, tensor.dtype) for tensor, is_wanted in pairs if is_wanted]


def pull_all(
    operation: Operation, ticket: Tensor, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]
) -> list[Tensor | None]:
    """As `pull`, with None for each input that is not wanted."""
    found = iter(pull(name_of(operation), ticket, list(inputs), list(outputs), list(cotangents)))
    return [next(found) if is_wanted else None for is_wanted in operation.wanted]


def _operation(name: str) -> Operation:
    if name not in _operations:
        reason = f"this graph calls `{name.partition(' ')[0]}`, and was traced in another process."
        raise AdstackError(reason, calling_line(), "Trace it again here.")
    return _operations[name]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    operation, (*results, ticket) = _operation(inputs[0]), output
    ctx.operation, ctx.count, needed = operation, len(results), operation.may_need.outputs
    ctx.save_for_backward(ticket, *[result if m in needed else None for m, result in enumerate(results)], *inputs[1])
    ctx.mark_non_differentiable(*[results[m] for m in operation.without_gradient])


def _backward(ctx: Any, cotangents: list[Tensor | None]) -> tuple:
    operation, (ticket, *saved) = ctx.operation, ctx.saved_tensors
    if any(
        is_needed > is_wanted for is_needed, is_wanted in zip(ctx.needs_input_grad[1], operation.wanted, strict=True)
    ):
        reason = f"`{operation.name}` was traced with an input that needed no gradient, and now it needs one."
        raise UnsupportedError(reason, calling_line(), "Trace it again, with requires_grad=True for that input.")
    return None, pull_all(operation, ticket, saved[ctx.count :], saved[: ctx.count], cotangents[:-1]), None


run.register_autograd(_backward, setup_context=_save)
