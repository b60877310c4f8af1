"""Puts a solve on a Tape as two steps. One finds memory as the block left it, and the other as the block found it."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ti_adstack.derivatives import operands
from ti_adstack.derivatives.implicit.equations import Equations
from ti_adstack.derivatives.implicit.systems import Solver, System, by_conjugate_gradients
from ti_adstack.derivatives.implicit.unknowns import Unknowns
from ti_adstack.derivatives.implicit.writes import Writes
from ti_adstack.derivatives.operands import Vector
from ti_adstack.derivatives.sparse.transcript import Transcript
from ti_adstack.errors import AdstackError, Location, OptionError, UnsupportedError
from ti_adstack.host.stores import HostStore, slices
from ti_adstack.memory.parts import BoxSet, Part, Touches
from ti_adstack.memory.stores import Copy, restore
from ti_adstack.passes.analysis import boxes
from ti_adstack.session.dispatch import dispatcher
from ti_adstack.session.journal import Journal
from ti_adstack.session.python.follower import has_tracked
from ti_adstack.session.steps import SolveStep
from ti_adstack.tape.steps import Step


@dataclasses.dataclass
class Problem:
    """The equations of a solve, and its unknowns."""

    function: Callable[[], Any]
    unknowns: Sequence[Sequence[HostStore]]
    outputs: Vector  # the residuals, or the loss
    is_loss: bool
    where: Location | None
    fixed: Sequence[Any] | None = None  # a mask for each group of unknowns
    solver: Solver | None = None
    # Of a linear system: the outputs are to equal this, and not zero.
    right_side: Vector | None = None
    is_symmetric: bool = False


@contextlib.contextmanager
def solving(journal: Journal, problem: Problem) -> Iterator[None]:
    """Runs a block apart from the Tape, and then puts the solve's two steps on it."""
    writes = Writes(journal.stores)
    try:
        with dispatcher.suspended():
            try:
                with dispatcher.watched_by(writes):
                    yield
            finally:
                writes.restore_gradients()
            transcript = Transcript(problem.function, journal.stores, zeroed=problem.outputs.stores)
            solve = _Solve(problem, transcript, writes.old_values, journal)
    except BaseException:
        reason = "this solve failed on the Tape, so the Tape has no gradient."
        fix = "Let the exception leave the Tape's `with` block, and start a new Tape."
        journal.failure = journal.failure or AdstackError(reason, problem.where, fix)
        raise
    journal.look_for_lost_fields(in_block=False)
    old = writes.old_values
    new = [copy.store.save(copy.box) for copy in old]
    restore(old)  # for as long as it takes the Tape to save them

    def write_results() -> None:
        restore(new)
        new.clear()  # for a replay, the Tape keeps them within its budget

    try:
        journal.put(None, lambda: Step(Touches(needs_on_entry=solve.compared), None, solve.pull_back), False)
        touches = Touches(solve.read, [(copy.store, copy.box, None) for copy in old], needs_on_exit=solve.needed)
        journal.put(None, lambda: SolveStep(touches, write_results, solve.linearise), False)
    finally:
        write_results()


