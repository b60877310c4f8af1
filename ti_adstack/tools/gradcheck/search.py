"""Looks for an element of one input whose gradient is wrong: many elements at a time, then halving."""

from collections import deque

import numpy as np

from ti_adstack.tools.gradcheck.probes import Probe, Prober
from ti_adstack.tools.gradcheck.survey import Input

_MOST_GROUPS = 12
_MOST_FALSE_TRAILS = 2
_SAMPLES = 6


class Search:
    def __init__(self, prober: Prober, source: Input, rtol: float, random: np.random.Generator) -> None:
        self.prober, self.source, self.rtol, self.random = prober, source, rtol, random
        self.resolution = np.inf  # the least relative error of the gradient as a whole that would have been seen
        self.is_idle = False  # neither the gradient nor finite differences find that the input matters
        self._gradient = prober.claims.gradients[source.store].ravel()
        self._scales = source.scales.ravel()
        effects = np.abs(self._gradient * self._scales)[source.elements]
        self._typical = float(np.median(effects[effects > 0])) if effects.any() else 0.0

    def find_mismatch(self) -> Probe | None:
        elements = self.source.elements
        # With the signs of the gradient, an error in proportion to it adds up. Random signs find any other.
        signs = np.where(self._gradient[elements] == 0, self._signs(elements), np.sign(self._gradient[elements]))
        first = self._probe(elements, signs * self._lengths(elements))
        if not self._typical and not first.excess and np.isfinite(first.doubt):
            self.is_idle = True
            return None
        if self._is_suspect(first) and (found := self._narrow(first)):
            return found
        if elements.size == 1:
            return None
        if found := self._search_groups():
            return found
        # One element on a kink blurs its whole group.
        count = 2 if self.resolution < 5 * self.rtol else 2 * _SAMPLES
        return self._search_singles(self._sample(elements, count))[0]

    def _search_groups(self) -> Probe | None:
        """Groups are split for as long as that makes a small error in one element easier to see."""
        groups, false_trails = deque([(self.source.elements, np.inf)]), 0
        for _ in range(_MOST_GROUPS):
            if not groups or false_trails == _MOST_FALSE_TRAILS:
                break
            elements, coarser = groups.popleft()
            probe = self._probe(elements, self._signs(elements) * self._lengths(elements))
            if self._is_suspect(probe):
                if found := self._narrow(probe):
                    return found
                false_trails += 1
            is_blurred = probe.doubt > 5 * self.rtol * self._typical
            if is_blurred and elements.size > 1 and probe.sharpness <= 0.8 * coarser:
                groups += [(part, probe.sharpness) for part in np.array_split(elements, min(elements.size, 8))]
        return None

    def _search_singles(self, elements: np.ndarray) -> tuple[Probe | None, list[Probe]]:
        probes = []
        for element in elements.reshape(-1, 1):
            probes.append(probe := self._probe(element, self._scales[element]))
            if self._is_proven(probe):
                return probe, probes
        return None, probes

    def _narrow(self, probe: Probe) -> Probe | None:
        clearest = probe
        while probe.elements.size > 1:
            if abs(probe.excess) > 3 * probe.doubt:
                clearest = probe
            parts = zip(np.array_split(probe.elements, 2), np.array_split(probe.direction, 2), strict=True)
            half = next(filter(self._is_suspect, (self._probe(*part) for part in parts)), None)
            if half is None:
                break
            probe = half
        found, singles = self._search_singles(self._sample(probe.elements, _SAMPLES))
        if not found and clearest is not probe:
            found, more = self._search_singles(self._sample(clearest.elements, _SAMPLES))
            singles += more
        if found or any(single.is_kinked for single in singles):
            return found
        # Many kinks or jumps together look like a slope, so a group is blamed only if rounding hides its elements.
        share = abs(clearest.excess) / clearest.elements.size
        is_hidden = np.median([single.doubt for single in singles]) > share / 2
        return clearest if is_hidden and self._is_proven(clearest) else None

    def _is_suspect(self, probe: Probe) -> bool:
        return probe.disagrees(self._tolerance(probe.elements, probe.direction))

    def _is_proven(self, probe: Probe) -> bool:
        """Past the tolerance, and the same again with other steps."""
        total = np.abs(self._gradient[probe.elements] * probe.direction).sum()
        tolerance = self.rtol * max(total, self._typical)
        if not probe.disagrees(tolerance):
            return False
        again = self.prober.probe(self.source, probe.elements, probe.direction, tolerance, shrink=0.77)
        return again.disagrees(tolerance / 2) and abs(again.excess - probe.excess) < abs(probe.excess) / 2

    def _probe(self, elements: np.ndarray, direction: np.ndarray) -> Probe:
        probe = self.prober.probe(self.source, elements, direction, self._tolerance(elements, direction))
        if probe.claimed and not self._is_suspect(probe):
            self.resolution = min(self.resolution, (probe.doubt + abs(probe.excess)) / abs(probe.claimed))
        return probe

    def _tolerance(self, elements: np.ndarray, direction: np.ndarray) -> float:
        """The tolerance of one element, however many move."""
        return self.rtol * max(np.abs(self._gradient[elements] * direction).max(), self._typical)

    def _lengths(self, elements: np.ndarray) -> np.ndarray:
        return self._scales[elements] * self.random.uniform(0.6, 1.0, elements.size)

    def _signs(self, elements: np.ndarray) -> np.ndarray:
        return self.random.choice([-1.0, 1.0], elements.size)

    def _sample(self, elements: np.ndarray, count: int) -> np.ndarray:
        return self.random.choice(elements, min(count, elements.size), replace=False)
