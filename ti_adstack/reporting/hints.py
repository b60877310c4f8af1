"""What a user may want to change in a kernel."""

from collections.abc import Iterable, Iterator

from ti_adstack.errors import Location
from ti_adstack.ir.nodes import Buffer, Op, Program, Space, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Atomic, Load, Parallel, Write, defined_by, result_of
from ti_adstack.launch.backward import AdjointStats
from ti_adstack.passes.analysis import flow
from ti_adstack.passes.analysis.activity import differentiable_sources
from ti_adstack.reporting.facts import Hint
from ti_adstack.reporting.sources import whole_name
from ti_adstack.session.metrics import Round

_LAUNCHES_WORTH_FREEZING, _SHARE_WORTH_FREEZING = 50, 0.3


def hints_for(stats: AdjointStats, read: set[Buffer] | None) -> list[Hint]:
    """`read` holds the fields whose values some kernel passes on; None if the other kernels are not known."""
    found = [*_no_gradient(stats), *_cut_paths(stats, read), *_warnings(stats), *_atomics(stats)]
    return list(dict.fromkeys(found))


def freeze_hint(summary: Round, python_share: float | None) -> str | None:
    """The hint to freeze a step, if any. Only a round that repeats the last can tell, since others have compiled."""
    is_worth_it = summary.launches >= _LAUNCHES_WORTH_FREEZING and (python_share or 0) >= _SHARE_WORTH_FREEZING
    if summary.is_frozen or not summary.is_repeat or not is_worth_it:
        return None
    return "Much of this step is Python. Wrap the function that launches these kernels in ti_adstack.freeze."


def passed_on(program: Program) -> set[Buffer]:
    """The buffers from which a gradient could come back, if they had one."""
    writes = _float_writes(program)
    feeding = flow.closure((op.args[-1] for op in writes), differentiable_sources)
    # A load that follows a store in the same iteration has become a `detach` of the stored value.
    forwarded = {op.args[0] for value in feeding if (op := defined_by(value, Operator.DETACH))}
    return {op.buffer for op in _loads(feeding)} | {op.buffer for op in writes if op.args[-1] in forwarded}


def _no_gradient(stats: AdjointStats) -> Iterator[Hint]:
    activity = stats.case.model.activity
    inputs = sorted({_name(op) for op in _loads(activity.useful) if not op.buffer.grad})
    # A kernel that only clears fields has a gradient's work to do, and nothing to fix.
    if not activity.values and (inputs or not activity.ops):
        cause = (
            f"what it reads ({', '.join(inputs)}) has no needs_grad"
            if inputs
            else "nothing that it writes to a field with needs_grad depends on another such field"
        )
        yield Hint("no_gradient", *stats.instance.where, f"No gradient flows through this kernel: {cause}.")


def _cut_paths(stats: AdjointStats, read: set[Buffer] | None) -> Iterator[Hint]:
    for op in _float_writes(stats.case.model.program):
        # An array is known only as one kernel's argument, so its readers cannot be found.
        if op.buffer.grad or (read is not None and op.buffer.space is Space.FIELD and op.buffer not in read):
            continue
        loads = _loads(flow.closure([op.args[-1]], differentiable_sources))
        if inputs := sorted({_name(load) for load in loads if load.buffer.grad}):
            message = (
                f"{_name(op)} has no needs_grad, so no gradient passes back through it to {', '.join(inputs)}. "
                "If the loss depends on it, create it with needs_grad=True."
            )
            yield Hint("cut_gradient", *_place(op.where, stats), message)


def _warnings(stats: AdjointStats) -> Iterator[Hint]:
    for reason, where in stats.instance.warn.given:
        yield Hint("warning", *_place(where, stats), reason[:1].upper() + reason[1:])


def _atomics(stats: AdjointStats) -> Iterator[Hint]:
    tasks = stats.sizing.run.variant.program.body.ops if stats.sizing else []
    first: dict[str, Op] = {}
    for op in (op for task in tasks if isinstance(task, Parallel) for op in task.nested()):
        if (isinstance(op, Atomic) or (isinstance(op, Accumulate) and not op.exclusive)) and op.buffer.is_users:
            first.setdefault(_name(op), op)
    for name, op in first.items():
        message = f"The adjoint updates {name} with atomics, since parallel iterations may share its elements."
        yield Hint("atomic", *_place(op.where, stats), message)


def _float_writes(program: Program) -> list[Op]:
    writes = (op for op in program.body.walk() if isinstance(op, Write) and op.buffer.is_users)
    return [op for op in writes if op.buffer.type.is_float and not op.buffer.is_gradient]


def _loads(values: Iterable[Value]) -> list[Op]:
    """The loads behind these values, apart from those under `ti.stop_grad`, where the user meant the cut."""
    return [op for value in values if (op := result_of(value, Load)) and not op.detached]


def _name(op: Op) -> str:
    return f"`{whole_name(op.buffer.name)}`"


def _place(where: Location | None, stats: AdjointStats) -> Location:
    return where or stats.instance.where
