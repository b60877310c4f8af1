"""Lists of commands: their order, their faults, their clocks, and Ctrl-C."""

import signal
from array import array

import numpy as np
import pytest

from ti_adstack.executor import commands, jit
from ti_adstack.executor.commands import Clock, NativeCommand, chained

# The block holds the address of a number, a digit to append to it, and how long to dawdle.
APPEND = """
define void @append(i64* %block) {
  %address = load i64, i64* %block
  %number = inttoptr i64 %address to i64*
  %digit_at = getelementptr i64, i64* %block, i32 1
  %digit = load i64, i64* %digit_at
  %spins_at = getelementptr i64, i64* %block, i32 2
  %spins = load i64, i64* %spins_at
  br label %spin
spin:
  %k = phi i64 [0, %0], [%next, %spin]
  %old = load volatile i64, i64* %number
  %next = add i64 %k, 1
  %again = icmp ult i64 %next, %spins
  br i1 %again, label %spin, label %done
done:
  %shifted = mul i64 %old, 10
  %new = add i64 %shifted, %digit
  store i64 %new, i64* %number
  ret void
}"""


@pytest.fixture
def number():
    return np.zeros(1, np.int64)


@pytest.fixture
def append(number):
    code = jit.compile_module(APPEND, "append")
    return lambda digit, spins=0: NativeCommand(
        array("Q", [code.address, 0, 0, number.ctypes.data, digit, spins]), code
    )


def test_machine_code_and_callbacks_run_in_order(number, append):
    seen = []
    inner = chained([append(2), append(3), lambda: seen.append(number[0])])
    chained([append(1), inner, commands.nothing, append(4), append(5)])()
    assert (seen, number[0]) == ([123], 12345)


def test_a_fault_stops_the_list_at_its_command(number, append):
    def fail():
        raise ValueError(number[0])

    with pytest.raises(ValueError, match=r"^12$"):
        chained([append(1), commands.checked(append(2), np.ones(1, np.int32), fail), append(3)])()


def test_a_clock_counts_the_runs_of_both_kinds(append):
    clock, busy = Clock(), commands.busy_seconds()
    run = chained([commands.timed(append(1, 1000), clock), append(2), commands.timed(lambda: None, clock)])
    run()
    run()
    assert clock.runs == 4
    assert 0 < clock.seconds <= commands.busy_seconds()
    assert commands.busy_seconds() > busy


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer")
def test_a_signal_interrupts_a_long_list(append):
    clock = Clock()
    run = chained([commands.timed(append(0, 10**6), clock)] * 200_000)
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            run()
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert 0 < clock.runs < 200_000
