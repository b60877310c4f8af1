"""What the steps of a Tape have done to each store so far."""

from collections import defaultdict

from ti_adstack.memory.covers import Cover
from ti_adstack.memory.stores import Store
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.session.steps import LaunchStep
from ti_adstack.tape.steps import Step
from ti_adstack.tape.tape import Tape


class Usage:
    """An index of a Tape's steps by store. It is brought up to date only when it is asked something."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._known = tape, 0
        self._steps: dict[Store, list[Step]] = defaultdict(list)
        self._touched: dict[Store, tuple[Cover, int]] = {}  # with how many of its steps it takes in
        self._computed: dict[Store, tuple[Cover | None, int]] = {}

    def steps_on(self, store: Store) -> list[Step]:
        self._catch_up()
        return self._steps.get(store, [])

    def stores(self) -> list[Store]:
        self._catch_up()
        return list(self._steps)

    def touched(self, store: Store) -> Cover | None:
        """What the steps may have read or written of it, if anything."""
        if not (steps := self.steps_on(store)):
            return None
        cover, known = self._touched.get(store) or (Cover(store.whole), 0)
        for step in steps[known:]:
            for box in step.boxes[store]:
                cover.add(box)
        self._touched[store] = cover, len(steps)
        return cover

    def is_computed(self, store: Store, box: Box | None = None) -> bool:
        """Whether a launch may have written this element, or any. A `fill` or `from_numpy` is Python's."""
        cover, known = self._computed.get(store, (None, 0))
        if cover is None or box is not None:
            steps = self.steps_on(store)
            for step in steps[known:]:
                for written, part, _ in step.touches.writes if computes(step) else ():
                    if written is store:
                        (cover := cover or Cover(store.whole)).add(part)
            self._computed[store] = cover, len(steps)
        return cover is not None and (box is None or cover.holds(box))

    def _catch_up(self) -> None:
        steps = self._tape.steps
        for step in steps[self._known :]:
            for store in step.boxes:
                self._steps[store].append(step)
        self._known = len(steps)


def computes(step: Step) -> bool:
    if isinstance(step, LaunchStep):
        return not (step.is_differentiated and step.launch.is_fill)
    return step.stands_for_launches
