"""Rules of Taichi's that a plain reading of the source would miss."""

import numpy as np
import pytest
import taichi as ti

from ti_adstack.host import frontend


def test_a_byte_with_a_boolean_takes_the_type_of_the_second(start):
    start(forward="always")

    @ti.kernel
    def mix(level: ti.u8) -> ti.types.vector(4, ti.i32):
        is_high = level > 50
        return ti.Vector([level + is_high, is_high + level, is_high and level, level or is_high], ti.i32)

    assert mix(200).to_list() == [0, 201, 200, 1]


def test_a_range_between_the_extremes_of_nothing_is_empty(start):
    start(forward="always")

    @ti.kernel
    def span(marks: ti.types.ndarray()) -> ti.i32:
        low, high, trips = 2**31 - 1, -(2**31) + 1, 0
        ti.loop_config(serialize=True)
        for k in range(marks.shape[0]):
            if marks[k]:
                low, high = ti.min(low, k), ti.max(high, k)
        for _ in range(low, high):
            trips += 1
        return trips

    assert span(np.array([0, 1, 0, 0, 1], np.int32)) == 3
    assert span(np.zeros(5, np.int32)) == 0


def float_condition(x: ti.f32):
    if x:
        print(x)


def wrong_format(x: ti.f32):
    print(f"{x:d}")


@pytest.mark.parametrize(("function", "reason"), [(float_condition, "condition"), (wrong_format, "format")])
def test_what_taichi_would_reject_is_left_to_it(installed, function, reason):
    construct, where = frontend.capture(ti.kernel(function)._primal, (1.0,)).left_to_taichi
    assert reason in construct
    assert where.line == function.__code__.co_firstlineno + 1


@pytest.mark.cpu_only
def test_a_short_racing_loop_runs_in_order_as_on_stock(start, backend):
    start(forward="always", backend=backend)

    @ti.kernel
    def race(keys: ti.types.ndarray(), counts: ti.types.ndarray(), sums: ti.types.ndarray()):
        for i in keys:
            counts[keys[i]] = counts[keys[i]] + 1
        for i in range(1, 100):
            sums[i] += sums[i - 1]

    keys, counts, sums = np.arange(100, dtype=np.int32) % 3, np.zeros(3, np.int32), np.ones(100, np.int32)
    race(keys, counts, sums)
    assert counts.tolist() == [34, 33, 33]
    assert sums.tolist() == list(range(1, 101))


@pytest.mark.cpu_only
def test_a_sum_into_an_f16_element_rounds_after_every_term(start):
    start(forward="always")
    total = ti.field(ti.f16, ())

    @ti.kernel
    def add():
        for _ in range(1000):
            total[None] += 1.12

    add()
    assert total[None] == np.cumsum(np.full(1000, 1.12, np.float16))[-1]


@pytest.mark.cpu_only
def test_quantised_integers(start):
    start(forward="always")
    counts, level = ti.field(ti.types.quant.int(13)), ti.field(ti.types.quant.int(8, signed=False))
    ti.root.quant_array(ti.i, 4, max_num_bits=64).place(counts)
    ti.root.quant_array(ti.i, 4, max_num_bits=32).place(level)
    x = ti.field(ti.f32, 9, needs_grad=True)

    @ti.kernel
    def count():  # its draws make it ours
        for i in x:
            counts[i % 3] += i
            x[i] = x[i] * ti.random()

    @ti.kernel
    def below_zero() -> ti.i64:
        return level[0] - 1

    count()
    assert [counts[k] for k in range(3)] == [9, 12, 15]
    assert below_zero() == 2**32 - 1
