"""Each kind of malformed IR is rejected."""

import dataclasses

import pytest
from small_programs import FOR, WHILE, K, N, X, kernel

from ti_adstack.ir.nodes import Op, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Scalar
from ti_adstack.ir.types import F64
from ti_adstack.ir.verifier import VerificationError, verify


@dataclasses.dataclass(eq=False)
class UnheardOf(Op):
    name = "unheard_of"


def escaped_value(b, i):
    seen = []
    b.loop(N, [b.load(X, [i])], lambda _, carried: seen.append(carried) or [carried], FOR)
    return seen[0]


def nested_parallel(b, i):
    return b.parallel([N], lambda j: [b.load(X, [j])])[0]


FAULTS = {
    "store: uses a value out of scope": escaped_value,
    "parallel: is nested": nested_parallel,
    "store: has wrong types": lambda b, i: b.load(K, [i]),
    "load: has wrong types": lambda b, i: b.load(X, [i, i]),
    "add: has wrong types": lambda b, i: b.op(Scalar(Operator.ADD), [b.load(X, [i]), i], [F64])[0],
    "if: has wrong types": lambda b, i: b.branch(i, lambda: [b.load(X, [i])], lambda: [b.load(X, [N])])[0],
    "loop: has wrong types": lambda b, i: b.loop(N, [b.load(X, [i])], lambda trip, _: [trip], FOR)[0],
    "unheard_of: has wrong types": lambda b, i: b.op(UnheardOf(), [], [F64])[0],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_with_its_line(message):
    with pytest.raises(VerificationError, match=f"line 7: internal error: {message}"):
        kernel(FAULTS[message])


def test_a_guarded_loop_needs_a_flag():
    with pytest.raises(VerificationError, match="loop: has wrong types"):
        kernel(lambda b, i: b.loop(N, [i32(1)], lambda trip, _: [trip], WHILE)[0], K)


def test_a_value_defined_twice():
    program = kernel(lambda b, i: b.load(X, [i]))
    ops = program.body.ops[0].body.ops
    ops.insert(0, ops[0])
    with pytest.raises(VerificationError, match="defines a value twice"):
        verify(program)
