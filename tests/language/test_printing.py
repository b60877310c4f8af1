"""`print` in a forward pass that we compile."""

import ctypes
import sys

import pytest
import taichi as ti

import ti_adstack

from .bench import close, filled, scalar

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def printed(capfd):
    def read():
        ti.sync()
        ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
        return capfd.readouterr().out.replace("\r\n", "\n")

    return read


def test_every_type_and_format_reads_as_on_stock(start, backend, printed):
    def show_everything():
        @ti.kernel
        def show(n: ti.i32, x: ti.f32):
            print(n, x, ti.f64(x), n > 0, ti.i8(n), ti.u8(n), ti.i16(n), ti.u32(n), ti.i64(n) << 40, ti.u64(n))
            print(f"{x:.2f} {x:+10.3e} {ti.f64(x):g} {n:05d} {n:.4} {ti.u16(n):#x} {ti.Vector([x, 1]):.1f}")
            print(ti.Matrix([[n, 1], [2, 3]]), [x, n], sep=" | ", end="!\n")
            print('100%s %n %d "quoted" \\0A é')

        printed()
        show(-3, 0.1)
        return printed()

    start()
    ti_adstack.uninstall()
    on_stock = show_everything()
    ti_adstack.install(forward="always", backend=backend)
    assert show_everything() == on_stock
    assert on_stock.endswith('100%s %n %d "quoted" \\0A é\n')


def test_lines_come_once_and_in_the_order_of_the_iterations(start, backend, printed):
    start(backend=backend)
    x, loss = filled([0.5] * 40, ti.f32), scalar(ti.f32)

    @ti.kernel
    def chatter():
        for i in x:
            print("begin", i)
            v = x[i]
            for _ in range(20_000):  # enough work for several threads
                v = ti.abs(v)
            loss[None] += 3 * v
            print("end", i)

    printed()
    with ti.ad.Tape(loss):
        chatter()
    assert printed() == "".join(f"begin {i}\nend {i}\n" for i in range(40))
    close(x.grad.to_numpy(), 3)


def test_integer_overflow_is_reported_under_debug(start, backend, printed):
    start({"debug": True}, forward="always", backend=backend)

    @ti.kernel
    def combine(a: ti.i8, b: ti.i8, c: ti.u8, d: ti.u8) -> ti.i32:
        return ti.i32(a + b) ^ (a - b) ^ (a * b) ^ (c + d) ^ (c - d) ^ (c * d) ^ (c << 1)

    def reports(*arguments):
        printed()
        combine(*arguments)
        lines = printed().splitlines()
        assert all(__file__ in line for line in lines if "overflow" in line)
        return [line.split()[0] for line in lines if "overflow detected" in line]

    assert reports(-64, 2, 127, 2) == []
    assert reports(-128, -1, 0, 0) == ["Addition", "Multiplication"]
    assert reports(127, -1, 1, 2) == ["Subtraction", "Subtraction"]
    assert reports(0, 0, 128, 128) == ["Addition", "Multiplication", "Shift"]
