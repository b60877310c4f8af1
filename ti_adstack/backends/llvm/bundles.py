"""Finds the accesses that can move together, since for every lane their elements lie side by side.

The components of a vector or a matrix do, and so do neighbouring cells of a grid. A bundle's loads happen at the place
of its first, and its writes at the place of its last.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from ti_adstack.ir.nodes import Buffer, Op, Region, Space
from ti_adstack.ir.ops import Accumulate, Load, Store
from ti_adstack.passes.analysis.affine import Affine

_MOST_WRITES = 128  # to one buffer that are told apart, which keeps the search linear


class Bundle(NamedTuple):
    positions: dict[Op, int]  # in elements from the lowest, and in the order of the program

    @property
    def leader(self) -> Op:
        """The operation at whose place all of them happen."""
        ops = list(self.positions)
        return ops[-1 if ops[0].writes else 0]


class Site(NamedTuple):
    """Two accesses with the same `origin` are always as far apart as their positions."""

    origin: Hashable
    position: int


class _Write(NamedTuple):
    op: Op | None  # None stands for any number of writes
    site: Site | None  # None if it cannot be bundled
    group: "_Group"


class _Group:
    """Accesses of one kind and one origin, between which nothing stands in the way."""

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self.is_open = True
        self.positions: dict[Op, int] = {}


def find_groups(region: Region, affine: Affine) -> Iterator[dict[Op, int]]:
    """The loads, stores and additions of `region` itself, with their positions. Any part of a group may be a bundle."""
    groups: list[_Group] = []
    latest: dict[tuple, _Group] = {}
    writes: dict[Buffer, list[_Write]] = defaultdict(list)
    for place, outer in enumerate(region.ops):
        for op in (op for op in (outer, *outer.nested()) if op.buffer):
            site = site_of(op, affine) if op is outer else None
            barrier = _last_conflict(op, site, writes[op.buffer])
            key = (type(op), isinstance(op, Accumulate) and op.exclusive, site and site.origin)
            group = latest.get(key)
            if not (site and group and group.is_open and (op.writes or group.start > barrier)):
                group = latest[key] = _Group(place)
                groups.append(group)
            group.end = place
            group.positions.update({op: site.position} if site else {})
            if op.writes:
                writes[op.buffer].append(_Write(op, site, group))
            if len(writes[op.buffer]) > _MOST_WRITES:
                _last_conflict(None, None, writes[op.buffer])
                writes[op.buffer] = [_Write(None, None, group)]
    return (group.positions for group in groups if group.positions)


def split(group: dict[Op, int], span: int, is_apart: Callable[[Op], bool]) -> Iterator[Bundle]:
    """Into bundles that reach over no more than `span` elements."""
    starts: dict[Op, int] = {}
    start = None
    for op in sorted((op for op in group if not is_apart(op)), key=group.__getitem__):
        start = starts[op] = group[op] if start is None or group[op] - start >= span else start
    bundles: dict[Hashable, dict[Op, int]] = defaultdict(dict)
    for op, position in group.items():
        bundles[starts.get(op, op)][op] = position - starts.get(op, position)
    return map(Bundle, bundles.values())


def site_of(op: Op, affine: Affine) -> Site | None:
    buffer, size = op.buffer, op.buffer.type.size
    if not isinstance(op, (Load, Store, Accumulate)) or buffer.space is Space.STACK or size < 4:
        return None
    form, field = affine[op.args[0]], buffer.handle.handle if buffer.space is Space.FIELD else None
    start, misalignment = divmod(field.byte_offset, size) if field else (0, 0)
    origin = (field.tree if field else buffer, misalignment, buffer.type, frozenset(form.terms.items()))
    return Site(origin, start + form.constant)


def _last_conflict(op: Op | None, site: Site | None, writes: list[_Write]) -> int:
    """The place of the last of a buffer's writes that `op` has to follow. Their groups can grow no more."""
    groups = [other.group for other in writes if _conflict(op, site, other)]
    for group in groups:
        group.is_open = False
    return max((group.end for group in groups), default=-1)


def _conflict(op: Op | None, site: Site | None, other: _Write) -> bool:
    if site and other.site and site.origin == other.site.origin:
        return site.position == other.site.position
    return not (isinstance(op, Accumulate) and isinstance(other.op, Accumulate))
