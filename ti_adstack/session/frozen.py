"""`freeze`: does again what a function did, without its Python."""

import dataclasses
import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import taichi as ti

from ti_adstack.errors import calling_line
from ti_adstack.executor.commands import Command, chained, run_each
from ti_adstack.executor.interrupts import run_and_clean_up
from ti_adstack.host import kernels, state
from ti_adstack.host.turns import ONE_AT_A_TIME
from ti_adstack.launch.launch import Launch
from ti_adstack.session.dispatch import dispatcher
from ti_adstack.session.overwrites import Effects
from ti_adstack.session.python.follower import has_tracked
from ti_adstack.session.scripts import Action, BlockAction, CallAction, Script, TapeAction, WriteAction, argument_key
from ti_adstack.session.variables import Variables

_MOST_KEYS = 64
_MOST_EVENTS = 256


@dataclasses.dataclass
class _Known:
    """What is known of the calls with one set of arguments."""

    script: Script
    result: Any
    variables: Variables
    launches: object  # the registry's, which is replaced whenever launches go out of date
    replay: Command | None = None  # once a second run has agreed with the first


class Frozen:
    """What `freeze` returns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._known: OrderedDict[Hashable, _Known] = OrderedDict()
        functools.update_wrapper(self, function, updated=())
        self._name = getattr(function, "__name__", repr(function))

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = f"_frozen_{name}"

    def __get__(self, owner: Any, kind: type | None = None) -> "Frozen":
        """Binds it as a method. What is known of an object's calls lives as long as the object does."""
        if owner is None:
            return self
        if self._attribute not in vars(owner):
            vars(owner)[self._attribute] = Frozen(self._function.__get__(owner, kind))
        return vars(owner)[self._attribute]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        state.config()
        dispatcher.attach()
        runtime = state.runtime()
        if dispatcher.script or dispatcher.is_on_trial or kernels.must_see_each_call():
            return self._function(*args, **keywords)
        key = (argument_key(args), argument_key(keywords), runtime.target_tape is not None, runtime.grad_replaced)
        known = self._known.pop(key, None)
        if known and has_tracked(runtime.target_tape, [*args, *keywords.values()]):
            known = None  # its key is that of a plain float
        if known and (known.launches is not dispatcher.registry.launches or known.variables.have_changed()):
            known = None
        if known and known.replay:
            self._known[key] = known
            known.replay()
            return known.result
        self._known[key] = known = self._run(args, keywords, known)
        if len(self._known) > _MOST_KEYS:
            self._known.popitem(last=False)
        return known.result

    def _run(self, args: tuple, keywords: dict[str, Any], earlier: _Known | None) -> _Known:
        launches, variables = dispatcher.registry.launches, Variables(self._function, [*args, *keywords.values()])
        script = Script(self._name, earlier.script if earlier else None, variables)

        def run() -> Any:
            dispatcher.script = script
            return self._function(*args, **keywords)

        result = run_and_clean_up(run, functools.partial(setattr, dispatcher, "script", None))
        script.finish(result)
        if earlier and variables.running:
            reason = (
                f"the frozen function `{self._name}` uses `{variables.running}`, which moves on with each call. "
                "So its Python runs every time, and what it launches is compared with the last call."
            )
            dispatcher.registry.warn(reason, calling_line(), "Move that out of the function.")
        is_settled = earlier and not variables.running and not script.has_met_other_thread
        replay = functools.partial(run_each, _commands(script.actions)) if is_settled else None
        return _Known(script, result, variables, launches, replay)


def _commands(actions: Sequence[Action]) -> list[Command]:
    commands: list[Command] = []
    for are_known, group in itertools.groupby(
        actions, lambda action: isinstance(action, CallAction) and bool(action.launch)
    ):
        if are_known:
            calls = [action for action in group if isinstance(action, CallAction)]
            launches = [call.launch for call in calls if call.launch]
            events = [
                (call.launch.instance, tuple(map(id, call.args))) for call in calls[-_MOST_EVENTS:] if call.launch
            ]
            effects = Effects.joined([Effects.of(call.launch, call.args) for call in calls if call.launch])
            commands.append(functools.partial(_run_all, launches, events, effects, functools.cache(_untaped(launches))))
        else:
            commands += map(_command, group)
    return commands


def _run_all(*args: Any) -> None:
    with ONE_AT_A_TIME:
        dispatcher.run_all(*args)


def _untaped(launches: list[Launch]) -> Callable[[], Command]:
    return lambda: chained(map(dispatcher.untaped_command, launches))


def _command(action: Action) -> Command:
    match action:
        case CallAction(kernel, args, _):
            return functools.partial(kernel, *args)
        case WriteAction(again):
            return again
        case BlockAction(call, actions, is_no_grad):
            return functools.partial(
                kernels.run_as_block, call, is_no_grad, functools.partial(run_each, _commands(actions))
            )
        case TapeAction(loss, clear_gradients, actions):
            return functools.partial(_run_taped, loss, clear_gradients, _commands(actions))


def _run_taped(loss: Any, clear_gradients: bool, commands: list[Command]) -> None:
    with ti.ad.Tape(loss, clear_gradients):
        run_each(commands)
