"""Tells a bare `grad` call that what it needs has been overwritten since its forward launch.

Launches and writes are only listed as they come. A `grad` call works through the list, and gives each write a number
that stands for its values: a hash of the launch and of the numbers of what it loaded. So a step that is run again
leaves the same numbers, and a step along a time axis leaves the earlier ones alone.
"""

import contextlib
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import taichi as ti

from ti_adstack import limits
from ti_adstack.compile.instance import Instance
from ti_adstack.compile.model import Case
from ti_adstack.errors import Location, calling_line
from ti_adstack.host import elements
from ti_adstack.host.elements import Element
from ti_adstack.ir.nodes import Buffer, Op, Space
from ti_adstack.launch.checks import Matters
from ti_adstack.launch.launch import Launch
from ti_adstack.passes.analysis import boxes
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.footprint import BufferPart
from ti_adstack.passes.analysis.origins import Origins, origins
from ti_adstack.session.timelines import UNKNOWN, Timeline, Version

# Training repeats itself. Past this many entries, only the first few calls with the same arguments are checked.
_ALL_CHECKED, _FIRST_CALLS = 2000, 2
_SAMPLES = 32  # of an array that Python copies in


class Launched(NamedTuple):
    """A launch, with nothing that keeps its memory alive."""

    case: Case
    arrays: tuple[tuple[Buffer, Hashable], ...]  # with their keys
    numbers: tuple

    @staticmethod
    def of(launch: Launch) -> "Launched":
        arrays = tuple([(buffer, array.key) for buffer, array in launch.arrays.items()])
        return Launched(launch.case, arrays, tuple([launch.bindings[param] for param in launch.instance.trace.scalars]))


class Put(NamedTuple):
    """A write by Python, or by a kernel that was not analysed."""

    keys: tuple
    box: Box
    value: int | None
    sources: tuple  # the keys of what it copied, if it has no value of its own
    where: Location | None

    @staticmethod
    def of_element(element: Element, value: Any) -> "Put":
        memory = element.memory
        offsets = memory.handle.offsets if isinstance(memory, Buffer) else (0,) * len(element.indices)
        box = tuple([(i - offset, i - offset + 1) for i, offset in zip(element.indices, offsets, strict=False)])
        return Put((element.key,), box, fingerprint([value]), (), calling_line())

    @staticmethod
    def of_kernel(instance: Instance, args: tuple) -> "Put":
        """One of Taichi's own is `fill`, `from_numpy` or the like. What any other leaves may be anything."""
        written, read = list[Hashable](), list[Hashable]()
        for memory, is_written in instance.memory_of(args):
            (written if is_written else read).append(elements.key_of(memory))
        if not (written and instance.is_taichis_own):
            return Put(tuple(written), (), None, (), None)
        return Put(tuple(written), (), None if read else fingerprint(args), tuple(read), calling_line())


class Effects(NamedTuple):
    """What some launches add to the backlog, and the keys of the arrays that they write."""

    entries: tuple[Launched | Put, ...]
    written: tuple[Hashable, ...]

    @staticmethod
    def of(launch: Launch, args: tuple) -> "Effects":
        instance = launch.instance
        found = map(launch.array_of, launch.case.model.written) if launch.arrays else ()
        entry = Put.of_kernel(instance, args) if instance.is_taichis_own else Launched.of(launch)
        effects = Effects((entry,), tuple([array.key for array in found if array]))
        if not (instance.is_taichis_own and launch.has_external):  # whose contents count
            launch.effects = effects
        return effects

    @staticmethod
    def joined(parts: Sequence["Effects"]) -> "Effects":
        written = {key for effects in parts for key in effects.written}
        return Effects(tuple([entry for effects in parts for entry in effects.entries]), tuple(written))


class _Differentiated(NamedTuple):
    call: Launched


class _Need(NamedTuple):
    key: Hashable
    box: Box
    op: Op
    versions: tuple[Version, Version]  # before the launch and after it


class _AwaitingGrad(NamedTuple):
    start: int
    end: int
    needs: list[_Need]
    earlier: "_AwaitingGrad | None"  # the launch before it with the same arguments, if that has had no `grad` call


