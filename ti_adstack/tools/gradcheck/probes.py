"""Moves an input along one direction, and compares what follows with what the gradients foretold.

Weighted by their gradients, the values before a call and those after it must move alike. The same holds for the inputs
and the results of the whole function. A single call is the sharper test, as it is not blurred by the rounding of a
large loss, and it tells where the fault is.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ti_adstack.host.stores import HostStore
from ti_adstack.tools.gradcheck import differences
from ti_adstack.tools.gradcheck.differences import Ladder
from ti_adstack.tools.gradcheck.runs import Runner, RunPurpose
from ti_adstack.tools.gradcheck.survey import Claims, Input, Term


class Probe(NamedTuple):
    """Slopes are per unit of a relative step."""

    elements: np.ndarray
    direction: np.ndarray
    claimed: float
    excess: float  # of finite differences over the gradient
    doubt: float
    sharpness: float  # the least excess in a typical call that would have been seen
    call: int | None  # the first that disagrees
    is_kinked: bool

    def disagrees(self, tolerance: float) -> bool:
        return abs(self.excess) > self.doubt + tolerance


class Prober:
    def __init__(self, runner: Runner, claims: Claims, ladder: Ladder, epsilon: float, is_rough: bool = False) -> None:
        """If `is_rough`, the errors of each call are taken to reach the result, however small that is."""
        self.runner, self.claims, self.ladder = runner, claims, ladder
        self._epsilon, self._is_rough = epsilon, is_rough
        self._unmoved: dict[int, tuple[np.ndarray, float]] = {}  # by term: its values, and its largest product
        self.is_finite = bool(np.isfinite(self._measure({})[1][0]))

    def probe(
        self, source: Input, elements: np.ndarray, direction: np.ndarray, tolerance: float, shrink: float = 1.0
    ) -> Probe:
        """`tolerance` is the least disagreement for which a call is blamed."""
        ladder = self.ladder._replace(longest=self.ladder.longest * shrink)
        gradient, start = self.claims.gradients[source.store].flat[elements], source.values.flat[elements]

        roundings: list[np.ndarray] = []

        def excess(step: float) -> np.ndarray:
            moved = source.values.copy()
            moved.flat[elements] = (start + step * direction).astype(source.store.buffer.type.numpy)
            found, rounding = self._measure({source.store: moved})
            roundings.append(rounding)
            found[0] -= gradient @ (moved.flat[elements] - start)
            return found

        ahead, behind = (np.array([excess(sign * step) for step in ladder.steps]) for sign in (1, -1))
        rounding = np.fmax.reduce([np.where(np.isfinite(found), found, np.nan) for found in roundings])
        values, doubts, is_kinked = differences.estimate(ladder, ahead, behind, rounding)
        claimed = float(gradient @ direction)
        if _is_chaotic(ahead[:, 0] + claimed * ladder.steps, rounding[0]):
            doubts[:] = np.inf
        blamed = 1 + np.flatnonzero(np.abs(values[1:]) > doubts[1:] + tolerance)
        excess_slope, doubt = values[0], doubts[0]
        # Blocks may hand a gradient to one another in their own way, so only what their errors add up to counts.
        if blamed.size and doubts[blamed].sum() < doubt and abs(values[blamed].sum() - values[0]) < 2 * doubt:
            excess_slope, doubt = values[blamed].sum(), doubts[blamed].sum()
        sharpness = min(doubts[0], np.median(doubts[1:]))
        call = int(blamed[0]) - 1 if blamed.size else None
        return Probe(elements, direction, claimed, excess_slope, doubt, sharpness, call, bool(is_kinked[0]))

    def _measure(self, inputs: Mapping[HostStore, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """How far the result has moved, then what each call adds to that; and how much rounding may be in each."""
        claims, memory, count = self.claims, self.runner.memory, len(self.claims.entering)
        sums, squares = np.zeros(1 + count), np.zeros(1 + count)

        @np.errstate(all="ignore")
        def add(position: int, sign: int, terms: list[Term]) -> None:
            for term in terms:
                values = memory.read(term.store, term.box).ravel()
                if id(term) not in self._unmoved:
                    self._unmoved[id(term)] = (
                        values,
                        np.abs(term.weights.ravel() * values)[term.weights.ravel() != 0].max(initial=0),
                    )
                unmoved, largest = self._unmoved[id(term)]
                # Elements that stay the same add no rounding, except that a move may have been rounded away.
                moved = np.flatnonzero((values != unmoved) & (term.weights.ravel() != 0))
                weights, values = term.weights.ravel()[moved], values[moved]
                sums[position] += sign * (weights * (values - unmoved[moved])).sum()
                squares[position] += max(np.square(weights * values).sum(), largest**2)

        class Sums(RunPurpose):
            def on_the_way_up(self, boundary: int) -> None:
                if boundary < count:
                    add(1 + boundary, -1, claims.entering[boundary])
                if 0 < boundary <= count:
                    add(boundary, 1, claims.leaving[boundary - 1])

        if len(self.runner.run(Sums(), inputs)) != count:
            sums[1:] = np.nan
        add(0, 1, claims.outputs)
        if self._is_rough:
            squares[0] = squares.sum()
        return sums, self._epsilon * np.sqrt(squares)


def _is_chaotic(moves: np.ndarray, rounding: float) -> bool:
    """The shortest steps move the result about as far as the longest, and by much more than rounding."""
    return bool(np.abs(moves[-2:]).max() > max(np.abs(moves[:2]).max() / 10, 1000 * rounding))
