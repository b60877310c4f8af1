"""Tells which unknowns a solve was free to move, and whether it converged."""

from typing import NamedTuple

import numpy as np

from ti_adstack.derivatives.implicit.equations import Equations
from ti_adstack.errors import Location, OptionError
from ti_adstack.session.dispatch import dispatcher

_SAY_WHICH = "Say which are held with fixed=[mask]."


class Unknowns(NamedTuple):
    """What is known of the unknowns of a solve. Each array has an entry for each unknown."""

    steps: np.ndarray  # how far the solver moved it
    is_written: np.ndarray  # perhaps
    is_fixed: np.ndarray | None  # if the user has said
    cells: np.ndarray  # the components of one vector or matrix have the same
    where: Location | None

    def choose(self, equations: Equations, is_paired: bool, is_loss: bool) -> tuple[np.ndarray, np.ndarray]:
        """The equations that count, and the free unknowns. If `is_paired`, unknown k is that of equation k."""
        sizes, is_moved = np.abs(equations.residuals), self.steps != 0
        has_equation = equations.times(equations.probe) != 0
        if is_loss:
            has_equation = (has_equation | (sizes != 0)) & self.is_written
        if is_paired and self.is_fixed is not None:
            has_equation &= ~self.is_fixed
        is_large = has_equation & ~(sizes <= self._tolerance(equations, has_equation))
        if is_paired and self.is_fixed is None and (is_large & ~is_moved).any() and not is_large[has_equation].all():
            has_equation &= ~self._held_by_reactions(is_large, has_equation)
        if (is_large & has_equation).any():
            reason = f"this solve left a residual of {sizes[has_equation].max():.3g}, so its gradient may be far off."
            dispatcher.registry.warn(reason, self.where, f"Solve further, or check the equations. {_SAY_WHICH}")
        rows = np.flatnonzero(has_equation)
        return rows, rows if is_paired else self._columns_for(has_equation, equations)

    def _tolerance(self, equations: Equations, counts: np.ndarray) -> float:
        """The residual that counts as zero: a small part of what the solver took off, plus what f32 would leave."""
        changes = (equations.times(x)[counts] for x in (self.steps, equations.probe * equations.point))
        progress, terms = (float(np.abs(change[np.isfinite(change)]).max(initial=0)) for change in changes)
        return 1e-3 * min(progress, terms) + 1e-5 * terms + 1e-7 * progress

    def _held_by_reactions(self, is_large: np.ndarray, has_equation: np.ndarray) -> np.ndarray:
        """The unknowns that stayed still despite a large residual, and the rest of their vectors."""
        is_still = self.steps == 0
        is_cell_still, is_cell_pushed = (np.bincount(self.cells, x)[self.cells] > 0 for x in (~is_still, is_large))
        is_cell_still = ~is_cell_still
        is_held = (is_still & is_large) | (is_cell_still & is_cell_pushed)
        if (unsure := has_equation & is_cell_still & ~is_held).any() or is_still.all():
            reason = (
                f"this solve left {is_held.sum():,} unknowns unchanged with a large residual, which are taken as held, "
                f"and {unsure.sum():,} unchanged with none, which are taken as free."
            )
            dispatcher.registry.warn(reason, self.where, _SAY_WHICH)
        return is_held

    def _columns_for(self, has_equation: np.ndarray, equations: Equations) -> np.ndarray:
        weights = has_equation * np.random.default_rng(0).uniform(1, 2, len(has_equation))
        is_read = equations.transposed_times(weights)[: len(self.steps)] != 0
        choices = [is_read & self.is_written, is_read & (self.steps != 0)]
        for is_free in choices if self.is_fixed is None else [is_read & ~self.is_fixed]:
            if is_free.sum() == has_equation.sum():
                return np.flatnonzero(is_free)
        reason = f"this solve has {has_equation.sum():,} equations for {is_read.sum():,} unknowns."
        raise OptionError(reason, self.where, f"Give one residual for each free unknown. {_SAY_WHICH}")
