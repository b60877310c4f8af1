"""What a check tells the user."""

import dataclasses

import numpy as np

from ti_adstack.errors import AdstackError, Location
from ti_adstack.host.stores import HostStore
from ti_adstack.tools.gradcheck.probes import Probe
from ti_adstack.tools.gradcheck.runs import Runner, RunPurpose, TapedCall
from ti_adstack.tools.gradcheck.survey import Input


class GradcheckError(AdstackError):
    """The gradient disagrees with finite differences, or the check could not tell."""


@dataclasses.dataclass(frozen=True)
class Summary:
    inputs: tuple[str, ...]
    launches: int
    resolution: float  # a relative error of this size in the gradient of any one input would have been seen
    unresolved: tuple[str, ...]  # inputs whose effect is lost in rounding or kinks
    needs_install: bool
    forward_mode: bool = False  # was checked too
    second_order: bool = False

    def __str__(self) -> str:
        text = f"The gradient of {listed(self.inputs)} matches finite differences to {self.resolution:.0e}."
        if self.forward_mode:
            text += " Forward mode agrees with it."
        if self.second_order:
            text += " The second derivatives match finite differences of it."
        if self.unresolved:
            text += f" Finite differences are too rough to judge {listed(self.unresolved)}."
        if self.needs_install:
            text += " This is ti_adstack's gradient, which the program gets only after ti_adstack.install()."
        return text


def listed(names: tuple[str, ...] | list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def element_name(runner: Runner, store: HostStore, element: int) -> str:
    """The name of an element, as the user would index it."""
    index = np.unravel_index(element, [end for _, end in store.whole])
    offsets = (0,) * len(index) if store.array else store.buffer.handle.offsets
    subscript = ", ".join(str(i + offset) for i, offset in zip(index, offsets, strict=True)) or "None"
    name = runner.memory.name(store)
    field, bracket, component = name.rpartition("[")
    is_component = bracket and component[:-1].isdigit() and not store.array
    return f"{field}[{subscript}][{component}" if is_component else f"{name}[{subscript}]"


def call_name(calls: list[TapedCall], position: int) -> str:
    """Launches are counted from one, without those that Taichi makes for `fill` or `to_numpy`."""
    callee = calls[position].callee
    if callee.is_taichis_own:
        return f"Taichi's own kernel `{callee.name}`"
    counted = [not call.callee.is_taichis_own for call in calls]
    kind = "block" if callee.is_block else "kernel"
    return f"launch {sum(counted[: position + 1])} of {sum(counted)}, the {kind} `{callee.name}`"


def mismatch(
    runner: Runner, calls: list[TapedCall], source: Input, probe: Probe, where: Location | None
) -> GradcheckError:
    first, last = (element_name(runner, source.store, end(probe.elements)) for end in (np.min, np.max))
    if probe.elements.size == 1:
        subject, length = f"`{first}`", probe.direction[0]
    else:
        subject = f"a signed mean over {probe.elements.size:,} elements from `{first}` to `{last}`"
        length = np.abs(probe.direction).sum()
    claimed, measured, doubt = np.array([probe.claimed, probe.claimed + probe.excess, probe.doubt]) / length + 0.0
    numbers = (
        f"For {subject} the gradient is {claimed:.6g}, and finite differences give {measured:.6g} ± {abs(doubt):.1g}."
    )
    if probe.elements.size > 1:
        numbers += " Rounding hides the single elements, so jumps in the function would look the same."
    if probe.call is None:
        fix = "No single launch is at fault. Look for a value that passes through Python, which cuts its gradient."
        return GradcheckError(f"the gradient is wrong. {numbers}", where, fix)
    call = calls[probe.call]
    reason = f"the gradient first goes wrong in {call_name(calls, probe.call)}. {numbers}"
    return GradcheckError(reason, call.where or where, _remedy(runner, calls, source, probe))


def _remedy(runner: Runner, calls: list[TapedCall], source: Input, probe: Probe) -> str:
    assert probe.call is not None
    if cut := _moving_without_gradient(runner, calls, source, probe):
        name = runner.memory.name(source.store)
        return f"The path from `{name}` is cut at {listed(cut)}, which has no gradient. Give it needs_grad=True."
    if calls[probe.call].callee.is_block:
        return (
            "Check its ti.ad.grad_for function: it must add to the gradients of what the block reads, and clear those "
            "of what it overwrites. A block under ti.ad.no_grad passes no gradient."
        )
    return (
        "Check the custom derivatives and ti.stop_grad calls in this kernel, and arguments that Python computes from "
        "a field. If there are none, please report the kernel."
    )


def _moving_without_gradient(runner: Runner, calls: list[TapedCall], source: Input, probe: Probe) -> list[str]:
    """What the faulty call reads that depends on the input, yet has no gradient."""
    assert probe.call is not None
    memory, position = runner.memory, probe.call
    call, seen = calls[position], []
    read = [store for store in call.reads if store.buffer.type.is_float and store not in memory.gradients]

    class Values(RunPurpose):
        def on_the_way_up(self, boundary: int) -> None:
            if boundary in (position, position + 1):
                seen.append([memory.read(store) for store in read])

    moved = source.values.copy()
    moved.flat[probe.elements] += 1e-3 * probe.direction
    runner.run(Values(), {})
    runner.run(Values(), {source.store: moved})
    pairs = list(zip(seen[:2], seen[2:], strict=False))
    moving = (k for k in range(len(read)) if any(not np.array_equal(a[k], b[k], equal_nan=True) for a, b in pairs))
    return [memory.name(read[k]) for k in moving]
