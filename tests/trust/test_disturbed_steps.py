"""Ctrl-C, exceptions, `fork` and other threads, in the middle of a step."""

import contextlib
import itertools
import os
import random
import signal
import sys
import threading

import pytest
import taichi as ti
from stages import EFFORT, STEPS, STYLES, TIGHT_BUDGET, Swings, at_moment, on_entry_to, places_in

import ti_adstack
from ti_adstack.errors import FreezeError
from ti_adstack.session.dispatch import dispatcher

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("error::ti_adstack.AdstackWarning")]

PLACES_PER_ROUND = 2 * EFFORT
# Where a Tape opens and closes, and where memory is put back.
DELICATE = {"__enter__", "__exit__", "__set__", "open_tape", "close_tape", "unscripted", "put_back", "undo"}


@pytest.fixture(scope="module", params=[None, TIGHT_BUDGET], ids=["no budget", "budget"])
def swings(request, start_for_module):
    start_for_module({"default_fp": ti.f64}, memory_budget=request.param)
    swings = Swings("plain")
    swings.check_steps(1)
    assert bool(ti_adstack.report().to_dict()["tapes"][-1]["checkpoints"]) == bool(request.param)
    return swings


def sweep(swings, style, count):
    """Yields moments of a step that is ready to be taken: a first, a second, and one that repeats the last."""
    swings.style, rng = style, random.Random(0)
    swings.forget()
    swings.check_steps(1)
    for earlier in (0, 1, 3):

        def prepare(earlier=earlier):
            swings.forget()
            swings.check_steps(earlier)
            swings.rewind()

        prepare()
        places = places_in(swings.step)
        delicate = [place for place in places if {place.code.co_name, place.caller.co_name} & DELICATE]
        for among in (list(places), delicate):
            for place in rng.sample(among, min(count, len(among))):
                prepare()
                yield rng.choice(places[place])


def interrupt(frame):
    raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from a finaliser
@pytest.mark.parametrize("style", STYLES)
def test_ctrl_c_leaves_whole_fields_and_the_next_steps_right(swings, style):
    interrupts = 0
    for moment in sweep(swings, style, PLACES_PER_ROUND):
        kept = None
        try:
            with at_moment(moment, interrupt):
                swings.step()
        except KeyboardInterrupt as error:
            kept, interrupts = error, interrupts + 1  # as an interactive session keeps it
        swings.check_whole()
        swings.check_steps(1)
        del kept
        swings.check_steps(1)
    assert interrupts >= PLACES_PER_ROUND


def test_ctrl_c_before_the_first_instruction_of_exit(swings):
    swings.style = "plain"
    swings.forget()
    with pytest.raises(KeyboardInterrupt), on_entry_to(ti.ad.Tape.__exit__, interrupt):
        swings.step()
    assert ti.lang.impl.get_runtime().target_tape is not None
    swings.check_steps(2)


def test_ctrl_c_while_kernels_are_compiled(swings):
    x, rng = ti.field(ti.f64, 3, needs_grad=True), random.Random(0)

    @ti.kernel
    def power(n: ti.template()):
        for i in x:
            x[i] = x[i] ** n
            swings.loss[None] += x[i]

    def step(n):
        x.fill(1)
        with ti.ad.Tape(swings.loss):
            power(n)

    step(2.5)
    places = places_in(lambda: step(3.5))
    ours = [moments[0] for place, moments in places.items() if "ti_adstack" in place.code.co_filename]
    for n, moment in zip(itertools.count(4.5), rng.sample(ours, PLACES_PER_ROUND)):
        with contextlib.suppress(KeyboardInterrupt), at_moment(moment, interrupt):
            step(n)
        step(n)
        assert x.grad.to_numpy().tolist() == [n] * 3


