"""Leases never overlap while they live, and their memory is used again afterwards."""

import itertools
import random

import pytest

from ti_adstack.errors import BudgetError
from ti_adstack.ir.types import F32, F64
from ti_adstack.memory.heap import Heap
from ti_adstack.memory.spans import allocate_on_host


def test_live_leases_never_overlap():
    draw, heap, live, spans = random.Random(0), Heap(allocate_on_host), [], []
    for _ in range(3000):
        if live and draw.random() < 0.48:
            live.pop(draw.choice([-1, draw.randrange(len(live))]))
            continue
        type, count = draw.choice([F32, F64]), draw.choice([1, 30, 200, 5000])
        live.append((heap.lease(type, count), count * type.size))
        spans.append(live[-1][0].span)  # as commands keep them
        ranges = sorted((lease.span.address, lease.span.address + size) for lease, size in live)
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(ranges))


@pytest.mark.parametrize("count", [10, 100_000])
def test_dropped_leases_are_used_again(count):
    heap, rounds = Heap(allocate_on_host), []
    for _ in range(3):
        leases = [heap.lease(F32, count) for _ in range(200)]
        rounds.append([lease.span for lease in leases])
        del leases
    assert len({id(span.owner) for spans in rounds for span in spans}) == len({id(span.owner) for span in rounds[0]})


def test_an_allocation_that_fails_is_our_error():
    with pytest.raises(BudgetError, match="could not be allocated"):
        Heap(allocate_on_host).lease(F64, 2**56)


@pytest.mark.parametrize("count", [100, 300, 1030, 2100])
def test_leases_share_the_pages_that_allocations_are_rounded_up_to(count):
    heap = Heap(allocate_on_host, budget=600_000, page=4096)
    leases = [heap.lease(F32, count) for _ in range(300)]
    owners = {id(lease.span.owner): lease.span.owner for lease in leases}.values()
    assert sum(-(-owner.nbytes // 4096) * 4096 for owner in owners) < 1.2 * 300 * count * 4
    assert len({lease.span.address for lease in leases}) == 300
