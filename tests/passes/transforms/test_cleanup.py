"""Dead code."""

from ir_text import assert_prints, parse

from ti_adstack.passes.transforms.cleanup import remove_dead_code, simplify


def test_a_carried_value_that_feeds_only_itself_is_dead():
    program = parse("""
        %x: f64 = load x[0]
        %a: f64, %b: f64 = loop %t < $n carry %unused = %x, %used = %x:
          %c: f64 = exp %unused
          %d: f64 = sin %used
          yield %c, %d
        store y[0], %b
    """)
    assert_prints(
        remove_dead_code(program),
        """
        %0: f64 = load x[0]
        %1: f64 = loop %2 < $n carry %3 = %0:
          %4: f64 = sin %3
          yield %4
        store y[0], %1
        """,
    )


def test_a_push_that_nothing_pops_is_dead_and_an_unused_atomic_is_not():
    program = parse("""
        %x: f64 = load x[0]
        store popped.stack[0], %x
        %e: f64 = exp %x
        store forgotten.stack[0], %e
        %old: f64 = atomic max w[0], %x
        %p: f64 = load popped.stack[0]
        store y[0], %p
    """)
    assert_prints(
        remove_dead_code(program),
        """
        %0: f64 = load x[0]
        store popped.stack[0], %0
        %1: f64 = atomic max w[0], %0
        %2: f64 = load popped.stack[0]
        store y[0], %2
        """,
    )


def test_simplifying_folds_a_known_branch_and_shares_repeats():
    program = parse("""
        %x: f64 = load x[0]
        %a: f64 = sin %x
        %known: u1 = lt 1, 2
        if %known:
          %b: f64 = sin %x
          %c: f64 = add %a, %b
          store y[0], %c
        else:
          store y[1], %x
    """)
    assert_prints(
        simplify(program),
        """
        %0: f64 = load x[0]
        %1: f64 = sin %0
        %2: f64 = add %1, %1
        store y[0], %2
        """,
    )
