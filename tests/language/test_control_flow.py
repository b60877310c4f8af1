"""Loops and branches inside one parallel iteration, with trip counts that differ from lane to lane."""

import pytest
import taichi as ti

from .bench import cases


def flow_while(a, b, c):
    v = 30 * a
    while v > b:
        v = 0.9 * v + 0.01 * ti.sin(v * c)
    return v


def flow_while_that_may_not_run(a, b, c):
    while a < b:
        a = a * (1 + 0.1 * c)
    return a


def flow_while_true(a, b, c):
    while True:
        a = a + 0.1 * ti.exp(-a * b)
        if a > 1.5:
            break
        a *= 1 + 0.01 * c
    return a


def flow_while_with_a_counter(a, b, c):
    k = 0
    while k < 70 and (a < 3 or k % 2 == 1):
        a += 0.05 * ti.cos(b * k) ** 2 * c
        k += 1
    return a * k / 50


def flow_nested_whiles(a, b, c):
    total = 0.0
    while a < 4:
        v = a
        while v > b:
            v *= 0.7 + 0.1 * c
            total += 0.1 * ti.sin(v)
        a = a * 1.3 + 0.01 * ti.tanh(total)
    return total + a


def flow_continue_in_while(a, b, c):
    k = 0
    while k < 40:
        k += 1
        if ti.sin(9 * a + k) > b:
            continue
        a = a + 0.02 * c * ti.cos(a)
    return a


def flow_break_and_continue(a, b, c):
    for k in range(60):
        if k % 3 == 0:
            continue
        a += 0.05 * ti.sin(a * b)
        if a > 1 + c:
            break
        if a < b:
            continue
        b *= 0.99
    return a * b


def flow_break_deep_in_branches(a, b, c):
    for k in range(50):
        if a > 0.5:
            if k % 2 == 0:
                b = ti.sin(b + a)
                if b > 0.99:
                    c *= b
                    break
                c += 0.1
            elif c > 1.5:
                break
            else:
                continue
            a *= 1.01
        else:
            a += 0.1 * b
        c = c * 0.99 + 0.01 * a
    return a + b + c


def flow_break_at_three_depths(a, b, c):
    for i in range(5):
        for j in range(6):
            for k in range(7):
                a += 0.02 * ti.sin(a * b + k)
                if k > 6 * c:
                    break
            if (i + j) % 3 == 1:
                continue
            b = b * 0.98 + 0.03 * a
            if j > 5 * c:
                break
        if b > 0.9:
            break
    return a * b


def flow_unconditional_break(a, b, c):
    for _ in range(5):
        a = ti.sin(a * b)
        break
    for _ in range(3):
        a *= c
        continue
    return a


def flow_break_in_both_arms(a, b, c):
    for _ in range(5):
        a = ti.sin(a * b)
        if c > 0.5:
            a *= c
            break
        else:
            break
    return a


def flow_static_break_and_continue(a, b, c):
    for k in ti.static(range(6)):
        if ti.static(k == 1):
            continue
        a = ti.sin(a + b * k)
        if ti.static(k == 4):
            break
    return a * c


def flow_break_out_of_a_sum(a, b, c):
    total = 0.0
    for k in range(200):
        total += 0.05 * a * ti.cos(0.01 * k * b)
        if total > c:
            break
    return total


def flow_break_out_of_a_product(a, b, c):
    product = 1.0
    for k in range(50):
        if k > 20 * c:
            break
        product *= 1 + 0.1 * ti.sin(a * k + b)
    return product


def flow_ndrange(a, b, c):
    for i, j in ti.ndrange((-1, 2), (2, ti.cast(8 * c, ti.i32))):
        if i == 0 and j == 3:
            continue
        a = ti.sin(a + 0.1 * b * (i + 2 * j))
    return a


def flow_break_out_of_an_ndrange(a, b, c):
    for i, j, k in ti.ndrange(3, 4, 2):
        a = ti.sin(a + 0.1 * b * (i + 2 * j - k))
        if i * 8 + j * 2 + k > 20 * c:
            break
    return a


def flow_grouped_ndrange(a, b, c):
    for offset in ti.grouped(ti.ndrange((-1, 2), 3)):
        a = ti.sin(a + b * offset[0] + c * offset[1])
    return a


def flow_empty_and_negative_ranges(a, b, c):
    for k in range(-3, ti.cast(12 * c, ti.i32) - 9):
        a = ti.sin(a * k + b)
    for _ in range(5, 2):
        a *= b
    return a


