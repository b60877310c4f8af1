"""Reads programs in the form that `format_program` prints, so that a test of a pass is text in and text out.

Floats are f64 and integers i32. Every axis of a buffer has `SIZE` elements. `k` and `m` hold integers, `c` and `d` hold
floats with no gradient, a name that ends in `.stack` is a stack, and any other is an array with a gradient.
"""

import functools
import re
import textwrap

import numpy as np

from ti_adstack.errors import Location
from ti_adstack.ir import ops
from ti_adstack.ir.interpreter import interpret
from ti_adstack.ir.nodes import FALSE, TRUE, Buffer, LoopSource, Param, Program, Region, Space, Value, const, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.printer import format_program
from ti_adstack.ir.types import BY_NAME, F64, I32
from ti_adstack.ir.verifier import verify

SIZE = 4
FILE = "text.ir"
_OPERAND = r"[%$][\w.]+|True|False|(?<![\w.])-?\d[\d.e+-]*"


@functools.cache
def param(name):
    return Param(I32, name)


def buffer(name, rank=1):
    return _buffer(name, rank)


@functools.cache
def _buffer(name, rank):
    if name.endswith(".grad"):
        return buffer(name.removesuffix(".grad"), rank).grad
    shape, type = (i32(SIZE),) * rank, I32 if name in ("k", "m") else F64
    if name.endswith(".stack"):
        return Buffer(name, type, shape, Space.STACK)
    gradient = Buffer(f"{name}.grad", type, shape, Space.ARRAY, is_gradient=True)
    return Buffer(name, type, shape, Space.ARRAY, grad=None if name in ("k", "m", "c", "d") else gradient)


def parse(text):
    """Exactly the operations that are written. Each knows its line of `text`, counted from 1."""
    parser = _Parser(textwrap.dedent(text).strip().splitlines())
    return verify(Program("test", Location(FILE, 0), parser.region(0, [])))


def printed(program):
    return textwrap.dedent(format_program(verify(program)).partition("\n")[2]).strip()


def assert_prints(program, expected):
    assert printed(program) == textwrap.dedent(expected).strip()


def at_line(program, line):
    return next(op for op in program.body.walk() if op.where.line == line)


def lines_of(things):
    """The lines of some operations, or of those that define some values."""
    found = (thing.op if isinstance(thing, Value) else thing for thing in things)
    return sorted({op.where.line for op in found if op})


def run(program, numbers=None, **arrays):
    """The contents of every buffer afterwards, by name. `x_grad` gives the first contents of `x.grad`."""
    given = {name.replace("_", "."): values for name, values in arrays.items()}
    memory = {b: np.array(given[b.name], b.type.numpy) for b in program.buffers() if b.name in given}
    interpret(program, memory, {param(k) if isinstance(k, str) else k: n for k, n in (numbers or {}).items()})
    return {b.name: values for b, values in memory.items()}


class _Parser:
    def __init__(self, lines):
        self.lines, self.position, self.values = lines, 0, {}

    def define(self, label, type, depth):
        self.values[label] = Value(type, depth, label[1:].rpartition(".")[0] or None)
        return self.values[label]

    def operand(self, word):
        if word[0] in "%$":
            return self.values[word] if word[0] == "%" else param(word[1:])
        if word in ("True", "False"):
            return TRUE if word == "True" else FALSE
        return i32(int(word)) if re.fullmatch(r"-?\d+", word) else const(F64, float(word))

    def operands(self, text):
        return [self.operand(word) for word in re.findall(_OPERAND, text)]

    def next_line(self, depth, pattern=r"\S.*"):
        found = self.position < len(self.lines) and re.fullmatch("  " * depth + pattern, self.lines[self.position])
        self.position += bool(found)
        return found and found[0].strip()

    def region(self, depth, params):
        region = Region(params)
        while line := self.next_line(depth):
            if line.startswith("yield"):
                region.yields = self.operands(line)
                continue
            where = Location(FILE, self.position)
            results, _, text = line.partition(" = ") if line[0] == "%" else ("", "", line)
            op, args, regions = self.operation(text, depth, where)
            defined = [
                self.define(label, BY_NAME[type], depth) for label, type in re.findall(r"(%\S+): (\w+)", results)
            ]
            op.connect(args, defined, regions, where)
            region.ops.append(op)
        return region

    def operation(self, text, depth, where):
        word, _, rest = text.partition(" ")
        if word == "if":
            args, then = self.operands(rest), self.region(depth + 1, [])
            return ops.If(), args, [then, self.region(depth + 1, []) if self.next_line(depth, "else:") else Region()]
        if word == "parallel":
            labels, extents = rest.split(" < ")
            args, params = self.operands(extents), [self.define(x, I32, depth + 1) for x in labels.split(", ")]
            return ops.Parallel(), args, [self.region(depth + 1, params)]
        if word == "loop":
            pairs = [(label, self.operand(init)) for label, init in re.findall(rf"(%\S+) = ({_OPERAND})", rest)]
            trip, _, trips = rest.rstrip(":").split()[:3]
            args = [self.operand(trips), *(init for _, init in pairs)]
            params = [self.define(trip, I32, depth + 1), *(self.define(x, init.type, depth + 1) for x, init in pairs)]
            loop = ops.Loop(LoopSource(where, "for", {}), " while " in rest, " reversed" in rest)
            return loop, args, [self.region(depth + 1, params)]
        if access := re.fullmatch(r"(?:(\w+) )?([\w.]+)\[(.*)\](.*)", rest):
            qualifier, name, index, value = access.groups()
            return (
                _memory_op(word, qualifier, buffer(name, len(self.operands(index)))),
                self.operands(index + value),
                [],
            )
        if word == "check":
            return ops.Check(ops.Fault("assertion", "it failed.")), self.operands(rest), []
        if word == "custom":
            return ops.Custom(ops.KnownRule(rest.split("'")[1])), self.operands(rest), []
        plain = {"random": ops.Random, "keep": ops.Keep, "warp_sum": ops.WarpSum}
        return plain[word]() if word in plain else ops.Scalar(Operator(word)), self.operands(rest), []


def _memory_op(word, qualifier, memory):
    if word == "atomic":
        return ops.Atomic(memory, Operator(qualifier))
    if word == "store":
        return ops.Store(memory)
    return {"load": ops.Load, "accumulate": ops.Accumulate}[word](memory, bool(qualifier))
