"""Printed IR, and operations as plain data."""

import pickle

from ir_text import assert_prints, parse, run

EVERY_CONSTRUCT = """
    %0: f64 = parallel %i.1 < 4:
      %2: f64 = load detached x[%i.1]
      %3: u1, %v.4: f64 = loop %5 < $n carry %6 = True, %v.7 = %2 while %6:
        %8: f64 = mul %v.7, 2.0
        %9: u1 = lt %8, 10.0
        yield %9, %8
      loop %10 < 2 reversed:
        accumulate exclusive w[%10], 1.0
      %11: f64 = if %3:
        %12: f64 = atomic max y[0], %v.4
        yield %12
      else:
        yield %v.4
      %13: f64 = custom %2, %11 'identity'
      yield %13
    store z[], %0
"""


def test_what_is_printed_reads_back():
    assert_prints(parse(EVERY_CONSTRUCT), EVERY_CONSTRUCT)


def test_a_pickled_program_is_the_same_and_keeps_its_types_and_constants_unique():
    original = parse(EVERY_CONSTRUCT)
    copy = pickle.loads(pickle.dumps(original))
    assert_prints(copy, EVERY_CONSTRUCT)
    assert copy.body.ops[0].args[0] is original.body.ops[0].args[0]
    [trips] = copy.params()
    assert run(copy, {trips: 9}, x=[1, 2, 3, 20])["z"] == 16 + 16 + 12 + 40