class _Solve:
    """The adjoints of the two steps."""

    def __init__(self, problem: Problem, transcript: Transcript, old: Sequence[Copy], journal: Journal) -> None:
        self._problem, self._transcript, self._stores = problem, transcript, journal.stores
        transcript.forget_memory()
        _require_repeatable(transcript, journal)
        outputs, right, read, self._written = problem.outputs, problem.right_side, BoxSet(), defaultdict(list)
        read.add(part for event in transcript.events for part in event.touches.reads if part[0] not in outputs.stores)
        read.add((store, box, None) for store, box, _ in (right.parts if right else ()))
        for copy in old:
            self._written[copy.store].append(copy.box)
        shapes = [(len(group), group[0].whole) for group in problem.unknowns]
        self._is_paired = problem.is_loss or shapes == outputs.shapes
        groups = []
        for group in problem.unknowns:
            used = [box for store in group for box in (*read.get(store, ()), *self._written.get(store, ()))]
            is_whole = not used or (self._is_paired and not problem.is_loss)
            groups.append((group, group[0].whole if is_whole else boxes.hull(used)))
        self._unknowns = Vector(groups)
        self._inputs = Vector([*groups, *self._with_gradients(read)])
        self._others = Vector(self._with_gradients(self._written))  # that the block wrote on the side
        self._fixed = None if problem.fixed is None else np.packbits(self._mask(problem.fixed))
        used_stores: tuple[Any, ...] = (*read, *self._written, *outputs.stores)
        self._held = [store.array.owner for store in used_stores if store.array]
        self.read = [part for part in read.parts() if not part[0].is_external]
        self.compared: list[Part] = [(s, box, None) for v in (self._unknowns, self._others) for s, box, _ in v.parts]
        self.needed = [*self.read, *self.compared]
        self._found: tuple[Equations | None, np.ndarray, np.ndarray] | None = None

    def linearise(self) -> None:
        """Linearises the equations. It runs first on the way down, with memory as the block left it."""
        problem, equations = self._problem, None
        with dispatcher.suspended():
            if self._unknowns.read_gradients(self._stores).any():
                self._transcript.run_again()
                equations = Equations(
                    self._transcript, self._inputs, problem.outputs, self._unknowns.size, problem.is_loss
                )
                self._transcript.forget_memory()
                if problem.right_side:
                    self._require_linear(equations)
                    equations.residuals = equations.residuals - problem.right_side.read()
            self._found = equations, self._unknowns.read(), self._others.read()

    def pull_back(self) -> None:
        """Solves the adjoint system and passes the gradient on. It runs with memory as the block found it."""
        assert self._found
        (equations, solution, others), self._found, stores = self._found, None, self._stores
        with dispatcher.suspended():
            if equations:
                start = self._unknowns.read()
                self._pull_through(equations, np.where(_are_same(start, solution), 0, solution - start))
            gradients, is_changed = self._others.read_gradients(stores), ~_are_same(self._others.read(), others)
            if (is_lost := is_changed & (gradients != 0)).any():
                name = next(s for s, _, positions in self._others.parts if is_lost[positions].any()).buffer.name
                reason = f"this block writes `{name}`, which is not among its unknowns, so its gradient stops here."
                dispatcher.registry.warn(reason, self._problem.where, "Compute it before the block, or after it.")
                self._others.write_gradients(np.where(is_changed, 0, gradients), stores)

    def _pull_through(self, equations: Equations, steps: np.ndarray) -> None:
        problem, stores, count = self._problem, self._stores, len(steps)
        is_fixed = None if self._fixed is None else np.unpackbits(self._fixed, count=count).astype(bool)
        unknowns = Unknowns(steps, self._is_written(), is_fixed, self._unknowns.cells(), problem.where)
        rows, columns = unknowns.choose(equations, self._is_paired, problem.is_loss)
        gradients, multipliers = self._inputs.read_gradients(stores), np.zeros(len(equations.residuals))
        epsilon = max(float(np.finfo(store.buffer.type.numpy).eps) for store in self._unknowns.stores)
        system = System(None, problem.is_loss or problem.is_symmetric, epsilon, problem.where)
        if not len(rows) and (is_fixed is None or not is_fixed.all()):
            raise system.singular()
        if gradients[columns].any():
            system = system._replace(matrix=equations.adjoint_matrix(rows, columns))
            solver = by_conjugate_gradients(system) if problem.is_symmetric else problem.solver
            multipliers[rows] = system.solve(gradients[columns], solver, is_users=not problem.is_symmetric)
            gradients -= equations.transposed_times(multipliers)
        # The first guess has no say in the solution, and neither has the old value of an element that the block set.
        gradients[columns] = gradients[np.flatnonzero(steps)] = 0
        self._inputs.write_gradients(gradients, stores)
        if right := problem.right_side:
            right.write_gradients(right.read_gradients(stores) + multipliers, stores)

    def _with_gradients(self, parts: dict[Any, list]) -> list[tuple[list[HostStore], Any]]:
        return [
            ([store], boxes.hull(known))
            for store, known in parts.items()
            if store not in self._unknowns.stores and operands.gradient_of(store, self._stores)
        ]

    def _is_written(self) -> np.ndarray:
        """Which unknowns the block may have written. If it wrote none, as with nothing to solve, all count."""
        mask = np.full(self._unknowns.size, not any(store in self._written for store in self._unknowns.stores))
        for store, outer, positions in self._unknowns.parts:
            for box in self._written.get(store, ()):
                mask[positions[slices(boxes.within(box, outer))]] = True
        return mask

    def _mask(self, fixed: Sequence[Any]) -> np.ndarray:
        mask, parts = np.zeros(self._unknowns.size, bool), self._unknowns.parts
        for group, given in zip(self._problem.unknowns, fixed, strict=True):
            values = np.asarray(given.to_numpy() if hasattr(given, "to_numpy") else given) != 0
            shape = boxes.extents(group[0].whole)
            common = min(values.ndim, len(shape))
            if values.shape[:common] != shape[:common] or np.prod(values.shape[common:]) not in (1, len(group)):
                reason = f"a mask of shape {values.shape} does not fit `{group[0].buffer.name}`, of shape {shape}."
                raise OptionError(reason, self._problem.where, "Give an entry for each element, or for each component.")
            values = values.reshape(*shape[:common], *[1] * (len(shape) - common), -1)
            for component, (_, box, positions) in zip(range(len(group)), parts, strict=False):
                mask[positions] = np.broadcast_to(values, (*shape, len(group)))[..., component][slices(box)]
        return mask

    def _require_linear(self, equations: Equations) -> None:
        solution = equations.point[: self._unknowns.size]
        terms = np.abs(equations.times(equations.probe[: len(solution)] * solution)).max()
        if np.abs(equations.times(solution) - equations.residuals).max() > 1e-3 * terms:
            reason = (
                "the operator of this solve is not linear in its vector, or hides a part of that from the gradient."
            )
            raise UnsupportedError(reason, self._problem.where, "Give needs_grad=True to the fields that it writes.")


def _require_repeatable(transcript: Transcript, journal: Journal) -> None:
    for event in (event for event in transcript.events if event.launch):
        assert event.launch
        if event.launch.case.model.draws:
            reason = "the equations of a solve draw random numbers here, so they are not those that were solved."
            raise UnsupportedError(reason, event.where, "Draw into a field before the block.")
        if has_tracked(journal.host_tape, event.launch.scalars_among(event.args)):
            reason = "the equations of a solve take a float that has a gradient, which cannot be followed."
            raise UnsupportedError(reason, event.where, "Pass it in a field, or cut its gradient with float().")


def _are_same(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    return (old == new) | (np.isnan(old) & np.isnan(new))