class Overwrites:
    def __init__(self) -> None:
        self.backlog: deque[Launched | Put | _Differentiated] = deque(maxlen=limits.MAX_PENDING_LAUNCHES)
        self._timelines: dict[Hashable, Timeline] = {}
        self._runs: dict[Launched, _AwaitingGrad] = {}  # whose `grad` call is still to come
        self._first, self._time, self._taken = Version(0, 0), 0, 0
        self._earlier: dict[Launched, _AwaitingGrad | None] = {}  # for `grad` calls that come straight after another

    def call_of(self, launch: Launch) -> Launched:
        if _Differentiated not in launch.derived:
            launch.derived[_Differentiated] = [_Differentiated(Launched.of(launch)), 0]
        return launch.derived[_Differentiated][0].call

    def check(self, launch: Launch, matters: Matters) -> bool:
        """Whether it found something."""
        call, known = self.call_of(launch), launch.derived[_Differentiated]
        known[1] += 1
        if self._taken >= _ALL_CHECKED and known[1] > _FIRST_CALLS:
            self.backlog.append(known[0])
            return False
        self._catch_up()
        if (run := self._runs.pop(call, None) or self._earlier.get(call)) is None:
            return False
        self._earlier[call] = run.earlier
        lost = (need for need in run.needs if self._is_lost(need, run, _origins(launch.case)))
        found = [need for need in lost if matters(launch, need.op.buffer)]
        for need in found:
            _warn(launch, need.op, self._latest(need.key, need.box).where)
        return bool(found)

    def warn_of_change(self, launch: Launch, part: BufferPart) -> None:
        """One that the values have shown."""
        self._catch_up()
        array = launch.array_of(part.buffer)
        latest = self._latest(array.key if array else part.buffer, part.box)
        _warn(launch, part.op, None if array and array.is_external else latest.where)

    def _is_lost(self, need: _Need, run: _AwaitingGrad, known: Origins) -> bool:
        now = self._latest(need.key, need.box)
        is_hit = need.op.buffer in known.exact_reads or not now.box or boxes.overlap(now.box, need.box) == need.box
        may_be_same = now.value is None or any(
            old.value is None or old.holds(now.value, now.box) for old in need.versions
        )
        return is_hit and now.surely_changed > run.end and now.restores <= run.start and not may_be_same

    def _catch_up(self) -> None:
        backlog = self.backlog
        if backlog:
            self._earlier = {}
        if len(backlog) == backlog.maxlen:  # so that some are lost
            self._timelines, self._runs, self._first = {}, {}, UNKNOWN
        for _ in range(len(backlog)):
            entry, self._taken = backlog.popleft(), self._taken + 1
            if isinstance(entry, Launched):
                self._take_call(entry)
            elif isinstance(entry, Put):
                value = _copied(self._latest(key, ()) for key in entry.sources) if entry.sources else entry.value
                for key in entry.keys:
                    self._write(key, entry.box, value, True, None, entry.where)
            else:
                self._runs.pop(entry.call, None)
        for known in (self._runs, self._timelines):
            if len(known) > 2 * limits.MAX_PENDING_LAUNCHES:
                self._timelines, self._runs, self._first = {}, {}, UNKNOWN

    def _take_call(self, call: Launched) -> None:
        case, keys, start = call.case, dict(call.arrays), self._time
        footprint, known, latest = case.footprint, _origins(case), self._latest

        def is_followed(buffer: Buffer) -> bool:
            """Python writes to numpy arrays and tensors unseen."""
            is_seen = buffer.space is Space.FIELD or isinstance(keys.get(buffer), int)
            return is_seen and not buffer.is_gradient

        loaded: dict[Buffer, list[Version]] = {}
        for buffer, box, _ in footprint.reads:
            if is_followed(buffer):
                loaded.setdefault(buffer, []).append(latest(keys.get(buffer, buffer), box))
        parts = [*footprint.needs_on_entry, *footprint.needs_on_exit] if case.model.activity.ops else []
        needs = [(keys.get(buffer, buffer), box, op) for buffer, box, op in parts if is_followed(buffer)]
        before = [latest(key, box) for key, box, _ in needs]
        for buffer, box, op in footprint.writes:
            if is_followed(buffer):
                sources, is_copy = known.sources.get(buffer, ()), buffer in known.copies
                inputs = [version for source, versions in loaded.items() if source in sources for version in versions]
                values = tuple([version.value for version in inputs])
                value = _copied(inputs) if is_copy else None if None in values else hash((call, values))
                restores = None if is_copy else max([version.restores for version in inputs], default=0)
                self._write(keys.get(buffer, buffer), box, value, buffer in known.exact_writes, restores, op.where)
        if needs:
            pairs = zip(needs, before, strict=True)
            found, earlier = [_Need(*need, (old, latest(*need[:2]))) for need, old in pairs], self._runs.get(call)
            self._runs[call] = _AwaitingGrad(start, self._time, found, earlier and earlier._replace(earlier=None))

    def _write(
        self, key: Hashable, box: Box, value: int | None, is_sure: bool, restores: int | None, where: Location | None
    ) -> None:
        """With no `restores` it is a copy, which may be putting back what was there before the last write."""
        old = self._latest(key, box)
        if value is not None and old.holds(value, box) and old.time:
            return
        self._time += 1
        if key not in self._timelines:
            self._timelines[key] = Timeline(self._first)
        changed = self._time if is_sure else old.surely_changed
        restores = old.time if restores is None else restores
        self._timelines[key].write(Version(self._time, value, changed, restores, box, where))

    def _latest(self, key: Hashable, box: Box) -> Version:
        timeline = self._timelines.get(key)
        return timeline.latest(box) if timeline else self._first


def _warn(launch: Launch, read: Op, overwrite: Location | None) -> None:
    reason = (
        f"{'this overwrites' if overwrite else 'something has changed'} `{read.buffer.name.removesuffix('[0]')}` "
        f"between a launch of `{launch.instance.name}` and {'its' if overwrite else 'this'} `grad` call, "
        f"which needs the old values for {read.where}."
    )
    fix = "Put them back or launch the kernel again before the call, or use `with ti.ad.Tape(loss):`."
    launch.instance.warn(reason, overwrite or calling_line(), fix)


def _origins(case: Case) -> Origins:
    model = case.model
    return model.remember(origins, lambda: origins(model.influence, case.intervals))


def _copied(sources: Iterable[Version]) -> int | None:
    values = {version.value for version in sources}
    return None if not values or None in values else values.pop() if len(values) == 1 else hash(frozenset(values))


def fingerprint(values: Iterable[Any]) -> int | None:
    """Equal for equal numbers and arrays. It takes the same time whatever their size."""
    found: list[Any] = []
    for value in values:
        if isinstance(value, np.ndarray) or hasattr(value, "data_ptr"):
            sample = value.reshape(-1)
            found.append(np.array(sample[:: len(sample) // _SAMPLES + 1].tolist(), np.float64).tobytes())
        elif not isinstance(value, (ti.Field, ti.Ndarray, ti.SNode)):
            found.append(value)
    if all(isinstance(value, (int, float)) and value == 0 for value in found):
        return 0  # as of memory that nothing has written
    with contextlib.suppress(TypeError):
        return hash(tuple(found))
    return None
