"""Who compiles a forward pass, and why. These are all the rules."""

from typing import NamedTuple

from ti_adstack.capture.aborts import aborting_construct
from ti_adstack.capture.miscompiled import miscompiled_construct
from ti_adstack.compile.instance import Instance
from ti_adstack.compile.model import Model
from ti_adstack.compile.runnable import runs_on_llvm
from ti_adstack.errors import UnsupportedError
from ti_adstack.host import kernels
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Check, Scalar

# Operators that give the same float whichever compiler emits them.
_EXACT = frozenset({Operator.SELECT, Operator.CAST, Operator.DETACH, Operator.NEG, Operator.ABS})


class Choice(NamedTuple):
    """Who compiles a forward pass, with the reason that the report gives."""

    is_ours: bool
    reason: str


def choose_unanalysed(instance: Instance, program_has_gradients: bool) -> Choice | None:
    """The choice for a call outside a Tape, where no analysis is needed to make it. Otherwise None."""
    options = instance.options
    if not instance.is_ours:
        return Choice(False, "its gradient is Taichi's own")
    if options.forward == "always" or options.deterministic or instance.takes_derivatives or _miscompiled(instance):
        return None
    if kernels.is_taichis_own(instance.kernel):
        return Choice(False, "it is part of Taichi")
    return None if program_has_gradients else Choice(False, "no field or array of the program has a gradient")


def choose(instance: Instance, model: Model, records: bool, is_replayed: bool) -> Choice:
    """`records` tells whether the adjoint needs values recorded, and `is_replayed` whether a Tape may run it again."""
    if instance.takes_derivatives:
        if model.foreign:
            clash = f"{model.foreign.construct} is compiled by Taichi alone, and this kernel uses ti_adstack.func."
            raise UnsupportedError(clash, model.foreign.where, "Move one of the two to another kernel.")
        return Choice(True, "it takes a derivative with ti_adstack.func")
    if model.foreign:
        return Choice(False, f"{model.foreign.construct} is compiled by Taichi alone")
    if reason := _why_taichis_would_not_do(instance, model, records, is_replayed):
        return Choice(True, reason)
    forward = instance.options.forward
    if forward == "taichi":
        return Choice(False, "forward='taichi' was asked for")
    if not instance.is_ours or (model.is_native and forward == "auto"):
        return Choice(False, "its gradient is Taichi's own")
    if left := instance.trace.left_to_taichi:
        return Choice(False, f"{left[0]} is something that only Taichi does")
    if forward == "always":
        return Choice(True, "forward='always' was asked for")
    if model.activity.values:
        return Choice(True, "a gradient can pass through it")
    if model.draws:
        return Choice(False, "no gradient passes through it, and it keeps Taichi's random numbers")
    if _rounds(model):
        return Choice(True, "kernels with a gradient may compute the same values, and must round them alike")
    if runs_on_llvm(model.program, model.context):
        return Choice(True, "that is faster")
    return Choice(False, "no gradient passes through it, and it rounds nothing")


def _why_taichis_would_not_do(instance: Instance, model: Model, records: bool, is_replayed: bool) -> str | None:
    if instance.is_derived:
        return "it takes part in a derivative that Taichi does not have"
    if records:
        return "its adjoint needs its random draws, or values that it has to record"
    if model.fixes_order and (is_replayed or (model.activity.ops and not model.is_native)):
        return "its result depends on the order of its iterations"
    if model.activity.ops and not model.is_native and model.written & model.read & set(model.lowered.aliased):
        return "it writes to an array that was given twice, where Taichi may read the value from before"
    if is_replayed and (model.draws or model.prints):
        return "a replay must draw the same numbers, and print nothing"
    if is_replayed and kernels.takes_mutable_values(instance.kernel):
        return "a replay must see its arguments as they were"
    if instance.options.deterministic and model.sums_floats:
        return "deterministic=True was asked for, and it sums floats"
    if any(isinstance(op, Check) and op.fault.kind == "race" for op in model.activity.around):
        return "check_races=True was asked for, and its iterations may race"
    if construct := aborting_construct(instance.trace):
        return f"Taichi aborts on some {construct}"
    if construct := _miscompiled(instance):
        return f"Taichi miscompiles {construct}"
    return None


def _miscompiled(instance: Instance) -> str | None:
    return miscompiled_construct(instance.seen) if instance.seen else None


def _rounds(model: Model) -> bool:
    scalars = (op for op in model.activity.around if isinstance(op, Scalar) and op.operator not in _EXACT)
    return any(op.results[0].type.is_float for op in scalars)