@pytest.mark.parametrize("style", STYLES if EFFORT > 1 else ["frozen", "with Python"])
def test_another_thread_works_on_fields_of_its_own(swings, style):
    results = []

    def work():
        swings.other[0] = 3
        swings.square_other()
        results.append((swings.other.to_numpy()[0], swings.other[0]))

    def switch(frame):
        thread.start()
        thread.join(0.005)  # it may have to wait its turn

    work()
    for moment in sweep(swings, style, EFFORT):
        thread, results[:] = threading.Thread(target=work), []
        with at_moment(moment, switch):
            swings.step()
        if thread.ident:
            thread.join(60)
            # The Tape may have recorded the launch, and then undoes it for a while on its way down.
            assert len(results) == 1 and set(results[0]) <= {3, 9} and swings.other[0] == 9
        swings.check_right()
        swings.check_steps(2)


def in_thread(function):
    errors = []

    def run():
        try:
            function()
        except ti_adstack.AdstackError as error:
            errors.append(error)

    (thread := threading.Thread(target=run)).start()
    thread.join(60)
    assert not thread.is_alive()
    return errors


def test_the_way_down_undoes_another_threads_launch_only_for_a_while(swings):
    @ti.ad.grad_replaced
    def block():
        pass

    ti.ad.grad_for(block)(lambda: in_thread(lambda: seen.append(swings.other[0])))
    swings.other[0], seen = 3, []
    with ti.ad.Tape(swings.loss):
        swings.score(1.0)
        block()
        assert not in_thread(swings.square_other)
    assert (seen, swings.other[0]) == ([3], 9)


def test_a_tape_of_a_second_thread_is_refused_and_spoils_nothing(swings):
    def second_tape():
        with ti.ad.Tape(swings.gain):
            pass

    @ti.ad.grad_replaced
    def meanwhile():
        errors.extend(in_thread(second_tape))

    ti.ad.grad_for(meanwhile)(lambda: errors.extend(in_thread(second_tape)))
    swings.style, errors = "plain", []
    swings.forget()
    swings.rewind()
    with ti.ad.Tape(swings.loss):
        swings.advance()
        meanwhile()
        for _ in range(STEPS - 1):
            swings.advance()
        swings.score(1.0)
    swings.check_right()
    assert ["another thread" in error.reason for error in errors] == [True, True]


def test_a_frozen_function_that_launches_through_another_thread_keeps_running_its_python(swings):
    @ti_adstack.freeze
    def simulate():
        for _ in range(STEPS):
            assert not in_thread(swings.advance)
        swings.score(1.0)

    for _ in range(4):
        swings.rewind()
        with ti.ad.Tape(swings.loss):
            simulate()
        swings.check_right()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("style", STYLES if EFFORT > 1 else ["frozen with its Tape"])
def test_both_processes_finish_a_step_that_forks(swings, style, request):
    """Taichi's own threads are gone in the child, so Taichi must run no kernel, not even the fill of the loss."""
    options = dispatcher.installed
    request.addfinalizer(lambda: ti_adstack.install(**options))
    ti_adstack.install(**options, forward="always")
    for moment in sweep(swings, style, EFFORT):
        children, status = [], 1
        try:
            with at_moment(moment, lambda frame, children=children: children.append(fork_with_alarm())):
                swings.step()
            swings.check_right()
            swings.check_steps(2)
            status = 0
        finally:
            if children == [0]:
                os._exit(status)
        assert [os.waitpid(child, 0)[1] for child in children] in ([], [0])


def fork_with_alarm():
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
    return child


@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_exception_on_the_way_down_in_any_round(swings, is_frozen):
    @ti.ad.grad_replaced
    def block():
        pass

    @ti.ad.grad_for(block)
    def block_grad():
        if fails:
            raise KeyError

    def simulate():
        for position in range(STEPS):
            swings.advance()
            if position == 3:
                block()
        swings.score(1.0)

    run = ti_adstack.freeze(simulate) if is_frozen else simulate
    for fails in (True, False, True, False, False, False, True, False):
        swings.rewind()
        with pytest.raises(KeyError) if fails else contextlib.nullcontext(), ti.ad.Tape(swings.loss):
            run()
            swings.is_up = True
        swings.check_whole() if fails else swings.check_right()


def test_an_error_at_the_start_of_a_block_does_not_leave_it_open(swings):
    calls = itertools.count()
    changing = ti_adstack.freeze(lambda: next(calls) and swings.block())
    changing()
    with pytest.raises(FreezeError):
        changing()
    swings.style = "plain"
    swings.forget()
    swings.check_steps(1)
