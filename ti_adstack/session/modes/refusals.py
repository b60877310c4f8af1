"""What stands in the way of a derivative inside a Tape."""

from ti_adstack.errors import AdstackError, Location, UnsupportedError
from ti_adstack.host import forward_mode
from ti_adstack.host.stores import HostStore
from ti_adstack.ir.nodes import Buffer, Space
from ti_adstack.launch.derived import flows
from ti_adstack.launch.launch import Launch
from ti_adstack.session.journal import Journal
from ti_adstack.session.registry import Registry
from ti_adstack.session.steps import LaunchStep

USE_A_TAPE = "Put the kernel in a ti.ad.Tape of its own, in place of calling its `grad`."


def refusal(launch: Launch, registry: Registry, is_bare: bool) -> AdstackError | None:
    """The error, if any, for a launch on an inner Tape, or for one whose `grad` is called inside a Tape."""
    model, name = launch.case.model, launch.instance.name
    where = forward_mode.users_line(launch.instance.kernel, launch.instance.where)
    if model.foreign:
        return cannot_nest(f"{model.foreign.construct} is compiled by Taichi alone", model.foreign.where)
    if launch.has_external:
        return cannot_nest(f"`{name}` takes a numpy array or a tensor", where, "Pass a field or an ndarray.")
    if gradients_in(launch, registry):
        return cannot_nest(f"`{name}` uses a gradient as a value", where, "Launch it outside the inner derivative.")
    for op in filter(model.activity.ops.__contains__, model.activity.around):
        if op.buffer and (op.buffer.container or (op.writes and op.buffer.space is Space.STRUCTURE)):
            line = forward_mode.users_line(launch.instance.kernel, op.where)
            return cannot_nest("a gradient passes through a sparse field here", line, "Use a dense field.")
    if is_bare and (model.always_recorded or model.activity.read_back):
        where = next((op.where for op in model.activity.around if op in model.always_recorded), where)
        return cannot_nest("the gradient needs values that this kernel overwrites", where, USE_A_TAPE)
    return None


def gradients_in(launch: Launch, registry: Registry) -> list[Buffer]:
    """The user's gradients that a launch reads or writes."""

    def is_gradient(buffer: Buffer) -> bool:
        store = buffer in launch.arrays and registry.stores.get(launch.arrays[buffer].key)
        return buffer.is_gradient or bool(store and store.is_gradient)

    return [buffer for buffer in launch.case.model.touched if buffer.is_users and is_gradient(buffer)]


def can_nest(launch: Launch, gradient: Buffer) -> bool:
    array = launch.array_of(gradient)
    return not array.is_external if array else gradient.layout is not None


def require_constant(journal: Journal, gradient: HostStore) -> None:
    """Refuses a gradient into which an earlier step wrote values that have a derivative."""
    floats = journal.python.floats
    if floats and gradient.key in floats.seeded:
        fix = "Make the seed in a kernel. If no derivative is meant, say so with float()."
        raise cannot_nest("Python makes this seed from a float with a gradient", floats.seeded[gradient.key], fix)
    for step in journal.tape.steps:
        if isinstance(step, LaunchStep) and step.is_differentiated and gradient in step.boxes:
            written = {op.buffer for store, _, op in step.touches.writes if store is gradient}
            for op, sources in flows(step.launch.case.model):
                if op.buffer in written and any(source.grad for source in sources):
                    fix = "Make the seed in a kernel that takes the array itself, and writes to its `.grad`."
                    raise cannot_nest("this seed is made before it is known to be a gradient", op.where, fix)


def cannot_nest(what: str, where: Location | None, fix: str | None = None) -> AdstackError:
    return UnsupportedError(f"{what}, so a derivative inside a Tape cannot be differentiated through it.", where, fix)
