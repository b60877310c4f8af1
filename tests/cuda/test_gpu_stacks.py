"""Stacks on a GPU: none is counted first, workers give way to the budget, and faults wait for the end of the Tape."""

import numpy as np
import pytest
import taichi as ti
from numpy.testing import assert_allclose
from simulations import field

import ti_adstack
from ti_adstack.compile import sizing
from ti_adstack.compile.runnable import Context, Runnable
from ti_adstack.errors import LimitError, Location
from ti_adstack.host import storage
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Param, Program
from ti_adstack.ir.ops import Fault
from ti_adstack.ir.types import I32
from ti_adstack.memory.scratch import Scratch
from ti_adstack.options import Options


def iterated(start, trips, step):
    """The slope of v -> v + step * sin(v), so many times over."""
    v, slope = start.copy(), np.ones_like(start)
    for trip in range(max(trips)):
        rate = step * (trip < trips)
        v, slope = v + rate * np.sin(v), slope * (1 + rate * np.cos(v))
    return slope


def test_a_while_loop_of_any_length_is_not_counted(start_gpu, monkeypatch):
    start_gpu({"default_fp": ti.f64}, memory_budget="1MB")
    monkeypatch.delattr(sizing.TripCounter, "_run")
    counts = np.array([0, 1, 215, 216, 217, 46_657])  # around the edges of its levels
    x, trips, loss = field(np.linspace(0.5, 1, 6)), field(counts, needs_grad=False), field(0.0)

    @ti.kernel
    def iterate():
        for i in x:
            v, left = x[i], trips[i]
            while left > 0:
                v += 1e-4 * ti.sin(v)
                left -= 1
            loss[None] += v

    with ti.ad.Tape(loss):
        iterate()
    assert_allclose(x.grad.to_numpy(), iterated(x.to_numpy(), counts, 1e-4))


@pytest.mark.parametrize("budget", [30_000, 700_000])
def test_fewer_workers_keep_a_plain_stack_within_the_budget(start_gpu, budget):
    start_gpu({"default_fp": ti.f64}, strategy="stack", memory_budget=budget)
    x, loss = field(np.linspace(0.5, 1, 3000)), field(0.0)

    @ti.kernel
    def iterate():
        for i in x:
            v = x[i]
            for _ in range(100):
                v += 0.01 * ti.sin(v)
            loss[None] += v

    with ti.ad.Tape(loss):
        iterate()
    assert_allclose(x.grad.to_numpy(), iterated(x.to_numpy(), np.full(3000, 100), 0.01))
    size = ti_adstack.report().to_dict()["kernels"][-1]["stack_bytes"]
    assert budget - 32 * 800 - 4096 < size <= budget  # one more warp would not fit
    assert size % 4096 == 0


def test_the_native_stacks_of_all_threads_must_fit(start_gpu):
    trips = 2**30 // start_gpu(strategy="native").threads // 8
    x, loss = field(np.ones(4)), field(0.0)

    @ti.kernel
    def iterate():
        for i in x:
            v = x[i]
            for _ in range(trips // 3):
                v = ti.sin(v)
            loss[None] += v

    with pytest.raises(LimitError, match="memory_budget above 1 GiB"), ti.ad.Tape(loss):
        iterate()


@pytest.fixture
def launch_with(start_gpu):
    """Launches a kernel that meets a limit unless it is given zero."""
    device, where, number = start_gpu(), Location("user.py", 7), Param(I32, "number")
    b = Builder(where)
    b.check(b.eq(number, 0), Fault("limit", "too many."))
    context = Context(Options(), device, Scratch(*[storage.allocator(device)] * 2), False, False)
    run = Runnable(Program("checked", where, b.finish()), context).at({})
    return lambda value: run.command({number: value})[0]()


def test_a_fault_is_raised_by_its_launch_or_at_the_end_of_its_tape(launch_with):
    loss, reached = field(0.0), []
    with pytest.raises(LimitError, match=r"user\.py"):
        launch_with(1)
    launch_with(0)
    with pytest.raises(LimitError, match="too many"), ti.ad.Tape(loss):
        launch_with(1)
        reached.append(launch_with(0))
    assert reached
    with pytest.raises(ZeroDivisionError), ti.ad.Tape(loss):
        launch_with(1)
        raise ZeroDivisionError
    launch_with(0)
