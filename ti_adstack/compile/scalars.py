"""Gives gradients to a kernel's float arguments and to the floats that it returns, by putting them in memory."""

import dataclasses
import functools
from typing import NamedTuple

from ti_adstack.capture.lowering import Lowered
from ti_adstack.ir.nodes import Buffer, Param, Program, Space
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.types import Type


class ScalarGradients(NamedTuple):
    """Which of a kernel's scalars have a gradient."""

    arguments: tuple[Param, ...] = ()  # floats among its trace's `scalars`
    returned: bool = False  # every float that it returns


NO_SCALARS = ScalarGradients()


@functools.cache
def argument_buffer(position: int, type: Type) -> Buffer:
    """Holds the argument at this position in `ScalarGradients.arguments`."""
    gradient = Buffer("argument.grad", type, (), Space.SCALAR, is_gradient=True)
    return Buffer("argument", type, (), Space.SCALAR, gradient)


@functools.cache
def returned_gradient(position: int, type: Type) -> Buffer:
    return Buffer("returned.grad", type, (), Space.SCALAR, is_gradient=True)


def with_scalar_gradients(lowered: Lowered, scalars: ScalarGradients) -> Lowered:
    """Rewrites a kernel so that these scalars have gradients. It changes `lowered.returned` in place."""
    for position, buffer in enumerate(lowered.returned if scalars.returned else ()):
        if buffer.type.is_float:
            buffer.grad = returned_gradient(position, buffer.type)
    if not scalars.arguments:
        return lowered
    return dataclasses.replace(lowered, program=_loading(lowered.program, scalars.arguments))


def _loading(program: Program, params: tuple[Param, ...]) -> Program:
    rewriter = Rewriter()
    rewriter.b.where = program.where
    rewriter.bind(params, [rewriter.b.load(argument_buffer(k, param.type), []) for k, param in enumerate(params)])
    return rewriter.run(program)