def flow_bound_changed_by_the_body(a, b, c):
    n = ti.cast(10 * c, ti.i32)
    for _ in range(n):
        n += 1
        a = ti.sin(a + b)
    return a * n


def flow_bound_from_the_last_loop(a, b, c):
    n = 0
    while a < 2:
        a *= 1.2
        n += 1
    for k in range(n):
        for _ in range(k):
            b = ti.sin(b + c * a)
    return b


def flow_swaps(a, b, c):
    for _ in range(40):
        a, b, c = b, c, ti.sin(a + b) * 0.9
    return a + 2 * b + 3 * c


def flow_last_value_wins(a, b, c):
    found = c
    for k in range(9):
        if ti.sin(a * k * 5) > 0.5:
            found = b * k * a
    return found


def flow_value_of_the_trip_before(a, b, c):
    previous, total = c, 0.0
    for k in range(9):
        current = ti.sin(a * k)
        total += previous * current * b
        previous = current
    return total


def flow_sum_read_in_its_loop(a, b, c):
    running, total = 0.0, 0.0
    for k in range(40):
        running += 0.1 * ti.sin(a * k)
        total += 0.1 * running * running * b
    return total + c


def flow_product_read_in_its_loop(a, b, c):
    light, colour = 1.0, 0.0
    for k in range(40):
        colour += 0.1 * light * b
        light *= 1 - 0.1 * a * ti.cos(k * c) ** 2
    return colour


def flow_inductions(a, b, c):
    t, k, total = a, 3, 0.0
    for _ in range(50):
        t += 0.1 * b
        total += 0.01 * ti.sin(t * c) * k
        k += 2
        t -= 0.01
    return total + t


def flow_geometric_induction(a, b, c):
    scale, total = 1.0, 0.0
    for _ in range(8):
        total += ti.sin(a / scale) * scale * b
        scale *= 0.7
    return total * c


def flow_linear_recurrence(a, b, c):
    for k in range(60):
        a = 0.9 * a + 0.1 * ti.sin(b * k) - 0.01 * c
    return a


def flow_alternating_sum(a, b, c):
    for k in range(7):
        a = b * k - a
        c = c / (1 + 0.1 * b)
    return a + c


def flow_running_extrema(a, b, c):
    low, high = 0.0, c
    for k in range(1, 40):
        low = ti.min(low, ti.sin(a * k) * b)
        high = ti.max(ti.cos(b * k) * a, high)
    return low * high


def flow_arg_max(a, b, c):
    best, where = -9.0, 0
    for k in range(1, 30):
        score = ti.sin(a * k) * b
        if score > best:
            best, where = score, k
    return best * c * where / 9


def flow_online_softmax(a, b, c):
    peak, total = -30.0, 0.0
    for k in range(20):
        score = 3 * ti.sin(a * k + b) * c
        new_peak = ti.max(peak, score)
        total = total * ti.exp(peak - new_peak) + ti.exp(score - new_peak)
        peak = new_peak
    return peak + ti.log(total)


def flow_loops_in_branches(a, b, c):
    if c > 0.7:
        for _ in range(40):
            a = ti.sin(a + b)
    elif c > 0.4:
        while b < 3:
            b += a * b
    else:
        a = b
    return a * b


def flow_conditional_expressions(a, b, c):
    v = a * b if a > b else (ti.exp(c) if not c > 0.5 else 2)
    return v * (a if 0.3 < b < 0.7 <= c + 0.2 else c)


def flow_comprehensions(a, b, c):
    terms = [ti.sin(a * k + b) for k in ti.static(range(4)) if ti.static(k != 2)]
    return terms[0] * terms[1] + terms[2] * c


@pytest.mark.parametrize(**cases(globals(), "flow_"))
def test_against_finite_differences(bench, case):
    bench.check_function(case)


def test_an_ndrange_whose_body_moves_its_start(bench):
    """Taichi evaluates the start again on each trip."""

    def kernel(x, work, out):
        for i in range(2):
            start = i
            for j in ti.ndrange((start, start + 3)):
                out[i] += x[j] ** 2
                start += 1

    def twin(x, work, out):
        out[:2] = (x[0:5:2] ** 2).sum(), (x[1:6:2] ** 2).sum()

    bench.check_kernel(kernel, twin)
