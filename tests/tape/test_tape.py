"""The Tape's core on plain numpy memory, with no Taichi: what each adjoint finds, and what it costs."""

import functools
import math
import random

import numpy as np
import pytest

from ti_adstack.errors import BudgetError
from ti_adstack.ir.nodes import Buffer, Space
from ti_adstack.ir.types import I64
from ti_adstack.memory.dense import DenseMemory, Direction, row_major
from ti_adstack.memory.parts import Touches
from ti_adstack.memory.spans import allocate_on_host
from ti_adstack.memory.stores import Copy, Room, Store
from ti_adstack.tape.steps import Step
from ti_adstack.tape.tape import Tape


class Vector(Store):
    is_destroyed, restores_from_spans = False, False
    restore_box = restore_elements = None

    def __init__(self, size):
        super().__init__(Buffer("vector", I64, (), Space.ARRAY), ((0, size),))
        self.values = np.arange(size, dtype=np.int64)
        self.memory = DenseMemory(self.values.ctypes.data, 8, [size], row_major([size]), 1)

    def cost(self, box):
        return 8 * (box[0][1] - box[0][0])

    def copy(self, box, heap=None):
        lease = heap.lease(I64, self.cost(box) // 8)
        save, restore = (self.memory.copy(way, box, lease.span) for way in (Direction.SAVE, Direction.RESTORE))
        return Copy(self, box, Room(self.cost(box), lease), save, restore)


class World:
    """Each step scrambles one part by another. Its adjoint must find the part that it read as it was then."""

    def __init__(self, sizes, budget, is_hard=False):
        self.stores = [Vector(size) for size in sizes]
        self.allocated, self.made, self.runs = 0, 0, 0
        self.tape = Tape(budget, is_hard, self.allocate)

    def allocate(self, type, count):
        self.allocated += count * type.size
        return allocate_on_host(type, count)

    def part(self, place):
        return self.stores[place[0]].values[place[1] : place[2]]

    def scramble(self, source, target):
        self.runs += 1
        self.part(target)[:] = self.part(target) * 31 % 1009 + self.part(source).sum() % 1013

    def step(self, source, target):
        self.made += 1
        read, written = ((self.stores[k], ((start, end),), None) for k, start, end in (source, target))
        step = Step(
            Touches([read, written], [written], [read]),
            functools.partial(self.scramble, source, target),
            lambda: self.found.append(self.part(source).tolist()),
            key=(source, target),
        )
        step.can_replay = True
        return step

    def round(self, program):
        self.tape.begin()
        self.found, seen = [], []
        for source, target in program:
            seen.append(self.part(source).tolist())
            if not self.tape.follow((source, target)):
                self.tape.record(self.step(source, target))
        finals = [store.values.tolist() for store in self.stores]
        backward, statistics = self.tape.vjp()
        backward()
        self.tape.end()
        assert self.found == seen[::-1]
        assert [store.values.tolist() for store in self.stores] == finals
        return statistics


def in_place(steps, size):
    return [((0, 0, size), (0, 0, size))] * steps


@pytest.mark.parametrize("seed", range(60))
def test_adjoints_find_their_values_in_rounds_that_repeat_change_grow_and_shrink(seed):
    draw, sizes = random.Random(seed), [40, 40, 7]

    def place():
        k = draw.randrange(len(sizes))
        start = draw.choice([0, draw.randrange(sizes[k])])
        return k, start, draw.choice([sizes[k], draw.randrange(start, sizes[k]) + 1])

    body = [(place(), place()) for _ in range(draw.randrange(1, 6))]
    program, world = body * draw.randrange(1, 40), World(sizes, draw.choice([600, 3000, 10_000, 10**6]))
    for _ in range(8):
        world.round(program)
        cut = draw.randrange(len(program) + 1)
        changed = [*program[:cut], (place(), place()), *program[cut:]]
        program = draw.choice([program, program, program, changed, program[:cut] or body, program + body * 5])


@pytest.mark.parametrize("budget", [10**6, 8000])
def test_a_round_that_repeats_makes_no_step_and_allocates_nothing(budget):
    world, program = World([50], budget), in_place(100, 50)
    for _ in range(2):
        world.round(program)
    before = world.made, world.allocated
    world.round(program)
    assert (world.made, world.allocated) == before


def least_replays(steps, states):
    """Of Revolve, from Griewank and Walther's Proposition 1, less the way up."""
    passes = next(r for r in range(1, steps + 1) if math.comb(states + r, states) >= steps)
    return passes * steps - math.comb(states + passes, states + 1) - (steps - 1)


@pytest.mark.parametrize(("steps", "states"), [(2000, 64), (500, 64), (1000, 20)])
def test_a_known_length_is_replayed_about_as_little_as_revolve_would(steps, states):
    world, program = World([128], states * 1024, is_hard=True), in_place(steps, 128)
    first = world.round(program)
    world.runs = 0
    second = world.round(program)
    assert second.replays == world.runs - steps < first.replays
    assert second.replays <= 1.15 * least_replays(steps, states)
    assert max(first.peak_bytes, second.peak_bytes) <= states * 1024


def test_what_is_really_allocated_stays_within_the_budget():
    world, program = World([2048], 32 * 2048 * 8, is_hard=True), in_place(300, 2048)
    world.round(program)
    world.allocated = 0
    world.round(program)
    assert 0 < world.allocated <= world.tape.budget


def test_a_few_states_are_enough_and_fewer_are_refused():
    assert World([128], 7 * 1024, is_hard=True).round(in_place(300, 128)).peak_bytes <= 7 * 1024
    with pytest.raises(BudgetError, match="`vector`"):
        World([128], 2 * 1024, is_hard=True).round(in_place(300, 128))


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_memory_is_put_back_when_an_adjoint_raises(error):
    def fail():
        raise error

    world = World([16], 1000)
    world.tape.begin()
    for position, (source, target) in enumerate(in_place(50, 16)):
        world.tape.record(Step(Touches(), None, fail) if position == 20 else world.step(source, target))
    world.found, finals = [], world.stores[0].values.tolist()
    with pytest.raises(error):
        world.tape.vjp()[0]()
    assert len(world.found) == 29
    assert world.stores[0].values.tolist() == finals


def test_many_steps_follow_the_last_round_only_if_all_their_keys_agree():
    world, program = World([8], 10**6), in_place(5, 8)
    world.round(program)
    world.tape.begin()
    assert not world.tape.follow_all([*program[:4], ((0, 0, 4), (0, 0, 8))])
    assert world.runs == 5
    assert world.tape.follow_all(program)
    assert world.runs == 10


def test_a_replay_does_not_repeat_a_write_to_a_gradient():
    world = World([16, 1], 1000)
    state, gradient = ((store, store.whole, None) for store in world.stores)
    world.stores[1].is_gradient, total = True, world.stores[1].values
    world.tape.begin()
    for _ in range(50):
        step = Step(
            Touches([state], [state, gradient], [state]), lambda: total.fill(0), lambda: total.fill(total[0] + 1)
        )
        step.can_replay = True
        world.tape.record(step)
    backward, statistics = world.tape.vjp()
    backward()
    assert statistics.replays > 0 and total[0] == 50


def test_no_snapshot_parts_a_group():
    world = World([16], 4000)
    world.tape.begin()
    for position, (source, target) in enumerate(in_place(140, 16)):
        step = world.step(source, target)
        step.opens_group, step.closes_group = position % 7 == 0, position % 7 == 6
        world.tape.record(step)
    _, *later = world.tape.history.segments  # what comes before the first is logged
    assert later and all(segment.entries[0].step.opens_group for segment in later)
