"""Runs dense IR one operation at a time on numpy arrays. Slow and plain, for tests of the passes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ti_adstack.errors import AdstackError
from ti_adstack.ir import semantics
from ti_adstack.ir.nodes import Buffer, Const, Number, Op, Param, Program, Region, Value, const
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Atomic, Check, Custom, If, Keep, Loop, MemoryOp, Parallel, Scalar, Store, WarpSum, Worker


def interpret(program: Program, memory: dict[Buffer, np.ndarray], params: Mapping[Param, Number]) -> None:
    """Buffers that `memory` lacks, such as stacks, are added to it, filled with zeros."""
    interpreter = _Interpreter(memory, params)
    for buffer in program.buffers():
        if buffer not in memory:
            memory[buffer] = np.zeros(interpreter.read(buffer.shape), buffer.type.numpy)
    interpreter.region(program.body, [])


class _Interpreter:
    def __init__(self, memory: dict[Buffer, np.ndarray], params: Mapping[Param, Number]) -> None:
        self.memory = memory
        self.values: dict[Value, Any] = dict(params.items())

    def read(self, values: Sequence[Value]) -> list[Any]:
        return [value.value if isinstance(value, Const) else self.values[value] for value in values]

    def region(self, region: Region, params: Sequence[Number]) -> list[Any]:
        self.values.update(zip(region.params, params, strict=True))
        for op in region.ops:
            for value, number in zip(op.results, self.execute(op, self.read(op.args)), strict=True):
                self.values[value] = const(value.type, number).value
        return self.read(region.yields)

    def execute(self, op: Op, args: list[Any]) -> Sequence[Number]:
        match op:
            case Scalar():
                return [semantics.evaluate(op.operator, op.args[-1].type, op.results[0].type, args)]
            case MemoryOp():
                return self.access(op, args)
            case If():
                return self.region(op.regions[0 if args[0] else 1], [])
            case Loop():
                trips, *carried = args
                for trip in reversed(range(trips)) if op.reverse else range(trips):
                    if op.guarded and not carried[0]:
                        break
                    carried = self.region(op.body, [trip, *carried])
                return carried
            case Parallel():
                summands = [self.region(op.body, index) for index in itertools.product(*map(range, args))]
                return [sum(row[k] for row in summands) for k in range(len(op.results))]
            case Custom() | Keep():
                return args[len(args) - len(op.results) :]
            case Worker():
                return [0]
            case WarpSum():
                return [args[1], True]
            case Check():
                if not args[0]:
                    raise AdstackError(op.fault.message, op.where)
                return []
        raise AdstackError(f"The interpreter does not run `{op.name}`.", op.where)

    def access(self, op: Op, args: list[Any]) -> Sequence[Number]:
        array, type = self.memory[op.buffer], op.buffer.type
        index = tuple(args[: array.ndim])
        if not all(0 <= i < extent for i, extent in zip(index, array.shape, strict=True)):
            raise IndexError(f"{op.buffer.name}{list(index)} is outside {array.shape}")
        old = array[index].item()
        if isinstance(op, Store) or (isinstance(op, Atomic) and op.operation is Operator.EXCHANGE):
            array[index] = args[-1]
        elif op.writes:
            operation = op.operation if isinstance(op, Atomic) else Operator.ADD
            array[index] = const(type, semantics.evaluate(operation, type, type, [old, args[-1]])).value
        return [old][: len(op.results)]
