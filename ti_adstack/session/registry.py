"""What is known of Taichi's current program."""

import weakref
from collections import deque
from collections.abc import Hashable, MutableMapping
from typing import Any

from ti_adstack.capture.trace import Trace
from ti_adstack.compile.instance import Instance
from ti_adstack.compile.notices import Warner
from ti_adstack.host import arguments, state, storage
from ti_adstack.host.stores import Stores
from ti_adstack.host.twins import Twins
from ti_adstack.launch.launch import Launch
from ti_adstack.launch.records import Seeds
from ti_adstack.memory.scratch import Scratch
from ti_adstack.session.events import Events
from ti_adstack.session.leftovers import Leftovers
from ti_adstack.session.overwrites import Overwrites
from ti_adstack.session.pending import Pending
from ti_adstack.session.python.staging import Staging
from ti_adstack.session.spot_checks import SpotChecks

_MOST_LAUNCHES = 32_768  # of one kernel, as along a time axis
_MOST_RECENT = 64


class KnownLaunches:
    """The launches of one kernel, by their arguments. The fast path looks here."""

    def __init__(self, kernel: Any) -> None:
        self.key = arguments.key_function(kernel)
        # Where every call may bring new arguments, only the latest launches stay, and those that a Tape repeats.
        self._recent: deque[Launch] | None = None if arguments.has_few_keys(kernel) else deque(maxlen=_MOST_RECENT)
        self.by_key: MutableMapping[Hashable, Launch] = {} if self._recent is None else weakref.WeakValueDictionary()

    def add(self, key: Hashable, launch: Launch) -> None:
        if self._recent is not None:
            self._recent.append(launch)
        elif len(self.by_key) >= _MOST_LAUNCHES:
            self.by_key.popitem()
        self.by_key[key] = launch


class Registry:
    """All that is known of one Taichi program. It ends at `ti.init` or `ti.reset`, so it holds no stale address."""

    def __init__(self) -> None:
        state.share_cores()
        self.runtime, self.device = state.runtime(), state.device()
        self.scratch = Scratch(storage.allocator(self.device), storage.allocator(self.device, zeroed=True))
        self.stores, self.seeds = Stores(self.device), Seeds(state.config().random_seed)
        self.events, self.pending, self.warn = Events(), Pending(), Warner()
        self.overwrites, self.spot_checks, self.leftovers = Overwrites(), SpotChecks(self.stores), Leftovers()
        self.borrows_arrays = True  # launches with numpy arrays may last
        self.twins = Twins()
        self.has_gradients = False  # once any field or array of the program is known to have one
        # Both by the kernel that Taichi's front end built. None stands for a kernel that is not watched.
        self.instances: dict[Any, Instance | None] = {}
        self.traces: dict[Any, Trace] = {}
        self.forget_launches()

    def forget_launches(self) -> None:
        """Drops every launch, and all that was made of them."""
        self.launches: dict[Any, KnownLaunches] = {}  # by kernel
        self.unanalysed: dict[Instance, bool] = {}  # whether, outside a Tape, it is left to Taichi without a look
        self.stagings: dict[Instance, Staging] = {}
        self.journals: dict[Hashable, Any] = {}  # of Tapes that may come again
        self.modes: dict[Hashable, Any] = {}
        self.clearings: dict[tuple, Any] = {}  # commands that clear gradients
