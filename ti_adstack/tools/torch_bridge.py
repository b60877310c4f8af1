"""A kernel over ndarrays as a node of torch's autograd graph. This is the only module that imports torch.

The kernel sees detached aliases of the user's tensors, whose gradients are ours alone. So nothing is added to a
user's `.grad` except by torch, which is what keeps a gradient from being counted twice.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import taichi as ti
import torch

from ti_adstack.compile.instance import Instance
from ti_adstack.errors import AdstackError, UnsupportedError
from ti_adstack.host import kernels, state
from ti_adstack.launch.backward import Backward
from ti_adstack.launch.forward import Forward
from ti_adstack.launch.launch import Launch
from ti_adstack.launch.records import NOTHING, Recorded
from ti_adstack.session.dispatch import dispatcher
from ti_adstack.tools.bridged_kernel import BridgedKernel


@dataclasses.dataclass(frozen=True)
class _Request:
    bridged: BridgedKernel
    args: tuple  # with None in place of each tensor
    positions: Sequence[int]  # of the tensors
    written: Sequence[int]
    fresh: Sequence[int]  # zeros that the bridge made, which nobody else holds
    is_differentiated: bool


def call(bridged: BridgedKernel, given: tuple) -> Any:
    args = list(given)
    for k, value in enumerate(args):
        if k not in bridged.array_positions and isinstance(value, torch.Tensor):
            if value.requires_grad:
                fix = "Declare it as ti.types.ndarray(ndim=0), or pass tensor.detach()."
                raise bridged.bad_argument(k, "is passed by value, so it can have no gradient", fix)
            args[k] = value.tolist()
    tensors = [args[k] for k in bridged.array_positions if isinstance(args[k], torch.Tensor)]
    fresh = [k for k in bridged.array_positions if not isinstance(args[k], torch.Tensor)]
    device = _kernel_device(tensors)
    home = tensors[0].device if tensors else device
    for k in bridged.array_positions:
        args[k] = _zeros(bridged, k, args[k], tensors, device) if k in fresh else args[k].to(device)

    inputs = {k: args[k] for k in bridged.array_positions}
    written = bridged.written(tuple(inputs[k].detach() if k in inputs else value for k, value in enumerate(args)))
    is_differentiated = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    scalars = tuple(None if k in inputs else value for k, value in enumerate(args))
    request = _Request(bridged, scalars, bridged.array_positions, written, fresh, is_differentiated)
    results = tuple(result.to(home) for result in _Kernel.apply(request, *inputs.values()))
    return results[0] if len(results) == 1 else results


def _kernel_device(tensors: Sequence[torch.Tensor]) -> torch.device:
    if state.device().name != "cuda" or not torch.cuda.is_available():
        return torch.device("cpu")
    return next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cuda"))


def _zeros(
    bridged: BridgedKernel, position: int, shape: Any, tensors: Sequence[torch.Tensor], device: torch.device
) -> torch.Tensor:
    shape = (shape,) if isinstance(shape, int) else shape
    if not isinstance(shape, tuple) or not all(isinstance(extent, int) and extent >= 0 for extent in shape):
        fix = "Pass a torch tensor, or a shape such as (n, 3) for an array of zeros."
        raise bridged.bad_argument(position, f"is an array, and got a {type(shape).__name__}", fix)
    if declared := bridged.declared_type(position):
        return torch.zeros(shape, dtype=getattr(torch, declared.numpy.name), device=device)
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)
    return torch.zeros(shape, dtype=dtype, device=device)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: _Request, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given, aliases = dict(zip(request.positions, tensors, strict=True)), {}
        for (k, tensor), needs_gradient in zip(given.items(), ctx.needs_input_grad[1:], strict=True):
            is_copied = k in request.written and k not in request.fresh
            alias = _packed(tensor, is_copied)
            has_gradient = needs_gradient or (k in request.written and tensor.is_floating_point())
            aliases[k] = alias.requires_grad_(request.is_differentiated and has_gradient)
        args = tuple(aliases.get(k, value) for k, value in enumerate(request.args))
        launch = Launch(request.bridged.instance(args), args)
        forward, positions = Forward(launch, request.is_differentiated), request.bridged.positions_of(launch.instance)
        if not forward.choice.is_ours:
            for alias in aliases.values():
                alias.requires_grad_(False)  # Taichi's own launch would allocate gradients that it never uses
        recorded = _in_step_with_torch(tensors, lambda: _run_forward(launch, forward))

        results = {k: aliases[k].detach() for k in request.written}
        if request.is_differentiated:
            footprint = launch.case.footprint
            needed = {positions[part.buffer]: None for part in footprint.needs_on_exit if part.buffer in positions}
            kept = {k: results.get(k, given[k]) for k in needed}
            for k in (positions[part.buffer] for part in footprint.needs_on_entry):
                kept[k] = torch.zeros_like(given[k]) if k in request.fresh else given[k]
            ctx.save_for_backward(*kept.values())
            # Only torch holds tensors from here on, so it frees them, and sees if they are modified.
            ctx.kept, ctx.request, ctx.runtime = list(kept), request, state.runtime()
            ctx.instance, ctx.case, ctx.forward_pass, ctx.recorded = launch.instance, launch.case, forward, recorded
            ctx.layouts = {k: (alias.shape, alias.dtype, alias.device) for k, alias in aliases.items()}
            ctx.mark_non_differentiable(*(result for result in results.values() if not result.is_floating_point()))
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        request, instance, aliases = ctx.request, ctx.instance, {}
        _require_first_order(instance, ctx.runtime)
        kept = dict(zip(ctx.kept, ctx.saved_tensors, strict=True))
        seeded = dict(zip(request.written, seeds, strict=True))
        for buffer, k in request.bridged.positions_of(instance).items():
            shape, dtype, device = ctx.layouts[k]
            if k in kept:
                # The forward pass wrote to a copy, so the adjoint must not find it sharing memory either.
                is_shared = any(_storage(kept[k]) == _storage(other) for j, other in kept.items() if j != k)
                alias = aliases[k] = _packed(kept[k], is_copied=is_shared and k in request.written)
            else:
                alias = aliases[k] = torch.empty(shape, dtype=dtype, device=device)
            if buffer.grad:
                alias.requires_grad_()  # or Taichi's own adjoint, where it serves, takes the array for a constant
                # The adjoint of a store clears its gradient, and a seed may be shared or broadcast.
                alias.grad = _packed(seeded[k], is_copied=True) if k in seeded else torch.zeros_like(alias)
        launch = Launch(instance, tuple(aliases.get(k, value) for k, value in enumerate(request.args)))
        launch.case = ctx.case  # for which the arrays may have been one and the same
        _in_step_with_torch(seeds, lambda: _run_adjoint(launch, ctx.forward_pass, ctx.recorded))
        wanted = zip(request.positions, ctx.needs_input_grad[1:], strict=True)
        return None, *(aliases[k].grad if needs_gradient else None for k, needs_gradient in wanted)


def _packed(tensor: torch.Tensor, is_copied: bool = False) -> torch.Tensor:
    alias = tensor.detach().resolve_neg()
    return alias.clone(memory_format=torch.contiguous_format) if is_copied else alias.contiguous()


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _require_first_order(instance: Instance, runtime: Any) -> None:
    if torch.is_grad_enabled():
        reason = f"`{instance.name}` has no second derivative, and this backward pass has create_graph=True."
        raise UnsupportedError(reason, instance.where, "Leave create_graph out, or write this step in torch.")
    if runtime is not state.runtime():
        reason = f"ti.init or ti.reset was called between the forward and backward passes of `{instance.name}`."
        raise AdstackError(reason, instance.where, "Call backward() first.")


def _run_forward(launch: Launch, forward: Forward) -> Recorded:
    if not forward.is_recording:
        forward.once(launch)()
        return NOTHING
    seeds = dispatcher.registry.seeds.next() if launch.case.model.draws else {}
    return forward.recorder(launch, (), None)[0](seeds, True, None)


def _run_adjoint(launch: Launch, forward: Forward, recorded: Recorded) -> None:
    backward = Backward(launch, forward, launch.instance.options.budget)
    backward.compile()
    backward.command(recorded, False, dispatcher.log.note)()
    dispatcher.log.launches[launch.instance] += 1


def _in_step_with_torch(tensors: Sequence[torch.Tensor], run: Callable[[], Any]) -> Any:
    """Taichi and torch each have a CUDA stream of their own."""
    if device := next((tensor.device for tensor in tensors if tensor.is_cuda), None):
        torch.cuda.current_stream(device).synchronize()
    with kernels.unobserved():
        result = run()
    if not state.device().is_cpu:
        ti.sync()
    return result
