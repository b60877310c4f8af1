"""IR that is built by hand, with no Taichi kernel behind it."""

import textwrap

from ti_adstack.errors import Location
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Buffer, LoopSource, Param, Program, Space, i32
from ti_adstack.ir.ops import Loop
from ti_adstack.ir.printer import format_program
from ti_adstack.ir.types import F64, I32
from ti_adstack.ir.verifier import verify

SIZE = 3
HERE = Location("by_hand.py", 7)
FOR = Loop(LoopSource(HERE, "for", {}))
WHILE = Loop(LoopSource(HERE, "while", {}), guarded=True)


def array(name, type=F64, extents=(SIZE,)):
    shape = tuple(map(i32, extents))
    gradient = Buffer(f"{name}.grad", type, shape, Space.ARRAY, is_gradient=True) if type.is_float else None
    return Buffer(name, type, shape, Space.ARRAY, grad=gradient)


X, W, Y, K = array("x"), array("w"), array("y"), array("k", I32)
N = Param(I32, "n")


def kernel(value_of, output=Y):
    """`for i in range(SIZE): output[i] = value_of(b, i)`"""
    b = Builder(HERE)

    def iteration(i):
        b.store(output, [i], value_of(b, i))
        return []

    b.parallel([i32(SIZE)], iteration)
    return verify(Program("by_hand", HERE, b.finish()))


def assert_prints(program, expected):
    """`expected` is the body of the parallel loop, whose index is %0."""
    body = format_program(verify(program)).split("\n", 2)[2]
    assert textwrap.dedent(body).strip() == textwrap.dedent(expected).strip()
