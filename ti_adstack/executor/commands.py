"""Commands, and lists of them. csrc/commands.cpp runs those that are machine code.

The GIL stays held while machine code runs, as it does in Taichi's own launches. That is what lets every command share
one scratch memory.
"""

import abc
import ctypes
import functools
import itertools
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

# A `NativeCommand`, a `DeviceCommand`, or a function for the executor to call back.
Command = Callable[[], Any]

HEADER_WORDS = 3  # code, status and clock, which the block of arguments follows
_BATCH = 512  # commands


class _Library:
    def __init__(self) -> None:
        from ti_adstack.executor import jit  # llvmlite is slow to load, and a GPU does without it

        word, pointer = ctypes.c_int64, ctypes.c_void_p
        self._code = code = jit.load_helper(
            "commands", ("adstack_ticks", "adstack_run", "adstack_run_list", "adstack_busy_ticks")
        )
        self.run = ctypes.PYFUNCTYPE(ctypes.c_int32, pointer)(code["adstack_run"])
        self.run_list = ctypes.PYFUNCTYPE(word, pointer, word, word)(code["adstack_run_list"])
        self._ticks = ctypes.PYFUNCTYPE(ctypes.c_uint64)(code["adstack_ticks"])
        self.busy_ticks = ctypes.PYFUNCTYPE(ctypes.c_uint64)(code["adstack_busy_ticks"])
        self._loaded_at = time.perf_counter(), self._ticks()
        self._elapsed = self._tick = 0.0

    def seconds(self, ticks: int) -> float:
        """The rate is measured until it is known well, and then stays, so that differences mean something."""
        if self._elapsed < 1:
            self._elapsed = time.perf_counter() - self._loaded_at[0]
            self._tick = self._elapsed / (self._ticks() - self._loaded_at[1])
        return ticks * self._tick


_library = functools.cache(_Library)


def busy_seconds() -> float:
    """How long all commands so far have taken, apart from callbacks that have no clock."""
    is_loaded = _library.cache_info().currsize
    return Clock.all_python_seconds + (_library().seconds(_library().busy_ticks()) if is_loaded else 0.0)


class Clock:
    """How often some commands have run, and for how long."""

    all_python_seconds = 0.0

    def __init__(self) -> None:
        self.words = array("Q", [0, 0])  # ticks and runs
        self._python_seconds = 0.0

    @property
    def runs(self) -> int:
        return self.words[1]

    @property
    def seconds(self) -> float:
        return self._python_seconds + (_library().seconds(self.words[0]) if self.words[0] else 0.0)

    def time(self, command: Command) -> Any:
        start = time.perf_counter()
        result = command()
        seconds = time.perf_counter() - start
        self._python_seconds += seconds
        Clock.all_python_seconds += seconds
        self.words[1] += 1
        return result


class NativeCommand:
    """Machine code with its block of arguments."""

    __slots__ = ("_run", "address", "fail", "held", "words")

    def __init__(self, words: array, held: object) -> None:
        """`words` starts with the address of the code and two zeros. `held` keeps alive all that they point to."""
        self.words, self.held, self.address = words, held, words.buffer_info()[0]
        self._run = _library().run
        self.fail: Any = None

    def __call__(self) -> None:
        if self._run(self.address):
            self.fail()


class DeviceCommand(abc.ABC):
    """A launch that only joins the queue of a GPU. Like machine code, a list of them needs no Python in between."""

    then: Command | None = None  # follows it, or else the list that it is in

    @abc.abstractmethod
    def launch(self) -> None: ...

    @staticmethod
    @abc.abstractmethod
    def together(commands: Sequence[Any]) -> Command:
        """What launches them all."""

    def __call__(self) -> None:
        self.launch()
        if self.then:
            self.then()


def followed(command: Command, then: Command) -> Command:
    if isinstance(command, DeviceCommand):
        command.then = then
        return command
    return chained([command, then])


def checked(command: Command, status: np.ndarray, fail: Callable[[], None]) -> Command:
    """The same command, which calls `fail` if it leaves anything but zero in `status`."""
    if isinstance(command, NativeCommand):
        command.words[1], command.fail, command.held = status.ctypes.data, fail, (command.held, status)
        return command

    def run() -> None:
        command()
        if status[0]:
            fail()

    return run


def timed(command: Command, clock: Clock) -> Command:
    if isinstance(command, NativeCommand):
        command.words[2], command.held = clock.words.buffer_info()[0], (command.held, clock)
        return command
    # The host's time says nothing of a GPU's.
    return command if isinstance(command, DeviceCommand) else functools.partial(clock.time, command)


def chained(commands: Iterable[Command]) -> Command:
    """One command that runs these in turn, and returns to Python only for a callback, a fault or a signal."""
    flat: list[Command] = []
    for command in commands:
        if command is not nothing:
            flat += command.commands if isinstance(command, _Chain) else [command]
    return flat[0] if len(flat) == 1 else _Chain(flat) if flat else nothing


def nothing() -> None:
    """The command that does nothing."""


def run_each(commands: Iterable[Command]) -> None:
    for command in commands:
        command()


def in_batches(commands: Iterable[Command]) -> Iterator[Command]:
    """Chains commands that are made as they are needed. A callback ends its batch, so later ones see what it did."""
    batch: list[Command] = []
    for command in commands:
        batch.append(command)
        if len(batch) == _BATCH or not isinstance(command, (NativeCommand, DeviceCommand)):
            yield chained(batch)
            batch = []
    yield chained(batch)


class _Chain:
    __slots__ = ("_runs", "commands")

    def __init__(self, commands: list[Command]) -> None:
        self.commands, self._runs = commands, list[Command]()
        for kind, group in itertools.groupby(commands, type):
            run: list[Any] = list(group)
            if len(run) > 1 and kind is NativeCommand:
                run = [_NativeList(run)]
            elif len(run) > 1 and issubclass(kind, DeviceCommand):
                run = [kind.together(run), *dict.fromkeys(command.then for command in run if command.then)]
            self._runs += run

    def __call__(self) -> None:
        for run in self._runs:
            run()


class _NativeList:
    def __init__(self, commands: list[NativeCommand]) -> None:
        self._commands, self._addresses = commands, array("Q", [command.address for command in commands])

    def __call__(self) -> None:
        run, (address, count), position = _library().run_list, self._addresses.buffer_info(), 0
        while position < count:
            position = run(address, position, count)
            if position < 0:
                self._commands[~position].fail()
                position = ~position + 1
