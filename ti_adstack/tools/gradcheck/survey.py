"""Finds the inputs of a function, and the gradient that the Tape claims between each call and the next."""

from typing import NamedTuple

import numpy as np

from ti_adstack.host.stores import HostStore, slices
from ti_adstack.memory.parts import BoxSet
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.tools.gradcheck.runs import Runner, RunPurpose, TapedCall

_NUDGE = 2.0**-12


class Input(NamedTuple):
    store: HostStore
    values: np.ndarray
    scales: np.ndarray  # what a step is a fraction of
    elements: np.ndarray  # the flat indices whose first values are read


class Term(NamedTuple):
    """The gradient of part of a store at a boundary. Weighted by it, the values there stand in for the loss."""

    store: HostStore
    box: Box
    weights: np.ndarray


class Claims(NamedTuple):
    outputs: list[Term]
    entering: list[list[Term]]  # for each call
    leaving: list[list[Term]]
    gradients: dict[HostStore, np.ndarray]  # of the inputs


def find_inputs(runner: Runner, calls: list[TapedCall]) -> list[Input]:
    """An input is an element with a gradient that, nudged before the run, is still nudged when a kernel reads it."""
    memory = runner.memory
    memory.restore()
    stores = [store for store in dict.fromkeys(s for call in calls for s in call.reads) if store in memory.gradients]
    values = {store: memory.read(store) for store in stores if store is not runner.loss and not store.buffer.is_hidden}
    scales = {store: _scales(array) for store, array in values.items()}
    nudged, is_read = {}, {store: np.zeros(array.shape, bool) for store, array in values.items()}
    for store, array in values.items():
        memory.write(store, array + scales[store] * max(_NUDGE, 2 * float(np.finfo(store.buffer.type.numpy).eps)))
        nudged[store] = memory.read(store)

    class Reads(RunPurpose):
        def before_read(self, store: HostStore, box: Box) -> None:
            if store in nudged:
                is_read[store][slices(box)] |= memory.read(store, box) == nudged[store][slices(box)]

    runner.run(Reads(), nudged)
    # The inactive cells of a sparse field take no nudge, and nor does an infinity.
    elements = {store: np.flatnonzero(is_read[store] & (nudged[store] != values[store])) for store in values}
    return [Input(store, values[store], scales[store], found) for store, found in elements.items() if found.size]


def _scales(values: np.ndarray) -> np.ndarray:
    """At least the typical size where that cannot change a sign: zero is where most kinks and poles are."""
    sizes = np.abs(np.where(np.isfinite(values), values, 0))
    typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
    return np.where(sizes > 0, np.maximum(sizes, np.minimum(typical, 30 * sizes)), typical)


def find_claims(runner: Runner, calls: list[TapedCall], inputs: list[Input], random: np.random.Generator) -> Claims:
    """One backward pass, from the loss, or else from random weights on the results."""
    memory, results = runner.memory, _results(runner, calls)
    # A block may leave anything in the gradient of its own scratch fields.
    carried = {*results, *(store for call in calls for store in call.reads)} & memory.gradients.keys()
    claims = Claims([], [[] for _ in calls], [[] for _ in calls], {})

    def terms(call: TapedCall) -> list[Term]:
        touched = BoxSet()
        touched.add((s, box, None) for part in (call.reads, call.writes) for s in part for box in part[s])
        parts = [(store, box) for store in touched if store in carried for box in touched.inside(store, store.whole)]
        found = [Term(store, box, memory.read(memory.gradients[store], box)) for store, box in parts]
        return [term for term in found if term.weights.any()]

    class Gradients(RunPurpose):
        def on_the_way_up(self, boundary: int) -> None:
            if boundary != len(calls):
                return
            for store, written in results.items():
                seeds = np.zeros([end for _, end in store.whole])
                for box in written:
                    shape = seeds[slices(box)].shape
                    seeds[slices(box)] = random.uniform(0.5, 1.5, shape) * random.choice([-1, 1], shape)
                memory.write(memory.gradients[store], 1.0 if store is runner.loss else seeds)
                claims.outputs.append(Term(store, store.whole, memory.read(memory.gradients[store])))
            self.on_the_way_down(boundary)

        def on_the_way_down(self, boundary: int) -> None:
            if boundary < len(calls):
                claims.entering[boundary] = terms(calls[boundary])
            if 0 < boundary <= len(calls):
                claims.leaving[boundary - 1] = terms(calls[boundary - 1])

    runner.run(Gradients(), {}, backward=True)
    claims.gradients.update({source.store: memory.read(memory.gradients[source.store]) for source in inputs})
    return claims


def _results(runner: Runner, calls: list[TapedCall]) -> BoxSet:
    results = BoxSet()
    if runner.loss:
        results.add([(runner.loss, runner.loss.whole, None)])
    else:
        written = ((store, box, None) for call in calls for store in call.writes for box in call.writes[store])
        results.add(part for part in written if part[0] in runner.memory.gradients)
    return results
