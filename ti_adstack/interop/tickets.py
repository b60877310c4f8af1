"""Holds what runs keep for their pullbacks, for JAX, whose residuals are numbers that die unseen."""

import itertools
from collections import OrderedDict
from typing import Any

from ti_adstack.errors import BudgetError, Location
from ti_adstack.options import Options, format_size

_WAITING_BUDGETS, _LEAST_ROOM = 8, 2**31  # for those whose pullback has not been called
_OVERHEAD = 2**12  # bytes


class Tickets:
    """What the runs of one function have kept, by number. Once pulled, it is kept only a little longer."""

    def __init__(self, name: str, most_pulled: int) -> None:
        self._name, self._most_pulled, self._numbers = name, most_pulled, itertools.count()
        self._waiting, self._pulled = _Queue(), _Queue()

    def make_room(self, options: Options) -> None:
        """Drops the oldest entries before a run, which may then reuse their memory."""
        while self._pulled and (len(self._pulled) > self._most_pulled or self._pulled.nbytes > options.budget // 8):
            self._pulled.take(next(iter(self._pulled)))
        while self._waiting.nbytes > _room(options):
            self._waiting.take(next(iter(self._waiting)))

    def issue(self, kept: Any) -> int:
        """Holds what a run kept, and returns its number. Zero stands for None."""
        ticket = 0 if kept is None else next(self._numbers) % (2**32 - 1) + 1
        if ticket:
            self._waiting.put(ticket, kept)
        return ticket

    def redeem(self, ticket: int, options: Options, where: Location | None) -> Any:
        if not ticket:
            return None
        if ticket not in self._waiting and ticket not in self._pulled:
            raise BudgetError(
                f"what `{self._name}` kept for this pullback is gone. Either the pullback was called before and the "
                "function has run many times since, or the calls that wait for theirs took more than "
                f"{format_size(_room(options))}.",
                where,
                "Call jax.vjp again. For a long chain of calls, use jax.checkpoint or a larger memory_budget.",
            )
        kept = (self._waiting if ticket in self._waiting else self._pulled).take(ticket)
        self._pulled.put(ticket, kept)
        return kept


def _room(options: Options) -> int:
    return max(_WAITING_BUDGETS * options.budget, _LEAST_ROOM)


class _Queue(OrderedDict[int, tuple[Any, int]]):
    nbytes = 0

    def put(self, ticket: int, kept: Any) -> None:
        self[ticket] = kept, (size := kept.nbytes + _OVERHEAD)
        self.nbytes += size

    def take(self, ticket: int) -> Any:
        kept, size = self.pop(ticket)
        self.nbytes -= size
        return kept
