"""Decides how each call of a kernel, of its `grad` or of a graph is run."""

import functools
from collections.abc import Callable
from typing import Any

from ti_adstack.compile.instance import Instance
from ti_adstack.errors import AdstackError, calling_line
from ti_adstack.executor.commands import Command
from ti_adstack.host import arrays, forward_mode, graphs, state
from ti_adstack.host.launching import stock_launch
from ti_adstack.launch.choice import Choice, choose_unanalysed
from ti_adstack.launch.launch import Launch
from ti_adstack.session import bare
from ti_adstack.session.dispatch.switching import makes_seeds
from ti_adstack.session.dispatch.tapes import TapeHooks
from ti_adstack.session.overwrites import Effects, Put
from ti_adstack.session.python.staging import Staging


class LaunchHooks(TapeHooks):
    """The part of the dispatcher that the fast path goes through."""

    def launch(self, kernel: Any, compiled: Any, args: tuple) -> Any:
        """Runs a call that has come by Taichi's general path. Its launch is made here, for the fast path to find."""
        registry, runtime = self._registry, kernel.runtime
        instance = registry.instances.get(compiled) if registry and registry.runtime is runtime else None
        if instance is None and (instance := self.instance(kernel, compiled)) is None:
            return stock_launch(kernel, compiled, *args)
        instance.has_run = True
        if (
            runtime.target_tape is None
            and self._journal is None
            and not (self.mode or self.watcher)
            and not (args and args[0] is self.loss_being_cleared)
            and self._is_left_to_taichi(instance)
        ):
            self._note_call(instance, args)
            return instance.launch_stock(args)
        try:
            if instance.takes_arrays and runtime.target_tape and not runtime.grad_replaced:
                args = self._staged(instance, args)
            launch = self.launch_of(instance, args)
        except AdstackError as error:
            if instance.takes_derivatives:
                raise
            if self.watcher:
                self.watcher.before_unknown(instance, args, error)
            if self.mode and (command := self.mode.route_unknown(instance, args, error)):
                return command()
            self._note_call(instance, args)
            return self._launch_unknown(instance, args, error)
        for array in launch.arrays.values():
            if array.is_external:
                arrays.gradient_of(array.owner)  # Taichi's launch gives a tensor one, and programs go on to fill it
        return self.run(launch, args)

    def run(self, launch: Launch, args: tuple) -> Any:
        """Runs a launch, on the open Tape if there is one, and returns the kernel's result.

        Taichi's Tape must already list the call, or the block that it is in, as its last.
        """
        registry, (entries, written) = self._registry, launch.effects or Effects.of(launch, args)
        assert registry
        registry.overwrites.backlog.extend(entries)
        if written and registry.leftovers:
            registry.leftovers.forget(written)
        if self.watcher:
            launch = self.watcher.before_launch(launch, args)
        if self.mode or (launch.changes_gradients and self._starts_nesting(launch)):
            routed = self.mode.route(launch, args)
            if not isinstance(routed, Launch):
                return routed()
            launch = routed
        instance, journal = launch.instance, self._journal
        runtime = instance.kernel.runtime
        registry.events.append((instance, instance.takes_arrays and tuple(map(id, args))))
        if (tape := runtime.target_tape) is not None:
            if journal is None or journal.host_tape is not tape:
                journal = self.journal_for(tape, launch)
        elif journal and journal.written_by_call is not None:
            journal.before_launch_by_call(launch)
        if journal and tape is not None:
            if not runtime.grad_replaced:
                return journal.launch(launch, False, True, args)
            result = journal.launch(launch, True, True, args)
        else:
            result = (launch.untaped or self.untaped_command(launch))()
        if instance not in registry.spot_checks.idle:
            is_plain = not (self.mode or self.watcher or self.is_on_trial or forward_mode.is_in_no_grad())
            registry.spot_checks.note(launch, entries[0], is_plain)
        return result

    def stand_in(self, kernel: Any, args: tuple) -> Launch | None:
        journal, runtime = self._journal, kernel.runtime
        if journal is None or journal.host_tape is not runtime.target_tape:
            return None
        return None if runtime.grad_replaced or self.mode or self.watcher else journal.python.stand_in(kernel, args)

    def untaped_command(self, launch: Launch) -> Command:
        """The command that runs a launch outside a Tape."""
        command = launch.untaped or bare.forward_command(launch, self.registry, self.metrics)
        if launch.is_lasting:
            launch.untaped = command
        return command

    def launch_adjoint(self, kernel: Any, args: tuple) -> None:
        """Carries out `kernel.grad(*args)`."""
        launch = self.known_launch(kernel, args) or self.launch_of(self.instance_for(kernel, args), args)
        if self.watcher:
            self.watcher.before_adjoint(launch)
        if self.mode or self.is_inner_adjoint(launch):
            (self.mode or self.nested_mode()).run_adjoint(launch, args)
            return
        journal = self._journal if self._journal and self._journal.is_descending else None
        run = functools.partial(bare.run_adjoint, launch, args, self.registry, self.metrics, journal is not None)
        journal.run_adjoint_for_call(launch, run) if journal else run()

    def run_graph(self, calls: graphs.GraphCalls, run: Callable[[], None]) -> None:
        """Runs a `ti.graph`. Where anything must see its launches, they are made one by one."""
        runtime, registry = state.runtime(), self.registry
        if calls is not None and (registry.has_gradients or self.script or self.mode):
            for kernel, args in calls:
                kernel(*args)
            return None
        if self.script:
            self.script.refuse("runs a graph that was built before ti_adstack was switched on")
        if self.mode:
            reason = "this graph was built before ti_adstack was switched on, so no derivative passes through it."
            raise AdstackError(reason, calling_line(), "Call ti_adstack.install() first.")
        if not (self._journal and self._journal.host_tape is runtime.target_tape):
            return run()
        if not runtime.grad_replaced:
            reason = "this graph was built before ti_adstack was switched on, so no gradient passes through it."
            registry.warn(reason, calling_line(), "Call ti_adstack.install() first.")
            self._journal.catch_up(len(runtime.target_tape.calls))
        return self._journal.launch_unknown(run, runtime.grad_replaced, None)

    def _staged(self, instance: Instance, args: tuple) -> tuple:
        """The arguments, with small numpy arrays passed through lasting buffers.

        What a Tape saves of a staged array counts against the budget, so a hard one rules staging out.
        """
        registry = self.registry
        is_plain = registry.borrows_arrays and not (self.script or self.mode or self.is_on_trial)
        if not (is_plain and instance.is_ours and instance.options.memory_budget is None):
            return args
        if instance not in registry.stagings:
            instance.capture(args)
            registry.stagings[instance] = Staging(instance)
        args, is_first = registry.stagings[instance].staged(args)
        if is_first:  # or an array that happens to lie where an earlier one did would find that launch
            registry.launches.pop(instance.kernel, None)
        return args

    def _note_call(self, instance: Instance, args: tuple) -> None:
        """Notes what a call that was not analysed may have written."""
        registry = self._registry
        assert registry
        registry.events.append((instance, instance.takes_arrays and tuple(map(id, args))))
        if registry.has_gradients and (put := Put.of_kernel(instance, args)).keys:
            registry.overwrites.backlog.append(put)
            registry.leftovers.forget(put.keys)

    def _starts_nesting(self, launch: Launch) -> bool:
        """Whether a launch on a Tape makes the seeds of an inner derivative. If so, nesting is switched on."""
        runtime = state.runtime()
        is_taped = runtime.target_tape is not None and not runtime.grad_replaced and launch.instance.is_ours
        return is_taped and makes_seeds(launch) and bool(self.nested_mode())

    def _is_left_to_taichi(self, instance: Instance) -> bool:
        registry = self.registry
        if instance not in registry.unanalysed:
            choice = choose_unanalysed(instance, registry.has_gradients)
            registry.unanalysed[instance] = choice is not None
            if choice:
                self.metrics.note_forward(instance, choice)
        return registry.unanalysed[instance]

    def _launch_unknown(self, instance: Instance, args: tuple, error: AdstackError) -> Any:
        """Has Taichi run a kernel that we cannot analyse. The error waits until a gradient is asked for."""
        runtime = instance.kernel.runtime
        self.metrics.note_forward(instance, Choice(False, error.reason))
        tape, is_differentiated = runtime.target_tape, instance.is_ours and not runtime.grad_replaced
        journal = tape and self.journal_of(tape, instance if is_differentiated else None)
        if not journal:
            return instance.launch_stock(args)
        run = functools.partial(instance.launch_stock, args)
        return journal.launch_unknown(run, runtime.grad_replaced, error if is_differentiated else None)
