"""Random draws become hashes."""

from ir_text import parse, printed, run

from ti_adstack.passes.transforms.randomness import SEEDS, seed_draws


def test_a_draw_follows_from_the_seed_the_line_and_the_counters():
    program = seed_draws(
        parse("""
            parallel %i < 4:
              loop %t < 4:
                %first: f64 = random
                %second: f64 = random
                store x[%i, %t], %first
                store y[%i, %t], %second
        """)
    )
    assert "random" not in printed(program)

    def draws(*seeds):
        memory = run(program, dict(zip(SEEDS, seeds, strict=True)))
        return [*memory["x"].flat, *memory["y"].flat]

    assert draws(1, 2) == draws(1, 2)
    everything = {*draws(1, 2), *draws(1, 3), *draws(77, 2)}
    assert len(everything) == 3 * 32
    assert 0 <= min(everything) < 0.1 < 0.9 < max(everything) < 1
