"""Slopes from central differences over a ladder of steps, each with a bound on its own error.

No one step suits every function: a long one meets curvature and kinks, and a short one meets rounding. So the
estimates from neighbouring steps are compared, and the steadiest is taken.
"""

from typing import NamedTuple

import numpy as np

_SAFETY = 4


class Ladder(NamedTuple):
    longest: float
    ratio: float
    rungs: int = 7

    @property
    def steps(self) -> np.ndarray:
        return self.longest / self.ratio ** np.arange(self.rungs)


class MeasuredSlopes(NamedTuple):
    """One entry for each of several functions."""

    values: np.ndarray
    doubts: np.ndarray  # infinite where nothing can be said
    is_kinked: np.ndarray


@np.errstate(all="ignore")
def estimate(ladder: Ladder, ahead: np.ndarray, behind: np.ndarray, rounding: np.ndarray) -> MeasuredSlopes:
    """Of functions that are zero at zero and should have no slope there. There is a row for each step."""
    steps, square = ladder.steps[:, None], ladder.ratio**2
    odd, even = (ahead - behind) / 2 / steps, (ahead + behind) / 2
    # Richardson's extrapolation takes the curvature out of both. What is left of `even` is half the change of slope.
    slopes = (square * odd[1:] - odd[:-1]) / (square - 1)
    kinks = np.abs(square * even[1:] - even[:-1]) / ((square - ladder.ratio) * steps[1:])
    changes = np.abs(np.diff(slopes, axis=0))
    scatter = np.fmax(kinks[-2:] * steps[-2:], changes[-1:] * steps[-1])
    noise = np.fmax(rounding, np.fmax.reduce(scatter, axis=0) / 2) / steps[1:]
    # The gap to the next shorter step is mostly that step's noise, which is `ratio` times as large.
    gaps = np.maximum(np.vstack([changes[:1], changes]) / square, np.vstack([changes, changes[-1:]]) / 2)
    doubts = np.nan_to_num(_SAFETY * np.maximum(np.maximum(gaps, noise), kinks / 2), nan=np.inf, posinf=np.inf)
    sizes = np.nan_to_num(np.abs(slopes), nan=np.inf, posinf=np.inf)
    columns, steadiest = np.arange(ahead.shape[1]), np.argmin(doubts, axis=0)
    # Steps that are too long for a ripple, or too short to survive a rounding, are steady too. They do not outweigh
    # a step that firmly agrees with the gradient.
    kindest = np.argmin(sizes + doubts, axis=0)
    is_outweighed = (sizes + doubts)[kindest, columns] < sizes[steadiest, columns] / 2
    chosen = np.where(is_outweighed, kindest, steadiest), columns
    is_kinked = (kinks > _SAFETY * noise)[:3].all(axis=0)
    return MeasuredSlopes(np.nan_to_num(slopes[chosen]), doubts[chosen], is_kinked)
