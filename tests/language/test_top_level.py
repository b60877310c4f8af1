"""Whole kernels: statements beside loops, several loops, serial loops, and locals that cross between them."""

import pytest
import taichi as ti

from .bench import N, cases


def kernel_statements_only(x, work, out):
    out[0] = x[0] * x[1]
    if x[2] > 0.1:
        out[1] = ti.exp(out[0]) * x[2]


def kernel_statements_around_loops(x, work, out):
    gain = ti.sin(x[0]) * x[1]
    for i in range(N):
        work[i] = gain * x[i]
    shift = work[3] * gain
    for i in range(1, N):
        out[i] = work[i - 1] * work[i] + shift
    out[0] = out[1] * shift


def kernel_local_summed_by_a_parallel_loop(x, work, out):
    total = x[0]
    for i in range(N):
        total += x[i] ** 2
    for i in range(N):
        out[i] = x[i] / ti.sqrt(total)


def kernel_local_vector_summed_by_a_parallel_loop(x, work, out):
    total = ti.Vector([0.0, 0.0, 0.0])
    for i in range(N):
        total[1] += x[i] ** 2
        total -= ti.Vector([0.1, 0.2, 0.3]) * x[i]
    out[0] = total.norm()


def kernel_local_multiplied_by_a_parallel_loop(x, work, out):
    product = 1.0
    for i in range(N):
        product *= x[i] + 0.5
    out[0] = product


def kernel_count_from_a_parallel_loop_bounds_the_next(x, work, out):
    count = 0
    for i in range(N):
        if x[i] > 0.5:
            count += 1
    for i in range(count):
        v = x[i]
        for _ in range(count):
            v = ti.sin(v + x[i])
        out[i] = v


def kernel_local_changed_between_loops(x, work, out):
    gain = x[0]
    for i in range(N):
        work[i] = ti.sin(gain * x[i])
    gain = gain * gain + 1
    for i in range(N):
        out[i] = work[i] * gain


def kernel_continue_in_a_parallel_loop(x, work, out):
    for i in range(N):
        if x[i] < 0.4:
            continue
        out[i] = x[i] ** 2
        if i % 2:
            continue
        out[i] += x[N - 1 - i]


def kernel_parallel_ndrange(x, work, out):
    for i, j in ti.ndrange((2, 7), (-2, 3)):
        if i == j:
            continue
        out[i + j] += x[i] * x[j + 9]


def kernel_serial_recurrence(x, work, out):
    v = 0.3
    ti.loop_config(serialize=True)
    for i in range(N):
        v = ti.sin(v * x[i] + 0.5)
        out[i] = v


def kernel_serial_recurrence_through_a_field(x, work, out):
    out[0] = x[0]
    ti.loop_config(serialize=True)
    for i in range(1, N):
        out[i] = ti.sin(out[i - 1]) * x[i] + 0.3


def kernel_one_thread(x, work, out):
    out[0] = x[0]
    ti.loop_config(parallelize=1)
    for i in range(1, N):
        out[i] = ti.sin(out[i - 1]) * x[i] + 0.3


def kernel_serial_loop_with_break(x, work, out):
    v = 0.0
    ti.loop_config(serialize=True)
    for i in range(N):
        v += x[i] * ti.cos(0.1 * v)
        if v > 4:
            break
        out[i] = v


def kernel_serial_ndrange_then_parallel(x, work, out):
    v = 0.3
    ti.loop_config(serialize=True)
    for i, j in ti.ndrange(3, 4):
        v = ti.sin(v + x[i] * x[4 + j])
    for i in range(N):
        out[i] = v * x[i]


def kernel_top_level_while(x, work, out):
    v, k = x[0], 0
    while v < 5:
        for i in range(3):
            v += 0.1 * x[(k + i) % N] * ti.sqrt(v)
        k += 1
    out[0] = v


def kernel_loop_under_a_branch(x, work, out):
    v = x[0]
    if x[1] > 0.1:
        for i in range(N):
            v = ti.sin(v + x[i])
            out[i] = v


def kernel_loops_under_static_constructs(x, work, out):
    for k in ti.static(range(2)):
        if ti.static(k == 0):
            for i in range(N):
                work[i] = x[i] ** 2
        else:
            for i in range(N):
                out[i] = work[i] * work[N - 1 - i]


def kernel_tuned_loop(x, work, out):
    ti.loop_config(block_dim=32, parallelize=2)
    for i in range(N):
        out[i] = x[i] * x[(i + 1) % N]


def kernel_store_twice(x, work, out):
    for i in range(N):
        out[i] = x[i] * 5
        if x[i] > 0.5:
            out[i] = x[i] ** 2


def kernel_field_as_a_loop_variable(x, work, out):
    for i in range(N):
        out[i] = x[i]
        while out[i] < 2:
            out[i] = out[i] * (1 + x[i])


def kernel_in_place_operators(x, work, out):
    for i in range(N):
        out[i] += x[i]
        out[i] *= x[i] + 1
        out[i] -= x[0]
        out[i] /= x[i] + 2
        out[i] **= 2


def kernel_guarded_neighbours(x, work, out):
    for i in range(N):
        left = x[i - 1] if i > 0 else 0.0
        if i + 1 < N and x[i + 1] > 0.4:
            out[i] = left * x[i + 1]


def kernel_indices_from_data(x, work, out):
    for i in range(N):
        cell = ti.cast(x[i] * 9, ti.i32)
        fraction = x[i] * 9 - cell
        work[cell] += 1 - fraction
        work[cell + 1] += fraction
    for i in range(N):
        out[i] = work[ti.cast(x[i] * 5, ti.i32)] * x[i]


def kernel_one_iteration_assigns_an_outer_local(x, work, out):
    v = 0.0
    for i in range(N):
        if i == 4:
            v = x[i] ** 2
    out[0] = v


def kernel_bounds_from_data(x, work, out):
    first = ti.cast(x[0] * 10, ti.i32)
    for i in range(first, first + 5):
        out[i] = x[i] ** 2


def kernel_while_guards_its_index(x, work, out):
    for i in range(N):
        v, k = x[i], i
        while k < N and x[k] > 0.3:
            v = v * x[k] + 0.1
            k += 1
        out[i] = v


@pytest.mark.parametrize(**cases(globals(), "kernel_"))
def test_against_finite_differences(bench, case):
    bench.check_kernel(case)
