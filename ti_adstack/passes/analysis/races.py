"""Data races that leave the gradient undefined, as far as the indices show them.

Two iterations of a parallel loop race if one writes an element that the other loads, or if both store different values
in it. A race is sure if two such iterations are found. `transforms/race_checks.py` finds the rest at run time.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ti_adstack.ir.nodes import Buffer, Const, Op, Value
from ti_adstack.ir.ops import Accumulate, Custom, If, Load, Parallel, Store, Write, result_of
from ti_adstack.passes.analysis import accesses, boxes, dependence, flow
from ti_adstack.passes.analysis.accesses import Access
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.analysis.samples import Sample, UnknownError, conditions_of, is_computable

# Unrolled code repeats itself, so its first few accesses show any race that the rest would.
_FIRST_FEW = 32
# Indices that are not plain are tried for this many sets of arguments, since each time step brings a new one.
_MOST_SEARCHES = 3


class Race(NamedTuple):
    write: Op
    other: Op  # a load, or the same store in another iteration
    is_sure: bool


class Suspect(NamedTuple):
    """Accesses through which different iterations of `task` may touch one element."""

    task: Op
    write: Access
    other: Access


def suspects(activity: Activity, needed: set[Value], intervals: Intervals) -> Iterator[Suspect]:
    """Every pair of groups that the indices cannot keep apart, on memory that a gradient depends on."""
    matters = {op for op in activity.around if isinstance(op, Load) and (op in activity.ops or op.results[0] in needed)}
    buffers = {op.buffer for op in matters}
    for task in (op for op in activity.around if isinstance(op, Parallel)):
        ops = [
            op
            for op in task.nested()
            if (op in matters or (isinstance(op, Write) and (op.buffer.grad or op.buffer in buffers)))
            and not any(isinstance(outer, Custom) for outer in activity.around[op])
        ]
        written, groups = {op.buffer for op in ops if op.writes}, defaultdict[Buffer, list[Access]](list)
        for access in accesses.grouped((op for op in ops if op.buffer in written), intervals.affine, intervals):
            groups[access.buffer].append(access)
        for group in groups.values():
            if len(group) > _FIRST_FEW:
                group = _by_kind(group, intervals)
            group.sort(key=lambda access: (access.kind is not Store, access.kind is Load))
            for write, other in itertools.combinations_with_replacement(group, 2):
                clash = write.kind is Store or (write.kind is not Load and other.kind is Load)
                if clash and dependence.meet_across(write, other, task.body.params, intervals):
                    yield Suspect(task, write, other)


def _by_kind(groups: Sequence[Access], intervals: Intervals) -> list[Access]:
    """Too many to compare in pairs are taken to touch any element."""
    merged: dict[type[Op], Access] = {}
    for access in groups:
        if access.kind not in merged:
            merged[access.kind] = dataclasses.replace(
                accesses.whole(access.ops[0], access.buffer, intervals.affine), ops=[]
            )
        merged[access.kind].ops += access.ops
    return list(merged.values())


def copied_load(store: Op) -> Load | None:
    """The load from the same buffer whose value this stores. Where both have one index, the store changes nothing."""
    load = result_of(store.args[-1], Load)
    return load if load and isinstance(store, Store) and load.buffer is store.buffer else None


class Races:
    def __init__(self, activity: Activity, needed: set[Value], intervals: Intervals) -> None:
        self.activity, self.affine = activity, intervals.affine
        self._suspects = list(suspects(activity, needed, intervals))
        self._pairs = list(self._single_pairs(intervals))
        self._searches: Counter[Suspect] = Counter()

    def _single_pairs(self, intervals: Intervals) -> Iterator[Suspect]:
        single = functools.cache(lambda op: accesses.access_of(op, self.affine))
        for task, write, other in self._suspects:
            if task not in self.activity.ops or write.kind not in (Store, Accumulate):
                continue
            for op in write.ops[:_FIRST_FEW]:
                is_rival = other is write and op.args[-1] in self.activity.values
                for rival in other.ops[:_FIRST_FEW] if other.kind is Load else [op] * is_rival:
                    pair = Suspect(task, single(op), single(rival))
                    can_tell = self._is_plain(pair) or (self._can_sample(op) and self._can_sample(rival))
                    if can_tell and dependence.meet_across(pair.write, pair.other, task.body.params, intervals):
                        yield pair

    def find(self, intervals: Intervals) -> list[Race]:
        found, sample = [], functools.cache(lambda op: Sample(op, intervals))
        for pair in self._pairs:
            task, write, other = pair
            is_plain = self._is_plain(pair)
            if not is_plain and self._searches[pair] >= _MOST_SEARCHES:
                continue
            a, b = write.box(intervals), other.box(intervals)
            if a is None or b is None or boxes.overlap(a, b) is None:
                continue
            if not dependence.meet_across(write, other, task.body.params, intervals):
                continue
            is_sure = is_plain and all(self._is_certain(access, intervals) for access in (write, other))
            if not is_sure and all(self._can_sample(access.ops[0]) for access in (write, other)):
                with contextlib.suppress(UnknownError):
                    is_sure = _has_witness(task, write.ops[0], other.ops[0], sample)
            self._searches[pair] += not is_sure
            if is_sure or is_plain:
                found.append(Race(write.ops[0], other.ops[0], is_sure))
        return sorted(found, key=lambda race: not race.is_sure)

    def through_data(self) -> Op | None:
        """A write whose races, if it has any, only the data can show."""

        def follows_data(access: Access) -> bool:
            atoms = (atom for index in access.ops[0].indices for atom in self.affine[index].terms)
            return any(self.affine.changes_with(atom) and not is_computable(atom) for atom in atoms)

        return next(
            (write.ops[0] for _, write, other in self._suspects if follows_data(write) or follows_data(other)), None
        )

    def _is_plain(self, pair: Suspect) -> bool:
        """Each index is at most one loop counter, plus what is fixed, and the two differ only by constants."""
        task, write, other = pair
        moving = [[atom for atom in terms if self.affine.changes_with(atom)] for terms in write.terms]
        if not all(len(atoms) <= 1 and all(atom in write.counters for atom in atoms) for atoms in moving):
            return False
        return self._stores_rival_values(write, task) if other is write else other.terms == write.terms

    def _stores_rival_values(self, write: Access, task: Op) -> bool:
        """A store under a condition, such as `if i == k`, may have one winner."""
        [op] = write.ops
        ignored = [index for index in task.body.params if all(index not in terms for terms in write.terms)]
        return not self.affine.changes_with(op.args[-1]).isdisjoint(ignored) and self._is_unconditional(op)

    def _is_unconditional(self, op: Op) -> bool:
        return all(not isinstance(outer, If) for outer in self.activity.around[op])

    def _is_certain(self, access: Access, intervals: Intervals) -> bool:
        def runs_in_full(index: Value) -> bool:
            assert index.op
            extent = flow.extent_of(index)
            is_fixed = isinstance(extent, Const) or len(set(intervals[extent])) == 1
            return is_fixed and intervals.is_counted(index) and not index.op.buffer

        return self._is_unconditional(access.ops[0]) and all(map(runs_in_full, access.counters))

    def _can_sample(self, op: Op) -> bool:
        conditions, source = conditions_of(self.activity.around[op]), copied_load(op) if op.writes else None
        return conditions is not None and all(
            map(is_computable, [*conditions, *op.indices, *(source.args if source else ())])
        )


def _has_witness(task: Op, write: Op, other: Op, sample: Callable[[Op], Sample]) -> bool:
    """Whether two iterations are found that touch one element: for one store, with values from different sources."""
    sources = _sources_of(write.args[-1], sample(write).counters) if other is write else []

    def touches(op: Op) -> Iterator[tuple[tuple, tuple, tuple]]:
        """Each is an element, an iteration, and what the stored value comes from."""
        elements, iterations, origins = map(sample(op).rows, (op.indices, task.body.params, sources))
        changes = np.ones(len(elements), bool)
        if op is write and (load := copied_load(op)):
            changes = (sample(op).rows(load.args) != elements).any(axis=1)
        return zip(*(map(tuple, rows[changes].tolist()) for rows in (elements, iterations, origins)), strict=True)

    first: dict[tuple, tuple[tuple, tuple]] = {}
    for element, iteration, origin in touches(write):
        first.setdefault(element, (iteration, origin))
    return any(
        element in first and iteration != first[element][0] and (other is not write or origin != first[element][1])
        for element, iteration, origin in touches(other)
    )


def _sources_of(value: Value, counters: Sequence[Value]) -> list[Value]:
    """The indices, and the other integers that follow from these counters, from which `value` is computed."""
    known: dict[Value, bool] = {}

    def is_source(value: Value) -> bool:
        return is_computable(value, known=known)

    reached = flow.closure([value], lambda value: () if is_source(value) else flow.data_sources(value))
    return [
        source
        for source in filter(is_source, reached)
        if source.op and all(leaf in counters for leaf in flow.closure([source]) if leaf.is_param)
    ]
