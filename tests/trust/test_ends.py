"""What could crash the process, and so has one of its own: real signals, and memory that goes during a step."""

import os
import sys

import pytest
from isolation import run_script

pytestmark = pytest.mark.cpu_only


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no interval timer")
def test_real_signals_at_random_times(tmp_path):
    source = f"""
        import random, signal, sys
        sys.path.insert(0, {os.path.dirname(__file__)!r})
        from stages import STYLES, TIGHT_BUDGET, Swings

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        ti.init(arch=ti.cpu, default_fp=ti.f64, offline_cache=False)
        ti_adstack.install(memory_budget=TIGHT_BUDGET)
        swings, rng = Swings("plain"), random.Random(0)
        for swings.style in STYLES:
            swings.forget()
            swings.check_steps(1)
            for _ in range(20):
                try:
                    # It comes again, in case a finaliser swallows it.
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 3e-3), 2)
                    while True:
                        swings.rewind()
                        swings.step()
                except KeyboardInterrupt:
                    signal.setitimer(signal.ITIMER_REAL, 0)
                swings.check_whole()
                swings.check_steps(1)
    """
    run_script(tmp_path, source)


def test_fields_that_go_in_the_middle_of_a_repeated_round(tmp_path):
    source = """
        def attempt(ending, stage, is_frozen, budget):
            ti.init(arch=ti.cpu, offline_cache=False)
            ti_adstack.install(memory_budget=budget)
            builder, x = ti.FieldsBuilder(), ti.field(ti.f32, needs_grad=True)
            builder.dense(ti.i, 2**23).place(x, x.grad)  # so large that freeing it unmaps it
            tree, loss = builder.finalize(), ti.field(ti.f32, (), needs_grad=True)

            def end_at(here):
                if here == stage and is_last:
                    {"destroy": tree.destroy, "reset": ti.reset, "init": lambda: ti.init(arch=ti.cpu)}[ending]()

            @ti.kernel
            def square():
                for i in range(64):
                    x[i] = x[i] ** 2
                    loss[None] += x[i]

            @ti.ad.grad_replaced
            def block():
                pass

            ti.ad.grad_for(block)(lambda: end_at("down"))

            def half():
                for _ in range(8):
                    square()

            run = ti_adstack.freeze(half) if is_frozen else half
            for is_last in (False, False, False, True):
                x[0], x.grad[0] = 1, 0
                try:
                    with ti.ad.Tape(loss, clear_gradients=False):
                        run()
                        block()
                        end_at("up")
                        run()
                        end_at("top")
                except ti_adstack.AdstackError as error:
                    assert is_last and ("are gone" in error.reason or "not initialised" in error.reason), error
                else:
                    assert not is_last and x.grad[0] == 2**17 - 2

        attempt("reset", "up", True, None)
        attempt("init", "top", True, 2048)
        attempt("reset", "down", False, None)
        attempt("destroy", "down", True, 2048)
    """
    run_script(tmp_path, source)
