"""Runs Tapes with `arch=ti.cuda` on the mock driver, and writes what each asked of it to `measured.json`.

It needs a process of its own, in whose LD_LIBRARY_PATH the mock comes first. It leaves PTX in the current folder.
"""

import ctypes
import json
from pathlib import Path

import taichi as ti

import ti_adstack

COUNTERS = ("launches", "blocks", "allocations", "bytes_allocated", "bytes_zeroed")  # as in driver.c
STEPS, WIDTH = 100, 4096


def field(*shape):
    return ti.field(ti.f32, shape, needs_grad=True)


def time_axis(loss):
    """With a parameter that all threads share, and a loss at every step."""
    x, rate = field(STEPS + 1, WIDTH), field()

    @ti.kernel
    def step(t: ti.i32):
        for i in range(WIDTH):
            x[t + 1, i] = x[t, i] + rate[None] * ti.sin(x[t, i])
            if x[t, i] > 0:
                loss[None] += x[t, i] ** 2

    return step


def in_place(loss):
    """Stock saves nothing and gets this gradient wrong, so its counts are only a floor."""
    x, v, heat = field(WIDTH), field(WIDTH), field(WIDTH)

    @ti.kernel
    def step():
        for i in x:
            v[i] -= 0.01 * ti.sin(x[i]) * ti.exp(-heat[i])
            x[i] += 0.01 * v[i]
            heat[i] += 0.01 * v[i] ** 2

    return lambda t: step()


def big_stack(loss):
    """The stacks take 128 MiB. On a device, stock would need an `ad_stack_size`."""
    x = field(WIDTH)

    @ti.kernel
    def iterate(trips: ti.i32):
        for i in x:
            v = x[i]
            for _ in range(trips):
                v = ti.sin(v) + 0.1
            loss[None] += v

    return lambda t: iterate(8192)


def while_loop(loss):
    """Stock refuses it."""
    x = field(WIDTH)

    @ti.kernel
    def decay():
        for i in x:
            v = x[i]
            while v > 0.1:
                v -= 0.01 * ti.sin(v)
            loss[None] += v

    return lambda t: decay()


def start(**config):
    ti.init(arch=ti.cuda, enable_fallback=False, offline_cache=False, **config)


def third_tape(program):
    counts = (ctypes.c_uint64 * len(COUNTERS)).in_dll(ctypes.CDLL("libcuda.so"), "mock_counts")
    start()
    loss = field()
    step = program(loss)
    for _ in range(3):
        counts[:] = [0] * len(COUNTERS)
        with ti.ad.Tape(loss):
            for t in range(STEPS):
                step(t)
    return dict(zip(COUNTERS, counts, strict=True))


def ptx_of_both_passes():
    start(fast_math=True, print_kernel_asm=True)
    x, y, z = field(64), field(64), field(64)

    @ti.kernel
    def wall():
        for i in x:
            a, b = x[i], z[i]
            first, second = ti.sin(a) * ti.log(b), ti.cos(b) * a
            if first + second + ti.exp(a) / b > 0.25:
                y[i] = first * first / b

    texts = []
    for launch in (wall, wall.grad):
        launch()
        texts.append(max(Path().glob("*.ptx")).read_text())
    return texts


if __name__ == "__main__":
    stock = {program.__name__: third_tape(program) for program in (time_axis, in_place, big_stack)}
    ti_adstack.install()
    ours = {program.__name__: third_tape(program) for program in (time_axis, in_place, big_stack, while_loop)}
    Path("measured.json").write_text(json.dumps({"stock": stock, "ours": ours, "ptx": ptx_of_both_passes()}))
