"""Decides, at each of Taichi's hooks, whether and how we take part."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from ti_adstack.errors import AdstackError
from ti_adstack.host import fields, frontend, hooks, kernels, sparse_copies, state
from ti_adstack.host.launching import stock_launch
from ti_adstack.host.patches import Patches
from ti_adstack.options import Options
from ti_adstack.runtime import bare
from ti_adstack.runtime.instance import Instance
from ti_adstack.runtime.launch import Launch
from ti_adstack.runtime.registry import Log, Registry
from ti_adstack.runtime.runnable import RUNNING
from ti_adstack.runtime.tape.entries import touches_of
from ti_adstack.runtime.tape.journal import Journal


class Dispatcher:
    def __init__(self) -> None:
        self.installed: dict[str, Any] | None = None  # the options of `install`
        self.log = Log()
        self._patches = Patches()
        self._registry: Registry | None = None
        self._journal: Journal | None = None
        self._detach_after_tape = False

    # Switching on and off

    @property
    def is_attached(self) -> bool:
        return bool(self._patches)

    def attach(self) -> None:
        if not self._patches:
            state.require_supported_taichi()
            fields.forget_catalogues()  # a tree may have been destroyed while nobody was looking
            hooks.attach(self, self._patches)

    def detach(self) -> None:
        """An open Tape is seen through to its end first."""
        self._detach_after_tape = self._journal is not None
        if not self._detach_after_tape:
            self._patches.undo()
            self.installed = self._registry = None

    def install(self, options: dict[str, Any]) -> None:
        if self.installed is None:
            self.log = Log()
        self._detach_after_tape = False
        self.attach()
        if options != self.installed:
            self.installed = options
            self.forget_options()

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        """As if installed. What runs meanwhile leaves no mark on the user's random draws, records or report."""
        before, was_attached, traces = (self.installed, self.log, self.registry), self.is_attached, self.registry.traces
        self.attach()
        self.installed, self.log, self._registry = self.installed or {}, Log(), None
        self.registry.traces = traces if was_attached else {}
        try:
            yield
        finally:
            if not was_attached:
                self.detach()
            self.installed, self.log, self._registry = before

    def forget_options(self, kernel: Any = None) -> None:
        """Of one kernel, or of all."""
        if self._registry:
            known = self._registry.instances.items()
            self._registry.instances = {key: i for key, i in known if kernel and i and i.kernel is not kernel}

    def forget_kernels(self) -> None:
        """A tree was destroyed, so that Taichi compiles every kernel anew, or a function has a new derivative."""
        if self._registry:
            self._registry.instances, self._registry.traces = {}, {}
        if journal := self._journal:
            journal.look_for_lost_fields()

    # Kernels

    @property
    def registry(self) -> Registry:
        if self._registry is None or self._registry.runtime is not state.runtime():
            self._registry, self._journal = Registry(), None
        return self._registry

    def differentiates(self, kernel: Any) -> bool:
        return self.installed is not None or hasattr(kernel, "adstack_options")

    def options_for(self, kernel: Any) -> Options:
        return Options(**{**(self.installed or {}), **getattr(kernel, "adstack_options", {})})

    def instance(self, kernel: Any, compiled: Any) -> Instance | None:
        registry = self.registry
        if compiled not in registry.instances:
            options = self.options_for(kernel) if self.differentiates(kernel) else None
            instance = Instance(kernel, compiled, options, registry.arena, registry.traces.get(compiled))
            registry.instances[compiled] = instance if hooks.is_watched(kernel) else None
        return registry.instances[compiled]

    def own_instance(self, kernel: Any, args: tuple) -> Instance:
        """For a caller that runs our adjoint itself, whatever `kernel.grad` does."""
        state.config()
        registry, compiled = self.registry, kernels.compiled_for(kernel, args)
        instance = registry.instances.get((compiled, "own"))
        if instance is None:
            if not self.is_attached:
                state.require_supported_taichi()
                fields.forget_catalogues()
            instance = Instance(
                kernel, compiled, self.options_for(kernel), registry.arena, registry.traces.get(compiled)
            )
            registry.instances[compiled, "own"] = instance
        return instance

    def compile(self, kernel: Any, run_front_end: Callable[[], Any]) -> None:
        registry, traces = self.registry, frontend.compile_recording(kernel, run_front_end)
        registry.traces.update(traces)

    def launch(self, kernel: Any, compiled: Any, args: tuple) -> Any:
        registry, runtime = self._registry, kernel.runtime
        instance = registry.instances.get(compiled) if registry and registry.runtime is runtime else None
        if instance is None and (instance := self.instance(kernel, compiled)) is None:
            return stock_launch(kernel, compiled, *args)
        assert self._registry
        instance.has_run = True
        self._registry.events.append((instance, instance.takes_arrays and tuple(map(id, args))))
        journal = self._journal
        if journal is None:
            if instance.is_plain and runtime.target_tape is None:
                return instance.launch_stock(args)
        elif journal.tape is runtime.target_tape:
            return journal.launch(instance, args, runtime.grad_replaced, self._registry.seeds)
        return self._launch_with_care(instance, args, runtime)

    def _launch_with_care(self, instance: Instance, args: tuple, runtime: Any) -> Any:
        tape, journal, registry = runtime.target_tape, self._journal, self.registry
        if tape is not None:
            journal = self._journal_of(tape, instance if not runtime.grad_replaced else None)
        if tape is not None and journal:
            return journal.launch(instance, args, runtime.grad_replaced, registry.seeds)
        noted = journal and journal.descent and journal.descent.written_by_calls
        try:
            trace = instance.capture(args)
            may_run_forward = instance.is_ours and (
                trace.may_differ_on_replay or instance.options.deterministic or instance.options.forward != "taichi"
            )
            launch = Launch(instance, args) if may_run_forward or isinstance(noted, list) else None
        except AdstackError:
            launch = None
            instance.is_plain = not instance.takes_arrays
        else:
            instance.is_plain = not may_run_forward or not (instance.takes_arrays or (launch and launch.runs_forward))
        if tape is not None and launch and instance.is_ours and launch.case.model.leaves_records:
            journal = self._journal_of(tape, instance)  # to hand the block's draws and records to its `grad_for`
            assert journal
            return journal.launch(instance, args, runtime.grad_replaced, registry.seeds)
        if launch and journal and isinstance(noted, list):
            noted += touches_of(launch, journal.stores, with_needs=False).writes
        if launch is None or not (launch.runs_forward and instance.is_ours):
            return instance.launch_stock(args)
        returned = launch.forward(registry.seeds)
        bare.keep_for_adjoint(launch)
        return returned

    def launch_adjoint(self, kernel: Any, args: tuple) -> None:
        with RUNNING:
            backward = bare.prepare_adjoint(self.instance_for(kernel, args), args, self.registry.events)
            backward.run(is_under_tape=bool(self._journal and self._journal.descent))
            self.log.note(backward)

    def instance_for(self, kernel: Any, args: tuple) -> Instance:
        instance = self.instance(kernel, kernels.compiled_for(kernel, args))
        if instance is None:
            reason = f"`{kernel.func.__name__}.grad` was called inside ti.ad.FwdMode."
            raise AdstackError(reason, kernels.calling_line(), "Call it after the `with` block.")
        return instance

    # Writes from Python

    def write_element(self, key: Hashable, index: tuple[int, ...], write: Callable[[], None]) -> None:
        journal, events = self._journal, self.registry.events
        if not events or events[-1][0] is not key:
            events.append((key, ()))
        if journal and journal.tape is state.runtime().target_tape:
            return journal.write_element(key, index, state.runtime().grad_replaced, write)
        write()
        if journal:
            journal.note_write_by_call(key, index)

    def fill_needs_launch(self, key: Hashable) -> bool:
        self.registry.events.append((key, ()))
        journal = self._journal
        if journal:
            journal.note_write_by_call(key)
        return bool(journal and journal.tape is state.runtime().target_tape and journal.has_touched(key))

    # Tapes

    def open_tape(self) -> None:
        sparse_copies.clear_inactive_gradients()
        if state.runtime().target_tape is not None:
            reason = "this Tape is inside another, and Taichi stops recording the outer one when this one closes."
            self.registry.warn(reason, kernels.calling_line(), "Close the outer Tape first.")

    def cross_edge_of_block(self) -> None:
        journal, runtime = self._journal, state.runtime()
        if journal and journal.tape is runtime.target_tape:
            journal.cross_edge_of_block(runtime.grad_replaced)

    def _journal_of(self, tape: Any, differentiated: Instance | None) -> Journal | None:
        """A Tape is followed from its first launch that we differentiate. Nothing before that is needed."""
        if not hasattr(tape, "adstack_journal") and differentiated and differentiated.is_ours:
            tape.adstack_journal = Journal(tape, differentiated.options, self.registry.fields.extended())
        self._journal = getattr(tape, "adstack_journal", None)
        return self._journal

    def evaluate_tape(self, tape: Any, evaluate: Callable[[], None]) -> None:
        journal: Journal | None = vars(tape).pop("adstack_journal", None)
        if journal is None:
            return evaluate()
        if journal.closed_at and tape.runtime is state.runtime():
            journal.check_since_closed(self.registry.events, self.registry.warn)
        if tape.runtime is not state.runtime() or journal.has_lost_fields:
            reason = "fields that this Tape used are gone, through ti.reset, ti.init or the end of their SNode tree."
            raise AdstackError(reason, kernels.calling_line(), "Close the Tape first.")
        outer, self._journal = self._journal, journal
        self.log.tapes.append(journal.statistics)
        try:
            with kernels.unobserved():
                backward = journal.prepare(self.log.note, self.registry.warn)
            with hooks.backward_replaced(tape, backward):
                return evaluate()
        finally:
            self._journal = None if outer is journal else outer

    def close_tape(self, tape: Any, failed: bool, close: Callable[[], None]) -> None:
        if failed and (self.installed is not None or hasattr(tape, "adstack_journal")):
            tape.eval_on_exit = False  # a gradient of half a computation would only hide the exception
        try:
            close()
        finally:
            if failed or tape.runtime is not state.runtime():
                vars(tape).pop("adstack_journal", None)
            elif journal := getattr(tape, "adstack_journal", None):  # `tape.grad()` is still to come
                journal.closed_at = object()
                self.registry.events.append((journal.closed_at, ()))
            self._journal = None
            if self._detach_after_tape:
                self.detach()


dispatcher = Dispatcher()
