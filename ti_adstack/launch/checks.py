"""Refuses, or warns of, launches whose gradient cannot be trusted."""

import itertools
from collections.abc import Callable

import numpy as np

from ti_adstack.compile.model import Model
from ti_adstack.errors import OverwriteError, UnsupportedError
from ti_adstack.host import arrays
from ti_adstack.ir.nodes import Buffer, Op
from ti_adstack.ir.ops import Cell, CellAction, Load
from ti_adstack.launch.launch import Launch
from ti_adstack.passes.analysis.races import Race

_USE_A_TAPE = (
    "Launch the kernel inside `with ti.ad.Tape(loss):`, which saves the old values, "
    "or write the result to another field."
)

# Whether the gradient that is asked for depends on what a launch makes of this buffer.
Matters = Callable[[Launch, Buffer], bool]


def check_launch(launch: Launch) -> None:
    if len(launch.arrays) > 1:
        _check_overlaps(launch)
    if check_races not in launch.derived:
        check_races(launch)
    case, model = launch.case.unshifted, launch.case.model
    if case.is_checked:
        return
    if op := model.remember(_loses_gradients, _loses_gradients, model):
        reason = "this deactivates cells of a tree that the same kernel reads with a gradient."
        raise UnsupportedError(reason, op.where, "Move the deactivation to a kernel of its own.")
    options = launch.instance.options
    if options.deterministic and not options.check_races and (op := model.races.through_data()):
        reason = (
            f"deterministic=True cannot promise the same bits if parallel iterations race on `{_name(op.buffer)}`, "
            "and here only the data can tell whether they do."
        )
        launch.instance.warn(reason, op.where, "Add check_races=True, which finds out at each launch.")
    case.is_checked = True


def races_of(launch: Launch) -> list[Race]:
    case = launch.case.unshifted
    if case.races is None:
        case.races = case.model.races.find(case.intervals) if case.model.activity.ops else []
    return case.races


def check_races(launch: Launch, matters: Matters | None = None) -> None:
    """Whoever gives `matters` makes this check before each adjoint of the launch, in place of `check_launch`."""
    for write, other, is_sure in races_of(launch):
        clash = "store different values in one element" if other is write else f"read it on {_line(other)}"
        reason = (
            f"a data race {'makes' if is_sure else 'may make'} the gradient undefined: "
            f"parallel iterations write `{_name(write.buffer)}` here, and others {clash}."
        )
        fix = "Write to a second field, or put ti.loop_config(serialize=True) before a range or ndrange loop."
        _report(launch, write, is_sure, reason, fix, matters)
    if matters:
        launch.derived[check_races] = True


def _report(launch: Launch, write: Op, is_sure: bool, reason: str, fix: str, matters: Matters | None) -> None:
    warn = launch.instance.warn
    if (reason, write.where) in warn.given or (matters and not matters(launch, write.buffer)):
        return
    if is_sure:
        raise OverwriteError(reason, write.where, fix)
    warn(reason, write.where, fix)


def check_overwrites(
    launch: Launch,
    still_overwritten: Callable[[Buffer], bool | None],
    fix: str = _USE_A_TAPE,
    matters: Matters | None = None,
) -> None:
    """For an adjoint that finds memory as it is. `still_overwritten` gives None where it cannot tell."""
    case = launch.case
    for overlap in case.resolution.overlaps:
        buffer = overlap.read.buffer
        if not overlap.before or (verdict := still_overwritten(buffer)) is False:
            continue
        is_sure = verdict and case.model.hazards.is_sure(overlap, case.intervals)
        read = next(op for op in overlap.read.ops if op in overlap.before)
        reason = (
            f"this {'overwrites' if is_sure else 'may overwrite'} `{_name(buffer)}`, "
            f"whose old value the gradient of {_line(read)} needs."
        )
        _report(launch, overlap.write.ops[0], bool(is_sure), reason, fix, matters if is_sure else None)


def _check_overlaps(launch: Launch) -> None:
    """Arrays that are one and the same are analysed as one. Others must not share an element that is written."""
    model = launch.case.model
    changed = model.written | {op.buffer.grad for op in model.activity.ops if op.buffer}
    given = [part for array in launch.arrays if array in model.touched for part in (array, array.grad) if part]
    used = [buffer for buffer in given if buffer in changed or not buffer.is_gradient or buffer in model.read]
    spans = [(array.address_range(buffer.type), buffer) for buffer in used if (array := launch.array_of(buffer))]
    for ((start, end), a), ((other_start, other_end), b) in itertools.combinations(spans, 2):
        if (
            start
            and max(start, other_start) < min(end, other_end)
            and (a in changed or b in changed)
            and _clash(launch, a, b)
        ):
            reason = f"the arguments `{a.name}` and `{b.name}` share memory in different forms, and one is written."
            raise UnsupportedError(reason, launch.instance.where, "Pass the same object twice, or pass a copy.")


def _clash(launch: Launch, a: Buffer, b: Buffer) -> bool:
    """Whether one of two arrays that share memory may be written where the other is used."""
    if a.is_gradient or b.is_gradient:
        return True
    reads, writes = launch.case.footprint[:2]

    def places(buffer: Buffer, parts: list) -> list:
        return [arrays.place_of(launch.arrays[buffer], buffer.type, box) for own, box, _ in parts if own is buffer]

    pairs = ((places(x, writes), places(y, reads + writes)) for x, y in ((a, b), (b, a)))
    return any(np.shares_memory(p, q) for written, used in pairs for p in written for q in used)


def _loses_gradients(model: Model) -> Op | None:
    """A deactivation that frees the cells in which this same kernel's adjoint has to leave a gradient."""
    loaded = {op.buffer.structure for op in model.activity.ops if isinstance(op, Load)}
    freeing = (op for op in model.activity.around if isinstance(op, Cell) and op.action is CellAction.DEACTIVATE)
    return next((op for op in freeing if op.buffer in loaded), None)


def _name(buffer: Buffer) -> str:
    return buffer.name.removesuffix("[0]")


def _line(op: Op) -> str:
    return f"line {op.where.line}" if op.where else "this kernel"
