"""Whether we are switched on, with which options, and what is known of each kernel."""

import abc
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ti_adstack.compile.instance import Instance
from ti_adstack.errors import AdstackError, calling_line
from ti_adstack.executor.commands import Command
from ti_adstack.host import fields, frontend, hooks, kernels, state
from ti_adstack.host.patches import Patches
from ti_adstack.launch.launch import Launch
from ti_adstack.options import Options
from ti_adstack.session.journal import Journal
from ti_adstack.session.metrics import Metrics
from ti_adstack.session.registry import KnownLaunches, Registry
from ti_adstack.session.scripts import Script


class Session(abc.ABC):
    """The state that the hooks share: the options, the registry, and whichever Tape, mode or script is open."""

    def __init__(self) -> None:
        self.installed: dict[str, Any] | None = None  # the options of `install`
        self.metrics = Metrics()
        self.is_on_trial = self.is_lent = False
        self._patches = Patches()
        self._registry: Registry | None = None
        self._journal: Journal | None = None  # of the Tape that is open, or on its way down
        self._detach_after_tape = False
        self._scripts: dict[int, Script] = {}  # by thread
        self.extensions: list[Callable[[Patches], None]] = []  # hooks of the parts above this one
        self.mode: Any = None  # a `Mode`, while each launch stands for another

    @property
    def script(self) -> Script | None:
        """The script of the frozen function whose Python this thread is running, if any.

        Asking for it marks the scripts of other threads, since whoever asks is about to use Taichi.
        """
        if not self._scripts:
            return None
        this_thread = threading.get_ident()
        for thread, script in list(self._scripts.items()):
            script.has_met_other_thread |= thread != this_thread
        return self._scripts.get(this_thread)

    @script.setter
    def script(self, script: Script | None) -> None:
        if script:
            self._scripts[threading.get_ident()] = script
        else:
            self._scripts.pop(threading.get_ident(), None)

    # Switching on and off

    @property
    def is_attached(self) -> bool:
        return bool(self._patches)

    def attach(self: Any) -> None:
        if not self._patches:
            state.require_supported_taichi()
            fields.forget_catalogues()  # a tree may have been destroyed while nobody was looking
            self._registry = None
            hooks.attach(self, self._patches)
            for attach in self.extensions:
                attach(self._patches)

    def detach(self) -> None:
        """Takes the hooks out, or notes that this is to be done once the open Tape has ended."""
        has_floats = hasattr(state.runtime().target_tape, "adstack_floats")
        self._detach_after_tape = self._journal is not None or self.mode is not None or has_floats
        if not self._detach_after_tape:
            self._patches.undo()
            self.installed = self._registry = None

    def install(self, options: dict[str, Any]) -> None:
        self._detach_after_tape = False
        self.attach()
        if self.installed is None:
            self.metrics = Metrics()
        if options != self.installed:
            self.installed = options
            self.forget_options()

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        """Runs a block as if installed, but with no mark on the user's random draws, records or report.

        Every call takes Taichi's general path, where an observer can see it.
        """
        before, was_attached = (self.installed, self.metrics, self.registry, self.is_on_trial), self.is_attached
        self.attach()
        self.installed, self.metrics, self._registry, self.is_on_trial = self.installed or {}, Metrics(), None, True
        self.registry.traces = before[2].traces if was_attached else {}
        try:
            yield
        finally:
            if not was_attached:
                self.detach()
            self.installed, self.metrics, self._registry, self.is_on_trial = before

    @contextlib.contextmanager
    def lent_to(self, registry: Registry, options: dict[str, Any]) -> Iterator[None]:
        """Runs a block as if installed with these options, on a registry that the caller keeps."""
        self.attach()
        users, installed = self.registry, self.installed
        self._registry, self.installed, self.is_lent, launches = registry, options, True, registry.launches
        try:
            yield
        finally:
            self._registry, self.installed, self.is_lent = users, installed, False
            if registry.launches is not launches:
                self.forget_kernels()

    @contextlib.contextmanager
    def following(self, journal: Journal) -> Iterator[None]:
        """Makes `journal` the current one for the length of a block."""
        outer, self._journal = self._journal, journal
        try:
            yield
        finally:
            self._journal = outer

    def forget_options(self, kernel: Any = None) -> None:
        """Drops what was compiled under the old options, for one kernel or for all."""
        if self._registry:
            known = self._registry.instances.items()
            self._registry.instances = {key: i for key, i in known if kernel and i and i.kernel is not kernel}
            self._registry.forget_launches()

    def forget_kernels(self) -> None:
        """Drops every instance and launch, after a tree was destroyed or a function got a new derivative."""
        if self._registry:
            self._registry.instances, self._registry.traces = {}, {}
            self._registry.forget_launches()
        if self._journal:
            self._journal.look_for_lost_fields(state.runtime().grad_replaced)

    # What the modes ask of the dispatcher

    @property
    def journal(self) -> Journal | None:
        return self._journal

    @abc.abstractmethod
    def journal_of(self, tape: Any, first: Instance | None) -> Journal | None: ...

    @abc.abstractmethod
    def untaped_command(self, launch: Launch) -> Command: ...

    @abc.abstractmethod
    def unscripted(self) -> contextlib.AbstractContextManager: ...

    # Kernels

    @property
    def registry(self) -> Registry:
        if self._registry is None or self._registry.runtime is not state.runtime():
            self._registry, self._journal, self.mode = Registry(), None, None
        return self._registry

    def differentiates(self, kernel: Any) -> bool:
        return self.installed is not None or hasattr(kernel, "adstack_options")

    def options_for(self, kernel: Any) -> Options:
        return Options(**{**(self.installed or {}), **getattr(kernel, "adstack_options", {})})

    def compile(self, kernel: Any, run_front_end: Callable[[], Any]) -> None:
        registry, traces = self.registry, frontend.compile_recording(kernel, run_front_end)
        registry.traces.update(traces)
        if not registry.has_gradients and (
            fields.has_gradients() or any(array.grad for trace in traces.values() for array in trace.arrays)
        ):
            self.note_gradients()

    def note_gradients(self) -> None:
        """Notes that the program has gradients, so that its kernels are analysed from here on."""
        if not self.registry.has_gradients:
            self.registry.has_gradients, self.registry.unanalysed = True, {}

    def instance(self, kernel: Any, compiled: Any) -> Instance | None:
        """The instance for a kernel that Taichi has compiled. None for an adjoint, or a kernel that we generated."""
        registry = self.registry
        if compiled not in registry.instances:
            options = self.options_for(kernel) if self.differentiates(kernel) else None
            instance = Instance(kernel, compiled, options, registry.scratch, registry.traces.get(compiled))
            registry.instances[compiled] = instance if hooks.is_watched(kernel) else None
            if instance.seen is None and not registry.has_gradients and hooks.is_watched(kernel):
                self.note_gradients()  # it was compiled before we were switched on, so nothing is known
        return registry.instances[compiled]

    def instance_for(self, kernel: Any, args: tuple) -> Instance:
        instance = self.instance(kernel, kernels.compiled_for(kernel, args))
        if instance is None:
            reason = f"`{kernel.func.__name__}.grad` was called inside ti.ad.FwdMode."
            raise AdstackError(reason, calling_line(), "Call it after the `with` block.")
        return instance

    def own_instance(self, kernel: Any, args: tuple) -> Instance:
        """An instance with both passes ours, whatever `kernel.grad` does. The bridges run it themselves."""
        state.config()
        registry, compiled = self.registry, kernels.compiled_for(kernel, args)
        instance = registry.instances.get((compiled, "own"))
        if instance is None:
            if not self.is_attached:
                state.require_supported_taichi()
                fields.forget_catalogues()
            # Its draws must follow the caller's seed, and those of Taichi's own code would not.
            options = dataclasses.replace(self.options_for(kernel), forward="always")
            seen = registry.traces.get(compiled)
            instance = registry.instances[compiled, "own"] = Instance(kernel, compiled, options, registry.scratch, seen)
        return instance

    # Launches

    def known_launch(self, kernel: Any, args: tuple) -> Launch | None:
        """The launch that an earlier call with these arguments made, if it can skip Taichi's general path."""
        registry, runtime = self._registry, kernel.runtime
        known = registry.launches.get(kernel) if registry and registry.runtime is runtime else None
        if known is None or runtime.fwd_mode_manager or (runtime.target_tape and runtime.target_tape.validation):
            return None
        try:
            return known.by_key.get(known.key(args))
        except (TypeError, IndexError):
            return None

    def launch_of(self, instance: Instance, args: tuple) -> Launch:
        """The launch for these arguments. It is kept for later calls, unless an argument may change unseen."""
        kernel, registry = instance.kernel, self.registry
        holds_arrays = not registry.borrows_arrays and any(isinstance(arg, np.ndarray) for arg in args)
        if self.is_on_trial or instance.is_validated or holds_arrays:
            return Launch(instance, args)
        known = registry.launches.get(kernel) or registry.launches.setdefault(kernel, KnownLaunches(kernel))
        try:
            launch = known.by_key.get(key := known.key(args))
        except TypeError:
            return Launch(instance, args)
        if launch is None:
            known.add(key, launch := Launch(instance, args, is_lasting=True))
        return launch
