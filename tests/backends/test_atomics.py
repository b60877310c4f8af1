"""Lanes that share an element make one atomic update, and each still sees an old value of its own."""

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_array_equal

pytestmark = pytest.mark.cpu_only


def test_old_values_are_those_of_some_order(start):
    start({"cpu_max_num_threads": 3}, forward="always", backend="llvm")
    x = np.random.default_rng(0).permutation(100_003).astype(np.int32)
    slots, records, counts = np.full_like(x, -1), np.zeros_like(x), np.zeros(7, np.int32)
    length, highest = np.zeros(1, np.int32), np.full(1, -1, np.float32)
    array = ti.types.ndarray()

    @ti.kernel
    def scan(x: array, slots: array, records: array, counts: array, length: array, highest: array):
        for i in x:
            counts[x[i] % 7] += 1
            if x[i] % 3 == 0:
                slots[ti.atomic_add(length[0], 1)] = x[i]
            records[x[i]] = int(ti.atomic_max(highest[0], x[i]))

    scan(x, slots, records, counts, length, highest)
    assert_array_equal(counts, np.bincount(x % 7))
    assert_array_equal(np.sort(slots[: length[0]]), np.arange(0, len(x), 3))
    # Each value that raised the maximum saw the one that raised it before.
    raising = np.flatnonzero(records < np.arange(len(x)))
    assert_array_equal([*records[raising], highest[0]], [-1, *raising])
