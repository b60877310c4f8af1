"""Branches and loops, scalar or under a mask."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from ti_adstack.backends.llvm.lanes import Lanes
from ti_adstack.backends.llvm.memory import MemoryEmitter
from ti_adstack.backends.llvm.sums import Parts, by_halves, empty_part
from ti_adstack.backends.llvm.text import Operand, constant, element_of
from ti_adstack.backends.llvm.tiles import Tile
from ti_adstack.ir.nodes import Op, Region, Value
from ti_adstack.ir.ops import If, Loop
from ti_adstack.passes.transforms.sums import plain_sums

_MOST_TILES = 12  # more would not stay in the first-level cache


class ControlEmitter(MemoryEmitter):
    @contextlib.contextmanager
    def masked(self, mask: Operand | None) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        yield
        self.mask = outer

    def run(self, region: Region, results: Sequence[Value]) -> list[Operand]:
        self.region(region)
        return [self.like(value, result) for value, result in zip(region.yields, results, strict=True)]

    def emit_if(self, op: If) -> Sequence[Operand]:
        f, [then, otherwise] = self.f, op.regions
        if op.args[0] not in self.varying:
            return f.branch(
                self[op.args[0]], lambda: self.run(then, op.results), lambda: self.run(otherwise, op.results)
            )
        condition = self.vector(op.args[0])
        outcomes = [
            self._masked_arm(op, then, condition),
            self._masked_arm(op, otherwise, f.binary("xor", condition, 1)),
        ]
        return [f.select(condition, a, b) for a, b in zip(*outcomes, strict=True)]

    def _masked_arm(self, op: Op, arm: Region, condition: Operand) -> list[Operand]:
        assert self.mask
        if not arm.ops:
            return self.run(arm, op.results)
        mask = self.f.binary("and", self.mask, condition)
        zeros = [constant(element_of(result.type), 0, mask.lanes) for result in op.results]
        with self.masked(mask):
            return self.f.branch(self.f.any(mask), lambda: self.run(arm, op.results), lambda: zeros)

    def emit_loop(self, op: Loop) -> Sequence[Operand]:
        if op in self.vectorised:
            return self._loop_across_lanes(op, self.vectorised[op])
        f, (counter, *params), outer = self.f, op.body.params, self.mask
        lane_trips = self.vector(op.args[0]) if op.args[0] in self.varying else None
        lane_flags = op.guarded and params[0] in self.varying
        trips = self[op.args[0]]
        if outer and lane_trips:
            trips = f.reduce("smax", f.select(outer, lane_trips, constant("i32", 0, outer.lanes)))
        tiles = self._open_tiles(op)
        live: Operand | None = outer
        inits = [self.like(init, param) for init, param in zip(op.args[1:], params, strict=True)]
        sums = {p.index - 1: inits[p.index - 1] for p in (plain_sums(op) if op.interleaved else ()) if p.type.is_float}
        parts = {k: Parts(f, init.element, init.lanes) for k, init in sums.items()}

        def test(step: Operand, _: Operand, *carried: Operand) -> Operand:
            nonlocal live
            self.values[counter] = f.binary("sub", f.binary("sub", trips, 1), step) if op.reverse else step
            if live and lane_trips:
                live = f.binary("and", live, f.binary("icmp slt", f.splat(self[counter], live.lanes), lane_trips))
            if live and lane_flags:
                live = f.binary("and", live, carried[0])
            goes_on = f.binary("icmp slt", step, trips)
            if op.guarded and not lane_flags:
                goes_on = f.binary("and", goes_on, carried[0])
            return f.binary("and", goes_on, f.any(live)) if live and lane_flags else goes_on

        def body(step: Operand, tile_start: Operand, *state: Operand) -> list[Operand]:
            carried = [parts[k].load(self[counter]) if k in parts else value for k, value in enumerate(state)]
            self.values.update(zip(params, carried, strict=True))
            tile_start = self._turn_tiles(tiles, self[counter], tile_start)
            with self.masked(live):
                nexts = self.run(op.body, params)
            if live and live is not outer:
                nexts = [f.select(live, new, old) for new, old in zip(nexts, carried, strict=True)]
            for k, memory in parts.items():
                memory.store(self[counter], nexts[k])
                nexts[k] = state[k]
            return [f.binary("add", step, 1), tile_start, *nexts]

        _, tile_start, *results = f.loop([constant("i32", 0), constant("i32", -1), *inits], test, body)
        self._drain(tiles, tile_start)
        return [f.add(result, parts[k].total()) if k in parts else result for k, result in enumerate(results)]

    def _loop_across_lanes(self, op: Op, lanes: Lanes) -> Sequence[Operand]:
        """Every carried value is a sum, so each lane keeps a part of it."""
        f, params, trips = self.f, op.body.params[1:], self[op.args[0]]

        def add_terms(parts: Sequence[Operand]) -> list[Operand]:
            assert self.mask
            self.values.update(zip(params, parts, strict=True))
            return [f.select(self.mask, new, old) for new, old in zip(self.run(op.body, params), parts, strict=True)]

        def body(remaining: Operand, *parts: Operand) -> list[Operand]:
            sums = self.across_lanes(op, lanes, f.binary("sub", trips, remaining), remaining, lambda: add_terms(parts))
            return [f.binary("sub", remaining, lanes.width), *sums]

        zeros = [empty_part(element_of(param.type), lanes.width) for param in params]
        _, *parts = f.loop([trips, *zeros], lambda remaining, *_: f.binary("icmp sgt", remaining, 0), body)
        pairs = zip(op.args[1:], parts, strict=True)
        return [f.add(self[init], by_halves(f, part)) for init, part in pairs]

    # Tiles

    def _open_tiles(self, loop: Op) -> dict[Op, Tile]:
        lanes, affine = self.lanes, self.chooser.affine
        if not lanes or not self.mask:
            return {}
        own = (op for op in loop.nested() if op.buffer and affine.counters_around(op)[-1] is loop.body.params[0])
        ops = [op for op in own if op.args[0] in self.varying and self.chooser.can_tile(op, lanes.counter)][
            :_MOST_TILES
        ]
        side = min([lanes.width, *(self.chooser.vector_bits // op.buffer.type.bits for op in ops)])
        return {
            op: Tile(
                self.f, self.base(op.buffer), self.size(op.buffer), self._rows(op, loop), self.mask, side, op.writes
            )
            for op in ops
        }

    def _rows(self, op: Op, loop: Op) -> Operand:
        assert self.lanes
        form = self.chooser.affine[op.args[0]]
        rows = constant("i32", form.constant, self.lanes.width)
        for atom, coefficient in form.terms.items():
            if atom is not loop.body.params[0]:
                rows = self.f.binary("add", rows, self.f.binary("mul", self.vector(atom), coefficient))
        return rows

    def _turn_tiles(self, tiles: dict[Op, Tile], trip: Operand, old_start: Operand) -> Operand:
        """Move on to the block of trips that holds `trip`, and return its first."""
        if not tiles:
            return old_start
        self.tiles.update({op: (tile, trip) for op, tile in tiles.items()})
        start = self.f.binary("and", trip, -next(iter(tiles.values())).side)

        def turn() -> None:
            self._drain(tiles, old_start)
            for tile in tiles.values():
                if not tile.adds:
                    tile.move(start)

        self.f.when(self.f.binary("icmp ne", start, old_start), turn)
        return start

    def _drain(self, tiles: dict[Op, Tile], start: Operand) -> None:
        for tile in tiles.values():
            if tile.adds:
                self.f.when(self.f.binary("icmp sge", start, 0), functools.partial(tile.move, start))
