"""The terms that repeated values add, on a 2x2 eigendecomposition whose results are given."""

import dataclasses

from ir_text import assert_prints, buffer, lines_of, parse, printed

from ti_adstack.ir.nodes import Digit
from ti_adstack.passes.spectral.factors import Factors, Spectral, StoredFactors
from ti_adstack.passes.spectral.splitting import split_repeated_values
from ti_adstack.passes.spectral.turning import Turning

RESULTS = ", ".join(f"%{name}: f64" for name in ("s0", "s1", "q0", "q1", "r0", "r1"))  # the values, and two rows
DECOMPOSITION = f"""
    %a: f64 = load x[0]
    {RESULTS} = custom %a, 0.0, 0.0, %a, %a, %a, 1.0, 0.0, 0.0, 1.0 'sym_eig'
"""
RECOMBINED = """\
    %f0: f64 = mul %q0, %s0
    %f1: f64 = mul %q1, %s1
    %t0: f64 = mul %f0, %r0
    %t1: f64 = mul %f1, %r1
    %sum: f64 = add %t0, %t1
    %after: f64 = sin %sum
    store y[0], %after
"""


def test_nothing_after_a_whole_sum_turns():
    turning = Turning(Factors(parse(DECOMPOSITION + RECOMBINED), None), (0, 1))
    assert (lines_of(turning.moving), lines_of(turning.whole)) == ([2, 3, 4, 5, 6, 7], [7])


def test_a_whole_sum_gains_a_term_in_the_split():
    assert_prints(
        split_repeated_values(parse(DECOMPOSITION + RECOMBINED)),
        """
        %0: f64 = load x[0]
        %1: f64, %2: f64, %3: f64, %4: f64, %5: f64, %6: f64, %7: f64 = custom %0, 0.0, 0.0, %0, %0, %0, 1.0, 0.0, 0.0, 1.0, 0.0 'sym_eig'
        %8: f64 = neg %7
        %9: f64 = neg %3
        %10: f64 = neg %5
        %11: f64 = mul %3, %1
        %12: f64 = detach %3
        %13: f64 = scale %7, %12
        %14: f64 = detach %4
        %15: f64 = scale %7, %14
        %16: f64 = mul %4, %2
        %17: f64 = scale %8, %14
        %18: f64 = detach %9
        %19: f64 = scale %8, %18
        %20: f64 = mul %11, %5
        %21: f64 = detach %5
        %22: f64 = scale %15, %21
        %23: f64 = detach %6
        %24: f64 = scale %13, %23
        %25: f64 = add %22, %24
        %26: f64 = mul %16, %6
        %27: f64 = scale %19, %23
        %28: f64 = detach %10
        %29: f64 = scale %17, %28
        %30: f64 = add %27, %29
        %31: f64 = add %20, %26
        %32: f64 = add %25, %30
        %33: f64 = mul %32, 0.5
        %34: f64 = add %31, %33
        %35: f64 = custom %34, %31 'identity'
        %36: f64 = sin %35
        store y[0], %36
        """,  # noqa: E501
    )


def test_values_alone_and_vectors_alone_gain_nothing():
    for use in ("%v: f64 = mul %s0, %s1", "%v: f64 = mul %q0, %r0"):
        program = split_repeated_values(parse(f"{DECOMPOSITION}    {use}\n    store y[0], %v"))
        assert "identity" not in printed(program)


def test_hidden_fields_stand_only_beside_values_whose_vectors_are_stored(monkeypatch):
    for name in ("q0", "q1", "log0", "product"):
        monkeypatch.setattr(buffer(name), "layout", (Digit(0, 1, 0, 1),))
    stored = StoredFactors(lambda model: dataclasses.replace(model, name="hidden"))
    values = """\
    %log: f64 = log %s0
    %product: f64 = mul %s0, %s1
    store log0[0], %log
    store product[0], %product
"""
    split_repeated_values(parse(DECOMPOSITION + values), stored)
    assert not stored.splits
    program = split_repeated_values(parse(f"{DECOMPOSITION}{values}    store q0[0], %q0\n    store q1[0], %q1"), stored)
    assert stored.values == {buffer("log0"): Spectral(0, 2)}
    assert printed(program).count("store hidden[0]") == 1
