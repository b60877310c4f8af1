"""Writes down the calls that a frozen function makes, and later runs their launches all at once."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from ti_adstack.errors import AdstackError
from ti_adstack.executor.commands import Command
from ti_adstack.host import hooks, kernels, state
from ti_adstack.launch.launch import Launch
from ti_adstack.session.dispatch.launches import LaunchHooks
from ti_adstack.session.dispatch.switching import makes_seeds
from ti_adstack.session.overwrites import Effects
from ti_adstack.session.python.follower import has_tracked


class FreezeHooks(LaunchHooks):
    """The part of the dispatcher that `session.frozen` uses."""

    def call_in_script(self, kernel: Any, args: tuple, call: Callable[[], None]) -> None:
        """Makes a call and adds it to the script, unless a replay could not repeat it."""
        script = self.script
        assert script
        if state.runtime().fwd_mode_manager:
            script.refuse("uses ti.ad.FwdMode")
        if (
            hooks.is_watched(kernel)
            and kernels.is_taichis_own(kernel)
            and self.instance_for(kernel, args).writes_out(args)
        ):
            script.refuse_read("reads a field or an ndarray")

        def writes_arrays() -> bool:
            with contextlib.suppress(AdstackError):
                return not hooks.is_watched(kernel) or self.instance_for(kernel, args).writes_out(args)
            return True

        def run() -> Launch | None:
            call()
            launch, tape = self.known_launch(kernel, args), state.runtime().target_tape
            if launch and has_tracked(tape, launch.scalars_among(args)):
                script.refuse("passes a float that has a gradient")
            is_plain = (
                launch and launch.instance.is_ours and not launch.case.model.is_native and not makes_seeds(launch)
            )
            return launch if is_plain else None

        script.call(kernel, args, writes_arrays, run)

    def run_all(
        self, launches: list[Launch], events: Sequence[tuple], effects: Effects, untaped: Callable[[], Command]
    ) -> None:
        """Runs the launches of a replay. They are ours to differentiate, and Taichi is not told of them."""
        for launch in launches if self.watcher else ():
            self.run(launch, ())
        if self.watcher:
            return None
        if self.mode:
            launches, untaped = self.mode.route_all(launches, untaped)
        registry, journal = self.registry, self._journal
        runtime = registry.runtime
        registry.events.extend(events)
        registry.overwrites.backlog.extend(effects.entries)
        registry.leftovers.forget(effects.written)
        registry.spot_checks.forget()
        if (tape := runtime.target_tape) is not None and not hasattr(tape, "adstack_is_inner"):
            if journal is None or journal.host_tape is not tape:
                journal = self.journal_of(tape, launches[0].instance)
            assert journal
            return journal.launch_all(launches, runtime.grad_replaced)
        if journal and journal.written_by_call is not None:
            for launch in launches:
                journal.before_launch_by_call(launch)
        untaped()()
