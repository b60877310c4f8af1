"""A replay computes what the program computes, and changes nothing."""

from ir_text import assert_prints, parse

from ti_adstack.passes.transforms.replay import Replay


def test_effects_and_custom_rules_are_left_out():
    program = parse("""
        %x: f64 = load x[0]
        %rounded: f64 = floor %x
        %through: f64 = custom %x, %rounded 'identity'
        store y[0], %through
        accumulate y[1], %x
        %result: f64 = sin %through
    """)
    assert_prints(
        Replay().run(program),
        """
        %0: f64 = load x[0]
        %1: f64 = floor %0
        %2: f64 = sin %1
        """,
    )
