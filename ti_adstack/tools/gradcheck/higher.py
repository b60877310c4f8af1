"""Checks tangents against a gradient that has passed, and second derivatives against differences of that gradient."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ti_adstack.derivatives.products import Motion, along
from ti_adstack.errors import Location
from ti_adstack.host.stores import HostStore
from ti_adstack.tools.gradcheck import differences
from ti_adstack.tools.gradcheck.differences import Ladder
from ti_adstack.tools.gradcheck.findings import GradcheckError
from ti_adstack.tools.gradcheck.runs import Runner, RunPurpose
from ti_adstack.tools.gradcheck.survey import Claims, Input

_PROJECTIONS = 4  # of each gradient, with random signs
_SAFETY = 64  # units of rounding
_BLOCKS = "Check the custom derivatives and blocks on the way. If there are none, please report the function."


class HigherChecks:
    def __init__(
        self,
        runner: Runner,
        claims: Claims,
        sources: Sequence[Input],
        epsilon: float,
        rtol: float,
        where: Location | None,
    ) -> None:
        self._runner, self._claims, self._sources = runner, claims, sources
        self._epsilon, self._rtol, self._where = epsilon, rtol, where
        self._random = np.random.default_rng(1)

    def check_tangents(self) -> None:
        for source in self._sources:
            direction = self._direction(source)
            with self._moving(source, direction, with_gradients=False) as motion:
                self._runner.function()
                terms = [np.ravel(term.weights * motion.tangent(term.store)) for term in self._claims.outputs]
            expected, found = np.ravel(self._claims.gradients[source.store] * direction), np.concatenate(terms)
            size = max(np.linalg.norm(expected), np.linalg.norm(found))
            if not abs(found.sum() - expected.sum()) <= size * (self._rtol + _SAFETY * self._epsilon):
                raise GradcheckError(
                    f"forward mode is wrong. Along a random direction of `{self._runner.memory.name(source.store)}` "
                    f"the tangent is {found.sum():.6g}, and the gradient gives {expected.sum():.6g}.",
                    self._where,
                    _BLOCKS,
                )

    def check_second_derivatives(self, ladder: Ladder) -> None:
        name, is_resolved = self._runner.memory.name, False
        for source in self._sources:
            direction = self._direction(source)
            weights = {other.store: [self._direction(other) for _ in range(_PROJECTIONS)] for other in self._sources}
            claimed, sizes = _projected(weights, self._product(source, direction))
            start, start_sizes = _projected(weights, self._claims.gradients)

            ahead, behind = (
                np.array(
                    [
                        _projected(weights, self._gradients(source, t * direction))[0] - start - t * claimed
                        for t in steps
                    ]
                )
                for steps in (ladder.steps, -ladder.steps)
            )
            excess, doubts, _ = differences.estimate(ladder, ahead, behind, self._epsilon * start_sizes)
            is_resolved |= bool((doubts <= np.maximum(sizes, start_sizes) / 4).any())
            for column in np.flatnonzero(~(np.abs(excess) <= doubts + self._rtol * sizes)).tolist():
                other = self._sources[column // _PROJECTIONS]
                raise GradcheckError(
                    f"the second derivative in `{name(source.store)}` and `{name(other.store)}` is wrong. Along "
                    f"random directions it is {claimed[column]:.6g}, and finite differences of the gradient give "
                    f"{claimed[column] + excess[column]:.6g} ± {doubts[column]:.1g}.",
                    self._where,
                    _BLOCKS,
                )
        if not is_resolved:
            fix = "Move the inputs away from kinks, take fewer time steps, use f64, or pass another `step`."
            raise GradcheckError("finite differences are too rough to judge the second derivatives.", self._where, fix)

    def _direction(self, source: Input) -> np.ndarray:
        direction, count = np.zeros(source.values.shape), source.elements.size
        direction.flat[source.elements] = self._random.uniform(0.5, 1, count) * self._random.choice([-1, 1], count)
        return direction * source.scales

    @contextlib.contextmanager
    def _moving(self, source: Input, direction: np.ndarray, with_gradients: bool) -> Iterator[Motion]:
        self._runner.reset({}, backward=with_gradients)
        with along([source.store], [direction], with_gradients) as motion:
            yield motion

    def _product(self, source: Input, direction: np.ndarray) -> dict[HostStore, np.ndarray]:
        with self._moving(source, direction, with_gradients=True) as motion:
            with self._runner.plain_tape():
                self._runner.function()
                for term in self._claims.outputs:
                    motion.seed(term.store, term.weights)
            return {other.store: motion.tangent_of_gradient(other.store) for other in self._sources}

    def _gradients(self, source: Input, move: np.ndarray) -> dict[HostStore, np.ndarray]:
        memory, outputs, count = self._runner.memory, self._claims.outputs, len(self._claims.entering)

        class Seeding(RunPurpose):
            def on_the_way_up(self, boundary: int) -> None:
                for term in outputs if boundary == count else ():
                    memory.write(memory.gradients[term.store], term.weights)

        self._runner.run(Seeding(), {source.store: source.values + move}, backward=True)
        return {other.store: memory.read(memory.gradients[other.store]) for other in self._sources}


def _projected(
    weights: Mapping[HostStore, Sequence[np.ndarray]], arrays: Mapping[HostStore, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Each weighted sum, and the size of its terms."""
    products = [(row * arrays[store])[row != 0] for store, rows in weights.items() for row in rows]
    return np.array([terms.sum() for terms in products]), np.array([np.linalg.norm(terms) for terms in products])
