"""A session of a caller's own, in which every kernel is ours and every draw follows the caller's seed."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator

from ti_adstack.errors import AdstackError, UnsupportedError, calling_line
from ti_adstack.host import kernels, state
from ti_adstack.ir.nodes import Param
from ti_adstack.launch.records import Seeds
from ti_adstack.options import Options
from ti_adstack.session.dispatch import dispatcher


class _LazySeeds(Seeds):
    """Seeds that ask for their own at the first draw, so a function with no draws uses up no random number."""

    def __init__(self, seed: Callable[[], int]) -> None:
        self._stream = functools.cache(lambda: Seeds(seed()))

    def next(self) -> dict[Param, int]:
        return self._stream().next()


class Sandbox:
    """A registry of its own over the user's memory, for a bridge. It works with or without `install()`."""

    def __init__(self, name: str) -> None:
        dispatcher.attach()
        users, self._name, self._installed = dispatcher.registry, name, dispatcher.installed
        self._launches = users.launches
        self._options = {**(dispatcher.installed or {}), "forward": "always"}  # Taichi's own code draws by itself
        self.options, self.registry = Options(**self._options), copy.copy(users)
        self.registry.instances, self.registry.has_gradients = {}, True
        self.registry.borrows_arrays = False  # a pullback copies what the last round used, before the next begins
        self.registry.forget_launches()

    @property
    def is_current(self) -> bool:
        """Whether the options and kernels are unchanged.

        If not, it serves only the backward passes of earlier calls.
        """
        return dispatcher.registry.launches is self._launches and dispatcher.installed == self._installed

    @contextlib.contextmanager
    def entered(self, seed: Callable[[], int]) -> Iterator[None]:
        if self.registry.runtime is not state.runtime():
            reason = f"ti.init or ti.reset was called between the forward and backward passes of `{self._name}`."
            raise AdstackError(reason, calling_line(), "Call backward() first.")
        require_nothing_open(self._name)
        self.registry.seeds = _LazySeeds(seed)
        with dispatcher.lent_to(self.registry, self._options), kernels.unobserved():
            yield


def require_nothing_open(name: str) -> None:
    runtime = state.runtime()
    if runtime.target_tape or runtime.fwd_mode_manager or dispatcher.script or dispatcher.mode or dispatcher.is_lent:
        reason = f"`{name}` runs inside a Tape, a FwdMode, a frozen function or another simulation."
        raise UnsupportedError(reason, calling_line(), "Call the plain function there.")


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Hides a block's reads and writes from the open Tape and mode."""
    mode, dispatcher.mode = dispatcher.mode, None
    try:
        with kernels.unobserved():
            yield
    finally:
        dispatcher.mode = mode
